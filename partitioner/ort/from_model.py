"""Opens a model on ONNX Runtime, and sees whether engines may take over from it."""

from __future__ import annotations

import contextlib
import stat
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import onnxruntime as ort

from partitioner.bundle.store import BundleStore, bundle_key, code_digest
from partitioner.engines.choice import choose
from partitioner.engines.onnx_runtime import CPU, CUDA
from partitioner.errors import DeviceError, FeedError, ModelError
from partitioner.kernels.device import gpu_identity, synchronize_gpu
from partitioner.model.identity import MODEL_CHANGED, ModelIdentity, hold_files, identify
from partitioner.options import Options
from partitioner.ort.background_build import BackgroundBuild
from partitioner.ort.beside import bundle_beside
from partitioner.ort.binding import IOBinding
from partitioner.ort.builder import BuildSpec
from partitioner.ort.forking import BEFORE_FORK, describe_gpu, has_lost_cuda, is_about_to_fork
from partitioner.ort.journal import Journal
from partitioner.ort.known_models import KnownModels
from partitioner.ort.reference import OpenReference, ReferenceSession
from partitioner.ort.router import Router
from partitioner.ort.session_options import config_entry
from partitioner.ort.settings import NVIDIA, OrtSettings
from partitioner.ort.stub import Interface
from partitioner.ort.values import on_cuda, to_host
from partitioner.ort.weights import replaces_weights
from partitioner.runtime.counts import CallCounts, FallbackReason, Status
from partitioner.shapes.range_syntax import check_shape_lists
from partitioner.system.locks import OncePerProcess
from partitioner.system.notes import Warner, log
from partitioner.system.paths import real_path
from partitioner.tensors.feeds import read_feed
from partitioner.tensors.signature import Port, Signature

_T = TypeVar("_T")
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


class _Prepared(NamedTuple):
    spec: BuildSpec
    signature: Signature
    journal: Journal | None
    beside: Path | None  # the user's bundle
    key: str  # in the store
    key_without_gpu: str  # under which a machine with no GPU stores its bundle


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
        self._prepared: _Prepared | None = None
        self._why_no_engines, machine = settings.objection, None
        self._fallback_reason: FallbackReason = "requested"
        if not settings.objection:
            try:
                gpu = describe_gpu(settings.device_id)
                machine = gpu_identity(gpu), choose(settings.options, gpu)
            except DeviceError as error:
                self._why_no_engines, self._fallback_reason = str(error), "no_gpu"
        self.gpu_providers = NVIDIA if machine else ()
        wants_bundle = machine or (settings.build and not settings.objection)
        self._reference = ReferenceSession(
            model, session_options, self._usable_providers(), open_reference
        )
        if wants_bundle:
            self._open_and_prepare(model, session_options, machine)
        else:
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

    def _open_and_prepare(self, model: Path | bytes, options: Any, machine: object) -> None:
        """Identify the model, and open ONNX Runtime on it unless a stub will do for now."""
        reference, start = self._reference, time.time_ns()
        known = KnownModels(model, self._settings.options, options)
        may_release = bool(machine) and _may_open_again(options, self._settings)
        identity = self._recognise(model, known) if may_release else None
        if is_new := identity is None:
            with ThreadPoolExecutor(1) as executor:
                identifying = executor.submit(identify, model)
                reference.open()
        try:
            identity = identity or identifying.result()
            _check_same_model(identity, options, start)
        except ModelError as error:
            self._why_no_engines, self._fallback_reason = str(error), "not_built"
            if not is_new:
                reference.open()
            return
        if is_new and not identity.is_seeded:
            with contextlib.suppress(UnicodeError):  # ONNX Runtime cannot give such metadata
                known.remember(identity, interface := Interface.of_session(reference.described))
                if may_release:
                    reference.use_stub(interface)
        try:
            self._prepared = self._prepare(model, identity, machine)
        except ModelError as error:
            self._why_no_engines, self._fallback_reason = str(error), "not_built"

    def _recognise(self, model: Path | bytes, known: KnownModels) -> ModelIdentity | None:
        """Return the identity of a known model, if a stub now stands in for its session."""
        try:
            with ThreadPoolExecutor(1) as executor:
                executor.submit(code_digest)  # which the store's keys will need
                identity = identify(model, quickly=True)
        except ModelError:
            return None
        found = known.find(identity)
        if found is None or identity.is_seeded or identity.has_denotations:
            return None
        if not self._reference.use_stub(found.interface):
            return None
        return replace(identity, digests=identity.digests._replace(sha256=found.sha256))

    def _prepare(self, model: Path | bytes, identity: ModelIdentity, machine: object) -> _Prepared:
        """Gather all that engines need, without starting CUDA."""
        settings, reference = self._settings, self._reference
        held = model if isinstance(model, bytes) else hold_files(model, identity, self)
        reference.hold(held, identity)
        settings.keep_ranges_of(identity.inputs.values())
        signature = _signature(identity, reference.described, settings.options)
        settings.keep_samples(partial(_suits, signature))
        options = replace(settings.options, lean=False)
        ports = {port.name: port for port in signature.block_inputs}
        check_shape_lists(options, ports, settings.spelling)
        learns_ranges = settings.learns_ranges(identity.inputs[name] for name in ports)
        journal = None
        if identity.is_seeded and machine:
            journal = Journal(reference.session(), reference.open_another)
        key, key_without_gpu = (
            bundle_key(identity.digest, options, place, ports) for place in (machine, None)
        )
        lender = _safe_lender(model, identity) if machine and settings.options.lean else None
        if lender is not None:
            key = bundle_key(identity.digest, options, machine, ports, lender)
        spec = BuildSpec(
            held,
            identity.digest,
            identity.size,
            ports,
            options,
            learns_ranges,
            settings.spelling,
            lender,
        )
        beside = bundle_beside(model, identity.digest, settings)
        return _Prepared(spec, signature, journal, beside, key, key_without_gpu)

    def _expects_engines(self) -> bool:
        """Whether engines serve this process, or will serve those that it forks."""
        if self._background_build is not None:
            return self._background_build.engines is not None
        if (prepared := self._prepared) is None:
            return False
        keys = prepared.key, prepared.key_without_gpu
        return bool(prepared.beside) or any(_is_stored(key, prepared.spec.options) for key in keys)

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


def _may_open_again(options: Any, settings: OrtSettings) -> bool:
    """Whether ONNX Runtime's session may be opened late, or twice. Some options write files."""
    if settings.forbids_cpu or settings.options.custom_op_libraries:
        return False
    if settings.cuda_graphs and CUDA in (settings.providers or ()):
        return False  # opening or freeing that provider would spoil a capture on another thread
    if not isinstance(options, ort.SessionOptions):
        return options is None
    writes_context = config_entry(options, "ep.context_enable") == "1"
    return not (options.enable_profiling or options.optimized_model_filepath or writes_context)


def _safe_lender(model: Path | bytes, identity: ModelIdentity) -> Path | None:
    """Return the model's path if a stored bundle may refer to its weights.

    It must be one file, which nobody may overwrite. If it is deleted, ONNX Runtime can still take
    the calls that need those weights, as long as no seeded draws tie them to the bundle.
    """
    if isinstance(model, bytes) or identity.locations or identity.is_seeded:
        return None
    with contextlib.suppress(OSError, UnicodeEncodeError):
        str(path := real_path(model)).encode()  # the plan must be able to hold it
        if not path.stat().st_mode & _WRITABLE:
            return path
    return None


def _is_stored(key: str, options: Options) -> bool:
    return not options.no_cache and bool(BundleStore(key, options).version())


def _check_same_model(identity: ModelIdentity, options: Any, opened_ns: int) -> None:
    """Raise `ModelError` unless ONNX Runtime runs the files that engines would be built from."""
    if opened_ns <= identity.changed_ns <= time.time_ns():
        raise ModelError(MODEL_CHANGED)
    if options is not None and options.has_providers():
        raise ModelError("the session options hold providers; name them with `providers` instead")
    if replaces_weights(options, identity.weights, has_external=bool(identity.locations)):
        raise ModelError("the session options replace initializers; save those in the model")


def _signature(identity: ModelIdentity, reference: Any, options: Options) -> Signature:
    """Return the inputs as ONNX Runtime has them, since its options may fix some dimensions."""

    def as_loaded(loaded: Any) -> Port:
        port = identity.inputs[loaded.name]
        return msgspec.structs.replace(port, shape=loaded.shape) if port.shape else port

    overridable = list(map(as_loaded, reference.get_overridable_initializers()))
    fed = _fed_initializers(options, overridable)
    frozen = [port.name for port in overridable if port.name not in fed]
    return Signature(list(map(as_loaded, reference.get_inputs())), [], frozen, overridable)


def _suits(signature: Signature, sample: Any) -> bool:
    try:
        read_feed(sample, signature)
    except FeedError:
        return False
    return True


def _fed_initializers(options: Options, overridable: list[Port]) -> set[str]:
    if not options.fed_initializers:
        return set()
    from partitioner.model.overridable import select_fed_initializers  # slow to import

    return select_fed_initializers(options.fed_initializers, overridable)[0]
