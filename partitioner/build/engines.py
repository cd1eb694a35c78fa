"""Builds and checks the engines of a partition, and plans again around whatever fails."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import onnx_ir as ir

from partitioner.build import repair
from partitioner.build.checking import SKIPPED, EngineChecker, Verdict
from partitioner.build.job import Job
from partitioner.build.progress import log
from partitioner.build.repair import Failure
from partitioner.build.samples import BlockSamples
from partitioner.build.service import Outcome
from partitioner.engines.form import Form
from partitioner.engines.request import Reply
from partitioner.planning.blocks import TENSORRT, Block, every_block
from partitioner.planning.partition import Partition
from partitioner.planning.verdicts import Reason

T = TypeVar("T")


class Built(NamedTuple):
    outcome: Outcome
    verdict: Verdict


class EngineBuilder:
    def __init__(self, job: Job) -> None:
        self._job, self._samples = job, BlockSamples(job)
        self._checker = EngineChecker(job.service)
        self._reported: set[str] = set()
        self._model_lock = threading.Lock()  # the model is shared; only workers run in parallel

    def build(self) -> tuple[Partition, dict[Block, Built]]:
        """Every round moves a node to float32 or to the CPU, so the rounds end."""
        job = self._job
        while True:
            partition = job.planner()
            blocks = [block for block in every_block(partition.blocks) if block.device == TENSORRT]
            retry: repair.Attempt = self._probe
            if not (failed := self._unparsable(blocks)):
                outcomes, failed = self._build_all(blocks)
            if not failed:
                verdicts, failed = self._check_all(outcomes)
                retry = self._build_and_check
            if not failed:
                return partition, {b: Built(outcomes[b], verdicts[b]) for b in blocks}
            found = [repair.diagnose(job, b, failure, retry) for b, failure in failed.items()]
            repair.apply(job, {node: reason for own in found for node, reason in own.items()})

    def _unparsable(self, blocks: list[Block]) -> dict[Block, Failure]:
        """A repair changes its neighbours too, so find the likely failures before building them."""
        sized_by_data = self._job.subgraphs.analysis.sized_by_data
        risky = [
            block for block in blocks if len(blocks) > 1 and any(map(sized_by_data, block.nodes))
        ]
        failures = {block: self._probe(block, build=False) for block in risky}
        return {block: failure for block, failure in failures.items() if failure is not None}

    def _build_all(self, blocks: list[Block]) -> tuple[dict[Block, Outcome], dict[Block, Failure]]:
        done = itertools.count(1)

        def build(block: Block) -> tuple[Outcome, Failure | None]:
            outcome, failure = self._build(block)
            if failure:
                how = "failed"
            elif outcome.engine in self._reported:
                how = "unchanged"
            else:
                seconds = outcome.reply.seconds
                how = "from the cache" if outcome.cached else f"built in {seconds:.1f} s"
            self._reported.add(outcome.engine)
            log.info(
                "Engine %d of %d (%d nodes): %s", next(done), len(blocks), len(block.nodes), how
            )
            return outcome, failure

        if blocks:
            count = f"{len(blocks)} engine{'s' * (len(blocks) > 1)}"
            log.info("Building %s with %s", count, self._job.service.toolchain)
        return self._in_parallel(build, blocks)

    def _check_all(
        self, outcomes: dict[Block, Outcome]
    ) -> tuple[dict[Block, Verdict], dict[Block, Failure]]:
        """This follows the builds, so that its memory does not add to their peak."""
        if self._job.options.no_check or not outcomes:
            return dict.fromkeys(outcomes, SKIPPED), {}
        log.info("Checking the numbers")
        self._samples.prepare(outcomes)
        return self._in_parallel(lambda block: self._check(block, outcomes[block]), list(outcomes))

    def _in_parallel(
        self, work: Callable[[Block], tuple[T, Failure | None]], blocks: list[Block]
    ) -> tuple[dict[Block, T], dict[Block, Failure]]:
        with ThreadPoolExecutor(self._job.service.jobs) as pool:
            try:
                largest_first = sorted(blocks, key=lambda block: -len(block.nodes))
                futures = {block: pool.submit(work, block) for block in largest_first}
                results = {block: futures[block].result() for block in blocks}
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                self._job.service.stop()
                raise
        return (
            {block: result for block, (result, _) in results.items()},
            {block: failure for block, (_, failure) in results.items() if failure is not None},
        )

    def _form(self, block: Block, *, build: bool = True) -> tuple[Form, Sequence[ir.Node]]:
        with self._model_lock:
            twin, owners = self._job.twin(block)
            return self._job.subgraphs.form(twin, block.inputs, block.outputs, build=build), owners

    def _probe(self, block: Block, *, build: bool = True) -> Failure | None:
        form, owners = self._form(block, build=build)
        return _failure(block, form, owners, self._job.service.probe(form.request))

    def _build(self, block: Block) -> tuple[Outcome, Failure | None]:
        form, owners = self._form(block)
        outcome = self._job.service.build(form.request)
        return outcome, _failure(block, form, owners, outcome.reply)

    def _build_and_check(self, block: Block) -> Failure | None:
        outcome, failure = self._build(block)
        return failure or self._check(block, outcome)[1]

    def _check(self, block: Block, outcome: Outcome) -> tuple[Verdict, Failure | None]:
        form, owners = self._form(block)
        with self._model_lock:
            samples = self._samples.inputs(block)
        verdict = self._checker.check(form, self._job.service.folder / outcome.engine, samples)
        if verdict.broken:
            words = f"its engine was built, and does not run: {form.restore(verdict.broken)}"
            whole = dict.fromkeys(owners, words) if verdict.fatal else {}  # no part can be tried
            return verdict, Failure(Reason.BUILD_FAILED, words, wrong=whole)
        if not verdict.departures and not verdict.wrong:
            return verdict, None
        wrong = {
            owners[own.node]: f"{verdict.note}, {form.restore(own.words)}"
            for own in verdict.departures
        }
        words = next(iter(wrong.values()), f"{verdict.note}, {form.restore(verdict.wrong)}")
        return verdict, Failure(Reason.WRONG_RESULT, words, wrong=wrong)


def _failure(block: Block, form: Form, owners: Sequence[ir.Node], reply: Reply) -> Failure | None:
    if not reply.error:
        return None
    by_name: dict[str | None, ir.Node] = {node.name: node for node in block.nodes}
    return Failure(
        Reason.BUILD_FAILED,
        form.restore(reply.error),
        owners[reply.node] if 0 <= reply.node < len(owners) else None,
        [by_name[name] for name in form.nodes_named_in(reply.error) if name in by_name],
    )
