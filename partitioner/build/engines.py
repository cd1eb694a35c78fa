"""Builds the engines of a partition, and plans again around whatever fails."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import onnx_ir as ir

from partitioner.build import repair
from partitioner.build.job import Job
from partitioner.build.progress import log
from partitioner.build.repair import Failure
from partitioner.build.service import Outcome
from partitioner.planning.blocks import TENSORRT, Block, every_block
from partitioner.planning.partition import Partition
from partitioner.planning.verdicts import Reason

CheckNumbers = Callable[[Block, Outcome], Failure | None]


class EngineBuilder:
    def __init__(self, job: Job, check_numbers: CheckNumbers | None) -> None:
        self._job, self._check_numbers = job, check_numbers
        self._reported: set[str] = set()
        self._model_lock = threading.Lock()  # the model is shared; only TensorRT runs in parallel

    def __call__(self) -> tuple[Partition, dict[Block, Outcome]]:
        """Every round moves a node to float32 or to the CPU, so the rounds end."""
        job = self._job
        while True:
            partition = job.planner()
            blocks = [block for block in every_block(partition.blocks) if block.device == TENSORRT]
            failed = self._unparsable(blocks)
            if not failed:
                results = self._round(blocks)
                failed = {
                    block: failure for block, (_, failure) in results.items() if failure is not None
                }
                if not failed:
                    return partition, {block: outcome for block, (outcome, _) in results.items()}
            verdicts = [
                repair.diagnose(job, block, failure, self._retry)
                for block, failure in failed.items()
            ]
            repair.apply(
                job, {node: reason for found in verdicts for node, reason in found.items()}
            )

    def _unparsable(self, blocks: list[Block]) -> dict[Block, Failure]:
        """A repair changes its neighbours too, so find the likely failures before building them."""
        sized_by_data = self._job.subgraphs.analysis.sized_by_data
        risky = [
            block for block in blocks if len(blocks) > 1 and any(map(sized_by_data, block.nodes))
        ]
        failures = {block: self._attempt(block, keep=False, build=False)[1] for block in risky}
        return {block: failure for block, failure in failures.items() if failure is not None}

    def _round(self, blocks: list[Block]) -> dict[Block, tuple[Outcome, Failure | None]]:
        done = itertools.count(1)

        def build(block: Block) -> tuple[Outcome, Failure | None]:
            outcome, failure = self._attempt(block)
            how = (
                "failed"
                if failure
                else "from the cache"
                if outcome.cached
                else f"built in {outcome.reply.seconds:.1f} s"
            )
            how = "unchanged" if outcome.engine in self._reported and not failure else how
            self._reported.add(outcome.engine)
            log.info(
                "Engine %d of %d (%d nodes): %s", next(done), len(blocks), len(block.nodes), how
            )
            return outcome, failure

        if blocks:
            log.info(
                "Building %d engine%s with %s",
                len(blocks),
                "s" * (len(blocks) > 1),
                self._job.service.toolchain,
            )
        with ThreadPoolExecutor(self._job.service.jobs) as pool:
            try:
                futures = {
                    block: pool.submit(build, block)
                    for block in sorted(blocks, key=lambda b: -len(b.nodes))
                }
                return {block: futures[block].result() for block in blocks}
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                self._job.service.stop()
                raise

    def _retry(self, block: Block) -> Failure | None:
        return self._attempt(block, keep=self._check_numbers is not None)[1]

    def _attempt(
        self, block: Block, *, keep: bool = True, build: bool = True
    ) -> tuple[Outcome, Failure | None]:
        job = self._job
        with self._model_lock:
            twin, owners = job.twin(block)
            form = job.subgraphs.form(twin, block.inputs, block.outputs, build=build)
        outcome = (
            job.service.build(form.request)
            if keep
            else Outcome(job.service.probe(form.request), "", False)
        )
        reply = outcome.reply
        if not reply.error and not keep:
            return outcome, None
        if not reply.error:
            with self._model_lock:
                return outcome, self._check_numbers(block, outcome) if self._check_numbers else None
        by_name: dict[str | None, ir.Node] = {node.name: node for node in block.nodes}
        return outcome, Failure(
            Reason.BUILD_FAILED,
            form.restore(reply.error),
            owners[reply.node] if 0 <= reply.node < len(owners) else None,
            [by_name[name] for name in form.nodes_named_in(reply.error) if name in by_name],
        )
