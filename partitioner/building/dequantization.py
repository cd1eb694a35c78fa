"""Measures what `--dequantize` does to a model's outputs."""

from __future__ import annotations

from typing import Any

from partitioner.engines.onnx_runtime import Opener, OrtConfig, OrtError, Session
from partitioner.model.load import Source
from partitioner.model.reference import reference_model
from partitioner.notes import Note, Topic
from partitioner.options import Options
from partitioner.paths import libraries
from partitioner.planning.writer import OnnxWriter
from partitioner.tensors.compare import EXACT, compare
from partitioner.tensors.loss import loss


def dequantization_notes(
    source: Source, writer: OnnxWriter, options: Options, ort: Opener
) -> list[Note]:
    config = OrtConfig(libraries(options.custom_op_libraries), optimise=False)
    return (
        [Note(Topic.PRECISION, _effect(source, writer, config, ort))] if options.dequantize else []
    )


def _effect(source: Source, writer: OnnxWriter, config: OrtConfig, ort: Opener) -> str:
    model, samples = writer.facts.model, writer.facts.samples
    if not model.dequantised:
        return "--dequantize found nothing to change"
    if not samples:
        return "--dequantize changes the numbers; give --sample to see by how much"
    outputs = list(dict.fromkeys(v for v in model.graph.outputs if v.producer() is not None))
    proto = writer.as_onnx(model.graph, model.graph.inputs, outputs)
    try:
        before = reference_model(source, config, ort)
        after = ort(proto.SerializeToString(), config, writer.store.folder)
        old, new = ([_named(session, sample) for sample in samples] for session in (before, after))
    except OrtError as error:
        return f"the effect of --dequantize could not be measured: {error}"
    changes = []
    for name in after.outputs:
        pairs = [(b[name], a[name]) for a, b in zip(old, new, strict=True)]
        farthest = max(pairs, key=lambda pair: compare(pair[0], pair[1], EXACT).overall)
        changes.append(f"{name!r} {loss(*farthest)}")
    return f"with --dequantize, on the samples, {'; '.join(changes)}"


def _named(session: Session, feed: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(session.outputs, session.run(feed), strict=True))
