"""What a bundle is compared with: its model, uncut, on ONNX Runtime."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from partitioner.accuracy.compare import Tolerance
from partitioner.accuracy.policy import Cause
from partitioner.accuracy.reach import reach_of
from partitioner.accuracy.variants import seeded, with_ties_perturbed
from partitioner.bundle.format import Plan, all_blocks
from partitioner.engines.onnx_runtime import OrtConfig, OrtError, OrtModel, threads_for, to_numpy
from partitioner.errors import FeedError, ModelError
from partitioner.graph.extract import extract
from partitioner.graph.weights import WeightStore
from partitioner.measure.verification import Results
from partitioner.model.int8 import quantised_model
from partitioner.model.load import Source, load_structure
from partitioner.model.normalise import normalise
from partitioner.model.reference import reference_model, serialise_with_outputs
from partitioner.options import Options
from partitioner.system.protos import nodes_in
from partitioner.tensors.signature import Feed


class Reference:
    """The model's results on one feed. Its random operators draw as a `BlockRunner`'s do.

    With `tensors`, the results also hold those inner tensors, where the model has them. On a
    `generated` feed, a Loop is stopped if it does not end.
    """

    def __init__(
        self,
        model: Source,
        feed: Feed,
        config: OrtConfig,
        tensors: list[str] | None = None,
        *,
        generated: bool = False,
    ) -> None:
        proto = load_structure(model)
        self._ops = {node.op_type for node in nodes_in(proto)}
        self.reach = reach_of(proto)
        self.config = dataclasses.replace(config, threads=threads_for(proto, config.threads))
        del proto  # before ONNX Runtime makes its own copy of the weights
        self.model, self._feed, self._tensors = model, feed, tensors
        try:
            session = self._open(self.config)
        except OrtError as error:
            raise ModelError(
                f"ONNX Runtime cannot load the model: {error}; name the model that the bundle was "
                "built from, and fix it if that is the one"
            ) from error
        try:
            self.results = self._run(session, may_hang=generated)
        except OrtError as error:
            raise FeedError(
                f"the model fails on this feed: {error}; check the model and the feed"
            ) from error

    def variants(self, allowed: Tolerance) -> Iterator[tuple[Results, Cause]]:
        """Yield other results that are as right as `results`. The first is from a second run."""
        changes: list[tuple[dict[str, Any], Cause]] = [
            ({}, Cause.RERUN),
            ({"optimise": False}, Cause.OPTIMISER),
        ]
        if "DynamicQuantizeLSTM" in self._ops:  # each thread quantises its own part of the batch
            changes.append(({"threads": 1}, Cause.ONE_THREAD))
        if self.is_quantised:
            changes.append(({"saturates": not self.config.saturates}, Cause.SATURATION))
        for change, cause in changes:
            with contextlib.suppress(OrtError):
                yield self._run(self._open(dataclasses.replace(self.config, **change))), cause
        if self.reach.selected:
            data, folder = self._serialised()
            for shaken in with_ties_perturbed(data, allowed):
                with contextlib.suppress(OrtError):  # another choice may lead the model astray
                    session = OrtModel(shaken, self.config, folder)
                    yield self._run(session, may_hang=True), Cause.NEAR_TIES

    @property
    def is_quantised(self) -> bool:
        return any("Quant" in op or "Integer" in op or op.startswith("Q") for op in self._ops)

    def by_default(self) -> Results:
        """Return the results of a session with ONNX Runtime's default 8-bit products."""
        if self.config.saturates or not self.is_quantised:
            return self.results
        return self._run(self._open(dataclasses.replace(self.config, saturates=True)))

    def _open(self, config: OrtConfig) -> OrtModel:
        """Open the model, without the optimiser if its pass for non-saturating products fails.

        That pass fails on a shared zero point. Without the optimiser, no such product is formed.
        """
        try:
            if self._tensors is None and not self.reach.random:
                return reference_model(self.model, config, OrtModel)
            data, folder = self._serialised()
            return OrtModel(data, config, folder)
        except OrtError:
            if config.saturates or not config.optimise:
                raise
            return self._open(dataclasses.replace(config, optimise=False))

    def _serialised(self) -> tuple[bytes, Path | None]:
        """Return the seeded model with its further outputs, and the folder of its weights."""
        data, folder = serialise_with_outputs(self.model, self._tensors or ())
        return seeded(data), folder

    def _run(self, session: OrtModel, *, may_hang: bool = False) -> Results:
        run = session.run_generated if may_hang and "Loop" in self._ops else session.run
        return dict(zip(session.outputs, map(to_numpy, run(self._feed)), strict=True))


def with_lossy_options(source: Source, plan: Plan, folder: Path) -> Path | None:
    """Write the model as the plan's lossy options change it. Return None if they change nothing.

    `--precision fp16` is left out: a tolerance covers that.
    """
    settings = plan.settings
    kept = [name for block in all_blocks(plan.blocks) for name in block.nodes]
    options = Options(
        precision=settings.precision if settings.calibration else "fp32",
        samples=[{}] if settings.calibration else (),  # unread: the plan has the calibration
        dequantize=settings.dequantize,
        narrow_float64=settings.narrow_float64,
        fed_initializers=[port.name for port in plan.signature.fed],
        exclude_nodes=[name for name in kept if name not in settings.calibration],
    )
    model = normalise(source, options, OrtModel)
    if settings.calibration:
        proto = quantised_model(source, model, settings.calibration)
    elif model.lossy:
        inputs = {value: model.kind(value) for value in model.graph.inputs}
        outputs = {value: model.kind(value) for value in model.graph.outputs}
        proto = extract(model, model.graph, inputs, outputs, WeightStore(folder).write)
    else:
        return None
    (path := folder / "model.onnx").write_bytes(proto.SerializeToString())
    return path
