"""ONNX Runtime's private names, on the oldest release that we support and on the installed one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

ADAPTER = ROOT / "partitioner/ort/compat.py"
PRIVATE = r"\.capi\b|\._(sess|sess_options|get_c_value|ortvalue|validate_input|model_path|\w+_meta|\w+_meminfos)\b"
EXERCISE = """
import numpy as np, onnx.parser, onnxruntime as ort, pytest
from partitioner.ort import compat

text = '<ir_version: 9, opset_import: ["": 20]> g (float[1] x, float[1] w) => (y, z) { y = Neg(x) z = Neg(w) }'
session = ort.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), providers=["CPUExecutionProvider"])
assert compat.parse_providers([("A", {"k": 1})], None, ["A"]) == {"A": {"k": "1"}}
assert compat.native_session(session).get_providers() == ["CPUExecutionProvider"]
with pytest.raises(ValueError, match="'w'"):
    compat.require_inputs(session, ["x"])

fields = set(vars(session))
assert compat.is_metadata_field("_inputs_meta") and compat._METADATA_FIELDS <= fields
compat.copy_of_options(session).intra_op_num_threads = 3
assert compat.copy_of_options(session).intra_op_num_threads == 0
compat.restrict_ports(session, ["x"], ["w"], 1)
compat.set_session_options(session, options := ort.SessionOptions())
compat.set_model(session, "m.onnx")
assert set(vars(session)) == fields  # a field that a release has renamed would be a new one
compat.require_inputs(session, ["x"])
listed = session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()
assert [[port.name for port in ports] for ports in listed] == [["x"], ["w"], ["y"]]
assert len(session.get_input_memory_infos()) == len(session.get_output_memory_infos()) == 1
assert session.get_session_options() is options

value = ort.OrtValue(compat.native_from_dlpack(np.arange(3).__dlpack__()))
before = compat.native_value(value)
compat.take_ownership(value)
assert compat.native_value(value) is not before
assert value.numpy().tolist() == [0, 1, 2] and len(compat.value_vector([value] * 2)) == 2
as_bytes = compat.needs_bools_as_bytes()
capsule = np.ones(1, np.uint8 if as_bytes else bool).__dlpack__()
assert ort.OrtValue(compat.native_from_dlpack(capsule, bytes_are_bools=as_bytes)).data_type() == "tensor(bool)"
compat.replace_session_class(int)
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
assert InferenceSession is int
print(ort.__version__)
"""


def exercise(**variables):
    command = [sys.executable, "-c", EXERCISE]
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | variables, text=True).strip()


def test_the_adapter_works_on_the_installed_release():
    assert exercise()
    assert [
        n for n in re.findall(r"^def (\w+)", ADAPTER.read_text(), re.M) if n not in EXERCISE
    ] == []


def test_the_adapter_works_on_the_oldest_release():
    if not (folder := Path(sys.prefix, "oldest-onnxruntime")).exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make test` installs that release")
    assert exercise(PYTHONPATH=str(folder)) == "1.26.0"


def test_no_other_file_uses_a_private_name():
    files = [
        path for top in ("partitioner", "engines", "kernels") for path in (ROOT / top).rglob("*.py")
    ]
    assert [path for path in files if re.search(PRIVATE, path.read_text("utf-8"))] == [ADAPTER]
