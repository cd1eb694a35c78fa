"""`InferenceSession`: runs a bundle as ONNX Runtime runs a model."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from partitioner.bundle.cache import Cache
from partitioner.bundle.format import Plan, all_blocks
from partitioner.bundle.reader import Bundle
from partitioner.errors import DeviceError, FeedError, OptionError
from partitioner.kernels.device import open_device
from partitioner.model.signature import FeedChecker, Port, on_gpu, unknown_name
from partitioner.planning.options import PathLike, libraries
from partitioner.planning.ranges import InputRange
from partitioner.planning.shapes.synthesis import OPT, synthesise
from partitioner.runtime.lanes import Call, GpuLane, HostLane, LanePool
from partitioner.runtime.record import Placement, Record, Span, Warner
from partitioner.runtime.resources import GpuCode, HostModels

_WARM_UP_RUNS = 5  # enough for buffers to settle and graphs to be captured


class InferenceSession:
    """A loaded bundle. It may be called from many threads, and never builds an engine.

    With `device="auto"`, whatever keeps the GPU from being used warns once, and the twins run
    on the CPU instead. With `device="cuda"` it raises `DeviceError`. With either, a block whose
    inputs lie outside its ranges runs its twin, with one warning.
    """

    def __init__(
        self,
        bundle: PathLike,
        device: str = "auto",
        *,
        device_id: int = 0,
        backend: str = "cuda-bindings",
        fallback_provider: str = "cpu",
        max_concurrency: int = 4,
        cuda_graphs: bool = True,
        threads: int = 0,
        custom_op_libraries: Sequence[PathLike] = (),
        plugin_libraries: Sequence[PathLike] = (),
        cache_dir: PathLike | None = None,
        no_cache: bool = False,
    ) -> None:
        _choice("device", device, ("auto", "cuda", "cpu"))
        _choice(
            "fallback_provider", fallback_provider, ("cpu",) if device == "cpu" else ("cpu", "cuda")
        )
        for name, value, least in (
            ("device_id", device_id, 0),
            ("max_concurrency", max_concurrency, 1),
            ("threads", threads, 0),
        ):
            if not isinstance(value, int) or value < least:
                raise OptionError(f"{name} is {value!r}; give a whole number from {least} up")
        opened = Bundle(bundle)
        plan = self._plan = opened.plan
        self._strict, self._warn, self._latest = device == "cuda", Warner(), threading.local()
        self._check, self._output_names = (
            FeedChecker(plan.signature),
            [port.name for port in plan.signature.outputs],
        )
        models = HostModels(opened, libraries(custom_op_libraries), threads)
        self._host = LanePool(partial(HostLane, plan, models, self._warn), max_concurrency)
        self._gpu: LanePool | None = None
        self._code: GpuCode | None = None
        self._off_gpu = 'device="cpu" was asked for'
        if fallback_provider == "cuda":
            try:
                models.use_cuda(device_id)
            except DeviceError as error:
                self._give_up("provider", error, "the fallback blocks run on the CPU")
        self._host_device = models.device
        needs_gpu = any(block.device != "cpu" for block in all_blocks(plan.blocks))
        if device == "cuda" or (device == "auto" and needs_gpu):
            try:
                cache = None if no_cache else Cache(cache_dir)
                self._open_gpu(
                    opened,
                    models,
                    device_id,
                    backend,
                    libraries(plugin_libraries),
                    cache,
                    cuda_graphs,
                    max_concurrency,
                )
            except DeviceError as error:
                self._off_gpu = str(error)
                self._give_up("gpu", error, "every block runs on the CPU")
        if self._gpu is None:
            self._host.give_back(self._host.take())
        self._close = weakref.finalize(self, _close, self._host, self._gpu, self._code)
        self._close.atexit = False  # a call on a daemon thread must not keep the process alive

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def device(self) -> str:
        """`cuda` if the GPU blocks are loaded on a GPU, else `cpu`."""
        return "cpu" if self._gpu is None else "cuda"

    def get_inputs(self) -> list[Port]:
        return list(self._plan.signature.inputs)

    def get_outputs(self) -> list[Port]:
        return list(self._plan.signature.outputs)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
        *,
        output_device: str = "cpu",
    ) -> list[Any]:
        """The named outputs, or all of them. They are the caller's: no later call changes them.

        Inputs may be device arrays. With `output_device="cuda"`, numeric outputs are too.
        `run_options` is accepted for ONNX Runtime's sake, and has no effect.
        """
        names = self._output_names
        if output_names:
            names = [output_names] if isinstance(output_names, str) else list(output_names)
            for name in names:
                if name not in self._output_names:
                    raise FeedError(unknown_name("output", name, self._output_names))
        if output_device != "cpu":
            _choice("output_device", output_device, ("cpu", "cuda"))
        results = self._call(input_feed, None, output_device == "cuda")
        return [results[name] for name in names]

    def placements(self) -> list[Placement]:
        """Where each block really ran in this thread's latest call."""
        record: Record | None = getattr(self._latest, "record", None)
        return (
            [] if record is None else list(record.placements(self._plan.blocks, self._host_device))
        )

    def profile(self, input_feed: Mapping[str, Any]) -> list[Span]:
        """Run once, waiting for and timing each block and copy. That is slower than `run`."""
        spans: list[Span] = []
        self._call(input_feed, spans, False)
        return spans

    def warm_up(self, *feeds: Mapping[str, Any]) -> None:
        """Compile kernels, size buffers and capture graphs, for these feeds or the opt shapes."""
        if not feeds:
            ranges = {
                name: InputRange(span, [None] * len(span[0]))
                for name, span in self._plan.input_ranges.items()
            }
            feeds = (synthesise(self._plan.signature, ranges, [], OPT),)
        for _ in range(1 if self._gpu is None else _WARM_UP_RUNS):
            for feed in feeds:
                self.run(None, feed)
        if self._code is not None:
            self._code.save()

    def close(self) -> None:
        """Wait for the calls in flight, then free everything."""
        self._close()

    def _open_gpu(
        self,
        bundle: Bundle,
        models: HostModels,
        index: int,
        backend: str,
        plugins: tuple[str, ...],
        cache: Cache | None,
        graphs: bool,
        limit: int,
    ) -> None:
        code = GpuCode(bundle, open_device(index, backend), plugins, cache)
        pool = LanePool(partial(GpuLane, bundle.plan, models, self._warn, code, graphs), limit)
        try:
            pool.give_back(pool.take())
        except BaseException:
            code.close()
            raise
        self._gpu, self._code = pool, code

    def _give_up(self, subject: str, error: DeviceError, consequence: str) -> None:
        if self._strict:
            raise DeviceError(f'{error}; with device "auto", {consequence} instead') from error
        self._warn(subject, f"{consequence}: {error}")

    def _call(
        self, given: Mapping[str, Any], spans: list[Span] | None, gpu_outputs: bool
    ) -> dict[str, Any]:
        feed = self._check(given)
        gpu_inputs = [
            n for n, value in feed.items() if type(value) is not np.ndarray and on_gpu(value)
        ]
        call = Call(feed, spans, tuple(gpu_inputs), gpu_outputs)
        off_gpu = self._off_gpu
        if self._gpu is not None:
            try:
                return self._on(self._gpu, "", call)
            except DeviceError as error:
                if gpu_inputs or gpu_outputs:
                    raise
                off_gpu = str(error)
                self._give_up("call", error, "a call that the GPU fails runs on the CPU")
        elif gpu_inputs or gpu_outputs:
            raise DeviceError(
                "this session runs on the CPU, so it has no use for device arrays; open it with "
                'device="cuda"'
            )
        return self._on(self._host, off_gpu, call)

    def _on(self, pool: LanePool, off_gpu: str, call: Call) -> dict[str, Any]:
        record = self._latest.record = Record(off_gpu, {}, {})
        lane = pool.take()
        kept: HostLane | None = lane
        try:
            return lane.run(call, record)
        except DeviceError:
            kept = None  # its state is unknown, and its memory may be what the GPU lacks
            lane.close()
            raise
        finally:
            pool.give_back(kept)


def _close(host: LanePool, gpu: LanePool | None, code: GpuCode | None) -> None:
    if gpu is not None and code is not None:
        gpu.close()
        code.close()
    host.close()


def _choice(name: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise OptionError(f"{name} is {value!r}; choose from {', '.join(allowed)}")
