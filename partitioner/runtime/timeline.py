"""A schedule while it is being compiled. Backends add their steps, and it adds the copies.

Every tensor is copied at most once in each direction. A result is downloaded as soon as it exists,
but waited for only just before the host reads it. So that the host and the GPU overlap, a GPU block
that is ready goes first, then a CPU block that need not wait, and one that the GPU needs next.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from partitioner.bundle.format import Block, Plan
from partitioner.engines.provider import CudaBinding, CudaModel
from partitioner.engines.runner import Mode
from partitioner.kernels.memory import Memory
from partitioner.runtime.call import Route
from partitioner.runtime.contexts import Contexts
from partitioner.runtime.gpu_code import GpuCode
from partitioner.runtime.graphs import Graphs
from partitioner.runtime.host_models import Models
from partitioner.runtime.operations import Download, Move, Op, OutputDownload, Upload
from partitioner.runtime.record import Step
from partitioner.runtime.segments import Segment, Wait
from partitioner.runtime.slots import Slot
from partitioner.runtime.status import StatusLog
from partitioner.schema.backends import ONNX_RUNTIME, PROVIDER, Backend
from partitioner.schema.residency import Residency, TensorSides
from partitioner.system.notes import Warner
from partitioner.tensors.value_types import is_numeric, numpy_type, parse_type


@dataclass(frozen=True)
class GpuResources:
    """The GPU resources that the schedules of one run context use."""

    code: GpuCode
    memory: Memory
    status: StatusLog
    use_graphs: bool
    rtx_graphs: bool = False  # TensorRT-RTX may capture by itself, for shapes that vary
    contexts: dict[tuple[str, Mode], Contexts] = field(default_factory=dict)  # by block
    bindings: dict[str, CudaBinding] = field(default_factory=dict)  # by block

    def binding(self, block: Block) -> CudaBinding | None:
        """Return the binding of the block on the CUDA provider, or None unless that takes it."""
        provider = self.code.provider
        if block.id not in self.bindings and provider and (model := provider.model(block)):
            self.bindings[block.id] = CudaBinding(model, self.memory)
        return self.bindings.get(block.id)


@dataclass
class _Cursor:
    """The state at one point of the schedule. A region works on a copy."""

    steps: list[Step] = field(default_factory=list)
    residency: Residency[str] = field(default_factory=Residency)
    arriving: dict[str, Segment] = field(default_factory=dict)  # the segment that downloads each
    host_reads: set[str] = field(default_factory=set)  # by any block of this scope
    gpu_reads: set[str] = field(default_factory=set)
    optional_outputs: set[str] = field(default_factory=set)  # outputs that a call need not ask for
    open: Segment | None = None  # the segment that can take further operations
    latest: Segment | None = None
    finished: int = -1  # the number of the last segment that has been waited for


class Timeline:
    """Builds a schedule. A block runs its ONNX model if there is no GPU, or its engine failed."""

    def __init__(
        self, plan: Plan, models: Models, gpu: GpuResources | None, warner: Warner, route: Route
    ) -> None:
        self.models, self.warner = models, warner
        self._plan, self._gpu, self._route = plan, gpu, route
        self.failed = set() if gpu is None else set(gpu.code.failures.reasons)
        self.cursor = _Cursor()
        self.slots: dict[str, Slot] = {}
        self.segments: list[Segment] = []
        # For each tensor: the slots that its last reader frees, or None if it must be kept.
        self.expiry: dict[Slot, list[Slot] | None] = {}
        self.loop_segments: list[range] = []  # each loop's segment numbers, inner loops first
        self._depth = 0  # of loops
        self._downloaded_outputs: set[str] = set()
        outputs = dict.fromkeys(port.name for port in plan.signature.outputs)
        self.host_outputs = [name for name in outputs if name not in route.outputs]
        self.sides = TensorSides(plan.blocks, self.host_outputs, route.outputs, self._backend)

    @property
    def gpu(self) -> GpuResources:
        assert self._gpu is not None
        return self._gpu

    @property
    def is_idle(self) -> bool:
        """Whether the host has waited for all that has been queued."""
        return self.cursor.latest is None or self.cursor.latest.number <= self.cursor.finished

    def slot(self, name: str) -> Slot:
        if name not in self.slots:
            tensor = self._plan.tensors.get(name)
            element = 0 if tensor is None else parse_type(tensor.type).dtype
            self.slots[name] = Slot(name, numpy_type(element) if element else np.dtype(object))
            if self._gpu is not None:  # a buffer allocates on first use
                self.slots[name].pinned = self._gpu.memory.buffer(pinned=True)
        return self.slots[name]

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Return the tensor's shape at the opt input shapes."""
        return tuple(self._plan.tensors[name].shape or ())

    def io_slots(self, block: Block) -> tuple[list[Slot], list[Slot]]:
        return list(map(self.slot, block.inputs)), list(map(self.slot, block.outputs))

    def provider_model(self, block: Block) -> CudaModel | None:
        """Return the block's model on the CUDA provider, if it runs there. Never the original."""
        provider = None if self._gpu is None else self._gpu.code.provider
        if provider is None or self._is_guard_retry(block):
            return None
        if not (provider.has(block) or block.id in self.failed):
            return None
        return provider.model(block)

    def add_blocks(
        self, blocks: list[Block], results: Sequence[str], optional_outputs: Sequence[str] = ()
    ) -> None:
        """Schedule the blocks. The host reads `results`, and `optional_outputs` on request."""
        self.cursor.host_reads.update(results)
        for block in blocks:
            on_host, on_gpu = self.sides.reads(block)
            self.cursor.host_reads.update(on_host)
            self.cursor.gpu_reads.update(on_gpu)
        if optional_outputs:
            inner = {name for block in blocks if block.branches for name in block.inputs}
            self.cursor.optional_outputs = set(optional_outputs) - self.cursor.host_reads - inner
            self.cursor.host_reads.update(inner.intersection(optional_outputs))
        for block in self._in_overlapping_order(blocks):
            self._backend(block).implementation().schedule(self, block)

    @contextmanager
    def region(self, *, repeats: bool = False) -> Iterator[list[Step]]:
        """Collect the steps added meanwhile in the yielded list. They leave the stream idle."""
        outer, first = self.cursor, len(self.segments)
        self.cursor = _Cursor(
            residency=outer.residency.copy(),
            arriving=dict(outer.arriving),
            latest=outer.latest,
            finished=outer.finished,
        )
        self._depth += repeats
        yield self.cursor.steps
        if self.cursor.latest is not outer.latest:
            self.wait_for(self.cursor.latest)
        self._depth -= repeats
        self.cursor = outer
        if repeats:
            self.loop_segments.append(range(first, len(self.segments)))

    def move(self, pairs: Sequence[tuple[str, str]], *others: Op) -> None:
        """Copy tensors within the GPU, each from its source to its target."""
        self.need_on_gpu([source for source, _ in pairs])
        moves = [Move(self.gpu.memory, *map(self.slot, pair)) for pair in pairs]
        if moves or others:
            self.queue([*moves, *others], alone=True)

    def finish_region(self, on_host: Sequence[str]) -> None:
        """Bring a region's results to the host, with one wait for them and for its other work."""
        self._download(on_host)
        if self.cursor.steps and self.cursor.steps[-1] is self.cursor.latest:
            self.wait_for(self.cursor.latest)
        self.need_on_host(on_host)

    def add_host_step(self, step: Step) -> None:
        self.cursor.open = None
        self.cursor.steps.append(step)

    def add_gpu_block(self, op: Op, block: Block) -> None:
        cursor, written = self.cursor, [slot.name for slot in op.writes]
        self.need_on_gpu([slot.name for slot in op.reads])
        segment = self.queue([op], alone=not op.may_capture)  # so its neighbours keep their graphs
        cursor.residency.written_on_gpu(written)
        cursor.arriving.update((name, segment) for name in block.outputs if name not in written)
        self._download([name for name in written if name in cursor.host_reads])
        self.download_outputs([name for name in written if name in cursor.optional_outputs])

    def download_outputs(self, names: Sequence[str]) -> None:
        """Download outputs of the model. Only the end of the call waits for them."""
        self.expiry.update((self.slot(name), None) for name in names)
        on_gpu = self.cursor.residency.gpu_only
        if missing := [
            name for name in names if name in on_gpu and name not in self._downloaded_outputs
        ]:
            self._downloaded_outputs.update(missing)
            self.queue(
                [OutputDownload(self.gpu.memory, self.slot(name)) for name in missing], alone=True
            )

    def queue(self, ops: Sequence[Op], *, alone: bool = False) -> Segment:
        """Add operations to the open segment. If `alone`, to a new one that is never captured."""
        cursor, memory = self.cursor, self.gpu.memory
        if (segment := cursor.open) is None or alone:
            enabled = self.gpu.use_graphs and not alone
            graphs = Graphs(memory, self.warner, enabled=enabled, in_loop=self._depth > 0)
            segment = cursor.latest = Segment(memory, len(self.segments), graphs)
            self.segments.append(segment)
            cursor.steps.append(segment)
        for op in ops:
            segment.add(op)
        cursor.open = None if alone else segment
        return segment

    def need_on_host(self, names: Sequence[str]) -> None:
        """Add the downloads and the wait after which the host can read these tensors."""
        self._download(names)
        self.expiry.update((self.slot(name), None) for name in names)
        due = [self.cursor.arriving[name] for name in names if name in self.cursor.arriving]
        self.wait_for(max(due, key=lambda segment: segment.number, default=None))

    def need_on_gpu(self, names: Sequence[str]) -> None:
        """Add uploads for those of the tensors that the GPU lacks."""
        if missing := self.cursor.residency.upload(names):
            self.need_on_host(missing)
            self.queue([Upload(self.gpu.memory, self.slot(name)) for name in missing])

    def wait_for(self, segment: Segment | None) -> None:
        if segment is not None and segment.number > self.cursor.finished:
            self.cursor.finished = segment.number
            self.add_host_step(Wait(self.gpu.memory, segment, self.gpu.status))

    def _download(self, names: Sequence[str]) -> None:
        """Download what the host lacks, and end the segment so that a wait excludes later work."""
        if missing := self.cursor.residency.download(names):
            segment = self.queue([Download(self.gpu.memory, self.slot(name)) for name in missing])
            self.cursor.arriving.update(dict.fromkeys(missing, segment))
            self.cursor.open = None

    def _is_guard_retry(self, block: Block) -> bool:
        """Whether a failed guard sends the block to the CPU. The CUDA provider checks no data."""
        return self._route.on_fallback_models and block.has_guards

    def _backend(self, block: Block) -> Backend:
        if self._is_guard_retry(block):
            return ONNX_RUNTIME
        runs_fallback = block.backend.on_gpu and (self._gpu is None or block.id in self.failed)
        if not runs_fallback and block.backend is not ONNX_RUNTIME:
            return block.backend
        if self.provider_model(block) is None:
            return ONNX_RUNTIME
        types = (self._plan.tensors[name].type for name in (*block.inputs, *block.outputs))
        return PROVIDER if all(map(is_numeric, types)) else ONNX_RUNTIME

    def _in_overlapping_order(self, blocks: list[Block]) -> Iterator[Block]:
        """Yield the blocks in topological order. Schedule each before asking for the next."""
        writer = {name: index for index, block in enumerate(blocks) for name in block.outputs}
        waiting = [  # the original model may return one of its inputs
            {writer[name] for name in block.inputs if name in writer} - {index}
            for index, block in enumerate(blocks)
        ]
        readers: list[list[int]] = [[] for _ in blocks]
        for index, sources in enumerate(waiting):
            for source in sources:
                readers[source].append(index)
        ready = {index for index, sources in enumerate(waiting) if not sources}
        while ready:
            index = min(ready, key=lambda index: (self._priority(blocks[index]), index))
            ready.remove(index)
            yield blocks[index]
            for reader in readers[index]:
                waiting[reader].remove(index)
                if not waiting[reader]:
                    ready.add(reader)

    def _priority(self, block: Block) -> tuple[bool, ...]:
        """Rank a block that is ready, so that neither the GPU nor the host idles without need.

        The lowest goes first: a GPU block, then a CPU block that need not wait for the GPU. Among
        equals, it is one whose results the GPU reads.
        """
        if self._backend(block).on_gpu:
            return ()
        cursor = self.cursor
        due = (cursor.arriving[name] for name in block.inputs if name in cursor.arriving)
        must_wait = any(segment.number > cursor.finished for segment in due)
        return must_wait, cursor.gpu_reads.isdisjoint(block.outputs)
