"""Runs a session's builder process, and loads and checks the engines that come of it."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import partial
from pathlib import Path

from partitioner.bundle.format import Plan
from partitioner.bundle.reader import read_plan
from partitioner.ort.builder import BuilderProcess, BuildSpec, Evidence, Job
from partitioner.ort.engine_set import EngineSet
from partitioner.ort.forking import has_lost_cuda
from partitioner.ort.journal import Journal
from partitioner.ort.reference import ReferenceSession
from partitioner.ort.remote_session import open_in_helper
from partitioner.ort.settings import OrtSettings
from partitioner.ort.switch_check import check_blocks, check_outputs
from partitioner.ort.traffic import Traffic
from partitioner.runtime.draws import warming_up


class Cancelled(Exception):
    pass


class EngineLoader:
    """New engines are compared with `reference`."""

    def __init__(
        self,
        spec: BuildSpec,
        settings: OrtSettings,
        reference: ReferenceSession,
        journal: Journal | None,
        traffic: Traffic,
        *,
        has_gpu: bool,
    ) -> None:
        self._spec, self._settings, self._has_gpu = spec, settings, has_gpu
        self._reference, self._journal, self._traffic = reference, journal, traffic
        self.needs_helper = has_gpu and has_lost_cuda(settings.device_id)
        self.builder: BuilderProcess | None = None
        self.is_stopped = False
        self.sample_fell_back = False  # in new engines, so another build would not help

    def stop(self) -> None:
        self.is_stopped = True
        if (builder := self.builder) is not None:
            builder.kill()

    def run_builder(self, job: Job, scratch: Path) -> Evidence | None:
        self.builder = builder = BuilderProcess(scratch, self._settings.device_id, job.spec.model)
        if self.is_stopped:
            builder.kill()
        evidence = builder.build(job, self._traffic.summary)
        if self.is_stopped:
            raise Cancelled
        return evidence

    def load(
        self, path: Path, evidence: Evidence | None = None, scratch: Path | None = None
    ) -> tuple[Plan, EngineSet | None]:
        """Load a bundle's engines. With `evidence` they are new: warm them up, and check them."""
        plan = read_plan(path)
        if not (self._has_gpu and plan.has_gpu_blocks):
            return plan, None
        settings, on_cuda = self._settings, self._reference.has_cuda
        opener = partial(open_in_helper, EngineSet) if self.needs_helper else EngineSet

        def open_engines(settings: OrtSettings) -> contextlib.closing[EngineSet]:
            return contextlib.closing(opener(path, settings, fallback_on_cuda=on_cuda))

        with warming_up(), contextlib.ExitStack() as stack:
            if evidence:  # with no graph, since a capture here would fail the caller's own waits
                engines = stack.enter_context(open_engines(replace(settings, cuda_graphs=False)))
                if feeds := [verified.feed for verified in evidence.feeds]:
                    engines.warm_up(*feeds, concurrency=max(len(self._traffic.callers), 1))
                assert scratch is not None
                self._check(engines, path, evidence, scratch)
            if not evidence or settings.cuda_graphs:
                stack.close()
                engines = stack.enter_context(open_engines(settings))
            if self.is_stopped:
                raise Cancelled
            stack.pop_all()
        return engines.plan, engines

    def _check(self, engines: EngineSet, path: Path, evidence: Evidence, scratch: Path) -> None:
        """Raise unless the engines, as this process has loaded them, are shown to be right."""
        reference = self._journal.open_spare() if self._journal else self._reference.session()
        self.sample_fell_back |= bool(check_outputs(engines, evidence, reference))
        if recheck := check_blocks(engines, path, evidence, self._spec):
            self.run_builder(recheck, scratch)
