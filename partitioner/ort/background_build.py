"""Builds engines for the shapes of a session's calls, on a thread that ends when no work is due.

A call reads `engines` once, and uses what it got. Engines that are replaced are closed only when
their calls have ended, and a call that comes too late for them is repeated by its caller.
"""

from __future__ import annotations

import contextlib
import queue
import tempfile
import threading
import time
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path

from partitioner.bundle.cache import FOLDER_VARIABLE, LIMIT_VARIABLE
from partitioner.bundle.format import Plan
from partitioner.bundle.store import BundleStore
from partitioner.errors import BundleError, DeviceError, PartitionerError
from partitioner.kernels.device import TransientFailure, ignore_other_captures
from partitioner.ort.builder import BuilderJob, BuildSpec, VerifyJob
from partitioner.ort.engine_loader import Cancelled, EngineLoader
from partitioner.ort.engine_set import EngineSet
from partitioner.ort.journal import CLOSED, Journal
from partitioner.ort.lifetime import note_finished, note_unfinished, watch
from partitioner.ort.reference import ReferenceSession
from partitioner.ort.settings import OrtSettings
from partitioner.ort.slots import builder_slot
from partitioner.ort.switch_check import Unverified
from partitioner.ort.traffic import Traffic
from partitioner.runtime.counts import BuildState, CallCounts, FallbackReason, Status
from partitioner.system.notes import log
from partitioner.tensors.ranges import Range

MOST_BUILDS = 8  # in a session
FIRST_PAUSE = 0.1  # seconds; more calls are seen in it, and while the builder starts
LEAST_PAUSE = 30.0  # between builds, and never less than the last one took


class BackgroundBuild:
    """Builds, checks and swaps in the engines of one session.

    `reference` is released at each switch. `no_gpu` says why no engine can run, if none can.
    """

    def __init__(
        self,
        spec: BuildSpec,
        settings: OrtSettings,
        store: BundleStore,
        reference: ReferenceSession,
        no_gpu: str,
        journal: Journal | None = None,
    ) -> None:
        self.journal = journal  # of a model with a seeded random operator
        self._spec, self._store = spec, store
        self.learns_ranges = spec.learns_ranges
        self._reference, self._no_gpu = reference, no_gpu
        self.traffic = Traffic()
        self.engines: EngineSet | None = None
        self.plan: Plan | None = None  # of the latest bundle, whether or not it runs
        self.state: BuildState = "off" if settings.build is False else "idle"
        self.reason = "building is forbidden" if settings.build is False else ""
        self.builds = 0
        self.pending_warnings: deque[str] = deque()  # issued on the caller's thread
        self._loader = EngineLoader(
            spec, settings, reference, journal, self.traffic, has_gpu=not no_gpu
        )
        self._version = b""  # of the stored bundle that has been tried
        self._lock = threading.Lock()
        self._done: threading.Event | None = None  # of the thread, while it has work
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe in a finaliser
        self._waiters: list[object] = []
        self._not_before = 0.0
        self._bundle: Path | None = None  # of `plan`
        self.given: Path | None = None  # the bundle beside the model, if that is in use
        self._has_retired = False
        watch(self)

    @property
    def can_build(self) -> bool:
        return self.state not in ("off", "failed")

    @property
    def can_rebuild_after_fallback(self) -> bool:
        return self.can_build and not self._loader.sample_fell_back

    def status(self, counts: CallCounts) -> Status:
        engines, plan, state = self.engines, self.plan, self.state
        details = state, self.builds, self._bundle, dict(self._ranges)
        if engines is not None:
            return Status("engines", self.reason, *details, **counts.fields())
        pending = "no call has shown the shapes" if state == "idle" else "the engines are not built"
        why = self._no_gpu or (self._why_no_engine if plan else self.reason or f"{pending} yet")
        reason = self.reason if state == "failed" else why
        return Status("onnxruntime", reason, *details, **counts.fields())

    @property
    def fallback_reason(self) -> FallbackReason:
        """Why a call that engines could take runs on ONNX Runtime."""
        if self._no_gpu:
            return "no_gpu"
        if self.engines is not None:
            return "out_of_range"
        if self._has_retired:
            return "engine_failed"
        return "not_built" if self.plan is None else "no_engine"

    def open_given(self, bundle: Path) -> bool:
        """Use the user's bundle, and build nothing. Return False, and warn, if it does not load."""
        try:
            plan, engines = self._loader.load(bundle)
            if plan.source != self._spec.digest:
                raise BundleError("it has just been replaced")
        except PartitionerError as error:
            self.pending_warnings.append(f"{bundle} is not used: {error}")
            return False
        self.state, self.reason, self.learns_ranges = "off", f"it uses {bundle}", False
        self.given = bundle
        self._adopt(bundle, plan, engines)
        return True

    def open_built_without_gpu(self, store: BundleStore) -> bool:
        """Compare such a bundle on this GPU, unless that has been done, and switch to it."""
        if not store.version():
            return False
        try:
            if self._store.has_accepted(store):
                loaded = self._loader.load(store.bundle)
            else:
                with tempfile.TemporaryDirectory(prefix="partitioner-") as folder:
                    job = VerifyJob(self._spec, store.bundle, scratch := Path(folder))
                    loaded = self._loader.load(
                        store.bundle, self._loader.run_builder(job, scratch), scratch
                    )
                self._store.accept(store)
        except (PartitionerError, OSError) as error:
            self.pending_warnings.append(f"the engines built without a GPU are not used: {error}")
            return False
        self._adopt(store.bundle, *loaded)
        store.mark_used()
        return True

    def open_stored(self) -> bool:
        """Load the stored bundle if it is new, and return whether that succeeded.

        If it is damaged or out of date, a build replaces it.
        """
        if (version := self._store.version()) in (b"", self._version):
            return False
        self._version = version
        try:
            self._adopt(self._store.bundle, *self._loader.load(self._store.bundle))
        except (BundleError, DeviceError) as error:
            if isinstance(error, TransientFailure) or not self.can_build:
                self.give_up(f"the stored engines cannot be loaded: {error}")
            log.info("The stored bundle cannot be used: %s", error)
            return False
        self._store.mark_used()
        return True

    def request(self) -> None:
        """Start the build thread if it is idle, and return at once."""
        with self._lock:
            if self.state == "idle" and self._done is None and not self._loader.is_stopped:
                self._not_before = max(self._not_before, time.monotonic() + FIRST_PAUSE)
                self.state, self._done = "waiting", threading.Event()
                work = partial(self._build_loop, self._done)
                threading.Thread(target=work, name="partitioner", daemon=True).start()

    def wait(self, timeout: float | None) -> bool:
        """Wait until no build is due, skipping the pauses. Return False on a timeout."""
        self._waiters.append(token := object())
        try:
            self._wakeups.put(None)
            return (done := self._done) is None or done.wait(timeout)
        finally:
            self._waiters.remove(token)

    def give_up(self, why: str) -> None:
        """Stop building for good, and queue a warning. The current engines stay."""
        with self._lock:
            if self.state == "failed":
                return
            self.state, self.reason = "failed", why
        calls = "calls" if self.engines is None else "calls outside the engines' ranges"
        self.pending_warnings.append(f"{calls} stay on ONNX Runtime: {why}")
        self.traffic.forget_samples()

    def retire(self, engines: EngineSet, why: str) -> None:
        """Stop using engines that have failed. They are freed when their last call ends."""
        with self._lock:
            if self.engines is not engines:
                return
            self.engines, self.state, self.reason = None, "failed", why
            self._has_retired = True
        self._reference.stop_releasing()
        self.pending_warnings.append(f"calls run on ONNX Runtime from now on: {why}")

    def stop(self) -> None:
        """Cancel the build and kill its process. This takes no lock, since a finaliser calls it."""
        if self.state in ("waiting", "building") and not self._loader.is_stopped:
            note_unfinished(self._store.bundle.name)
        self._loader.stop()
        self._wakeups.put(None)

    def _build_loop(self, done: threading.Event) -> None:
        try:
            if not (self._no_gpu or self._loader.needs_helper):
                ignore_other_captures()
            self._leave_read_only_cache()
            while self._is_due():
                self._pause()
                with self._store.locked(self._raise_if_cancelled) as scratch:
                    if not self.open_stored():
                        with builder_slot(scratch.parent, self._raise_if_cancelled):
                            self._build(scratch)
        except Cancelled:
            self._done = None
        except Unverified as error:
            self._defer_to_later_call(str(error))
        except Exception as error:  # on this thread, it would go unreported
            if not self._loader.is_stopped:
                is_ours = isinstance(error, PartitionerError)
                self.give_up(f"the build failed: {error if is_ours else repr(error)}")
            self._done = None
        finally:
            done.set()  # waiters use this event, since an interrupt would spoil a `join`

    def _leave_read_only_cache(self) -> None:
        cache = self._store.folder
        if self._store.leave_if_read_only():
            self._spec = self._spec._replace(options=replace(self._spec.options, no_cache=True))
            self.pending_warnings.append(
                f"the cache {cache} cannot be written, so these engines last only as long as the "
                f"session; put a bundle beside the model, or set {FOLDER_VARIABLE}"
            )

    def _defer_to_later_call(self, why: str) -> None:
        """Go idle after an unverified first build, since a later call may supply the evidence."""
        if self.plan is not None or self.builds == MOST_BUILDS:
            self.give_up(f"the build failed: {why}")
        elif not self.reason:
            self.pending_warnings.append(f"calls stay on ONNX Runtime for now: {why}")
        with self._lock:
            if self.can_build:
                self.state, self.reason = "idle", why
            self._done, self._not_before = None, time.monotonic() + LEAST_PAUSE

    def _is_due(self) -> bool:
        """Whether a build is due. If not, mark the thread ended, so a request starts another."""
        with self._lock:
            outgrown = self.learns_ranges and self.traffic.exceeds(self._ranges)
            fell_back = self.traffic.has_runtime_fallback and not self._loader.sample_fell_back
            if self.can_build and (self.plan is None or outgrown or fell_back):
                self.state = "waiting"
                return True
            self.state, self._done = "idle" if self.can_build else self.state, None
            return False

    @property
    def _ranges(self) -> dict[str, Range]:
        return {} if self.plan is None else self.plan.input_ranges

    @property
    def _why_no_engine(self) -> str:
        return f"the plan has no engine; `partitioner inspect {self._bundle}` says why"

    def _pause(self) -> None:
        """Sleep until the next build may start, or until someone waits for it."""
        while not self._waiters and (left := self._not_before - time.monotonic()) > 0:
            self._raise_if_cancelled()
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=left)

    def _raise_if_cancelled(self) -> None:
        if self._loader.is_stopped or not self.can_build:
            raise Cancelled

    def _build(self, scratch: Path) -> None:
        """Build a bundle for the calls so far, check it, store it and switch to it."""
        with self._lock:
            self._raise_if_cancelled()
            self.state, self.builds = "building", self.builds + 1
        start, built = time.monotonic(), scratch / "bundle"
        job = BuilderJob(self._spec, self._ranges, built)
        log.info("Building engines in the background, for %s", self._store.bundle)
        evidence = self._loader.run_builder(job, scratch)
        self._raise_if_cancelled()
        plan, engines = self._loader.load(built, evidence, scratch)
        self._store.keep(built)
        note_finished(self._store.bundle.name)
        self._version = self._store.version()
        if not self._version:
            self.pending_warnings.append(
                "the engines do not fit the cache, so every process will build them; raise "
                f"{LIMIT_VARIABLE}"
            )
        self._adopt(self._store.bundle, plan, engines)
        now = time.monotonic()
        self._not_before = now + max(LEAST_PAUSE, now - start)
        if self.builds == MOST_BUILDS:
            self.state, self.reason = "off", f"the session has made its {MOST_BUILDS} builds"
            self.traffic.forget_samples()

    def _adopt(self, bundle: Path, plan: Plan, engines: EngineSet | None) -> None:
        """Switch to the engines, once they have caught up with any seeded random draws."""
        switch = partial(self._switch, bundle, plan, engines)
        if self.journal is None:
            switch()
        elif not self.journal.hand_over(engines or self.journal.reference, switch):
            if engines is not None:
                engines.close()
            self.give_up(CLOSED)

    def _switch(self, bundle: Path, plan: Plan, engines: EngineSet | None) -> None:
        self._bundle = bundle
        if engines is None and not self._no_gpu and (self.plan is None or self.engines):
            self.pending_warnings.append(f"calls stay on ONNX Runtime: {self._why_no_engine}")
        with self._lock:
            previous, self.engines, self.plan = self.engines, engines, plan
            self.reason = "" if self.can_build else self.reason
            self.traffic.has_runtime_fallback = False  # these may cover it; if not, it will recur
        log.info("Now running on %s", "engines" if engines else "ONNX Runtime")
        if previous is not None:
            previous.close()
        if engines is None:
            self._reference.stop_releasing()
        elif self.learns_ranges and self.traffic.exceeds(self._ranges):
            self._reference.release_once_idle()
        else:
            self._reference.release()

    def abandon(self) -> None:
        """Let go in a forked process, where the thread is gone and the rest is the parent's."""
        self._lock, self._loader.is_stopped, self.state = threading.Lock(), True, "off"
        self._done = self._loader.builder = self.engines = None
        self._reference.after_fork()
        if self.journal is not None:
            self.journal.after_fork()
