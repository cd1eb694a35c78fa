"""Finds the node that makes a group fail, so that the failure costs that node and no more."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from partitioner.building.culprits import KnownCulprits, context_of
from partitioner.engines.targets import BuildTarget
from partitioner.graph.model import Model
from partitioner.graph.nodes import is_fused, is_if, name_of, walk, written
from partitioner.ops.fused import alternative_lowering_key
from partitioner.ops.registry import spec_of
from partitioner.ops.spec import Trait
from partitioner.planning.explain import explain
from partitioner.planning.layout import Group, Layout
from partitioner.planning.support import Overrides
from partitioner.schema.reasons import CHOICES, OPERATOR_FAULTS, Reason, Rejection
from partitioner.shapes.facts import Facts
from partitioner.system.notes import log

_MAX_SUSPECTS = 8
_NEAREST = 12  # the ancestors with which a suspect is tried
_NOT_ON_TURING = re.compile(r"for Turing \(SM75\): (.+?) is not (?:currently )?supported")


@dataclass(frozen=True)
class Failure:
    """Why a group's engine failed to build or was wrong, and the nodes that this points to."""

    reason: Reason
    message: str
    blamed: ir.Node | None = None  # by the parser, which is exact
    named: Sequence[ir.Node] = ()  # in the builder's message, which is only a hint
    wrong: Mapping[ir.Node, str] = field(default_factory=dict)  # by the check, which is exact
    gist: str = ""  # TensorRT's message without names and numbers, which like failures share
    quoted: bool = False  # `message` is TensorRT's text


TrialBuild = Callable[[Group], Failure | None]
Culprits = dict[ir.Node, Failure]


def repair(
    facts: Facts,
    overrides: Overrides,
    failures: Mapping[Group, Failure],
    trial_build: TrialBuild,
    known: KnownCulprits,
) -> Overrides:
    """Return overrides that move each culprit to the CPU or, if it was in float16, to float32."""
    rejected, float32 = dict(overrides.rejected), dict(overrides.float32)
    for group, failure in failures.items():
        search = _CulpritSearch(facts, group, trial_build, known)
        for node, cause in search.culprits(failure).items():
            rejection = _rejection_for(node, cause)
            if node in group.float16_nodes and rejection.reason != Reason.DATA_DEPENDENT:
                float32[node] = rejection.detail
            else:
                log.info("Moving %r (%s) to the CPU: %s", node.name, node.op_type, rejection.detail)
                rejected[node] = rejection
    return replace(overrides, rejected=rejected, float32=float32)


def _rejection_for(node: ir.Node, failure: Failure) -> Rejection:
    if failure.reason == Reason.WRONG_RESULT:
        return Rejection(failure.reason, failure.message)
    text = failure.message
    message = _caused_by_options(text) or explain(node, text, quoted=failure.quoted)
    if failure.reason == Reason.DATA_DEPENDENT:
        message = f"its size is computed from data, and the engine failed with it: {message}"
    return Rejection(failure.reason, message)


def _caused_by_options(message: str) -> str | None:
    """Explain a failure of TensorRT that comes from the target or a control, if it is one."""
    if match := _NOT_ON_TURING.search(message):
        remedy = "use --precision fp16, or " if match[1].startswith("FP32") else ""
        return (
            f"TensorRT has no {match[1]} for Turing GPUs such as the T4 in its RTX flavour; "
            f"{remedy}build on that GPU with classic TensorRT"
        )
    if "within workspace limit" in message:
        return "TensorRT has no kernel for it that fits the workspace; raise --workspace"
    return None


def nodes_likely_to_fail(facts: Facts, target: BuildTarget) -> frozenset[str]:
    """Return the keys of the nodes to lower the other way at once, which spares a failed build."""
    nodes = list(facts.model.graph)
    fragile = [node for node in nodes if Trait.FAILS_ON_SIZES_FROM_DATA in spec_of(node).traits]
    if not fragile or target.flavour != "rtx":
        return frozenset()
    sizers = filter(facts.sized_by_data, nodes)  # unlike NonZero or NMS, they can share an engine
    sources = facts.size_sources(value for node in sizers for value in written(node))
    at_risk = (node for node in fragile if sources & facts.size_sources(node.outputs))
    return frozenset(map(alternative_lowering_key, at_risk))


def nodes_to_lower_again(model: Model, layout: Layout) -> frozenset[str]:
    """Return the keys of the refused or failed nodes that have an alternative lowering.

    Any node in bfloat16 has one: it can compute in float32.
    """
    rejections = layout.fallbacks.items()
    failed = [n for n, why in rejections if why.reason in OPERATOR_FAULTS and not why.is_inherited]
    lowerable = [
        node
        for node in failed
        if spec_of(node).alternative_lowering or ir.DataType.BFLOAT16 in model.element_types(node)
    ]
    owners = [node for node, why in rejections if why.reason not in CHOICES]
    inside = (node for owner in owners if not is_if(owner) for node in walk([owner]))
    return frozenset(map(alternative_lowering_key, [*lowerable, *filter(is_fused, inside)]))


@dataclass(frozen=True)
class _CulpritSearch:
    facts: Facts
    group: Group
    trial_build: TrialBuild
    known: KnownCulprits

    def culprits(self, failure: Failure) -> Culprits:
        """Return the nodes that cause the group's failure, at least one, each with its reason."""
        nodes, unbuilt = self.group.nodes, failure.reason == Reason.BUILD_FAILED
        if failure.wrong:
            return {node: Failure(failure.reason, why) for node, why in failure.wrong.items()}
        message = failure.message.lower()
        mentioned = [n for n in nodes if len(n.op_type) > 3 and n.op_type.lower() in message]
        tried = self.facts.model.alternative_lowerings
        untried = [
            n for n in mentioned if spec_of(n).alternative_lowering and name_of(n) not in tried
        ]
        if unbuilt and failure.blamed is None and untried:  # a new lowering needs no proof
            return dict.fromkeys(untried, failure)
        if unbuilt and (sources := self._sizes_from_data(failure.blamed)):
            return dict.fromkeys(sources, replace(failure, reason=Reason.DATA_DEPENDENT))
        if failure.blamed is not None or len(nodes) == 1:
            node = failure.blamed or nodes[0]
            if unbuilt and self.facts.sized_by_data(node):
                return {node: replace(failure, reason=Reason.DATA_DEPENDENT)}
            return self._add_similar({node: failure}, failure.gist)

        # Small trials around likely nodes cost far less than a search over prefixes of the group.
        suspects = [
            *self.known.among(nodes, failure.gist)[:_MAX_SUSPECTS],
            *failure.named[:_MAX_SUSPECTS],
            *(mentioned if len(mentioned) <= _MAX_SUSPECTS else ()),
        ]
        if confirmed := self._confirm_suspects(suspects, {}):
            return self._add_similar(confirmed)
        log.info("Narrowing a failure among %d nodes: %s", len(nodes), failure.message)
        culprit, cause = self._bisect(failure, suspects)
        self.known.remember(culprit, failure.gist)
        return self._add_similar({culprit: cause})

    def _add_similar(self, culprits: Culprits, gist: str | None = None) -> Culprits:
        """Add the nodes that resemble the culprits and fail too, which saves a round for each."""
        contexts = set(map(context_of, culprits))
        alike = [n for n in self.group.nodes if n not in culprits and context_of(n) in contexts]
        return self._confirm_suspects(alike, culprits, gist)

    def _sizes_from_data(self, blamed: ir.Node | None) -> list[ir.Node]:
        """Return the nodes where data-dependent sizes arise. Cut there, their readers can stay."""
        facts, nodes = self.facts, self.group.nodes
        sources = [node for node in nodes if facts.sized_by_data(node)]
        if blamed in sources:
            return []
        made = {value for node in nodes for value in node.outputs}
        relevant = made if blamed is None else facts.size_sources(filter(None, blamed.inputs))
        return [n for n in sources if not relevant.isdisjoint(facts.size_sources(n.outputs))]

    def _try(self, nodes: Sequence[ir.Node]) -> Failure | None:
        """Build a part of the group as a separate engine, and return its failure if any."""
        model, inside = self.facts.model, set(nodes)
        needed = {v for n in self.group.nodes if n not in inside for v in model.reads.of(n)}
        needed.update(self.group.outputs)
        outputs = [value for node in nodes for value in node.outputs if value in needed]
        part = replace(self.group, nodes=nodes, inputs=model.inputs_of(nodes), outputs=outputs)
        return self.trial_build(part)

    def _confirm_suspects(
        self, suspects: Sequence[ir.Node], known: Culprits, gist: str | None = None
    ) -> Culprits:
        """Return `known`, plus each suspect whose nearest ancestors build only without it.

        Given a `gist`, no other kind of failure counts.
        """
        position = {node: index for index, node in enumerate(self.group.nodes)}
        culprits = dict(known)
        for tried, suspect in enumerate(dict.fromkeys(suspects)):
            if tried - len(culprits) >= 2 * _MAX_SUSPECTS:
                break
            near: list[ir.Node] = []
            frontier = {position[suspect]}
            while frontier and len(near) < _NEAREST:  # the latest first, which keeps the set convex
                frontier.remove(latest := max(frontier))
                near.insert(0, self.group.nodes[latest])
                sources = (value.producer() for value in self.facts.model.reads.of(near[0]))
                frontier.update(position[s] for s in sources if s in position and s not in culprits)
            if (failure := self._try(near)) is None or gist not in (None, failure.gist):
                continue
            if len(near) == 1 or not self._try(near[:-1]):
                culprits[suspect] = failure
        return culprits

    def _bisect(self, failure: Failure, suspects: Sequence[ir.Node]) -> tuple[ir.Node, Failure]:
        """Return the last node of the shortest failing prefix of the group, and that failure."""
        nodes = self.group.nodes
        failures = {len(nodes): failure}

        def fails(count: int) -> bool:
            if (result := self._try(nodes[:count])) is not None:
                failures[count] = result
            return result is not None

        low, high = 1, len(nodes)  # the length of that prefix lies between these
        for count in sorted({nodes.index(node) + 1 for node in suspects}):
            if count == high or fails(count):
                low, high = (low, count - 1) if count > low and fails(count - 1) else (count, count)
                break
            low = count + 1
        count = bisect_left(range(high), True, lo=low, key=fails)
        return nodes[count - 1], failures[count]
