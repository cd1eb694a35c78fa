"""What a bundle is compared with: its model, uncut, on ONNX Runtime."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from partitioner.bundle.format import Plan, all_blocks
from partitioner.engines.cpu import OrtError, OrtModel, Settings, to_numpy
from partitioner.errors import FeedError, ModelError
from partitioner.model.extract import extract
from partitioner.model.graph import RANDOM, name_of
from partitioner.model.infer import kind_in
from partitioner.model.load import Source, load
from partitioner.model.normalise import simplify, tidy
from partitioner.model.protos import nodes_in
from partitioner.model.reference import reference_model, reference_with
from partitioner.model.signature import Feed
from partitioner.model.weights import WeightStore

Results = dict[str, Any]

_RANDOM_TRIALS = 20


class Reference:
    """With `tensors`, the results also hold those inner tensors, where the model has them."""

    def __init__(
        self, model: Source, feed: Feed, settings: Settings, tensors: list[str] | None = None
    ) -> None:
        self.model, self._feed, self._settings, self._tensors = model, feed, settings, tensors
        self._session = self._open(settings)
        self.results = self._run(self._session)

    def variants(self) -> Iterator[tuple[Results, str]]:
        """Other results that are as right as `results`, each with words for how it came about."""
        ops = {node.op_type for node in nodes_in(load(self.model))}
        for _ in range(_RANDOM_TRIALS if ops & {*RANDOM, "Dropout"} else 1):
            yield self._run(self._session), "ONNX Runtime differs from itself between runs"
        plain = self._open(dataclasses.replace(self._settings, optimise=False))
        yield self._run(plain), "ONNX Runtime differs from itself, with its optimiser off,"

    def _open(self, settings: Settings) -> OrtModel:
        try:
            if self._tensors is None:
                return reference_model(self.model, settings)
            return reference_with(self.model, self._tensors, settings)
        except OrtError as error:
            raise ModelError(
                f"ONNX Runtime cannot load the model: {error}; name the model that the bundle was "
                "built from"
            ) from error

    def _run(self, session: OrtModel) -> Results:
        try:
            return dict(zip(session.outputs, map(to_numpy, session.run(self._feed)), strict=True))
        except OrtError as error:
            raise FeedError(
                f"the model fails on this feed: {error}; check the model and the feed"
            ) from error


def dequantised(source: Source, plan: Plan, folder: Path) -> Path | None:
    """The model, rewritten as `--dequantize` rewrote the bundle's. None if that changes nothing."""
    model = tidy(load(source))
    kept = {name for block in all_blocks(plan.blocks) for name in block.nodes}
    simplify(model, lambda node: name_of(node) in kept, dequantize=True)
    if not model.dequantised:
        return None
    inputs, outputs = (
        {value: kind_in(model, value) for value in side}
        for side in (model.graph.inputs, model.graph.outputs)
    )
    proto = extract(model, model.graph, inputs, outputs, WeightStore(folder).write)
    (path := folder / "model.onnx").write_bytes(proto.SerializeToString())
    return path
