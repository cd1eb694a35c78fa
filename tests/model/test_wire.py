"""Taking a model's large initializers out of its bytes."""

import numpy as np
import onnx
import pytest

import partitioner
from partitioner.model.wire import parse_without_weights
from tests.support.models import check, model, noise

WEIGHTS = {
    "single": noise(600, 512),
    "half": noise(300, 200).astype(np.float16),
    "bytes": np.arange(70_000).astype(np.uint8),
    "wide": np.arange(10_000),
    "small": noise(4),
}
PROTO = model("(float[1, 600] x) => (y) { y = MatMul(x, single) }", **WEIGHTS)


def apart(data):
    return parse_without_weights(memoryview(data))


def test_the_parts_make_up_the_model():
    proto, offsets = apart(data := PROTO.SerializeToString())
    assert list(offsets) == ["single", "half", "bytes"]
    for tensor in proto.graph.initializer[:3]:
        tensor.raw_data = data[offsets[tensor.name] :][: WEIGHTS[tensor.name].nbytes]
    assert proto == PROTO


def test_what_is_amiss_is_left_to_the_usual_reader(tmp_path):
    twice, short = (onnx.ModelProto.FromString(PROTO.SerializeToString()) for _ in range(2))
    twice.graph.initializer[-1].name = "single"
    short.graph.initializer[0].dims[1] += 1
    assert apart(twice.SerializeToString()) is None
    assert "single" not in apart(short.SerializeToString())[1]
    (tmp_path / "m.onnx").write_bytes(PROTO.SerializeToString()[:-1000])
    with pytest.raises(partitioner.ModelError, match="is truncated"):
        partitioner.plan(tmp_path / "m.onnx")


def test_a_large_file_gives_the_engine_that_its_model_gives(build, tmp_path):
    onnx.save(PROTO, path := tmp_path / "m.onnx")
    bundle, plan = build(path, no_check=True)
    assert plan.blocks[0].engine == build(PROTO, no_check=True)[1].blocks[0].engine
    check(bundle, PROTO, {"x": noise(1, 600)})


def test_a_weight_that_is_cut_short_or_given_twice_is_named(tmp_path):
    short, twice = (onnx.ModelProto.FromString(PROTO.SerializeToString()) for _ in range(2))
    short.graph.initializer[0].dims[1] += 1
    twice.graph.initializer.append(twice.graph.initializer[0])
    partitioner.plan(twice)
    twice.graph.initializer[-1].raw_data = noise(600, 512, seed=1).tobytes()
    for proto, message in ((short, "'single' holds"), (twice, "two different initializers")):
        onnx.save(proto, tmp_path / "m.onnx")
        with pytest.raises(partitioner.ModelError, match=message):
            partitioner.plan(tmp_path / "m.onnx")
