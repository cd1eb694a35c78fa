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

from partitioner.build.service import Service
from partitioner.bundle.format import Plan
from partitioner.bundle.reader import MODELS
from partitioner.engines import cpu, flavour
from partitioner.engines.form import engine_form
from partitioner.engines.runner import Loader, ShapeRefused
from partitioner.engines.single import SingleEngine
from partitioner.errors import PartitionerError
from partitioner.kernels.device import open_device
from partitioner.model.extract import extract
from partitioner.model.kinds import parse_type
from partitioner.model.load import Source, load
from partitioner.model.normalise import tidy
from partitioner.model.reference import reference_model
from partitioner.model.signature import Feed
from partitioner.model.vocabulary import TYPES
from partitioner.model.weights import WeightStore
from partitioner.planning.options import Options


class Unavailable(PartitionerError):
    """This contender cannot run here."""


@dataclass(frozen=True)
class Loaded:
    run: Callable[[Feed], list[Any]]
    build_seconds: float = 0  # spent while loading, on work that a deployment would do beforehand


@contextlib.contextmanager
def onnx_runtime(
    model: Source, provider: str, index: int, custom_ops: tuple[str, ...], half: bool
) -> Iterator[Loaded]:
    if provider not in cpu.available_providers():
        raise Unavailable(f"this ONNX Runtime has no {provider}")
    options: dict[str, Any] = {"device_id": index}
    if provider == cpu.TENSORRT:
        options["trt_fp16_enable"] = half
        with contextlib.suppress(PartitionerError):
            flavour.load(
                "classic"
            )  # loads the libraries that pip installed, for the provider to find
    providers = (cpu.CPU,) if provider == cpu.CPU else ((provider, options), cpu.CPU)
    # Left spinning between calls, its threads would slow down whichever contender runs next.
    session = reference_model(model, cpu.Settings(custom_ops, providers, shares_cores=True))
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
    if odd := [port for port in ports if parse_type(port.type).dtype not in TYPES]:
        raise Unavailable(f"the model does not build whole: {odd[0].name!r} is a {odd[0].type}")
    model = tidy(load(source))
    options = Options(tensorrt=plan.toolchain.flavour, plugin_libraries=plugins)
    with (
        tempfile.TemporaryDirectory(prefix="partitioner-") as folder,
        Service(options, Path(folder)) as service,
    ):
        kinds = {port.name: parse_type(port.type) for port in ports}
        inputs, outputs = (
            {value: kinds[value.name or ""] for value in side}
            for side in (model.graph.inputs, model.graph.outputs)
        )
        whole = extract(
            model, model.graph, inputs, outputs, WeightStore(service.folder / MODELS).write
        )
        form = engine_form(whole, plan.input_ranges, {}, tf32=plan.settings.tf32)
        outcome = service.build(form.request)
        if outcome.reply.error:
            raise Unavailable(
                f"the model does not build whole: {form.restore(outcome.reply.error)}"
            )
        data, toolchain = (service.folder / outcome.engine).read_bytes(), service.toolchain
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
