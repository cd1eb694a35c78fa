"""Serves a bundle through ONNX Runtime's interface."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnxruntime as ort

from partitioner.bundle.format import Plan, all_blocks
from partitioner.bundle.reader import Bundle
from partitioner.engines.onnx_runtime import CUDA, OrtError
from partitioner.errors import DeviceError, FeedError, OptionError
from partitioner.ort.adapted_session import AdaptedSession
from partitioner.ort.binding import IOBinding
from partitioner.ort.forking import BEFORE_FORK, describe_gpu, has_lost_cuda, is_about_to_fork
from partitioner.ort.remote_session import open_in_helper
from partitioner.ort.session_options import aborts_run, holds_adapter
from partitioner.ort.settings import NVIDIA, OrtSettings
from partitioner.ort.stub import stub_session
from partitioner.ort.values import is_tensor, to_host, unwrapped
from partitioner.ort.weights import replaces_weights
from partitioner.runtime.counts import CallCounts, Status
from partitioner.schema.reasons import Reason
from partitioner.system.locks import OncePerProcess
from partitioner.system.protos import parse_model, weight_names


class FromBundle:
    """Runs a drop-in session's calls on a bundle.

    `reference` is a session on a stub model, which gives ONNX Runtime's metadata and errors.
    """

    gpu_providers: tuple[str, ...]

    def __init__(
        self, bundle: Path, session_options: Any, settings: OrtSettings, stub: Any = None
    ) -> None:
        has_options = isinstance(session_options, ort.SessionOptions)
        if has_options and _alters_weights(bundle, session_options):
            raise OptionError(
                "the session options replace initializers, and a bundle has its weights built in; "
                "open the model instead"
            )
        self._bundle, self._settings, self._counts = bundle, settings, CallCounts()
        wants_cuda = not settings.objection and CUDA in (settings.providers or ())
        device = "cuda" if settings.forbids_cpu else "cpu" if settings.objection else "auto"
        self._keywords: dict[str, Any] = {"device": device, "fallback_on_cuda": wants_cuda}
        self._opening = OncePerProcess()
        if is_about_to_fork():
            plan = Bundle(bundle, check_engines=False, check_weights=False).plan
            self.gpu_providers = NVIDIA if device != "cpu" and _has_gpu(settings.device_id) else ()
        else:
            self._opening.run(self._open)
            plan = self._session.plan
            without_engines = (CUDA,) if self._session.device == "cuda" else ()
            self.gpu_providers = without_engines if self._session.status().reason else NVIDIA
        if settings.forbids_cpu:
            _refuse_cpu_nodes(plan)
        self.ranges, signature, metadata = plan.input_ranges, plan.signature, plan.metadata
        self.reference = stub or stub_session(signature, metadata, session_options)

    def run(self, output_names: Any, input_feed: Any, run_options: Any) -> list[Any]:
        self._opening.run(self._open)
        is_usual = isinstance(input_feed, dict) and isinstance(output_names, list | tuple | None)
        if not is_usual or _aborts(run_options):
            self.reference.run(output_names, input_feed, run_options)
        with self._as_onnx_runtime(output_names, input_feed, run_options):
            feed = unwrapped(input_feed)
            if not all(isinstance(v, _FEED_TYPES) or is_tensor(v) for v in feed.values()):
                self.reference.run(output_names, input_feed, run_options)
            return self._session.run_feed(output_names, feed)

    def run_bound(self, binding: Any, run_options: Any) -> None:
        self._opening.run(self._open)
        if not isinstance(binding, IOBinding) or not binding._is_for(self.reference):
            raise ValueError("IOBinding must be used with the session that created it.")
        if _aborts(run_options):
            binding._run_on_onnx_runtime(self.reference, run_options)
        try:
            with self._as_onnx_runtime(list(binding._outputs), binding._inputs, run_options):
                binding._run_on_engines(self._session, run_options)
        except Exception as error:  # as ONNX Runtime does for a binding, whatever the cause
            raise RuntimeError(f"Error in execution: {error}") from error

    def status(self) -> Status:
        if is_about_to_fork() and not self._opening.is_done:
            return Status("onnxruntime", BEFORE_FORK, bundle=self._bundle, ranges=dict(self.ranges))
        self._opening.run(self._open)
        status, counts = self._session.status(), self._counts.fields()
        return dataclasses.replace(
            status, reason=self._settings.objection or status.reason, **counts
        )

    def wait(self, timeout: float | None) -> bool:
        self._opening.run(self._open)
        return self.status().running == "engines"

    def _open(self) -> None:
        """Open the bundle in this process. A forked one cannot use its parent's engines."""
        self._counts, opener = CallCounts(), cast(Any, AdaptedSession)
        if self._keywords["device"] != "cpu" and has_lost_cuda(self._settings.device_id):
            opener = partial(open_in_helper, AdaptedSession)
        self._session: AdaptedSession = opener(self._bundle, self._settings, **self._keywords)

    @contextlib.contextmanager
    def _as_onnx_runtime(self, output_names: Any, feed: Any, run_options: Any) -> Iterator[None]:
        """Count a call, and turn our errors about it into those that ONNX Runtime would raise."""
        if run_options is not None and holds_adapter(run_options):
            raise OptionError("a bundle cannot take the adapter in the run options; open the model")
        try:
            yield
        except FeedError as error:
            if isinstance(cause := error.__cause__, OrtError) and cause.__cause__ is not None:
                raise cause.__cause__ from None
            self.reference.run(output_names, {n: to_host(value) for n, value in feed.items()})
            raise
        self._counts.add(self._session.outcome().fallbacks)


_FEED_TYPES = (np.ndarray, list, dict, type(None))


def _alters_weights(path: Path, options: Any) -> bool:
    """Whether the session options replace any weight of the bundle at `path`."""
    bundle = Bundle(path, check_engines=False, check_weights=False)
    if (names := bundle.plan.weight_names) is None:
        # The blocks lack the weights that were folded. Only our own options can tell of those.
        blocks = [*all_blocks(bundle.plan.blocks), bundle.plan.original_block]
        models = (parse_model(bundle.model(block)) for block in blocks if block.model)
        names = [name for model in models for name in weight_names(model)]
        names += [port.name for port in bundle.plan.signature.overridable]
    is_known = getattr(options, "_has_initializers", False)
    return is_known or replaces_weights(options, set(names) or {"w"}, has_external=True)


def _has_gpu(index: int) -> bool:
    try:
        describe_gpu(index)
    except DeviceError:
        return False
    return True


def _aborts(run_options: Any) -> bool:
    return run_options is not None and aborts_run(run_options)


def _refuse_cpu_nodes(plan: Plan) -> None:
    if causes := [node for node in plan.fallbacks if node.reason != Reason.CONSTANT]:
        raise OptionError(
            f"session.disable_cpu_ep_fallback is set, and node {causes[0].node!r} must run on the "
            f"CPU: {causes[0].detail}; change the model, or allow the CPU"
        )
