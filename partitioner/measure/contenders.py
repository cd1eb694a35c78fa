"""What the harness times. Each takes host arrays and returns host arrays, so copies count alike."""

from __future__ import annotations

import contextlib
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from partitioner.building.pool import BuildPool
from partitioner.bundle.format import Plan
from partitioner.engines import flavour, onnx_runtime
from partitioner.engines.assemble import assemble_request
from partitioner.engines.request import BuilderConfig
from partitioner.engines.runner import Loader, ShapeRefused
from partitioner.engines.single import SingleEngine
from partitioner.errors import PartitionerError
from partitioner.graph.extract import extract
from partitioner.graph.weights import WeightStore
from partitioner.kernels.device import open_device
from partitioner.model.load import Source
from partitioner.model.normalise import tidy
from partitioner.model.reference import reference_model
from partitioner.options import Options
from partitioner.tensors.kinds import ENGINE_TYPES, parse_type
from partitioner.tensors.signature import Feed


class Unavailable(PartitionerError):
    """This contender cannot run here."""


@dataclass(frozen=True)
class Loaded:
    run: Callable[[Feed], list[Any]]
    build_seconds: float = 0  # spent while loading, on work that a deployment would do beforehand


@contextlib.contextmanager
def plain_session(
    model: Source, provider: str, index: int, custom_ops: tuple[str, ...], half: bool
) -> Iterator[Loaded]:
    if provider not in onnx_runtime.available_providers():
        raise Unavailable(f"this ONNX Runtime has no {provider}")
    options: dict[str, Any] = {"device_id": index}
    if provider == onnx_runtime.TENSORRT:
        options["trt_fp16_enable"] = half
        with contextlib.suppress(PartitionerError):
            flavour.load("classic")  # so that the provider finds the libraries that pip installed
    providers = (
        (onnx_runtime.CPU,)
        if provider == onnx_runtime.CPU
        else ((provider, options), onnx_runtime.CPU)
    )
    # Left spinning between calls, its threads would slow down whichever contender runs next.
    session = reference_model(
        model,
        onnx_runtime.OrtConfig(custom_ops, providers, shares_cores=True),
        onnx_runtime.OrtModel,
    )
    if session.provider != provider:
        raise Unavailable(
            f"{provider} did not load, and ONNX Runtime fell back to {session.provider}"
        )
    yield Loaded(session.run)


@contextlib.contextmanager
def plain_engine(
    source: Source, plan: Plan, index: int, plugins: tuple[str, ...]
) -> Iterator[Loaded]:
    """The whole model as one engine, with the bundle's ranges and none of its rewrites."""
    started = time.perf_counter()
    ports = [*plan.signature.inputs, *plan.signature.outputs]
    if odd := [port for port in ports if parse_type(port.type).dtype not in ENGINE_TYPES]:
        raise Unavailable(f"the model does not build whole: {odd[0].name!r} is a {odd[0].type}")
    options = Options(tensorrt=plan.toolchain.flavour, plugin_libraries=plugins)
    model = tidy(source, options)
    with (
        tempfile.TemporaryDirectory(prefix="partitioner-") as folder,
        BuildPool(options, Path(folder)) as pool,
    ):
        kinds = {port.name: parse_type(port.type) for port in ports}
        inputs, outputs = (
            {value: kinds[value.name or ""] for value in side}
            for side in (model.graph.inputs, model.graph.outputs)
        )
        whole = extract(model, model.graph, inputs, outputs, WeightStore(pool.models).write)
        named = assemble_request(
            whole, BuilderConfig(tf32=plan.settings.tf32), plan.input_ranges, {}
        )
        outcome = pool.build(named.request)
        if outcome.reply.error:
            raise Unavailable(
                f"the model does not build whole: {named.restore(outcome.reply.error)}"
            )
        data, toolchain = (pool.folder / outcome.engine).read_bytes(), pool.toolchain
    built, lock = time.perf_counter() - started, threading.Lock()
    types = [port.dtype for port in plan.signature.outputs if port.dtype is not None]
    with (
        contextlib.closing(Loader(toolchain, open_device(index), plugins)) as loader,
        SingleEngine(loader, data, types) as engine,
    ):

        def run(feed: Feed) -> list[Any]:
            try:
                with lock:  # it has one context
                    return engine.run(list(feed.values()))
            except ShapeRefused as refusal:
                raise Unavailable(f"the engine refuses the feed: {refusal}") from None

        yield Loaded(run, built)
