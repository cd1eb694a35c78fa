"""Compares each GPU block of a bundle with its fallback model, and the bundle with its model."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from partitioner.accuracy.compare import EXACT, Difference, Tolerance, compare
from partitioner.accuracy.evidence import is_all_zeros
from partitioner.accuracy.loss import loss
from partitioner.accuracy.policy import FLOAT32, has_same_type
from partitioner.building.against_fallback import tolerance_of
from partitioner.building.pool import Workers
from partitioner.bundle.format import all_blocks
from partitioner.bundle.reader import Bundle
from partitioner.engines.network.graph import Rounding
from partitioner.engines.onnx_runtime import OrtConfig, to_numpy
from partitioner.errors import FeedError, ModelError
from partitioner.measure.block_checks import BlockChecker, FeedPass
from partitioner.measure.block_runner import BlockRunner
from partitioner.measure.divergence import describe_divergence
from partitioner.measure.output_checks import OutputChecker
from partitioner.measure.references import Reference, with_lossy_options
from partitioner.measure.verification import FeedResult, Results, Verification
from partitioner.model.identity import is_source
from partitioner.model.load import Source, load_structure
from partitioner.options import HALF_PRECISIONS
from partitioner.runtime.session import InferenceSession
from partitioner.system.paths import PathLike, libraries
from partitioner.system.protos import parse_model
from partitioner.tensors.feeds import FeedSource, expand_data_sets, read_feed
from partitioner.tensors.signature import Feed


def verify(
    bundle: PathLike,
    model: Source,
    feeds: FeedSource | Sequence[FeedSource],
    rtol: float | None = None,
    atol: float | None = None,
    **options: Any,
) -> Verification:
    """Check a bundle against its model, on the feeds and on generated inputs.

    `options` are those of `InferenceSession`. A tolerance that is given is the only measure.
    """
    feed_list = [feeds] if isinstance(feeds, str | os.PathLike | Mapping) else feeds
    if not (sources := [source for feed in feed_list for source in expand_data_sets(feed)]):
        raise FeedError("there is no feed to verify the bundle on; give one")
    with Verifier(bundle, model, rtol, atol, options) as verifier:
        results = []
        for number, source in enumerate(sources, 1):
            label = f"feed {number}" if isinstance(source, Mapping) else str(source)
            try:
                results.append(verifier.add(read_feed(source, verifier.plan.signature), label))
            except FeedError as error:
                if len(sources) == 1:
                    raise
                raise FeedError(f"on {label}, {error}") from error
        if all(feed.gap for feed in results):
            verifier.blocks.look_for_failures()
        else:
            verifier.blocks.check_on_generated_inputs()
        result = verifier.finish()
    result.is_stale = verifier.plan.source is not None and not is_source(
        verifier.plan.source, model
    )
    return result


class Verifier(contextlib.ExitStack):
    """Checks a bundle against its model, one feed at a time. `finish` returns the results."""

    def __init__(
        self,
        bundle: PathLike,
        model: Source,
        rtol: float | None,
        atol: float | None,
        options: dict[str, Any],
        workers: Workers | None = None,
    ) -> None:
        """`workers` are those that have just built this bundle, and so know its networks."""
        super().__init__()
        self._session = session = self.enter_context(InferenceSession(bundle, **options))
        self.plan, self.on_gpu = session.plan, session.device == "cuda"
        is_just_built = workers is not None  # so its files have just been hashed
        opened = Bundle(bundle, check_engines=not is_just_built, check_weights=not is_just_built)
        self._model, self._runner = model, BlockRunner(opened, options, session._code, workers)
        self.enter_context(self._runner)
        custom_ops = libraries(options.get("custom_op_libraries", ()))
        self._config = OrtConfig(custom_ops, saturates=not self.on_gpu)
        self._tf32 = self.on_gpu and self.plan.settings.tf32
        self._is_strict = rtol is not None or atol is not None
        allowed = Tolerance(self.tolerance(self._tf32).rtol if rtol is None else rtol, atol or 0)
        self._result = Verification(allowed)
        user_tolerance = allowed if self._is_strict else None
        self.blocks = BlockChecker(self._runner, user_tolerance, on_gpu=self.on_gpu)

    def tolerance(self, tf32: bool) -> Tolerance:
        """Return the widest tolerance that any block needs."""
        model_of = self._runner.bundle.model
        tolerances = [
            tolerance_of(parse_model(model_of(block)), tf32=tf32 and block.engine is not None)
            for block in all_blocks(self.plan.blocks)
            if block.model is not None
        ]
        return max(
            *tolerances, self._model_tolerance, FLOAT32, key=lambda tolerance: tolerance.rtol
        )

    @cached_property
    def _model_tolerance(self) -> Tolerance:
        """The tolerance of the model's own types, which engines for an older GPU may widen."""
        return tolerance_of(load_structure(self._model), tf32=False)

    def reference(self, feed: Feed, *, generated: bool = False) -> Reference:
        """Run the model. Raises `FeedError` if it fails, or does not end on a generated feed."""
        reference = Reference(self._model, feed, self._config, generated=generated)
        names = [port.name for port in self.plan.signature.outputs]
        if set(reference.results) != set(names):
            raise ModelError(
                f"the model's outputs are {list(reference.results)}, and the bundle's are {names}, "
                "so the bundle is stale; name the model that it was built from, or build it again"
            )
        return reference

    def add(self, feed: Feed, label: str, original: Reference | None = None) -> FeedResult:
        """Compare the blocks and the outputs on one more feed, which `original` has run."""
        names = [port.name for port in self.plan.signature.outputs]
        actual = dict(zip(names, self._session.run(None, feed), strict=True))
        original = original or self.reference(feed)
        result = FeedResult(label, actual, original.results)
        full_feed = self._runner.stored_values() | feed
        if constants := [name for name in self.plan.signature.frozen if name in feed]:
            self._compare_without_blocks(result, full_feed, original, constants[0])
        else:
            feed_pass = FeedPass(label, is_all_zeros(feed.values()))
            stepwise = self._runner.run_plan(full_feed, partial(self.blocks.step, feed_pass))
            result.gap = feed_pass.gap if self.blocks.blocks else ""
            self._compare_outputs(result, full_feed, original, stepwise, feed_pass)
        self._result.feeds.append(result)
        return result

    def finish(self) -> Verification:
        result, blocks = self._result, self.blocks
        result.blocks = blocks.results
        result.uncompared = blocks.uncompared
        result.mismatch = blocks.mismatch or result.mismatch
        if not self.on_gpu and blocks.mismatch:
            result.remarks.append(
                "With no GPU, those outputs came from the fallback models, not the engines."
            )
        if any(block.checked == "network" for block in result.blocks.values()):
            result.remarks.append(
                "A network is what TensorRT parsed, computed on the CPU. Only a GPU can check the "
                "kernels that were built from it."
            )
        return result

    def _compare_outputs(
        self,
        result: FeedResult,
        feed: Feed,
        original: Reference,
        stepwise: Results,
        feed_pass: FeedPass,
    ) -> None:
        checker, reference = self._checker(feed), original
        half = HALF_PRECISIONS.get(self.plan.settings.precision)
        lossy = [f"--precision {half}"] if half and self._has_float16 else []
        if self._has_float16 and not self.on_gpu:  # the fallback models skip most of its rounding
            stepwise = checker.by_networks(Rounding()) or stepwise
            result.actual = {name: to_numpy(stepwise[name]) for name in result.actual}
        for name in original.reach.random.intersection(result.actual):
            if has_same_type(result.actual[name], seeded := to_numpy(stepwise[name])):
                result.actual[name] = seeded  # a session's own draws are not the reference's
        if self._lossy_model is not None:
            lossy += self._lossy_flags
            if not self._is_strict:
                reference = Reference(self._lossy_model, feed, self._config)
                self._result.subject = f"the uncut model under {' and '.join(self._lossy_flags)}"
        is_sound = self.on_gpu and checker.blocks_pass and not feed_pass.has_unstable_block
        outputs = checker.differences(result.actual, reference, stepwise if is_sound else None)
        result.outputs = outputs
        if lossy:
            self._report_loss(result, " and ".join(lossy), original.reach.discontinuous)
        has_failed = self.blocks.mismatch or not all(diff.passed for diff in outputs.values())
        if has_failed and self._has_float16 and not self._result.divergence:
            self._result.divergence = describe_divergence(self._runner, feed)
        is_in_doubt = any(diff.is_unstable or not diff.passed for diff in outputs.values())
        if is_in_doubt and not (self.blocks.mismatch or self._result.mismatch):
            self._result.mismatch = checker.first_mismatch(reference)

    def _compare_without_blocks(
        self, result: FeedResult, feed: Feed, original: Reference, constant: str
    ) -> None:
        """Compare a feed that replaces a constant, and so runs the original model."""
        random = original.reach.random
        steady = {name: value for name, value in result.actual.items() if name not in random}
        differences = self._checker(feed).without_blocks(steady, original)
        drawn = Difference(True, remark="it is random, so its numbers were not compared")
        result.outputs = {name: differences.get(name, drawn) for name in result.actual}
        result.gap = f"the feed replaces {constant!r}, so the original model ran, and no engine"
        remedy = self.plan.signature.remedy(constant)
        self._result.remarks.append(f"Leave {constant!r} out of the feed; or, {remedy}.")

    def _checker(self, feed: Feed) -> OutputChecker:
        allowed, blocks_pass = self._result.allowed, not self.blocks.mismatch
        return OutputChecker(self._runner, feed, allowed, self._is_strict, self._tf32, blocks_pass)

    @cached_property
    def _has_float16(self) -> bool:
        return self.tolerance(tf32=False) != FLOAT32

    @property
    def _lossy_flags(self) -> list[str]:
        settings = self.plan.settings
        asked = {
            "--dequantize": settings.dequantize,
            "--narrow-float64": settings.narrow_float64,
            "--precision int8": settings.calibration,
        }
        return [flag for flag, is_set in asked.items() if is_set]

    @cached_property
    def _lossy_model(self) -> Path | None:
        """The model, changed as the lossy flags have changed the bundle, if they have."""
        if not self._lossy_flags:
            return None
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        return with_lossy_options(self._model, self.plan, folder)

    def _report_loss(self, result: FeedResult, flags: str, discontinuous: frozenset[str]) -> None:
        """Record each output's loss under the flags, and fail one that is no better than zeros."""
        for name, value in result.actual.items():
            expected, so_far = result.expected[name], result.outputs[name]
            result.losses.append(f"With {flags}, output {name!r} {loss(value, expected)}")
            exact = compare(value, expected, EXACT)
            is_tied = so_far.remark and name in discontinuous  # such as one row more
            was_compared = so_far.passed and so_far.compared and not (is_tied or self._is_strict)
            if exact.overall >= 1 and was_compared:
                useless = "is no nearer to the original model's than zeros would be"
                problem = f"{exact.problem}, as in the original model" if exact.problem else useless
                result.outputs[name] = Difference(False, problem=problem)
        if self.blocks.mismatch or not all(diff.passed for diff in result.outputs.values()):
            self._result.remarks.append(f"To rule out the loss, build without {flags}.")
