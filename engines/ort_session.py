"""Opens ONNX Runtime's session on a model, or on its CPU form, and lets it take bfloat16 arrays."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

from partitioner.system.dtypes import is_ml_float, is_number
from partitioner.system.protos import element_types, external_locations, nodes_in, parse_model
from partitioner.system.wire import mapped_bytes, weight_ranges, without_ranges
from partitioner.tensors.value_types import BFLOAT16, FLOAT8_TYPES, is_numeric, numpy_type

if TYPE_CHECKING:
    import onnx

OrtSession: Any = ort.InferenceSession  # a program may put the class of `partitioner.ort` there
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"

# They take a QuantizeLinear's type for an integer. The first two drop a Relu or Clip before it.
_WRONG_FOR_FLOAT8 = [
    "ReluQuantRewrite",
    "ClipQuantRewrite",
    "QDQSelectorActionTransformer",
    "DoubleQDQPairsRemover",
    "WeightBiasQuantization",
]


def open_session(
    model: Path | bytes, options: Any, *providers: Any, is_borrowed: bool = False, **keywords: Any
) -> Any:
    """Open a session. If the model is refused, and has a CPU form, open that instead.

    Options that are borrowed from the user are left as they were, at the cost of a log line.
    """
    outline = _outline(model)
    quantises, reduces = b"QuantizeLinear" in outline, b"reduction" in outline
    proto = _parse(model) if quantises or reduces else None
    lacks_kernel = proto is not None and reduces and _fails_only_when_run(proto)
    if proto is not None and quantises and _has_small_floats(proto):
        disabled = [*(keywords.get("disabled_optimizers") or ()), *_WRONG_FOR_FLOAT8]
        keywords["disabled_optimizers"] = disabled
    del proto, outline

    def open_form(form: onnx.ModelProto) -> Any:
        if isinstance(model, bytes) or not external_locations(form):
            return OrtSession(form.SerializeToString(), options, *providers, **keywords)
        settings = options or ort.SessionOptions()
        settings.add_session_config_entry(WEIGHTS_FOLDER, os.fsencode(model.resolve().parent))
        try:
            return OrtSession(form.SerializeToString(), settings, *providers, **keywords)
        finally:
            if is_borrowed and options is not None:
                settings.add_session_config_entry(WEIGHTS_FOLDER, "")

    source = model if isinstance(model, bytes) else str(model)
    try:
        if lacks_kernel:
            raise NotImplementedError("ONNX Runtime reduces no bfloat16 in a scatter")
        return OrtSession(source, options, *providers, **keywords)
    except Exception as error:
        from partitioner.engines.cpu_form import cpu_form  # a session should not wait for ONNX

        if (proto := _parse(model)) is None:
            raise
        if (form := cpu_form(proto)) is None:
            return _at_older_opsets(proto, error, open_form)
    try:
        return open_form(form)
    except Exception as error:
        return _at_older_opsets(form, error, open_form)


def _at_older_opsets(
    model: onnx.ModelProto, refusal: Exception, open_form: Callable[[onnx.ModelProto], Any]
) -> Any:
    """Lower the opset until ONNX Runtime has every kernel. If it never has, raise the refusal."""
    from partitioner.engines.cpu_form.older_opset import older_form

    form = older_form(model, str(refusal))
    while form is not None:
        try:
            return open_form(form)
        except Exception as error:
            form = older_form(form, str(error))
    raise refusal


def has_operator(model: Path | bytes, op: str) -> bool:
    proto = _parse(model) if op.encode() in _outline(model) else None
    return proto is not None and any(node.op_type == op for node in nodes_in(proto))


def _fails_only_when_run(model: onnx.ModelProto) -> bool:
    """Whether it may have a scatter that reduces bfloat16, which loads without a kernel."""
    has_scatter = any(node.op_type.startswith("Scatter") for node in nodes_in(model))
    return has_scatter and BFLOAT16 in element_types(model)


def _has_small_floats(model: onnx.ModelProto) -> bool:
    from partitioner.engines.cpu_form.tensorrt_ops import needs_definitions

    return not FLOAT8_TYPES.isdisjoint(element_types(model)) or needs_definitions(model)


def _outline(model: Path | bytes) -> bytes:
    """Return the model's bytes without its weights, to search them for the names of operators."""
    try:
        if isinstance(model, bytes):
            data = memoryview(model)
        else:
            with model.open("rb") as file:
                data = mapped_bytes(file)
        return without_ranges(data, weight_ranges(data))
    except (OSError, ValueError, IndexError):
        return b""  # ONNX Runtime will say what is wrong with the file


def _parse(model: Path | bytes) -> onnx.ModelProto | None:
    from google.protobuf.message import DecodeError

    try:
        return parse_model(model if isinstance(model, bytes) else model.read_bytes())
    except (OSError, DecodeError):
        return None


class _Bfloat16Session(OrtSession):  # type: ignore[misc]
    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> list[Any]:
        return run_with_ml_floats(self, output_names, input_feed, run_options)


def taking_bfloat16(session: Any) -> Any:
    """Return the session, with a `run` that takes and gives bfloat16 arrays if its model does."""
    if any(p.type == "tensor(bfloat16)" for p in (*session.get_inputs(), *session.get_outputs())):
        session.__class__ = _Bfloat16Session
    return session


def run_with_ml_floats(
    session: Any, outputs: list[str] | None, feed: Mapping[str, Any], options: Any
) -> list[Any]:
    """Run a session whose inputs or outputs have types that NumPy lacks.

    bfloat16 and FP8 pass as the arrays of ml_dtypes. Packed types pass as `OrtValue`s.
    """
    values = {name: to_ort_value(value) for name, value in feed.items() if value is not None}
    return list(map(_from_ort_value, session.run_with_ort_values(outputs, values, options)))


def to_ort_value(value: Any) -> Any:
    """Wrap an array as an `OrtValue`, on the same memory if it is contiguous."""
    if isinstance(value, ort.OrtValue):
        return value
    array = np.asarray(value, order="C")
    if not is_ml_float(array.dtype):
        return ort.OrtValue.ortvalue_from_numpy(array)
    from onnx.helper import np_dtype_to_tensor_dtype

    bits, dtype = array.view(f"u{array.itemsize}"), np_dtype_to_tensor_dtype(array.dtype)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, dtype)


def _from_ort_value(value: Any) -> Any:
    if not value.has_value():
        return None
    is_plain = is_numeric(kind := value.data_type()) or kind == "tensor(string)"
    return host_array(value) if is_plain else value


def host_array(value: Any) -> Any:
    """Return the numbers of an `OrtValue` on the host as an array."""
    if not is_ml_float(dtype := numpy_type(value.element_type())) or not is_number(dtype):
        return ort.OrtValue.numpy(value)
    array = np.empty(value.shape(), dtype)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
