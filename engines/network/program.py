"""Puts a network's layers in an order in which they can run, with loops and branches nested.

Nothing in a network says which loop or conditional holds a layer. A layer is inside one if it
depends on that one's entries (recurrences, iterators, conditional inputs) other than through its
outputs, and it belongs to the smallest such region.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from partitioner.engines.network.graph import Layer, Network, Tensor, Unevaluable

_ENTRIES = frozenset({"RECURRENCE", "ITERATOR", "CONDITIONAL_INPUT"})
_EXITS = frozenset({"LOOP_OUTPUT", "CONDITIONAL_OUTPUT"})


@dataclass(eq=False)
class Region:
    """A loop or a conditional, as one step of the program around it."""

    boundary: list[Layer]
    inside: set[Layer] = field(default_factory=set)  # at any depth, without its own boundary
    reads: list[Tensor] = field(default_factory=list)  # from outside
    programs: list[Program] = field(default_factory=list)  # a test and a body, or the two branches

    def layers(self, kind: str) -> list[Layer]:
        return [layer for layer in self.boundary if layer.kind == kind]

    @property
    def is_loop(self) -> bool:
        return not self.layers("CONDITION")

    @property
    def exits(self) -> list[Layer]:
        return [layer for layer in self.boundary if layer.kind in _EXITS]

    @property
    def outputs(self) -> list[Tensor]:
        return [layer.outputs[0] for layer in self.exits]

    @property
    def position(self) -> int:
        return max(layer.position for layer in self.boundary)


Step = Layer | Region


@dataclass(frozen=True)
class Program:
    steps: list[tuple[Step, list[Tensor]]]  # each with the tensors that nothing reads after it
    results: list[Tensor]


def compile_network(network: Network) -> Program:
    regions = _regions(network)
    home: dict[Layer, Region | None] = dict.fromkeys(network.layers)
    for region in sorted(regions.values(), key=lambda region: -len(region.inside)):
        home.update(dict.fromkeys(region.inside, region))
    members: dict[Region | None, list[Step]] = defaultdict(list)
    for layer in network.layers:
        if not layer.owner:
            members[home[layer]].append(layer)
    for region in regions.values():
        members[home[region.boundary[0]]].append(region)
    for region in regions.values():
        # An assertion in a conditional cannot be told to belong to one branch, so it is left out.
        region.programs = [
            _program(members[region], results, asserts=region.is_loop)
            for results in _results(region)
        ]
    return _program(members[None], network.outputs, asserts=True)


def _regions(network: Network) -> dict[int, Region]:
    regions: dict[int, Region] = defaultdict(lambda: Region([]))
    readers: dict[Tensor, list[Layer]] = defaultdict(list)
    for layer in network.layers:
        if layer.owner:
            regions[layer.owner].boundary.append(layer)
        for tensor in layer.reads:
            readers[tensor].append(layer)
    for owner, region in regions.items():
        entries = [layer for layer in region.boundary if layer.kind in _ENTRIES]
        pending = list(entries)
        while pending:
            for reader in (r for tensor in pending.pop().outputs for r in readers[tensor]):
                if reader.owner != owner and reader not in region.inside:
                    found = regions[reader.owner].boundary if reader.owner else [reader]
                    region.inside.update(found)
                    pending += found
        own = region.inside.union(entries)
        read = (tensor for layer in (*region.boundary, *region.inside) for tensor in layer.reads)
        region.reads = [tensor for tensor in dict.fromkeys(read) if tensor.writer not in own]
    return regions


def _results(region: Region) -> list[list[Tensor]]:
    """What each of the region's programs computes."""
    if not region.is_loop:
        return [[layer.reads[side] for layer in region.exits] for side in (0, 1)]
    tests = [layer.reads[0] for layer in region.layers("TRIP_LIMIT") if layer["kind"] == "WHILE"]
    carried = [layer.reads[1] for layer in region.layers("RECURRENCE")]
    rows = [layer.reads[0] for layer in region.exits if layer["kind"] != "LAST_VALUE"]
    return [tests, [*carried, *rows]]


def _program(members: Sequence[Step], results: list[Tensor], *, asserts: bool) -> Program:
    writers = {tensor: step for step in members for tensor in step.outputs}
    pending = [writers[tensor] for tensor in results if tensor in writers]
    if asserts:
        pending += [s for s in members if isinstance(s, Layer) and s.kind == "ASSERTION"]
    sources: dict[Step, set[Step]] = {}
    while pending:
        if (step := pending.pop()) not in sources:
            sources[step] = {writers[tensor] for tensor in step.reads if tensor in writers}
            pending += sources[step]
    order = list(_in_order(sources))
    if len(order) != len(sources):
        raise Unevaluable("the network has a cycle outside its loops")
    last = {tensor: step for step in order for tensor in (*step.outputs, *step.reads)}
    kept, expired = set(results), defaultdict(list)
    for tensor, step in last.items():
        if tensor not in kept:
            expired[step].append(tensor)
    return Program([(step, expired[step]) for step in order], results)


def _in_order(sources: dict[Step, set[Step]]) -> Iterable[Step]:
    """As near to the parser's order as can be, which is the order of the model's nodes."""
    readers: dict[Step, list[Step]] = defaultdict(list)
    for step, own in sources.items():
        for source in own:
            readers[source].append(step)
    waiting = {step: len(own) for step, own in sources.items()}
    ready = [(step.position, step) for step, count in waiting.items() if not count]
    heapq.heapify(ready)
    while ready:
        step = heapq.heappop(ready)[1]
        yield step
        for reader in readers[step]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, (reader.position, reader))
