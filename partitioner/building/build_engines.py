"""Builds and checks the engines of a layout, and writes the ONNX models of its groups."""

from __future__ import annotations

import contextlib
import itertools
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import msgspec
import onnx_ir as ir

from partitioner.building.checking import SKIPPED, CheckResult, EngineChecker, without_cpu_form
from partitioner.building.culprits import KnownCulprits
from partitioner.building.plugins import plugin_names
from partitioner.building.pool import BuildOutcome, BuildPool
from partitioner.building.repair import Failure, repair
from partitioner.building.samples import GroupSamples
from partitioner.bundle.reader import MODELS
from partitioner.engines.assemble import NamedRequest
from partitioner.engines.onnx_runtime import OrtConfig, OrtError
from partitioner.engines.request import Reply
from partitioner.model.reference import NotRunnable
from partitioner.options import Options
from partitioner.planning.layout import Group, Layout
from partitioner.planning.support import Overrides
from partitioner.planning.writer import OnnxWriter
from partitioner.schema.reasons import Reason
from partitioner.system.notes import log

T = TypeVar("T")

_MANY_NODES, _MANY_BYTES = 200, 128 << 20
_NEARLY_ALL = 0.95


class BuiltEngine(NamedTuple):
    outcome: BuildOutcome
    check: CheckResult
    guarded: Sequence[ir.Node] = ()  # the nodes that have a guard in the engine


Engines = Mapping[Group, BuiltEngine]
Outcomes = dict[Group, BuildOutcome]
Failures = dict[Group, Failure]


class GroupRequest(NamedTuple):
    """A group's request to TensorRT, and the graph's nodes that it was made from."""

    named: NamedRequest
    owners: Sequence[ir.Node]  # the graph's node behind each node of the request's model
    guarded: Sequence[ir.Node]


def model_file(block_id: str) -> str:
    return f"{MODELS}/{block_id}.onnx"


def guarded_model_file(block_id: str) -> str:
    return f"{MODELS}/{block_id}.guarded.onnx"


class EngineBuilder:
    """Builds and checks engines through all the attempts of one build, none of them twice."""

    def __init__(self, writer: OnnxWriter, options: Options, pool: BuildPool) -> None:
        self._writer, self._options, self._pool = writer, options, pool
        self._samples = GroupSamples(writer.facts, writer.store, pool.custom_ops, pool.ort.open)
        self._checker = EngineChecker(pool)
        self._culprits = KnownCulprits(pool)
        self._reported: set[str] = set()
        self._announced: list[Sequence[ir.Node]] = []
        self._written_layout: Layout | None = None  # whose models are in the folder
        self._requests: WeakKeyDictionary[Group, GroupRequest] = WeakKeyDictionary()
        self._writer_lock = threading.RLock()  # only the workers run in parallel

    def build_engines(self, layout: Layout) -> Engines | Overrides:
        """Return the layout's engines or, if any fails, the overrides with which to place again."""
        groups = layout.engines
        repair_with = partial(repair, self._writer.facts, layout.overrides, known=self._culprits)
        if failures := self._parse_risky_groups(groups):
            return repair_with(failures, self._probe)
        outcomes, failures = self._build_all(layout)
        if failures:
            return repair_with(failures, self._probe)
        checks, failures = self._check_all(outcomes)
        if failures:
            return repair_with(failures, self._build_and_check)
        log.info("Writing the bundle")
        if self._written_layout is not layout:
            self._write_models(layout)
        return {g: BuiltEngine(outcomes[g], checks[g], self._request(g).guarded) for g in groups}

    def build_ahead(self, layout: Layout, confirm: Callable[[], bool]) -> bool:
        """Build the layout's one engine early, and return whether it builds and `confirm` agrees.

        `build_engines` will reuse the engine. For a model large enough to repay a second worker's
        start, `confirm` first runs during the build, so it must cache its answer.
        """
        pool, (group,) = self._pool, layout.engines
        request = self._request(group).named.request

        def confirm_and_prepare() -> None:
            if confirm():
                self._prepare(layout)

        if self._repays_overlap(group):
            self._announce([group])
            pool.build_alongside(request, confirm_and_prepare)
        if not confirm():
            return False
        self._announce([group])
        return not pool.build(request).reply.error

    def _parse_risky_groups(self, groups: list[Group]) -> Failures:
        """Parse the likely failures first: a repair regroups nodes, and wastes finished engines.

        A group that holds nearly all the nodes has little beside it to waste.
        """
        sized_by_data = self._writer.facts.sized_by_data
        limit = _NEARLY_ALL * sum(len(group.nodes) for group in groups)
        risky = [g for g in groups if len(g.nodes) < limit and any(map(sized_by_data, g.nodes))]
        return {group: failure for group in risky if (failure := self._probe(group, build=False))}

    def _repays_overlap(self, group: Group) -> bool:
        """Whether to keep a second worker busy while the group's engine is built."""
        pool = self._pool
        return pool.is_parallel and (
            pool.workers.started > 1
            or len(group.nodes) >= _MANY_NODES
            or pool.size_of(self._request(group).named.request.model) >= _MANY_BYTES
        )

    def _preparations(self, layout: Layout) -> list[Callable[[], None]]:
        """Return the steps that need no engine: checking each network, and writing the models."""
        model = self._writer.facts.model
        groups = [group for group in layout.engines if not plugin_names(model, group.nodes)]

        def check(group: Group) -> None:
            with contextlib.suppress(NotRunnable):  # `build_engines` raises it in its turn
                with self._writer_lock:
                    self._samples.prepare(groups)
                    samples = self._samples.inputs(group)
                self._checker.check_ahead(self._request(group).named, samples)

        def write() -> None:
            with contextlib.suppress(NotRunnable), self._writer_lock:
                self._write_models(layout)

        checked = [] if self._options.no_check else _largest_first(groups)
        return [*(partial(check, group) for group in checked), write]

    def _prepare(self, layout: Layout) -> None:
        for step in self._preparations(layout):
            step()

    def _build_all(self, layout: Layout) -> tuple[Outcomes, Failures]:
        """Build the engines. A worker with none left to build prepares, until the others end."""
        groups, done = layout.engines, itertools.count(1)
        total, building = len(groups), set(groups)

        def build(group: Group) -> tuple[BuildOutcome, Failure | None]:
            outcome, failure = self._build(group)
            building.discard(group)
            if failure:
                status = "failed"
                building.clear()  # the layout will change, so nothing is worth preparing
            elif outcome.engine in self._reported:
                status = "unchanged"
            elif outcome.cached:
                status = "from the cache"
            else:
                status = f"built in {outcome.reply.seconds:.1f} s"
            self._reported.add(outcome.engine)
            log.info("Engine %d of %d (%d nodes): %s", next(done), total, len(group.nodes), status)
            return outcome, failure

        def while_building(step: Callable[[], None]) -> None:
            if building:
                step()

        self._announce(groups)
        if total > 1:
            steps = [partial(while_building, step) for step in self._preparations(layout)]
            return self._in_parallel(build, groups, then=steps)
        if groups and self._written_layout is not layout and self._repays_overlap(groups[0]):
            request = self._request(groups[0]).named.request
            self._pool.build_alongside(request, partial(self._prepare, layout))
        return self._in_parallel(build, groups)

    def _announce(self, groups: list[Group]) -> None:
        """Log that these engines are being built, unless `build_ahead` has just logged it."""
        if groups and (nodes := [group.nodes for group in groups]) != self._announced:
            self._announced = nodes
            count = f"{len(groups)} engine{'s' if len(groups) > 1 else ''}"
            log.info("Building %s with %s", count, self._pool.toolchain)

    def _check_all(self, outcomes: Outcomes) -> tuple[dict[Group, CheckResult], Failures]:
        if self._options.no_check or not outcomes:
            return dict.fromkeys(outcomes, SKIPPED), {}
        log.info("Checking the numbers")
        self._samples.prepare(outcomes)
        return self._in_parallel(lambda group: self._check(group, outcomes[group]), list(outcomes))

    def _write_models(self, layout: Layout) -> None:
        """Write each group's ONNX model, and load it once to be sure that the bundle can run."""
        pool, config = self._pool, OrtConfig(self._pool.custom_ops, optimise=False, threads=1)
        for group, block_id in layout.ids.items():
            if group.has_model:
                guarded = self._request(group).guarded if group.backend.has_engine else ()
                if guarded:
                    source = self._writer.guarded_model_of(group).model.SerializeToString()
                    (pool.folder / guarded_model_file(block_id)).write_bytes(source)
                data = self._writer.fallback_model_of(group, guarded).SerializeToString()
                (pool.folder / model_file(block_id)).write_bytes(data)
                try:
                    if not plugin_names(self._writer.facts.model, group.nodes):
                        pool.ort.open(data, config, pool.models)
                except OrtError as error:
                    raise NotRunnable(error) from error
        self._written_layout = layout

    def _in_parallel(
        self,
        work: Callable[[Group], tuple[T, Failure | None]],
        groups: list[Group],
        then: Sequence[Callable[[], None]] = (),
    ) -> tuple[dict[Group, T], Failures]:
        """Do the work for each group. The steps of `then` start as workers become free."""
        done: dict[Group, tuple[T, Failure | None]] = {}

        def do(group: Group) -> None:
            done[group] = work(group)

        self._pool.run_all([*(partial(do, group) for group in _largest_first(groups)), *then])
        results = {group: done[group][0] for group in groups}
        return results, {group: failure for group in groups if (failure := done[group][1])}

    def _request(self, group: Group) -> GroupRequest:
        with self._writer_lock:
            if group not in self._requests:
                source = self._writer.guarded_model_of(group)
                named = self._writer.request(
                    source.model,
                    group.inputs,
                    group.outputs,
                    equal_axes=self._writer.facts.equal_axes_of(group.inputs),
                    full_precision=group.needs_full_precision,
                )
                self._requests[group] = GroupRequest(named, source.owners, source.nodes)
            return self._requests[group]

    def _probe(self, group: Group, *, build: bool = True) -> Failure | None:
        """Try the group on TensorRT without keeping an engine, and return its failure if any."""
        named, owners, _ = self._request(group)
        request = msgspec.structs.replace(named.request, build=build)
        return _failure_from(named, owners, self._pool.probe(request))

    def _build(self, group: Group) -> tuple[BuildOutcome, Failure | None]:
        named, owners, _ = self._request(group)
        outcome = self._pool.build(named.request)
        return outcome, _failure_from(named, owners, outcome.reply)

    def _build_and_check(self, group: Group) -> Failure | None:
        outcome, failure = self._build(group)
        return failure or self._check(group, outcome)[1]

    def _check(self, group: Group, outcome: BuildOutcome) -> tuple[CheckResult, Failure | None]:
        if plugins := plugin_names(self._writer.facts.model, group.nodes):
            return without_cpu_form(plugins), None
        named, owners, _ = self._request(group)
        with self._writer_lock:
            samples = self._samples.inputs(group)
        engine = self._pool.folder / outcome.engine
        check = self._checker.check(named, engine, samples, outcome.reply)
        if check.broken:
            message = f"its engine was built, and does not run: {named.restore(check.broken)}"
            wrong = dict.fromkeys(owners, message) if check.fatal else {}  # no part can be tried
            return check, Failure(Reason.BUILD_FAILED, message, wrong=wrong)
        if not check.mismatches and not check.wrong:
            return check, None
        wrong = {
            owners[d.node]: f"{check.note}, {named.restore(d.message)}" for d in check.mismatches
        }
        message = next(iter(wrong.values()), f"{check.note}, {named.restore(check.wrong)}")
        return check, Failure(Reason.WRONG_RESULT, message, wrong=wrong)


def _largest_first(groups: Sequence[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: -len(group.nodes))


def _failure_from(named: NamedRequest, owners: Sequence[ir.Node], reply: Reply) -> Failure | None:
    if not reply.error:
        return None
    by_name = {node.name: node for node in owners}
    return Failure(
        Reason.BUILD_FAILED,
        named.restore(reply.error),
        blamed=owners[reply.node] if 0 <= reply.node < len(owners) else None,
        named=[by_name[name] for name in named.nodes_named_in(reply.error) if name in by_name],
        gist=re.sub(r"\d+", "", reply.error),  # its names are positional
        quoted=reply.quoted,
    )
