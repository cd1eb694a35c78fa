"""Serves a model that ONNX Runtime may not run: calls wait for the engines that they need.

That is a model with a plugin that only TensorRT has, or one whose session forbids the CPU.
"""

from __future__ import annotations

import dataclasses
import tempfile
import threading
from pathlib import Path
from typing import Any

import onnx

from partitioner.api import build_with
from partitioner.building.pool import BuildPool
from partitioner.bundle.reader import Bundle
from partitioner.bundle.store import BundleStore, bundle_key
from partitioner.engines.choice import choose
from partitioner.errors import OptionError
from partitioner.graph.model import Model
from partitioner.kernels.device import gpu_identity
from partitioner.model.identity import identify
from partitioner.model.load import Source
from partitioner.model.normalise import normalise
from partitioner.ort.beside import bundle_beside
from partitioner.ort.binding import IOBinding
from partitioner.ort.forking import describe_gpu
from partitioner.ort.from_bundle import FromBundle
from partitioner.ort.headroom import feasible, with_headroom
from partitioner.ort.settings import NVIDIA, OrtSettings
from partitioner.ort.stub import stub_session
from partitioner.ort.traffic import shapes_of, within
from partitioner.ort.values import to_host, unwrapped
from partitioner.runtime.counts import Status
from partitioner.shapes.range_errors import spelt_as
from partitioner.tensors.ranges import Range


class EnginesOnly:
    """Builds in the caller's thread, as ONNX Runtime's TensorRT provider does."""

    gpu_providers = NVIDIA

    def __init__(self, model: Path | bytes, session_options: Any, settings: OrtSettings) -> None:
        """Open the model. Its first build waits for a call, if only calls can give the ranges."""
        gpu = describe_gpu(settings.device_id)
        self._source: Source = (
            onnx.ModelProto.FromString(model) if isinstance(model, bytes) else model
        )
        self._session_options, self._settings = session_options, settings
        self._options = options = dataclasses.replace(
            settings.options, strategy="fewest", lean=False
        )
        normalised = self._normalise()
        self.has_plugins = bool(normalised.plugins)
        signature = normalised.callers_signature
        self.reference = stub_session(signature, normalised.metadata, session_options)
        self._ports = {port.name: port for port in signature.inputs}
        self._learns_ranges = settings.learns_ranges(self._ports.values())
        machine = gpu_identity(gpu), choose(options, gpu), "engines only"
        digest = identify(model).digest
        self._store = BundleStore(bundle_key(digest, options, machine), options)
        self._beside = bundle_beside(model, digest, settings)
        self._lock, self._builds = threading.Lock(), 0
        self._server: FromBundle | None = None
        self._ranges: dict[str, Range] = {}

    def start(self) -> None:
        if self._beside is not None:
            self._server = FromBundle(
                self._beside, self._session_options, self._settings, self.reference
            )
            self._learns_ranges = False
        elif self._store.version() or not self._learns_ranges:
            self._server_for({})

    def run(self, output_names: Any, input_feed: Any, run_options: Any) -> list[Any]:
        return self._server_for(input_feed).run(output_names, input_feed, run_options)

    def run_bound(self, binding: Any, run_options: Any) -> None:
        feed = binding._inputs if isinstance(binding, IOBinding) else {}
        self._server_for(feed).run_bound(binding, run_options)

    def status(self) -> Status:
        if self._server is None:
            return Status("engines", "the first call will build them", "idle")
        return dataclasses.replace(self._server.status(), build="idle", builds=self._builds)

    def wait(self, timeout: float | None) -> bool:
        return self._server is not None

    def _normalise(self) -> Model:
        with (
            tempfile.TemporaryDirectory() as folder,
            BuildPool(self._options, Path(folder)) as pool,
        ):
            return normalise(self._source, self._options, pool.ort.open, fold=False, ask=pool.probe)

    def _server_for(self, feed: dict[str, Any]) -> FromBundle:
        """Return a server whose ranges hold the feed, from the store or from a new build."""
        shapes = shapes_of(feed) if self._learns_ranges else {}
        if (server := self._server) and (within(shapes, self._ranges) or not self._is_valid(feed)):
            return server
        self._store.leave_if_read_only()
        with self._lock, self._store.locked() as scratch:
            stored = Bundle(self._store.bundle).plan.input_ranges if self._store.version() else None
            if stored is None or not within(shapes, stored):
                self._build(scratch / "bundle", feed, stored or {})
            self._store.mark_used()
            server = FromBundle(
                self._store.bundle, self._session_options, self._settings, self.reference
            )
            self._server, self._ranges = server, server.ranges
        return server

    def _is_valid(self, feed: dict[str, Any]) -> bool:
        shapes = shapes_of(feed)
        return all(n in shapes and not port.misfit(shapes[n]) for n, port in self._ports.items())

    def _build(self, output: Path, feed: dict[str, Any], earlier: dict[str, Range]) -> None:
        options = self._options
        if self._settings.build is False:
            raise OptionError(
                "only engines may run this model, none that is stored serves it, and builds are "
                "off; allow them, or open a bundle"
            )
        if self._learns_ranges:
            sample = unwrapped({name: to_host(value) for name, value in feed.items()})
            if not self._is_valid(feed):
                self.reference.run(None, sample)  # raises ONNX Runtime's error
            seen = {name: Range(*[list(shape)] * 3) for name, shape in shapes_of(feed).items()}
            ranges = feasible(
                self._source, options, with_headroom(self._ports, seen, earlier), seen
            )
            options = dataclasses.replace(
                options, shapes=ranges, samples=(*options.samples, sample)
            )
        with spelt_as(self._settings.spelling, self._options):
            build_with(self._source, output, options)
        self._store.keep(output)
        self._builds += 1
