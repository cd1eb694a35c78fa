"""Measures what `--dequantize` does to a model's outputs."""

from __future__ import annotations

from typing import Any

from partitioner.build.job import Job
from partitioner.compare import EXACT, compare
from partitioner.engines.cpu import OrtError, OrtModel, Settings
from partitioner.loss import loss
from partitioner.model.reference import reference_model
from partitioner.planning.options import libraries


def dequantization_note(job: Job) -> str:
    if not job.model.dequantised:
        return "--dequantize found nothing to change"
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
        pairs = [(b[name], a[name]) for a, b in zip(old, new, strict=True)]
        farthest = max(pairs, key=lambda pair: compare(pair[0], pair[1], EXACT).overall)
        changes.append(f"{name!r} {loss(*farthest)}")
    return f"with --dequantize, on the samples, {'; '.join(changes)}"


def _named(session: OrtModel, feed: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(session.outputs, session.run(feed), strict=True))
