"""Everything that `plan` and `build` work out about a model before any engine is built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import onnx
import onnx_ir as ir

from partitioner.build.progress import log, warn
from partitioner.build.service import Service
from partitioner.bundle.reader import MODELS
from partitioner.engines.cpu import OrtError, Settings
from partitioner.model.feeds import read_feed
from partitioner.model.graph import Model
from partitioner.model.load import Source, load
from partitioner.model.normalise import simplify, tidy
from partitioner.model.precision import Halver
from partitioner.model.reference import NotRunnable, reference_model
from partitioner.model.signature import Feed
from partitioner.model.weights import WeightStore
from partitioner.planning.blocks import TENSORRT, Block
from partitioner.planning.coverage import kernel_settings
from partitioner.planning.marking import Marker
from partitioner.planning.options import Options, libraries
from partitioner.planning.partition import Planner
from partitioner.planning.precision import float32_reasons
from partitioner.planning.probe import Prober
from partitioner.planning.profile import read_profile
from partitioner.planning.ranges import InputRange, input_ranges
from partitioner.planning.rules import Rules
from partitioner.planning.selection import Selection
from partitioner.planning.shapes.derive import derive
from partitioner.planning.subgraph import Subgraphs
from partitioner.planning.work import Work

T = TypeVar("T")


@dataclass
class Job:
    source: Source
    options: Options
    service: Service
    model: Model
    ranges: dict[str, InputRange]
    samples: list[Feed]
    subgraphs: Subgraphs
    planner: Planner
    float32: dict[ir.Node, str]  # under fp16: the nodes that keep their precision, and why
    halver: Halver

    def is_halved(self, node: ir.Node) -> bool:
        if self.options.precision != "fp16" or node in self.float32:
            return False
        fact = self.subgraphs.analysis.fact
        return any(
            v is not None and fact(v).kind.dtype == ir.DataType.FLOAT
            for v in (*node.inputs, *node.outputs)
        )

    def twin(self, block: Block) -> tuple[onnx.ModelProto, Sequence[ir.Node]]:
        """The block as ONNX, and the model's node behind each of its nodes."""
        nodes = owners = block.nodes
        if block.device == TENSORRT and self.options.precision == "fp16":
            pairs = self.halver(block.nodes, block.outputs, self.is_halved)
            nodes, owners = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        return self.subgraphs.as_onnx(nodes, block.inputs, block.outputs), owners


def with_job(source: Source, options: Options, service: Service, work: Callable[[Job], T]) -> T:
    """Folding can show ONNX Runtime's checks a flaw that it would never have run into, such as one
    in a branch that is not taken. If it loads the model but not our pieces, nothing is folded.
    """
    try:
        return work(prepare(source, options, service))
    except NotRunnable as error:
        try:
            reference_model(source, Settings(libraries(options.custom_op_libraries)))
        except OrtError:
            raise error from None
    job = prepare(source, options, service, literal=True)
    job.model.notes.append(
        "constants were not folded, because ONNX Runtime refused the folded model"
    )
    return work(job)


def prepare(
    source: Source,
    options: Options,
    service: Service,
    *,
    quiet: bool = False,
    literal: bool = False,
) -> Job:
    profile, custom_ops = (
        read_profile(options.device_profile),
        libraries(options.custom_op_libraries),
    )
    say = log.debug if quiet else log.info
    say("Loading the model")
    model = tidy(load(source))
    samples = [read_feed(sample, model.signature) for sample in options.samples]
    ranges = input_ranges(model.signature, options, samples, model.notes)
    selection = Selection(model, options)
    for words in () if quiet or literal else selection.unmatched:
        warn(words)
    simplify(
        model,
        lambda node: selection.exclusion(node) is not None,
        dequantize=options.dequantize,
        halving=options.precision == "fp16",
        literal=literal,
    )

    say("Deriving shape ranges")
    store, half = WeightStore(service.folder / MODELS), options.precision == "fp16"
    analysis, seen = derive(model, ranges, samples, store, custom_ops, peaks=half)
    if half and not samples:
        model.notes.append(
            "what fits in float16 was judged on generated inputs; give real ones with --sample"
        )

    say("Asking %s about each node", service.toolchain)
    subgraphs = Subgraphs(model, analysis, store, options.tf32)
    rules = Rules(model, analysis, service.toolchain, plugins=bool(options.plugin_libraries))
    marker = Marker(subgraphs, selection, rules, Prober(subgraphs, service.probe))
    settings = partial(kernel_settings, subgraphs)
    planner = Planner(
        subgraphs,
        selection,
        marker,
        Work(analysis),
        profile,
        options,
        lambda n: settings(n) is not None,
    )
    return Job(
        source,
        options,
        service,
        model,
        ranges,
        samples,
        subgraphs,
        planner,
        float32=float32_reasons(model, analysis, seen.peaks) if half else {},
        halver=Halver(model, lambda value: analysis.fact(value).kind.dtype == ir.DataType.FLOAT),
    )
