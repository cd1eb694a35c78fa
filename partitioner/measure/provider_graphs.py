"""A session whose provider replays a CUDA graph of its own.

That needs a session of its own, one thread, and inputs and outputs at fixed addresses on the GPU.
A plain `run` on it would return the numbers of an earlier call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from partitioner.engines.onnx_runtime import OrtError, OrtModel
from partitioner.engines.ort_providers import BoundModel
from partitioner.errors import DeviceError
from partitioner.measure.contenders import Buffers, Caller, Contest, DecodeLoop
from partitioner.measure.decoding import Script
from partitioner.tensors.signature import Feed


class GraphedModel:
    """`model` computes on the stream of `buffers`. `feed` and `outputs` give the shapes."""

    def __init__(
        self, model: OrtModel, contest: Contest, buffers: Buffers, feed: Feed, outputs: list[Any]
    ) -> None:
        self._device, self._stream, self._feed = contest.gpu, buffers.stream, feed
        self._bound, self._on_device = BoundModel(model, contest.gpu.info.index), contest.on_device
        results = dict(zip(model.outputs, outputs, strict=True))
        self._inputs = buffers.upload(feed)
        self._outputs = {name: buffers.empty(a.shape, a.dtype) for name, a in results.items()}
        self._sent, self._received = (
            {name: buffers.pinned(a.shape, a.dtype) for name, a in side.items()}
            for side in (feed, results)
        )
        for name, array in self._inputs.items():
            self._bound.bind_input(name, array)
        for name, array in self._outputs.items():
            self._bound.bind_output(name, array)

    def caller(self) -> Caller:
        def through_the_host() -> list[Any]:
            self._upload(self._feed)
            self._run()
            return self._download(self._outputs)

        return Caller(self._run if self._on_device else through_the_host, through_the_host)

    def stepping(self, script: Script) -> DecodeLoop:
        """Return a loop that copies the state back within the GPU, since addresses must stay."""
        others = [name for name in self._outputs if name not in script.pairs]

        def step(feed: Feed) -> list[Any]:
            self._upload(feed)
            self._run()
            with self._device:
                for output, name in script.pairs.items():
                    if (source := self._outputs[output]).nbytes:
                        target = self._inputs[name].address
                        self._device.copy(target, source.address, source.nbytes, self._stream)
            return self._download(others)

        return DecodeLoop(lambda: self._upload(script.start), step)

    def _run(self) -> None:
        """Run the session. If it fails in a capture, end that, or all later allocations fail."""
        try:
            self._bound.run()
        except OrtError:
            with contextlib.suppress(DeviceError), self._device:
                self._device.destroy_graph(self._device.end_capture(self._stream))
            raise

    def _upload(self, feed: Feed) -> None:
        with self._device:
            for name, array in feed.items():
                np.copyto(pinned := self._sent[name], array)
                if pinned.size:
                    target = self._inputs[name].address
                    self._device.upload(target, pinned.ctypes.data, pinned.nbytes, self._stream)

    def _download(self, names: Iterable[str]) -> list[Any]:
        with self._device:
            for name in names:
                if (pinned := self._received[name]).size:
                    source = self._outputs[name].address
                    self._device.download(pinned.ctypes.data, source, pinned.nbytes, self._stream)
            self._device.synchronize(self._stream)
        return [self._received[name].copy() for name in names]
