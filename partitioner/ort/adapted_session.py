"""Our runtime session, adapted to the settings and the `OrtValue`s of ONNX Runtime's interface."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from partitioner.errors import FeedError
from partitioner.kernels.device import LEGACY_STREAM, synchronize_gpu
from partitioner.ort.lifetime import keep_after_fork
from partitioner.ort.settings import OrtSettings
from partitioner.ort.values import on_cuda
from partitioner.runtime.counts import Fallbacks
from partitioner.runtime.session import InferenceSession
from partitioner.tensors.value_types import numpy_type


class Outcome(NamedTuple):
    """Where a call did not run as planned."""

    fallbacks: Fallbacks = ()
    out_of_range: str = ""  # why a block ran its fallback model, if its inputs made one do so


_AS_PLANNED = Outcome()


class AdaptedSession(InferenceSession):
    """A bundle's session. Like ONNX Runtime, it captures any CUDA graphs on its first call."""

    def __init__(
        self, bundle: Path, settings: OrtSettings, *, device: str, fallback_on_cuda: bool
    ) -> None:
        self._may_use_cpu = not settings.forbids_cpu
        super().__init__(
            bundle,
            device,
            fallback_provider="cuda" if fallback_on_cuda else "cpu",
            cuda_graphs=settings.cuda_graphs,
            **settings.for_session,
        )
        keep_after_fork(self)
        self._settings = settings
        self._has_float8_output = any("float8" in port.type for port in self.get_outputs())
        self._needs_capture = settings.cuda_graphs and self._usable_code() is not None

    def run_feed(self, output_names: Any, feed: Mapping[str, Any]) -> list[Any]:
        """Run a feed that may hold `OrtValue`s on the GPU."""
        if any(map(on_cuda, feed.values())):
            feed = {
                n: _OnStream(n, v, self._settings) if on_cuda(v) else v for n, v in feed.items()
            }
        if self._needs_capture:
            self._capture_graphs(feed)
        results = self.run(output_names, feed)
        return list(map(_as_onnx_runtime_gives, results)) if self._has_float8_output else results

    def outcome(self) -> Outcome:
        """Describe this thread's latest call."""
        record = getattr(self._latest, "record", None)
        if record is None or not record.fallbacks:
            return _AS_PLANNED
        reasons = (f"in block {block}, {why}" for block, why in record.runtime_fallbacks.items())
        return Outcome(record.fallbacks, next(reasons, ""))

    def run_binding(self, binding: Any, *, waits: bool) -> None:
        """Run an I/O binding. Only a call on the user's stream can skip waiting for its outputs."""
        if self._needs_capture:
            self._capture_graphs(binding)
        self.run_with_iobinding(binding, stream=self._settings.stream)
        if waits and self._settings.stream is not None:
            binding.synchronize_outputs()

    def _capture_graphs(self, call: Any) -> None:
        self._needs_capture = False
        synchronize_gpu(self._settings.device_id)  # a warm-up follows no stream of the user's
        self.warm_up(call, concurrency=1)


def _as_onnx_runtime_gives(result: Any) -> Any:
    """ONNX Runtime returns FP8 as its bytes."""
    return (
        result.view("uint8") if str(getattr(result, "dtype", "")).startswith("float8") else result
    )


class _OnStream:
    """An `OrtValue` and the stream that may be writing it, which its DLPack export would omit."""

    def __init__(self, name: str, value: Any, settings: OrtSettings) -> None:
        if (index := value.__dlpack_device__()[1]) != settings.device_id:
            raise FeedError(
                f"input {name!r} is on GPU {index}, and the session on GPU {settings.device_id}; "
                "move it"
            )
        self._value = value
        self.__cuda_array_interface__ = {
            "shape": tuple(value.shape()),
            "typestr": numpy_type(value.element_type()).str,
            "data": (value.data_ptr() if all(value.shape()) else 0, False),
            "stream": settings.stream or LEGACY_STREAM,
            "version": 3,
        }
