"""Compiles a plan into a flat list of steps.

Every tensor is copied at most once in each direction. A result is sent for as soon as it exists,
but waited for only just before the host reads it, and a GPU block that is ready goes ahead of any
CPU block, so that the two overlap.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from partitioner.bundle.format import Block, Plan
from partitioner.errors import BundleError
from partitioner.kernels.memory import Buffer, Memory, Store
from partitioner.kernels.operators import make_operator
from partitioner.model.kinds import numpy_type, parse_type
from partitioner.runtime.failures import Detour
from partitioner.runtime.gpu_ops import Download, EngineOp, KernelOp, Op, Twins, Upload
from partitioner.runtime.gpu_steps import Export, Import, Segment, Wait
from partitioner.runtime.host_steps import IfStep, OrtStep, PinnedOrtStep, Step
from partitioner.runtime.record import Warner
from partitioner.runtime.resources import GpuCode, HostModels
from partitioner.runtime.slots import Slot


@dataclass(frozen=True)
class Gpu:
    code: GpuCode
    memory: Memory
    use_graphs: bool
    engines: list[EngineOp] = field(default_factory=list)  # each owns a context


@dataclass
class Schedule:
    steps: list[Step]
    inputs: list[Slot]
    outputs: dict[str, Slot]
    segments: list[Segment]
    slots: list[Slot]


@dataclass
class _Position:
    """Where the tensors are at one point of the schedule. A branch works on a copy."""

    steps: list[Step] = field(default_factory=list)
    on_gpu: set[str] = field(default_factory=set)
    away: set[str] = field(default_factory=set)  # not on the host, and not sent for
    arriving: dict[str, Segment] = field(default_factory=dict)
    open: Segment | None = None
    latest: Segment | None = None
    finished: int = -1  # the number of the last segment that has been waited for


class Compiler:
    """Without a GPU, every block runs its ONNX model. So does one whose engine has failed."""

    def __init__(self, plan: Plan, models: HostModels, gpu: Gpu | None, warn: Warner) -> None:
        self._plan, self._models, self._gpu, self._twins = plan, models, gpu, Twins(models, warn)
        self._failed = set() if gpu is None else set(gpu.code.failures.reasons)
        self._slots: dict[str, Slot] = {}
        self._segments: list[Segment] = []
        self._at = _Position()
        self._last_reader: dict[Slot, OrtStep | None] = {}  # None if another kind of step needs it

    def __call__(self, gpu_inputs: Collection[str] = (), gpu_outputs: bool = False) -> Schedule:
        signature, at = self._plan.signature, self._at
        names = [port.name for port in signature.outputs]
        exported = [n for n in names if gpu_outputs and self._slot(n).dtype.kind in "biuf"]
        hosted = [name for name in names if name not in exported]
        if gpu_inputs:  # a new array arrives on every call, so this cannot be a graph
            self._queue([Import(self._memory, self._slot(name)) for name in gpu_inputs], alone=True)
            at.on_gpu.update(gpu_inputs)
            at.away.update(gpu_inputs)
        self._blocks(self._plan.blocks, hosted)
        outputs = {name: self._slot(name) for name in names}
        if exported:
            self._need_on_gpu(exported)
            outputs.update((name, Slot(name, outputs[name].dtype)) for name in exported)
            self._queue(
                [Export(self._memory, self._slot(n), outputs[n]) for n in dict.fromkeys(exported)],
                alone=True,
            )
        self._need_on_host(hosted)
        self._wait_for(at.latest)  # the buffers must be idle when the next call starts
        for slot, step in self._last_reader.items():
            if step is not None:
                step.expired.append(slot)
        if self._gpu is not None:
            self._share_buffers()
        inputs = [self._slot(port.name) for port in signature.inputs]
        return Schedule(
            at.steps, inputs, outputs, self._segments, [*self._slots.values(), *outputs.values()]
        )

    @property
    def _memory(self) -> Memory:
        assert self._gpu is not None
        return self._gpu.memory

    def _slot(self, name: str) -> Slot:
        if name not in self._slots:
            tensor = self._plan.tensors.get(name)
            element = 0 if tensor is None else parse_type(tensor.type).dtype
            slot = self._slots[name] = Slot(
                name, numpy_type(element) if element else np.dtype(object)
            )
            if self._gpu is not None:
                slot.pinned = self._memory.buffer(pinned=True)  # it allocates on first use
        return self._slots[name]

    def _runs_on_gpu(self, block: Block) -> bool:
        return self._gpu is not None and block.device != "cpu" and block.id not in self._failed

    def _blocks(self, blocks: list[Block], results: list[str]) -> None:
        host_reads, gpu_reads = set(results), set()
        for block in blocks:
            if self._runs_on_gpu(block):
                host_reads.update(block.shape_inputs)
                gpu_reads.update(set(block.inputs).difference(block.shape_inputs))
            else:
                host_reads.update([block.condition or ""] if block.branches else block.inputs)
        for block in self._ordered(blocks):
            if self._runs_on_gpu(block):
                self._gpu_block(block, host_reads)
            elif block.branches:
                self._if_block(block)
            else:
                self._host_block(block, gpu_reads)

    def _ordered(self, blocks: list[Block]) -> Iterable[Block]:
        writer = {name: index for index, block in enumerate(blocks) for name in block.outputs}
        waiting = [{writer[name] for name in block.inputs if name in writer} for block in blocks]
        readers: list[list[int]] = [[] for _ in blocks]
        for index, sources in enumerate(waiting):
            for source in sources:
                readers[source].append(index)
        ready = sorted(
            (not self._runs_on_gpu(b), i) for i, b in enumerate(blocks) if not waiting[i]
        )
        while ready:
            index = heapq.heappop(ready)[1]
            yield blocks[index]
            for reader in readers[index]:
                waiting[reader].remove(index)
                if not waiting[reader]:
                    heapq.heappush(ready, (not self._runs_on_gpu(blocks[reader]), reader))

    def _host_block(self, block: Block, gpu_reads: set[str]) -> None:
        self._need_on_host(block.inputs)
        inputs, outputs = (
            [self._slot(name) for name in side] for side in (block.inputs, block.outputs)
        )
        model, uploaded = self._models(block), [slot for slot in outputs if slot.name in gpu_reads]
        if (
            uploaded
            and not model.opaque
            and all(slot.dtype.kind in "biuf" for slot in (*inputs, *outputs))
        ):
            step: OrtStep = PinnedOrtStep(block, model, inputs, outputs, uploaded)
        else:
            step = OrtStep(block, model, inputs, outputs)
        self._last_reader.update(dict.fromkeys(inputs, step))
        if self._gpu is not None and block.id in self._failed:
            self._host_step(Detour(block, self._gpu.code.failures, self._twins.warn))
        self._host_step(step)

    def _if_block(self, block: Block) -> None:
        condition = block.condition or ""
        self._need_on_host([condition])
        outer, branches = self._at, []
        for branch in block.branches:
            self._at = _Position(
                [],
                set(outer.on_gpu),
                set(outer.away),
                dict(outer.arriving),
                None,
                outer.latest,
                outer.finished,
            )
            self._blocks(branch.blocks, branch.outputs)
            self._need_on_host(branch.outputs)
            if self._at.latest is not outer.latest:
                self._wait_for(self._at.latest)
            branches.append((self._at.steps, [self._slot(name) for name in branch.outputs]))
        self._at = outer
        self._host_step(
            IfStep(block, self._slot(condition), branches, [self._slot(n) for n in block.outputs])
        )

    def _host_step(self, step: Step) -> None:
        self._at.open = None
        self._at.steps.append(step)

    def _gpu_block(self, block: Block, host_reads: set[str]) -> None:
        assert self._gpu is not None
        code, memory, at = self._gpu.code, self._memory, self._at
        inputs, outputs = (
            [self._slot(name) for name in side] for side in (block.inputs, block.outputs)
        )
        op: EngineOp | KernelOp
        if block.engine is not None:
            engine = code.engines[block.engine]
            if (len(engine.inputs), len(engine.outputs)) != (len(inputs), len(outputs)):
                raise BundleError(
                    f"the engine of block {block.id} does not match the plan; build the bundle "
                    "again"
                )
            op = EngineOp(memory, block, inputs, outputs, engine, self._twins, code.failures)
            self._gpu.engines.append(op)
            self._need_on_host([slot.name for slot in op.valued])
        else:
            assert code.kernels is not None
            operator = make_operator(block.ops[0], block.kernel or {}, code.kernels, memory)
            op = KernelOp(memory, block, inputs, outputs, operator, self._twins)
        self._need_on_gpu([slot.name for slot in op.reads])
        segment = self._queue([op])
        made = [slot.name for slot in op.writes]
        at.on_gpu.update(made)
        at.away.update(made)
        at.arriving.update((slot.name, segment) for slot in outputs if slot not in op.writes)
        self._send_for([name for name in made if name in host_reads])

    def _queue(self, ops: list[Op], *, alone: bool = False) -> Segment:
        assert self._gpu is not None
        at = self._at
        if at.open is None or alone:
            graphs = self._gpu.use_graphs and not alone
            at.open = at.latest = Segment(
                self._memory, len(self._segments), graphs, self._twins.warn
            )
            self._segments.append(at.open)
            at.steps.append(at.open)
        segment = at.open
        for op in ops:
            segment.add(op)
        if alone:
            at.open = None
        return segment

    def _send_for(self, names: list[str]) -> None:
        """The segment ends here, so that waiting for these does not mean waiting for later work."""
        at = self._at
        if missing := [name for name in dict.fromkeys(names) if name in at.away]:
            segment = self._queue([Download(self._memory, self._slot(name)) for name in missing])
            at.away.difference_update(missing)
            at.arriving.update(dict.fromkeys(missing, segment))
            at.open = None

    def _need_on_host(self, names: list[str]) -> None:
        self._send_for(names)
        self._last_reader.update((self._slot(name), None) for name in names)
        due = [self._at.arriving[name] for name in names if name in self._at.arriving]
        self._wait_for(max(due, key=lambda segment: segment.number, default=None))

    def _need_on_gpu(self, names: list[str]) -> None:
        if missing := [name for name in dict.fromkeys(names) if name not in self._at.on_gpu]:
            self._need_on_host(missing)
            self._queue([Upload(self._memory, self._slot(name)) for name in missing])
            self._at.on_gpu.update(missing)

    def _wait_for(self, segment: Segment | None) -> None:
        if segment is not None and segment.number > self._at.finished:
            self._at.finished = segment.number
            self._host_step(Wait(self._memory, segment))

    def _share_buffers(self) -> None:
        """Work on one stream runs in order, so a buffer is free once its last reader is queued."""
        ops = [op for segment in self._segments for op in segment.ops]
        last = {slot: op for op in ops for slot in (*op.reads, *op.writes)}
        planned: dict[Store, int] = {}
        free: list[Store] = []
        placed: dict[Slot, Store] = {}
        for op in ops:
            for slot in (slot for slot in op.writes if slot not in placed):
                size = self._plan.tensors[slot.name].bytes
                if free:
                    store = min(free, key=lambda other: abs(planned[other] - size))
                    free.remove(store)
                else:
                    store = self._memory.store()
                placed[slot], slot.buffer = store, Buffer(store)
                planned[store] = max(planned.get(store, 0), size)
            free += [
                placed[slot] for slot in dict.fromkeys((*op.reads, *op.writes)) if last[slot] is op
            ]
