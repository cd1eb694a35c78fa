"""Runs the part of a model that the analysis could not see through, and records what it finds.

Only the ancestors of the wanted values run. They run in segments, so that the host can step into
an If, and so that a run that fails keeps what it found before.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from partitioner.engines.cpu import OrtError, OrtModel, Settings
from partitioner.model.extract import extract
from partitioner.model.graph import Model, Reads, branches, is_if, name_of, written
from partitioner.model.infer import kind_in
from partitioner.model.kinds import UNKNOWN, Kind, parse_type
from partitioner.model.reference import NotRunnable
from partitioner.model.signature import Feed
from partitioner.model.weights import WeightStore
from partitioner.planning.shapes.facts import SMALL

_SEGMENT = 1000  # nodes; ONNX Runtime loads many small graphs sooner than one large one
_SECONDS = 600  # generated inputs can keep a Loop from ending

Values = dict[ir.Value, Any]


@dataclass
class Observations:
    """Runs are numbered; run 0 is the one at the opt shapes."""

    kinds: dict[ir.Value, Kind] = field(default_factory=dict)
    peaks: dict[ir.Value, float] = field(default_factory=dict)  # the largest magnitude
    failures: dict[int, str] = field(default_factory=dict)
    by_run: dict[ir.Value, dict[int, tuple[int, ...]]] = field(default_factory=dict)
    small: dict[ir.Value, dict[int, NDArray[Any]]] = field(default_factory=dict)
    kept: dict[int, Values] = field(default_factory=dict)  # per run: the values asked for whole

    def shapes(self, value: ir.Value) -> dict[int, tuple[int, ...]]:
        return self.by_run.get(value, {})

    def contents(self, value: ir.Value) -> list[NDArray[Any]]:
        return list(self.small.get(value, {}).values())


@dataclass
class Observer:
    model: Model
    store: WeightStore
    custom_ops: tuple[str, ...]
    sizing: set[ir.Value]
    peaks: bool = False
    keep: set[ir.Value] = field(default_factory=set)

    def __call__(
        self, feeds: Sequence[Feed], wanted: Collection[Hashable], once: Collection[Hashable] = ()
    ) -> Observations:
        """The wanted values in `once` are needed from the first feed only."""
        self._seen, self._reads = Observations(), Reads()
        self._chosen: set[ir.Node] = set()
        self._opened: set[ir.Node] = set()
        self._choose(self.model.graph, set(wanted).difference(once))
        self._every_run = set(self._chosen)
        self._choose(self.model.graph, set(wanted))
        runs = {
            run: {value: feed[name_of(value)] for value in self.model.graph.inputs}
            for run, feed in enumerate(feeds)
        }
        for run, values in runs.items():
            self._record(run, values)
        self._run(self.model.graph, runs, taken=True)
        return self._seen

    def _choose(self, graph: ir.Graph, wanted: set[Hashable]) -> bool:
        """Choose the nodes to run. Returns whether anything in this graph is wanted."""
        for node in graph:
            if is_if(node) and any([self._choose(body, wanted) for body in branches(node)]):  # noqa: C419
                self._opened.add(node)
        needed, found = set(graph.outputs if graph is not self.model.graph else ()), False
        for node in reversed(graph):
            own = node in self._opened or not wanted.isdisjoint(node.outputs)
            found |= own
            if own or not needed.isdisjoint(node.outputs):
                self._chosen.add(node)
                needed.update(self._reads(node))
        return found

    def _run(self, graph: ir.Graph, runs: dict[int, Values], taken: bool) -> None:
        chosen = (node for node in graph if node in self._chosen)
        nodes = sorted(chosen, key=lambda node: node not in self._every_run)  # ancestors stay first
        last_read = {
            value: index for index, node in enumerate(nodes) for value in self._reads(node)
        }
        last_read.update(dict.fromkeys(graph.outputs, len(nodes)))
        start = 0
        shared = sum(node in self._every_run for node in nodes)
        for index, node in enumerate(nodes):
            if index == shared and graph is self.model.graph:
                runs = {0: runs[0]}
            if node in self._opened:
                self._branch(node, runs, taken)
                start = index + 1
            elif (
                index + 1 in (len(nodes), shared, start + _SEGMENT)
                or nodes[index + 1] in self._opened
            ):
                segment, start = nodes[start : index + 1], index + 1
                kept = {v for n in segment for v in written(n) if last_read.get(v, 0) > index}
                self._segment(segment, kept, runs, taken)

    def _branch(self, node: ir.Node, runs: dict[int, Values], taken: bool) -> None:
        """A branch that no run takes is tried anyway, for the sake of its shapes."""
        condition = node.inputs[0]
        for side, body in zip((True, False), branches(node), strict=True):
            own = {
                r: values
                for r, values in runs.items()
                if condition in values and np.all(values[condition]) == side
            }
            inner = {run: dict(values) for run, values in (own or runs).items()}
            self._run(body, inner, taken and bool(own))
            for source, target in zip(body.outputs, node.outputs, strict=True):
                if (kind := self._kind(source)).known:
                    self._seen.kinds[target] = kind.shapeless()
            for run, values in own.items():
                pairs = zip(body.outputs, node.outputs, strict=True)
                results = {
                    target: inner[run][source] for source, target in pairs if source in inner[run]
                }
                values.update(results)
                self._record(run, results)

    def _segment(
        self, nodes: list[ir.Node], kept: set[ir.Value], runs: dict[int, Values], taken: bool
    ) -> None:
        made = dict.fromkeys(value for node in nodes for value in written(node))
        read = (value for node in nodes for value in self._reads(node))
        inputs = {v: self._kind(v) for v in read if v not in made and v.const_value is None}
        if untyped := [value for value in made if not self._kind(value).known]:
            types = self._load(
                extract(
                    self.model, nodes, inputs, dict.fromkeys(untyped, UNKNOWN), self.store.write
                )
            ).types
            self._seen.kinds.update((value, parse_type(types[name_of(value)])) for value in untyped)
        fetched = [
            value for value in made if value in kept or value in self.sizing or value in self.keep
        ]
        proto = extract(
            self.model,
            nodes,
            inputs,
            {v: self._kind(v).shapeless() for v in fetched},
            self.store.write,
        )
        tensors = [value for value in made if self._kind(value).dtype and value not in kept]
        measured = [v for v in tensors if kind_in(self.model, v).static is None]
        floats = [v for v in made if self.peaks and self._kind(v).dtype == ir.DataType.FLOAT]
        self._tap(proto, measured, ["Shape"])
        self._tap(proto, floats, ["Abs", "ReduceMax"])
        if not proto.graph.output:
            return
        session = self._load(proto)
        for run, values in runs.items():
            if not all(value in values for value in inputs):
                continue
            try:
                results = iter(
                    session.run_within({name_of(v): values[v] for v in inputs}, _SECONDS)
                )
            except OrtError as error:
                if taken:
                    self._seen.failures.setdefault(run, str(error))
                continue
            found = dict(zip(fetched, results, strict=False))
            self._record(run, found)
            values.update((value, found[value]) for value in kept)
            for value, shape in zip(measured, results, strict=False):
                self._seen.by_run.setdefault(value, {})[run] = tuple(shape.tolist())
            for value, peak in zip(floats, results, strict=False):
                self._seen.peaks[value] = max(self._seen.peaks.get(value, 0.0), float(peak.max()))

    def _tap(self, proto: onnx.ModelProto, values: list[ir.Value], ops: list[str]) -> None:
        for value in values:
            name = name_of(value)
            for op in ops:
                source, name = name, self.model.names.claim(f"{name}/{op}")
                proto.graph.node.add(op_type=op, input=[source], output=[name])
            proto.graph.output.add(name=name)

    def _load(self, proto: onnx.ModelProto) -> OrtModel:
        settings = Settings(self.custom_ops, optimise=False)
        try:
            return OrtModel(proto.SerializeToString(), settings, self.store.folder)
        except OrtError as error:
            raise NotRunnable(error) from error

    def _kind(self, value: ir.Value) -> Kind:
        kind = kind_in(self.model, value)
        return kind if kind.known else self._seen.kinds.get(value, UNKNOWN)

    def _record(self, run: int, values: Values) -> None:
        for value, array in values.items():
            if value in self.keep:
                self._seen.kept.setdefault(run, {})[value] = array
            if isinstance(array, np.ndarray):
                self._seen.by_run.setdefault(value, {})[run] = array.shape
                if value in self.sizing and array.size <= SMALL:
                    self._seen.small.setdefault(value, {})[run] = array
                if self.peaks and array.dtype == np.float32 and array.size:
                    self._seen.peaks[value] = max(
                        self._seen.peaks.get(value, 0.0), float(np.abs(array).max())
                    )
