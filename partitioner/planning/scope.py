"""One graph, the top level or a branch, as the integers and prices that the detector reads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from partitioner.detector.dag import HOST, Dag, Ints
from partitioner.detector.latency import Costs
from partitioner.model.graph import RANDOM, written
from partitioner.planning.patterns import fused_values
from partitioner.planning.profile import DeviceProfile
from partitioner.planning.selection import Selection
from partitioner.planning.subgraph import Subgraphs
from partitioner.planning.work import Work

_MOST = 2**46  # keeps every sum inside 64 bits, whatever a model declares


class Scope:
    def __init__(
        self,
        graph: ir.Graph,
        subgraphs: Subgraphs,
        selection: Selection,
        work: Work,
        profile: DeviceProfile,
    ) -> None:
        self.nodes, self.outputs = list(graph), list(graph.outputs)
        made = (value for node in self.nodes for value in written(node))
        number = {value: index for index, value in enumerate(made)}
        producer = [index for index, node in enumerate(self.nodes) for _ in written(node)]
        reads = [
            [
                number.setdefault(v, len(number))
                for v in subgraphs.reads(node)
                if v.const_value is None
            ]
            for node in self.nodes
        ]
        self.values = list(number)
        facts = [subgraphs.analysis.fact(value) for value in self.values]
        self.dag = Dag.of(
            reads,
            producer + [HOST] * (len(number) - len(producer)),
            [min(fact.nbytes, _MOST) for fact in facts],
            outputs=[number[value] for value in self.outputs if value in number],
            cuts=[index for value, index in number.items() if value.name in selection.cuts],
            engine_cuts=[i for i, fact in enumerate(facts) if fact.kind.dtype == ir.DataType.UINT8],
            starters=[
                index for index, node in enumerate(self.nodes) if selection.starts_block(node)
            ],
        )
        # A node that reads only constants, but whose result was too large to fold.
        self.constant = np.zeros(len(reads), bool)
        for index, (node, own) in enumerate(zip(self.nodes, reads, strict=True)):
            self.constant[index] = node.op_type not in RANDOM and all(
                t < len(producer) and self.constant[producer[t]] for t in own
            )
        # Shape arithmetic costs nothing in an engine: TensorRT does it while it plans the launch.
        self.arithmetic = np.array(
            [subgraphs.analysis.is_shape_arithmetic(node) for node in self.nodes], bool
        )
        counts = np.array([work(node) for node in self.nodes], float).reshape(-1, 2)
        self.costs = self._price(
            counts[:, 0], counts[:, 1], profile, [number[v] for v in fused_values(self.nodes)]
        )

    def _price(
        self, flops: np.ndarray, traffic: np.ndarray, profile: DeviceProfile, fused: Sequence[int]
    ) -> Costs:
        """A rate in G per second is also a rate per nanosecond."""
        nbytes, hidden = self.dag.nbytes, np.zeros(len(self.values), bool)
        hidden[list(fused)] = True
        # A fused value never reaches memory, unless a cut exposes it.
        saved = np.bincount(self.dag.producer[hidden], nbytes[hidden], len(flops))
        reads = hidden[self.dag.tensor]
        saved += np.bincount(self.dag.reader[reads], nbytes[self.dag.tensor[reads]], len(flops))
        traffic = np.maximum(traffic - saved, 0)
        cpu = np.maximum(flops / profile.cpu_gflops, traffic / profile.cpu_gbytes_per_s)
        gpu = np.maximum(flops / profile.gpu_gflops, traffic / profile.gpu_gbytes_per_s)
        launched = traffic > 0
        launched[self.dag.producer[hidden]] = False
        cpu = np.where(self.constant, 0, cpu + 1e3 * profile.cpu_node_us)
        gpu = np.where(
            self.constant | self.arithmetic, 0, gpu + 1e3 * profile.gpu_node_us * launched
        )
        unfused = (
            1e3 * (profile.launch_us + profile.sync_us) + 4 * nbytes / profile.cpu_gbytes_per_s
        )
        return Costs(
            cpu=_whole(cpu),
            gpu=_whole(gpu),
            copy=_whole(1e3 * profile.copy_us + nbytes / profile.copy_gbytes_per_s),
            leave=_whole(
                1e3 * profile.cpu_node_us + 2 * nbytes / profile.gpu_gbytes_per_s + unfused * hidden
            ),
            engine=int(1e3 * (profile.launch_us + profile.sync_us)),
            cpu_block=int(1e3 * profile.cpu_block_us),
        )


def _whole(nanoseconds: np.ndarray) -> Ints:
    return np.asarray(np.minimum(nanoseconds, _MOST), np.int64)
