"""Opens a model on ONNX Runtime, and sees whether engines may take over from it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from partitioner.bundle.store import BundleStore
from partitioner.engines.choice import choose
from partitioner.engines.onnx_runtime import CPU, CUDA
from partitioner.errors import DeviceError, ModelError
from partitioner.kernels.device import gpu_identity, synchronize_gpu
from partitioner.ort.background_build import BackgroundBuild
from partitioner.ort.binding import IOBinding
from partitioner.ort.forking import BEFORE_FORK, describe_gpu, has_lost_cuda, is_about_to_fork
from partitioner.ort.preparation import Prepared, open_and_identify, prepare
from partitioner.ort.reference import OpenReference, ReferenceSession
from partitioner.ort.router import Router
from partitioner.ort.settings import NVIDIA, OrtSettings
from partitioner.ort.values import on_cuda, to_host
from partitioner.runtime.counts import CallCounts, FallbackReason, Status
from partitioner.system.locks import OncePerProcess
from partitioner.system.notes import Warner, log

_T = TypeVar("_T")


class FromModel:
    """Runs a drop-in session's calls on a model: on ONNX Runtime, then on engines.

    Each process starts its engines and its counts anew: a forked one at its first call.
    """

    def __init__(
        self,
        model: Path | bytes,
        session_options: Any,
        settings: OrtSettings,
        open_reference: OpenReference,
    ) -> None:
        self._settings, self._warner, self._counts = settings, Warner(), CallCounts()
        self._background_build: BackgroundBuild | None = None
        self._router: Router | None = None
        self._prepared: Prepared | None = None
        self._why_no_engines, machine = settings.objection, None
        self._fallback_reason: FallbackReason = "requested"
        if not settings.objection:
            try:
                gpu = describe_gpu(settings.device_id)
                machine = gpu_identity(gpu), choose(settings.options, gpu)
            except DeviceError as error:
                self._why_no_engines, self._fallback_reason = str(error), "no_gpu"
        self.gpu_providers = NVIDIA if machine else ()
        self._reference = ReferenceSession(
            model, session_options, self._usable_providers(), open_reference
        )
        if machine or (settings.build and not settings.objection):
            try:
                identity = open_and_identify(
                    self._reference, model, session_options, settings, has_gpu=bool(machine)
                )
                self._prepared = prepare(self._reference, model, identity, settings, machine)
            except ModelError as error:
                self._why_no_engines, self._fallback_reason = str(error), "not_built"
        if self._prepared is None and not self._reference.is_open:
            self._reference.open()
        self._start = OncePerProcess()
        if not is_about_to_fork():
            self._start.run(self._start_engines)
        if not self._expects_engines():
            self._reference.session()  # so that its errors and its time fall here, not on a call
        if self._why_no_engines:
            report = log.info if settings.objection else self._warner.warn  # the caller's choice
            report(f"calls stay on ONNX Runtime: {self._why_no_engines}")

    @property
    def reference(self) -> Any:
        """ONNX Runtime's session, or a stub that describes the model as that would."""
        return self._reference.described

    def attribute(self, name: str) -> Any:
        return self._reference.attribute(name)

    def set_fallback(self, *, enabled: bool) -> None:
        self._reference.set_fallback(enabled=enabled)

    def run(self, output_names: Any, input_feed: Any, run_options: Any) -> list[Any]:
        self._start.run(self._start_engines)
        on_reference = partial(self._run_on_reference, output_names, input_feed, run_options)
        if self._router is None:
            return self._without_engines(on_reference)
        return self._router.run(output_names, input_feed, run_options, on_reference)

    def run_bound(self, binding: Any, run_options: Any) -> None:
        self._start.run(self._start_engines)
        is_ours = isinstance(binding, IOBinding) and binding._is_for(self.reference)

        def on_reference() -> None:
            if is_ours:
                self._reference.bindings.add(binding)
                binding._run_on_onnx_runtime(self._reference.session(), run_options)
            else:
                self._reference.session().run_with_iobinding(binding, run_options)

        if self._router is None:
            self._without_engines(on_reference)
        elif is_ours:
            self._router.run_bound(binding, run_options, on_reference)
        else:
            self._router.run_on_reference(on_reference)
            self._warner.warn("engines take only a binding that io_binding() has made")

    def status(self) -> Status:
        if not is_about_to_fork():
            self._start.run(self._start_engines)
        if self._background_build is not None:
            return self._background_build.status(self._counts)
        why = self._why_no_engines or BEFORE_FORK
        return Status("onnxruntime", why, **self._counts.fields())

    def wait(self, timeout: float | None) -> bool:
        """Wait until no build is due, and return whether engines now take the calls."""
        self._start.run(self._start_engines)
        if (build := self._background_build) is None or self._router is None:
            return False
        is_done = build.wait(timeout)
        self._router.issue_warnings()
        return is_done and build.engines is not None and build.state != "failed"

    def _usable_providers(self) -> list[tuple[str, dict[str, str]]] | None:
        """Return ONNX Runtime's providers, less CUDA's where that must not or cannot start."""
        providers = self._settings.for_onnx_runtime
        if providers is None or self._settings.is_compiled or CUDA not in dict(providers):
            return providers
        if is_about_to_fork() or has_lost_cuda(self._settings.device_id):
            return [provider for provider in providers if provider[0] != CUDA] or [(CPU, {})]
        return providers

    def _without_engines(self, call: Callable[[], _T]) -> _T:
        result = call()
        self._counts.add_whole(self._fallback_reason)
        return result

    def _run_on_reference(self, output_names: Any, feed: Any, run_options: Any) -> list[Any]:
        """Run on ONNX Runtime. Without its CUDA provider, GPU tensors are copied to the host."""
        session = self._reference.session()
        if isinstance(feed, dict) and CUDA not in session.get_providers():
            if self._settings.stream is not None and any(map(on_cuda, feed.values())):
                synchronize_gpu(self._settings.device_id)
            feed = {name: to_host(value) for name, value in feed.items()}
        results: list[Any] = session.run(output_names, feed, run_options)
        return results

    def _expects_engines(self) -> bool:
        """Whether engines serve this process, or will serve those that it forks."""
        if self._background_build is not None:
            return self._background_build.engines is not None
        return self._prepared is not None and self._prepared.has_bundle

    def _start_engines(self) -> None:
        """Load any engines that exist. If no call is needed to know the shapes, start building."""
        self._counts = CallCounts()
        if self._prepared is None:
            return
        spec, signature, journal, beside, key, key_without_gpu = self._prepared
        reference = self._reference
        if journal is None and (providers := self._usable_providers()) != reference.providers:
            reference.change_providers(providers)
        store, no_gpu = BundleStore(key, spec.options), self._why_no_engines
        build = BackgroundBuild(spec, self._settings, store, reference, no_gpu, journal)
        weakref.finalize(self, build.stop)
        is_open = (beside is not None and build.open_given(beside)) or build.open_stored()
        if not is_open and key != key_without_gpu and not spec.options.no_cache:
            is_open = build.open_built_without_gpu(BundleStore(key_without_gpu, spec.options))
        if not is_open and not spec.learns_ranges:
            build.request()
        self._background_build, self._router = build, Router(build, signature, self._counts)
        self._start.mark_done()  # a warning may be an error
        self._router.issue_warnings()
