"""A build's checks of numbers: each engine against its nodes, and the effect of dequantising."""

from __future__ import annotations

import contextlib
from typing import Any

import onnx_ir as ir

from partitioner.build.engines import CheckNumbers
from partitioner.build.job import Job
from partitioner.build.repair import Failure
from partitioner.build.service import Outcome
from partitioner.engines.cpu import OrtError, OrtModel, Settings
from partitioner.engines.guard import outside
from partitioner.engines.runner import Loader, ShapeRefused
from partitioner.engines.single import SingleEngine
from partitioner.errors import DeviceError
from partitioner.kernels.device import open_device
from partitioner.model.compare import Tolerance, compare, tolerance
from partitioner.model.graph import name_of
from partitioner.model.kinds import numpy_type
from partitioner.model.reference import reference_model
from partitioner.planning.blocks import Block
from partitioner.planning.options import libraries
from partitioner.planning.shapes.observe import Observer
from partitioner.planning.verdicts import Reason

UNCHECKED = "the engines' numbers were not checked"

_LENIENCE = 2  # moving a node costs speed on every call, so it takes more than a near miss


def number_checker(job: Job) -> CheckNumbers | None:
    """None, with a note, if there is no sample or no GPU that the engines run on."""
    try:
        loader = Loader(
            job.service.toolchain, open_device(0), libraries(job.options.plugin_libraries)
        )
    except DeviceError as error:
        job.model.notes.append(f"{UNCHECKED}: {error}")
        return None
    if not job.samples:
        job.model.notes.append(f"{UNCHECKED}: give real inputs with --sample")
        return None
    return _Checker(job, loader)


class _Checker:
    def __init__(self, job: Job, loader: Loader) -> None:
        self._job, self._loader = job, loader
        self._custom_ops = libraries(job.options.custom_op_libraries)
        self._verdicts: dict[tuple[str, tuple[ir.Node, ...]], Failure | None] = {}

    def __call__(self, block: Block, outcome: Outcome) -> Failure | None:
        key = outcome.engine, tuple(block.nodes)
        if key not in self._verdicts:
            try:
                self._verdicts[key] = self._check(block, outcome)
            except DeviceError as error:
                self._job.model.notes.append(f"{UNCHECKED}: {error}")
                self._verdicts[key], self._job.service.had_trouble = None, True
        return self._verdicts[key]

    def _check(self, block: Block, outcome: Outcome) -> Failure | None:
        """The reference is the block's own nodes, in their original precision."""
        job, subgraphs = self._job, self._job.subgraphs
        edges = [*block.inputs, *block.outputs]
        observe = Observer(job.model, subgraphs.store, self._custom_ops, set(), keep=set(edges))
        runs = observe(job.samples, edges).kept.values()
        types = [numpy_type(subgraphs.analysis.fact(value).kind.dtype) for value in block.outputs]
        usual = tolerance(job.options.precision, job.options.tf32)
        allowed = Tolerance(_LENIENCE * usual.rtol, _LENIENCE * usual.atol)
        engine = (job.service.folder / outcome.engine).read_bytes()
        ranges = [subgraphs.shape_ranges(block.inputs), subgraphs.value_ranges(block.inputs)]
        with SingleEngine(self._loader, engine, types) as single:
            for values in (values for values in runs if all(value in values for value in edges)):
                feed = {name_of(value): values[value] for value in block.inputs}
                if outside(feed, *ranges):
                    continue
                with contextlib.suppress(ShapeRefused):
                    for value, actual in zip(
                        block.outputs, single.run(list(feed.values())), strict=True
                    ):
                        if not (found := compare(actual, values[value], allowed)).passed:
                            return Failure(
                                Reason.WRONG_RESULT,
                                f"on a sample, the engine's {value.name!r} {found}",
                            )
        return None


def dequantization_note(job: Job) -> str:
    if not job.samples:
        return "--dequantize changes the numbers; give --sample to see by how much"
    model, subgraphs = job.model, job.subgraphs
    settings = Settings(libraries(job.options.custom_op_libraries), optimise=False)
    outputs = list(dict.fromkeys(v for v in model.graph.outputs if v.producer() is not None))
    proto = subgraphs.as_onnx(model.graph, model.graph.inputs, outputs)
    try:
        before = reference_model(job.source, settings)
        after = OrtModel(proto.SerializeToString(), settings, subgraphs.store.folder)
        old, new = (
            [_named(session, sample) for sample in job.samples] for session in (before, after)
        )
    except OrtError as error:
        return f"the effect of --dequantize could not be measured: {error}"
    changes = []
    for name in after.outputs:
        pairs = [
            compare(b[name], a[name], tolerance("fp32", False))
            for a, b in zip(old, new, strict=True)
        ]
        changes.append(f"{name!r} {max(pairs, key=lambda found: found.absolute)}")
    return f"with --dequantize, on the samples, {'; '.join(changes)}"


def _named(session: OrtModel, feed: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(session.outputs, session.run(feed), strict=True))
