"""Sends each call to the engines if they take it, and else to ONNX Runtime.

So every error about a call is ONNX Runtime's own, and no failure of ours loses one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from partitioner.errors import DeviceError, FeedError, GuardError, InternalError, PartitionerError
from partitioner.kernels.device import TransientFailure
from partitioner.ort.background_build import BackgroundBuild
from partitioner.ort.binding import IOBinding
from partitioner.ort.engine_set import EngineSet
from partitioner.ort.reference import ModelLost
from partitioner.ort.session_options import aborts_run, holds_adapter
from partitioner.ort.traffic import Shapes, shapes_of, within
from partitioner.ort.values import is_plain, is_tensor, unwrapped
from partitioner.runtime.counts import CallCounts
from partitioner.system.notes import Warner
from partitioner.tensors.signature import Feed, FeedChecker, Signature

_T = TypeVar("_T")


class _NotForEngines(Exception):
    """A call that engines cannot take. Its message completes "..., since" in a warning."""


class Router:
    """Chooses the server of each call, and tells the background build of the shapes."""

    def __init__(self, build: BackgroundBuild, signature: Signature, counts: CallCounts) -> None:
        self._background_build, self._journal, self._warner = build, build.journal, Warner()
        self._checker, self._constants = FeedChecker(signature), set(signature.frozen)
        self._takes_adapters = bool(signature.overridable)
        self._counts = counts

    def run(
        self, names: Any, input_feed: Any, run_options: Any, on_reference: Callable[[], list[Any]]
    ) -> list[Any]:
        try:
            if not (isinstance(input_feed, dict) and isinstance(names, list | tuple | None)):
                raise _NotForEngines("its arguments are not a list and a dict")
            feed = self._checked_feed(input_feed, run_options)
        except _NotForEngines as why:
            return self._bypass_engines(str(why), on_reference)
        return self._route(feed, lambda engines: engines.run_feed(names, feed), on_reference)

    def run_bound(
        self, binding: IOBinding, run_options: Any, on_reference: Callable[[], None]
    ) -> None:
        try:
            if not binding._holds_only_numbers:
                raise _NotForEngines("it binds an output that is not a tensor of numbers")
            feed = self._checked_feed(binding._inputs, run_options)
        except _NotForEngines as why:
            self._bypass_engines(str(why), on_reference)
        else:
            self._route(feed, partial(self._run_binding_on, binding, run_options), on_reference)

    def run_on_reference(self, call: Callable[[], _T]) -> _T:
        """Make a call that engines cannot take. If draws are seeded, this retires the engines."""
        if (journal := self._journal) is None:
            result = call()
        else:
            result = journal.run_exclusive(partial(journal.run, journal.reference, None, call))
            if (engines := self._background_build.engines) is not None:
                why = "they cannot go on from its seeded random draws"
                self._background_build.retire(engines, why)
        self._counts.add_whole("unsupported_call")
        return result

    def issue_warnings(self) -> None:
        """Issue the build's warnings on the caller's thread, where its filters apply."""
        with contextlib.suppress(IndexError):
            while True:
                self._warner.warn(self._background_build.pending_warnings.popleft())

    def _checked_feed(self, feed: dict[str, Any], run_options: Any) -> Feed:
        """Return the checked feed, or raise `_NotForEngines`.

        Values are screened first, since engines would accept more types than ONNX Runtime does.
        """
        if run_options is not None:
            if aborts_run(run_options):
                raise _NotForEngines("its run options end it")
            if self._takes_adapters and holds_adapter(run_options):
                raise _NotForEngines("its run options hold an adapter")
        if self._constants and (fed := self._constants.intersection(feed)):
            raise _NotForEngines(
                f"it feeds the initializer {min(fed)!r}; to let the engines take that, name it in "
                "build_options={'fed_initializers': [...]}"
            )
        if not all(type(value) is np.ndarray for value in feed.values()):
            for name, value in feed.items():
                if not (isinstance(value, np.ndarray | list | dict | None) or is_tensor(value)):
                    raise _NotForEngines(f"input {name!r} is a {type(value).__name__}")
                if is_tensor(value) and not is_plain(value):
                    raise _NotForEngines(f"input {name!r} is a {value.data_type()}")
            feed = unwrapped(feed)
        try:
            return self._checker.check_feed(feed)
        except FeedError as error:
            raise _NotForEngines(error) from None

    def _bypass_engines(self, why: str, on_reference: Callable[[], _T]) -> _T:
        result = self.run_on_reference(on_reference)
        self._warner.warn("call", f"a call runs on ONNX Runtime, since {why}")
        return result

    def _route(
        self, feed: Feed, on_engines: Callable[[EngineSet], _T], on_reference: Callable[[], _T]
    ) -> _T:
        """Serve a call, through the journal if the model has seeded random draws."""
        if (journal := self._journal) is None:
            return self._serve(feed, on_engines, on_reference)

        def logged_engines(engines: EngineSet) -> _T:
            return journal.run(engines, feed, partial(on_engines, engines))

        logged_reference = partial(journal.run, journal.reference, feed, on_reference)
        return journal.run_exclusive(partial(self._serve, feed, logged_engines, logged_reference))

    def _takes(self, engines: EngineSet, shapes: Shapes) -> bool:
        """Whether the engines take a call.

        To keep seeded draws in one place, they take any shapes, and run their fallback models.
        """
        return engines.holds(shapes) if self._journal is None else self._journal.can_serve(engines)

    def _serve(
        self, feed: Feed, on_engines: Callable[[EngineSet], _T], on_reference: Callable[[], _T]
    ) -> _T:
        """Run a call on the engines if they take it and succeed, and else on ONNX Runtime."""
        build, shapes = self._background_build, shapes_of(feed)
        if build.pending_warnings:
            self.issue_warnings()
        while (engines := build.engines) is not None and self._takes(engines, shapes):
            try:
                result = on_engines(engines)
            except (PartitionerError, InternalError) as error:
                if engines is not build.engines:  # they have just been replaced
                    continue
                fatal = isinstance(error, DeviceError) and not isinstance(error, TransientFailure)
                message = str(error)
            else:
                self._counts.add((outcome := engines.outcome()).fallbacks)
                if self._journal is None or engines.holds(shapes):
                    self._after_engines(shapes, feed, outcome.out_of_range)
                else:
                    self._after_reference(shapes, feed)
                return result
            try:
                result = on_reference()  # any other error shows that the call was at fault
            except ModelLost:
                self._after_failure(engines, message, fatal=fatal)
                raise
            self._counts.add_whole("engine_failed")
            self._after_failure(engines, message, fatal=fatal)
            return result
        reason = build.fallback_reason
        try:
            result = on_reference()
        except ModelLost:
            if engines is None:
                raise
            result = on_engines(engines)  # the bundle's fallback models take any shapes
        self._counts.add_whole(reason)
        self._after_reference(shapes, feed)
        return result

    def _run_binding_on(self, binding: IOBinding, run_options: Any, engines: EngineSet) -> None:
        """Run a binding on the engines. A call that cannot be repeated raises `RuntimeError`."""
        try:
            binding._run_on_engines(engines, run_options)
        except GuardError as error:  # ONNX Runtime would start from inputs that are overwritten
            raise RuntimeError(str(error)) from error
        except DeviceError as error:
            if binding._is_repeatable:
                raise
            self._after_failure(engines, str(error), fatal=not isinstance(error, TransientFailure))
            raise RuntimeError(
                "the engines failed in a call that updates an input in place, which may be half "
                f"written: {error}; set that input again"
            ) from error

    def _after_failure(self, engines: EngineSet, message: str, *, fatal: bool) -> None:
        if fatal:
            self._background_build.retire(engines, f"the engines have failed: {message}")
            self.issue_warnings()
        else:
            self._warner.warn("failure", f"the engines failed in one call: {message}")

    def _after_engines(self, shapes: Shapes, feed: Feed, runtime_fallback: str) -> None:
        """Record a call that the engines took. If a block fell back, rebuild or warn."""
        build = self._background_build
        if not runtime_fallback:
            build.traffic.note_hit(shapes)
        elif build.can_rebuild_after_fallback:
            build.traffic.note_miss(shapes, feed, runtime_fallback=True)
            build.request()
        else:
            message = f"part of a call runs on ONNX Runtime: {runtime_fallback}"
            self._warner.warn("runtime fallback", message)

    def _after_reference(self, shapes: Shapes, feed: Feed) -> None:
        """Request a build for shapes outside the ranges, or warn that none can cover them."""
        build, plan = self._background_build, self._background_build.plan
        profiles = [] if plan is None else plan.profiles or [plan.input_ranges]
        if build.state == "failed" or any(within(shapes, ranges) for ranges in profiles):
            return
        if plan is not None and not build.learns_ranges:
            name = next(n for n, r in profiles[0].items() if n in shapes and not r.holds(shapes[n]))
            remedy = f"build {build.given} with wider ones" if build.given else "widen those"
            why = (
                f"{name!r} at {list(shapes[name])} is outside the ranges that were given; {remedy}"
            )
        elif not build.can_build:
            why = f"no engine has been built for its shapes, and {build.reason}"
        elif build.traffic.note_miss(shapes, feed):
            build.request()
            return
        else:
            why = "an input has another rank than in the first call"
        self._warner.warn("range", f"a call runs on ONNX Runtime, since {why}")
