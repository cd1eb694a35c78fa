"""The evaluator of TensorRT's networks. The sweep compares each of its layers with ONNX Runtime."""

import tracemalloc

import numpy as np
import onnx
import pytest
import tensorrt_rtx as trt

from partitioner.engines import flavour
from partitioner.engines.assemble import assemble_request
from partitioner.engines.builder import Builder
from partitioner.engines.check import evaluator_of
from partitioner.engines.network.graph import Rounding, RunFailure, Unevaluable
from partitioner.engines.request import BuilderConfig
from tests.support.models import assert_same, f32, i64, model, noise, reference


@pytest.fixture
def evaluator(tmp_path):
    builder = Builder(trt, flavour.Toolchain("rtx", trt.__version__, flavour.PORTABLE, ""))

    def parse(proto, feed, **ranges):
        shapes = {name: (list(array.shape),) * 3 for name, array in feed.items()} | ranges
        return evaluator_of(
            builder, assemble_request(proto, BuilderConfig(), shapes, {}).request, tmp_path
        )

    return parse


def test_it_computes_the_layers_and_not_the_nodes(evaluator):
    proto, feed = (
        model("(float[2,2] x) => (float[2,2] y) { y = Trilu(x) }"),
        {"x": f32([[1, 2], [3, 4]])},
    )
    assert reference(proto, feed)[0].tolist() == [[1, 2], [0, 4]]
    assert evaluator(proto, feed).run([feed["x"]])[0].tolist() == [[1, 0], [3, 4]]


def test_float16_is_rounded_after_every_layer(evaluator):
    proto = model(
        "(float16[1] x) => (float16[1] y) { a = Add(x, big)  y = Sub(a, big) }",
        big=np.float16(2048),
    )
    x = np.float16([0.75])
    run = evaluator(proto, {"x": x}).run
    assert (run([x])[0].item(), run([x], Rounding(half=False))[0].item()) == (0, 0.75)


def test_tf32_keeps_ten_bits_of_each_factor(evaluator):
    proto = model("(float[2,1] x) => (float[2,1] y) { y = MatMul(x, w) }", w=f32([[1]]))
    x = f32([[1 + 2**-10], [1 + 2**-12]])
    run = evaluator(proto, {"x": x}).run
    assert_same(run([x]), [x], 0)
    assert_same(run([x], Rounding(tf32=True)), [f32([[1 + 2**-10], [1]])], 0)


@pytest.mark.parametrize("flag", [True, False])
def test_loops_and_conditionals_nest(evaluator, flag):
    text = """(float[2] x, bool flag) => (float[2] y, float[3,2] rows) {
        y, rows = Loop(three, yes, x)<body = a(int64 i, bool go, float[2] v) => (bool on, float[2] w, float[2] row) {
            inner = Loop(three, yes, v)<body = b(int64 j, bool go2, float[2] u) => (bool on2, float[2] t) {
                on2 = Identity(go2)
                t = If(flag)<then_branch = p() => (float[2] s) { s = Add(u, v) },
                             else_branch = q() => (float[2] d) { d = Sub(x, u) }>
            }>
            on = Identity(go)  w = Tanh(inner)  row = Mul(w, x)
        }>
    }"""
    proto, feed = (
        model(text, three=i64(3), yes=np.array(True)),
        {"x": noise(2), "flag": np.array(flag)},
    )
    assert_same(evaluator(proto, feed).run(list(feed.values())), reference(proto, feed))


def test_int4_weights_come_from_the_request(evaluator):
    proto = model(
        "(float[2,2] x) => (float[2,2] y) { d = DequantizeLinear(w, s)  y = Add(x, d) }",
        21,
        s=f32(0.5),
    )
    proto.graph.initializer.append(
        onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [2, 2], [1, -8, 7, -2])
    )
    x = np.zeros((2, 2), np.float32)
    assert evaluator(proto, {"x": x}).run([x])[0].tolist() == [[0.5, -4], [3.5, -1]]


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression_keeps_onnx_runtimes_boxes(evaluator, centred):
    text = f"(float[1,30,4] b, float[1,1,30] s) => (int64[?,3] y) {{ y = NonMaxSuppression<center_point_box={centred}>(b, s, most, iou, low) }}"
    proto = model(text, most=i64([9]), iou=f32([0.2]), low=f32([0.3]))
    feed = {"b": abs(noise(1, 30, 4)), "s": noise(1, 1, 30)}
    assert_same(evaluator(proto, feed).run(list(feed.values())), reference(proto, feed))


def test_sizes_that_an_engine_would_refuse_are_refused(evaluator):
    proto = model("(float[N] x) => (float[3] y) { y = Add(x, w) }", w=f32([1, 2, 3]))
    with pytest.raises(RunFailure, match="do not broadcast"):
        evaluator(proto, {}, x=([1], [3], [3])).run([noise(2)])


def test_random_numbers_cannot_be_compared(evaluator):
    proto = model("(float[2] x) => (float[2] y) { y = RandomNormalLike(x) }")
    with pytest.raises(Unevaluable, match="random"):
        evaluator(proto, {"x": noise(2)}).run([noise(2)])


def test_it_copies_no_weights_and_frees_what_it_has_used(evaluator):
    steps = " ".join(f"m{n} = MatMul(v{n}, w{n})  v{n + 1} = Tanh(m{n})" for n in range(20))
    weights = {f"w{n}": noise(256, 256, seed=n) / 16 for n in range(20)}
    x = noise(256, 256)
    proto = model(f"(float[256,256] v0) => (float[256,256] v20) {{ {steps} }}", **weights)
    network = evaluator(proto, {"v0": x})
    held = [layer["weights"] for layer in network.network.layers if layer.kind == "CONSTANT"]
    assert (len(held), any(array.flags.owndata for array in held)) == (20, False)
    tracemalloc.start()
    try:
        outputs = network.run([x])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(outputs, reference(proto, {"v0": x}))
    assert peak < 4 * x.nbytes
