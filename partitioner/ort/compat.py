"""Every use of ONNX Runtime's private names.

A test runs each function on the oldest release that we support, and on the installed one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import _pybind_state, onnxruntime_inference_collection
from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

_METADATA_FIELDS = frozenset(
    "_inputs_meta _outputs_meta _overridable_initializers _model_meta _sess_options _providers "
    "_provider_options".split()
)


def parse_providers(providers: Any, options: Any, known: list[str]) -> dict[str, dict[str, str]]:
    """Return each provider's options, as a session reads its arguments. Raises `ValueError`."""
    return dict(zip(*check_and_normalize_provider_args(providers, options, known), strict=True))


def replace_session_class(session_class: type) -> None:
    """Replace the class in the module that defines it, from which some libraries import it."""
    onnxruntime_inference_collection.InferenceSession = session_class


def native_session(session: Any) -> Any:
    """Return the C++ session behind a Python one."""
    return session._sess


def require_inputs(session: Any, names: list[str]) -> None:
    """Raise ONNX Runtime's own `ValueError` if a required input is not among the names."""
    session._validate_input(names)


def set_model(session: Any, model: str | bytes) -> None:
    """Set the path or the bytes that libraries such as Optimum read from a session."""
    is_path = isinstance(model, str)
    session._model_path, session._model_bytes = (model, None) if is_path else (None, model)


def set_session_options(session: Any, options: ort.SessionOptions) -> None:
    """Set what `get_session_options` returns."""
    session._sess_options = options


def copy_of_options(session: Any) -> ort.SessionOptions:
    """Return a new copy of the options that a session was opened with, less custom operators."""
    return session._sess.session_options


def is_metadata_field(name: str) -> bool:
    """Whether a session's attribute only describes it, so that a stub may give it."""
    return name in _METADATA_FIELDS


def restrict_ports(
    session: Any, inputs: Sequence[str], initializers: Sequence[str], output_count: int
) -> None:
    """Make a session list only these of its inputs, and only its first outputs.

    Overriding the getters would not do, since `run` checks a feed against the fields.
    """
    by_name = {port.name: port for port in session.get_inputs()}
    session._inputs_meta = [by_name[name] for name in inputs]
    session._overridable_initializers = [by_name[name] for name in initializers]
    session._outputs_meta = session.get_outputs()[:output_count]
    session._input_meminfos = session.get_input_memory_infos()[: len(inputs)]
    session._input_epdevices = session.get_input_epdevices()[: len(inputs)]
    session._output_meminfos = session.get_output_memory_infos()[:output_count]


def native_value(value: ort.OrtValue) -> Any:
    """Return the C++ value behind a Python one."""
    return value._get_c_value()


def value_vector(values: Sequence[ort.OrtValue]) -> Any:
    """Return an `OrtValueVector` that shares the ownership of the values."""
    vector = _pybind_state.OrtValueVector()
    for value in values:
        vector.push_back(native_value(value))
    return vector


def take_ownership(value: ort.OrtValue) -> None:
    """Make a value keep its memory alive. In release 1.26, a binding's result is only a view."""
    value._ortvalue = value_vector([value])[0]


def native_from_dlpack(capsule: Any, *, bytes_are_bools: bool = False) -> Any:
    """Return a C++ value that owns the tensor in a DLPack capsule."""
    from_dlpack = _pybind_state.OrtValue.from_dlpack
    return from_dlpack(capsule, True) if bytes_are_bools else from_dlpack(capsule)


def needs_bools_as_bytes() -> bool:
    """Whether this release predates DLPack's type for bools, as 1.26 does."""
    return "is_bool_tensor" in _pybind_state.OrtValue.from_dlpack.__doc__
