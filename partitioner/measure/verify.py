"""Compares a bundle with its model, and each GPU block with its twin."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from partitioner.bundle.format import Block, Plan
from partitioner.bundle.reader import Bundle
from partitioner.engines.cpu import OrtError, OrtModel, Settings, to_numpy
from partitioner.errors import FeedError, ModelError
from partitioner.kernels.device import open_device
from partitioner.model.compare import Difference, Tolerance, compare, tolerance
from partitioner.model.feeds import FeedSource, read_feed
from partitioner.model.graph import RANDOM
from partitioner.model.load import Source, load
from partitioner.model.protos import nodes_in
from partitioner.model.reference import reference_model, reference_with
from partitioner.model.signature import Feed, Port, Signature
from partitioner.planning.options import PathLike, libraries
from partitioner.runtime.host_steps import failed
from partitioner.runtime.lanes import Call, GpuLane
from partitioner.runtime.record import Record, Warner
from partitioner.runtime.resources import GpuCode, HostModels
from partitioner.runtime.session import InferenceSession

_RANDOM_TRIALS = 20
# One rounding that falls the other way moves a quantised value by a whole step.
_QUANTISED = Tolerance(0.1, 0.05)
_DEQUANTISED = Tolerance(0.5, 0.25)


@dataclass
class Verification:
    allowed: Tolerance
    outputs: dict[str, Difference] = field(default_factory=dict)
    blocks: dict[str, tuple[str, Difference]] = field(
        default_factory=dict
    )  # the worst output of each
    departure: str = ""  # the first block that differs, and how
    remarks: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.departure and all(found.passed for found in self.outputs.values())

    def lines(self) -> Iterator[str]:
        for block, (name, found) in self.blocks.items():
            yield (
                f"{'ok  ' if found.passed else 'FAIL'} block {block} against its twin: {name!r} "
                f"{found}"
            )
        for name, found in self.outputs.items():
            yield f"{'ok  ' if found.passed else 'FAIL'} output {name!r} {found}"
        if self.departure:
            yield f"The first block that departs is {self.departure}"
        verdict = "matches" if self.passed else "differs from"
        yield (
            f"The bundle {verdict} ONNX Runtime on the uncut model (rtol {self.allowed.rtol:g}, "
            f"atol {self.allowed.atol:g})."
        )
        yield from self.remarks


def allowed_error(plan: Plan, on_gpu: bool) -> Tolerance:
    ops = {op for block in plan.blocks for op in block.ops} | {
        fallback.op for fallback in plan.fallbacks
    }
    if plan.settings.dequantize:
        return _DEQUANTISED
    if any("Quantize" in op and not op.startswith("De") for op in ops):
        return _QUANTISED
    return tolerance(plan.settings.precision, plan.settings.tf32 and on_gpu)


def verify(
    bundle: PathLike,
    model: Source,
    feed: FeedSource,
    rtol: float | None = None,
    atol: float | None = None,
    **options: Any,
) -> Verification:
    """`options` are those of `InferenceSession`."""
    settings = Settings(libraries(options.get("custom_op_libraries", ())))
    random = any(
        node.op_type in RANDOM or node.op_type == "Dropout" for node in nodes_in(load(model))
    )
    with InferenceSession(bundle, **options) as session:
        plan, inputs = session.plan, read_feed(feed, session.plan.signature)
        actual = dict(
            zip(
                (port.name for port in session.get_outputs()),
                session.run(None, inputs),
                strict=True,
            )
        )
        placements, on_gpu = session.placements(), session.device == "cuda"
    default = allowed_error(plan, on_gpu)
    result = Verification(
        Tolerance(default.rtol if rtol is None else rtol, default.atol if atol is None else atol)
    )
    try:
        reference = reference_model(model, settings)
    except OrtError as error:
        raise ModelError(
            f"ONNX Runtime cannot load the model: {error}; name the model that the bundle was "
            "built from"
        ) from error
    if set(reference.outputs) != set(actual):
        raise ModelError(
            f"the model's outputs are {reference.outputs}, and the bundle's are {list(actual)}; "
            "name the model that the bundle was built from"
        )
    expected = _run(reference, inputs)
    for name, value in actual.items():
        found = compare(value, expected[name], result.allowed)
        if not found.passed and random and _varies(reference, inputs, name, expected[name]):
            alike = (
                np.ndim(value) == np.ndim(expected[name])
                and np.asarray(value).dtype == np.asarray(expected[name]).dtype
            )
            found = Difference(alike, problem="is random, so only its type and rank were compared")
        result.outputs[name] = found
    if twins := [placement for placement in placements if placement.reason]:
        which = (
            "The engines' numbers were"
            if not on_gpu
            else f"Blocks {', '.join(p.block for p in twins)} were"
        )
        result.remarks.append(
            f"{which} not checked, since their twins ran instead: {twins[0].reason}."
        )
    if plan.settings.precision == "fp16" and not on_gpu:
        result.remarks.append(
            "Nor was float16 rounding: ONNX Runtime's CPU provider skips much of it."
        )
    if not result.passed and (plan.settings.precision == "fp16" or plan.settings.dequantize):
        result.remarks.append(
            "If that is too much, build without --precision fp16 or --dequantize."
        )
    if on_gpu or not result.passed:
        values = _step_through(
            Bundle(bundle), inputs, result, settings, options if on_gpu else None
        )
        if not result.passed and not result.departure:
            result.departure = _first_departure(
                plan, values, model, inputs, settings, result.allowed, random
            )
    return result


def _run(reference: OrtModel, feed: Feed) -> dict[str, Any]:
    try:
        return dict(zip(reference.outputs, map(to_numpy, reference.run(feed)), strict=True))
    except OrtError as error:
        raise FeedError(
            f"the model fails on this feed: {error}; check the model and the feed"
        ) from error


def _varies(reference: OrtModel, feed: Feed, name: str, first: Any) -> bool:
    exact = Tolerance(0, 0)
    return any(
        not compare(_run(reference, feed)[name], first, exact).passed for _ in range(_RANDOM_TRIALS)
    )


def _step_through(
    bundle: Bundle, feed: Feed, result: Verification, settings: Settings, gpu: dict[str, Any] | None
) -> dict[str, Any]:
    """Run every twin in turn, and each GPU block alone on the same inputs. Returns every tensor."""
    models, values, code = HostModels(bundle, settings.custom_ops, 0), dict(feed), None

    def step(blocks: list[Block]) -> None:
        for block in blocks:
            if block.branches:
                branch = block.branches[0 if values[block.condition or ""].item() else 1]
                step(branch.blocks)
                values.update(
                    zip(block.outputs, [values[name] for name in branch.outputs], strict=True)
                )
                continue
            inputs = {name: values[name] for name in block.inputs}
            try:
                values.update(zip(block.outputs, models(block).run(inputs), strict=True))
            except OrtError as error:
                raise failed(block, error) from error
            if (
                code is not None
                and block.device != "cpu"
                and (outputs := _alone(bundle.plan, block, inputs, models, code))
            ):
                found = {
                    name: compare(outputs[name], values[name], result.allowed)
                    for name in block.outputs
                }
                name = max(found, key=lambda key: (not found[key].passed, found[key].relative))
                result.blocks[block.id] = name, found[name]
                if not found[name].passed and not result.departure:
                    result.departure = f"{block.id}: against its twin, {name!r} {found[name]}"

    with contextlib.ExitStack() as stack:
        if gpu is not None:
            code = GpuCode(
                bundle,
                open_device(gpu.get("device_id", 0)),
                libraries(gpu.get("plugin_libraries", ())),
                None,
            )
            stack.callback(code.close)
        step(bundle.plan.blocks)
    return values


def _alone(
    plan: Plan, block: Block, feed: Feed, models: HostModels, code: GpuCode
) -> dict[str, Any] | None:
    """The block's outputs from the GPU; None if its twin ran instead."""
    inputs, outputs = (
        [Port(name, plan.tensors[name].type, [], False) for name in side]
        for side in (block.inputs, block.outputs)
    )
    single = msgspec.structs.replace(plan, blocks=[block], signature=Signature(inputs, outputs, []))
    record = Record("", {}, {})
    with contextlib.closing(
        GpuLane(single, models, Warner(silent=True), code, use_graphs=False)
    ) as lane:
        results = lane.run(Call(feed), record)
    return None if record.detours else results


def _first_departure(
    plan: Plan,
    values: dict[str, Any],
    model: Source,
    feed: Feed,
    settings: Settings,
    allowed: Tolerance,
    random: bool,
) -> str:
    """Compare the tensors between blocks with the model's own tensors of the same names."""
    try:
        reference = reference_with(
            model, [name for block in plan.blocks for name in block.outputs], settings
        )
    except OrtError:
        return ""
    expected = _run(reference, feed)
    for block in plan.blocks:
        for name in (name for name in block.outputs if name in expected):
            found = compare(to_numpy(values[name]), expected[name], allowed)
            if not found.passed and not (random and _varies(reference, feed, name, expected[name])):
                return f"{block.id}: against the model, {name!r} {found}"
    return ""
