"""Runs one ONNX model on ONNX Runtime."""

from __future__ import annotations

import copyreg
import ctypes
import io
import os
import pickle
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from partitioner.engines.ort_session import (
    WEIGHTS_FOLDER,
    OrtSession,
    open_session,
    run_with_ml_floats,
)
from partitioner.errors import OptionError, PartitionerError
from partitioner.system import limits
from partitioner.system.protos import nodes_in, parse_model

if TYPE_CHECKING:
    import onnx

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
OPTIMISED = "optimised.onnx"
VERSION: str = ort.__version__

Weights = Path | Mapping[str, NDArray[np.uint8]] | None  # their folder, or each file by location
ProviderChain = tuple[str | tuple[str, dict[str, Any]], ...]  # in order of preference

_NO_NUMPY_TYPE = re.compile(r"bfloat16|float[468]e|int[24]\b")


class OrtError(PartitionerError):
    """ONNX Runtime refused a model or failed while running it."""

    @property
    def is_unknown_operator(self) -> bool:
        """Whether the model has an operator that no registered library implements."""
        return any(
            text in str(self) for text in ("not a registered function/op", "No Op registered")
        )


class OrtAborted(OrtError):
    """ONNX Runtime crashed, or met a limit that other inputs of the same shapes would meet too."""


@dataclass(frozen=True)
class OrtConfig:
    custom_ops: tuple[str, ...] = ()
    providers: ProviderChain = (CPU,)
    optimise: bool = True
    threads: int = 0  # 0 is one per core
    shares_cores: bool = True  # other sessions run between this one's calls
    saturates: bool = True  # without VNNI, its fastest products of uint8 and int8 can overflow
    profile_in: Path | None = None  # a folder for the profile, and for the optimised graph
    as_written: bool = False  # a model that is refused is not opened in its CPU form
    records_providers: bool = False  # so that the session can say which one took each node


class Session(Protocol):
    """A model on ONNX Runtime, in this process or in a worker. Failures raise `OrtError`."""

    types: dict[str, str]  # of the outputs
    outputs: list[str]
    without_numpy_type: set[str]  # of its inputs and outputs

    def run(self, feed: Mapping[str, Any]) -> list[Any]: ...

    def run_generated(self, feed: Mapping[str, Any]) -> list[Any]:
        """Run with a time limit, for generated inputs, on which a Loop need not end."""


Opener = Callable[[Path | bytes, OrtConfig, Path | None], Session]  # as `OrtModel` is made


class OrtModel:
    """An ONNX Runtime session. `run` may be called from many threads at once."""

    def __init__(self, model: Path | bytes, config: OrtConfig, weights: Weights = None) -> None:
        """Open a model. `weights` are the external ones of a model that is passed as bytes."""
        with translate_ort_errors():
            if config.providers != (CPU,):
                _find_gpu_libraries()
            options = _session_options(config, weights)
            # MatMulNBits obeys its accuracy_level only once its weights have been packed.
            if not config.optimise and not (isinstance(model, bytes) and b"NBits" in model):
                options.add_session_config_entry("session.disable_prepacking", "1")
            providers = list(config.providers)
            opener = OrtSession if config.as_written else open_session
            self.session = opener(model, options, providers=providers, enable_fallback=0)
        self.types: dict[str, str] = {arg.name: arg.type for arg in self.session.get_outputs()}
        self.outputs = list(self.types)
        edges = [*self.session.get_inputs(), *self.session.get_outputs()]
        self.without_numpy_type = {arg.name for arg in edges if _NO_NUMPY_TYPE.search(arg.type)}

    @property
    def provider(self) -> str:
        """The first provider that really loaded; ONNX Runtime drops the others silently."""
        return str(self.session.get_providers()[0])

    def run(self, feed: Mapping[str, Any], options: Any = None) -> list[Any]:
        """Run the model. Values of a packed type, such as int4, pass in and out as `OrtValue`s."""
        try:
            if self.without_numpy_type:
                return run_with_ml_floats(self.session, self.outputs, feed, options)
            return self.session.run(self.outputs, feed, options)  # type: ignore[no-any-return]
        except Exception as error:
            _raise_translated(error)

    def run_generated(self, feed: Mapping[str, Any]) -> list[Any]:
        options = ort.RunOptions()
        timer = threading.Timer(limits.LOOP_SECONDS, setattr, (options, "terminate", True))
        timer.start()
        try:
            return self.run(feed, options)
        finally:
            timer.cancel()


class Binding:
    """Lets a model write chosen outputs straight into the caller's memory. For one thread."""

    def __init__(self, model: OrtModel, targets: Mapping[str, NDArray[Any]]) -> None:
        self._session = model.session
        self._binding = model.session.io_binding()
        self._targets = targets
        self._unbound = [name for name in model.outputs if name not in targets]
        for name, array in targets.items():
            self._binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        for name in self._unbound:
            self._binding.bind_output(name)

    def run(self, feed: Mapping[str, NDArray[Any]] | None) -> list[NDArray[Any]]:
        """Run, and return the outputs that have no target, in the model's order.

        With no feed, it reads the arrays of the latest one again, as they are now.
        """
        binding = self._binding
        try:
            for name, array in feed.items() if feed else ():
                binding.bind_cpu_input(name, array)
            for name in self._unbound:  # else the previous result is overwritten, at its old size
                binding.bind_output(name)
            self._session.run_with_iobinding(binding)
        except Exception as error:
            _raise_translated(error)
        if not self._unbound:
            return []
        return [np.array(value.numpy()) for value in binding.get_outputs()[len(self._targets) :]]


def to_numpy(value: Any) -> Any:
    """Convert a value to what ONNX Runtime's `run` would have returned for it."""
    with translate_ort_errors():
        return value.numpy() if isinstance(value, ort.OrtValue) else value


def _reduce_ort_value(value: Any) -> tuple[Any, ...]:
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return _restore_ort_value, (value.shape(), value.element_type(), data)


def _restore_ort_value(shape: list[int], dtype: int, data: bytes) -> Any:
    value = ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype)
    ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def pickled(message: object) -> bytes:
    """Pickle a message to or from a worker. It may hold `OrtValue`s."""
    pickler = pickle.Pickler(data := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, ort.OrtValue: _reduce_ort_value}
    pickler.dump(message)
    return data.getvalue()


def available_providers() -> Sequence[str]:
    return ort.get_available_providers()  # type: ignore[no-any-return]


@cache
def reads_opset(version: int) -> bool:
    from onnx import parser  # a session should not wait for it

    header = f'<ir_version: 8, opset_import: ["": {version}]>'
    model = parser.parse_model(header + "g(float x) => (float y) { y = Neg(x) }")
    options = _session_options(OrtConfig(optimise=False, threads=1), None)
    try:
        with translate_ort_errors():  # `open_session` would try an older opset
            OrtSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except OrtError:
        return False
    return True


@cache
def _find_gpu_libraries() -> None:
    """Load the CUDA libraries that pip installed, which ONNX Runtime does not look for."""
    with redirect_stdout(sys.stderr):
        ort.preload_dlls()


def _session_options(config: OrtConfig, weights: Weights) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # every failure is raised as well
    options.intra_op_num_threads = config.threads
    if config.shares_cores:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if config.profile_in is not None:
        options.enable_profiling = True
        options.profile_file_prefix = os.fsencode(config.profile_in / "profile")
        options.optimized_model_filepath = os.fsencode(config.profile_in / OPTIMISED)
        (config.profile_in / "weights").symlink_to(os.devnull)  # only the graph is wanted
        key = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(key, "weights")
    if config.records_providers:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if not config.saturates:
        options.add_session_config_entry("session.x64quantprecision", "1")
    if not config.optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # builds go on
    if isinstance(weights, Path):
        options.add_session_config_entry(WEIGHTS_FOLDER, os.fsencode(weights))
    elif weights:
        files, sizes = list(weights.values()), [file.size for file in weights.values()]
        options.add_external_initializers_from_files_in_memory(list(weights), files, sizes)
    for library in config.custom_ops:
        try:
            options.register_custom_ops_library(library)
        except Exception as error:
            raise OptionError(
                f"cannot load the custom operator library {library}: {_clean_message(error)}; "
                "name a shared library built for this ONNX Runtime"
            ) from error
    return options


@contextmanager
def translate_ort_errors() -> Iterator[None]:
    """Turn ONNX Runtime's exceptions into `OrtError`."""
    try:
        yield
    except PartitionerError:
        raise
    except Exception as error:
        _raise_translated(error)


def _raise_translated(error: Exception) -> NoReturn:
    """Raise an exception of ONNX Runtime as `OrtError`, and any other as it is.

    Its exceptions share no base class, so they are told from, say, a signal handler's by origin.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if frame.f_globals.get("__name__", "").partition(".")[0] in ("onnxruntime", "partitioner"):
        raise OrtError(_clean_message(error)) from error
    raise error


def _clean_message(error: Exception) -> str:
    """Return the message without its status prefix and C++ source positions."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    position = r"/\S+\.(?:cc|h):\d+ (?:[^()]*onnxruntime::[^()]*\([^()]*\)(?: const)? )?"
    return " ".join(re.sub(position, "", text).split())


def threads_for(model: onnx.ModelProto | bytes, wanted: int = 0) -> int:
    """Return `wanted` threads, or 1 for a ScatterND with a reduction, which races on several."""
    if isinstance(model, bytes):
        return threads_for(parse_model(model), wanted) if b"ScatterND" in model else wanted
    scatters = (node for node in nodes_in(model) if node.op_type == "ScatterND")
    reduces = any(attribute.s != b"none" for node in scatters for attribute in node.attribute)
    return 1 if reduces else wanted
