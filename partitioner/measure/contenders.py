"""The interface of a benchmark's contenders, and the bundle's implementation of it."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partitioner.bundle.format import Plan
from partitioner.errors import DeviceError, PartitionerError
from partitioner.kernels.arrays import ForeignArray
from partitioner.kernels.device import Device, releasing
from partitioner.kernels.memory import Memory
from partitioner.measure.decoding import Script, Shapes
from partitioner.measure.results import Contender
from partitioner.runtime.binding import IOBinding
from partitioner.runtime.record import Placement
from partitioner.runtime.session import InferenceSession
from partitioner.runtime.state import State
from partitioner.system.paths import PathLike
from partitioner.tensors.signature import Feed
from partitioner.tensors.value_types import is_numeric


class Unavailable(PartitionerError):
    """This contender cannot run here."""


@dataclass(frozen=True)
class Contest:
    """What every contender is given."""

    plan: Plan
    feed: Feed
    device: Device | None
    on_device: bool  # the inputs lie on the GPU, and the outputs stay there
    custom_ops: tuple[str, ...]
    plugins: tuple[str, ...]
    script: Script | None = None  # for a model with state
    no_gpu: str = ""  # why there is no device

    @property
    def gpu(self) -> Device:
        assert self.device is not None
        return self.device

    def output_shapes(self, outputs: list[Any]) -> Shapes:
        """Return the output shapes that the signature predicts and `outputs` confirm.

        A user could bind those outputs to memory.
        """
        sizes: dict[object, int] = {}
        for port in self.plan.signature.inputs:
            shape = getattr(self.feed[port.name], "shape", ())
            axes = zip(port.shape, shape, strict=False)
            sizes |= {dim: size for dim, size in axes if isinstance(dim, str)}
        return {
            port.name: array.shape
            for port, array in zip(self.plan.signature.outputs, outputs, strict=True)
            if port.ranked and is_numeric(port.type)
            if array.shape == tuple(sizes.get(size, size) for size in port.shape)
        }


class Caller(NamedTuple):
    """Makes a contender's calls, from one thread at a time."""

    call: Callable[[], object]  # what is timed; it ends when the outputs are finished
    outputs: Callable[[], list[Any]]  # the same, and then it brings them to the host


class DecodeLoop(NamedTuple):
    """Runs a contender's model with state, one step at a time."""

    reset: Callable[[], object]  # to the script's start
    step: Callable[[Feed], list[Any]]  # from and to host arrays, apart from the state


class Alternative(NamedTuple):
    """Another way to make a contender's calls, which is used if it is right and faster."""

    calls: Caller | DecodeLoop
    adopt: Callable[[], None]  # records that it is in use


@dataclass(frozen=True)
class Loaded:
    """A contender that is ready to run."""

    caller: Callable[[], Caller]  # makes a new one each time
    stepping: Callable[[Script], DecodeLoop]
    build_seconds: float = 0  # spent while loading, on work that a deployment would do beforehand
    # Runs after the first call, and returns whether new callers will be faster than the first.
    tune: Callable[[], bool] = lambda: False
    # Runs last. It may offer a way of calling that suits only one thread, and may be faster.
    alternative: Callable[[], Alternative | None] = lambda: None


class Buffers:
    """Memory for a contender's inputs and outputs, as its user would allocate it."""

    def __init__(self, device: Device) -> None:
        self._device, self._memory = device, Memory(device)

    def close(self) -> None:
        with releasing(self._device):
            self._memory.close()

    @property
    def stream(self) -> int:
        with self._device:
            self._memory.open()
        return self._memory.stream

    def empty(self, shape: tuple[int, ...], dtype: Any) -> ForeignArray:
        array, buffer = ForeignArray(0, shape, dtype, None, None), self._memory.buffer()
        with self._device:
            buffer.reserve(array.nbytes)
        array.address = buffer.address
        return array

    def pinned(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        with self._device:
            return self._memory.buffer(pinned=True).view(shape, dtype)

    def upload(self, feed: Feed) -> Feed:
        """Copy a feed to the GPU. What a GPU cannot hold, such as strings, stays on the host."""
        moved = {}
        for name, value in feed.items():
            if isinstance(value, np.ndarray) and value.dtype.kind != "O":
                moved[name] = self.empty(value.shape, value.dtype)
                with self._device:
                    self._memory.open()
                    self._memory.write_at(moved[name].address, value)
        return {name: value for name, value in (feed | moved).items() if value is not None}


class BundleContender:
    """The bundle as a contender. `options` are those of `InferenceSession`."""

    session: InferenceSession

    def __init__(self, bundle: PathLike, contest: Contest, options: dict[str, Any]) -> None:
        self._bundle, self._contest, self._options = bundle, contest, options
        self._bindings: list[IOBinding] = []
        self._state: State | None = None
        self._shapes: Shapes = {}  # of the outputs that are bound to memory

    @contextlib.contextmanager
    def load(self) -> Iterator[Loaded]:
        contest = self._contest
        with contextlib.ExitStack() as stack:
            caller = self._host_caller
            if contest.on_device:  # first, so that the buffers outlast the session's graphs
                buffers = stack.enter_context(contextlib.closing(Buffers(contest.gpu)))
                caller = partial(self._bound_caller, buffers, buffers.upload(contest.feed))
            self.session = stack.enter_context(InferenceSession(self._bundle, **self._options))
            stack.callback(self._release)
            if contest.on_device and self.session.device != "cuda":
                raise DeviceError(
                    "--on-device needs a bundle that runs on the GPU, and no block of this one "
                    "does here; leave the flag out, or give --device cuda"
                )
            yield Loaded(caller, self._stepping, tune=self._tune)

    def warm_up(self) -> None:
        """Warm the session up. Call this after the first call, once all callers exist."""
        script = self._contest.script
        if script is None:
            feeds: list[Feed | IOBinding] = [*self._bindings]
            self.session.warm_up(*feeds or [self._contest.feed])
        elif script.is_steady:  # otherwise a graph would serve one step only
            self.session.warm_up(script.steps[-1], state=self._state, concurrency=1)

    def record_placements(self, contender: Contender) -> None:
        """Record where the blocks ran, and whether any fell back."""
        by_block: dict[str, Placement] = {}
        for _ in self._each_call():
            for placement in self.session.placements():
                if placement.reason or placement.block not in by_block:
                    by_block[placement.block] = placement
        counts = Counter(placement.device for placement in by_block.values())
        parts = (f"{n} block{'s' * (n > 1)} on {name}" for name, n in counts.items())
        contender.setup = ", ".join(parts)
        contender.precision = self._contest.plan.settings.precision
        wants_cuda = self._options.get("fallback_provider") == "cuda"
        if fell_back := [placement for placement in by_block.values() if placement.reason]:
            contender.status = "fell back"
            first = f"the first to {fell_back[0].device}: {fell_back[0].reason}"
            contender.reason = f"{len(fell_back)} of its blocks fell back, {first}"
        elif wants_cuda and counts["cpu"] and not counts["onnxruntime-cuda"]:
            contender.status = "fell back"
            contender.reason = (
                "ONNX Runtime's CUDA provider was asked for, and took none of its blocks"
            )

    def _each_call(self) -> Iterator[object]:
        """Make the calls that are timed, and yield after each."""
        session, script = self.session, self._contest.script
        if script is not None and self._state is not None:
            self._state.reset(script.start)
            for feed in (script.prompt, *script.steps):
                yield session.run(None, feed, state=self._state)
        elif self._bindings:
            session.run_with_iobinding(self._bindings[0])
            yield None
        else:
            yield session.run(None, self._contest.feed)

    def _tune(self) -> bool:
        """Learn which outputs can be bound to memory, and return whether to make new callers."""
        if self._bindings:
            self._shapes = self._contest.output_shapes(self._bindings.pop().copy_outputs_to_cpu())
        return self._contest.on_device

    def _release(self) -> None:
        self._bindings, self._state = [], None

    def _host_caller(self) -> Caller:
        run = partial(self.session.run, None, self._contest.feed)
        return Caller(run, run)

    def _bound_caller(self, buffers: Buffers, inputs: Feed) -> Caller:
        session, contest, shapes = self.session, self._contest, self._shapes
        self._bindings.append(binding := session.io_binding())
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        for port in session.get_outputs():
            if port.name in shapes:
                memory = buffers.empty(shapes[port.name], port.dtype)
                binding.bind_ortvalue_output(port.name, memory)
            else:
                binding.bind_output(port.name, "cuda", contest.gpu.info.index)

        def outputs() -> list[Any]:
            session.run_with_iobinding(binding)
            return binding.copy_outputs_to_cpu()

        return Caller(partial(session.run_with_iobinding, binding), outputs)

    def _stepping(self, script: Script) -> DecodeLoop:
        state = self._state = self.session.new_state(script.pairs, script.start)
        step = partial(self.session.run, None, state=state)
        return DecodeLoop(partial(state.reset, script.start), step)
