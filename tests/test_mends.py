"""The rules that keep TensorRT from computing something else, and the check that backs them up."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import partitioner
from bench.sweep.known import KNOWN
from bench.sweep.trial import RECIPES, draw
from partitioner.build.service import Service
from partitioner.engines.flavour import Toolchain
from partitioner.model import vocabulary
from partitioner.model.lowering import rules as lowering
from partitioner.planning import rules
from tests.mistranslations import CASES
from tests.models import check, f32, i64, model, noise, reasons, reference
from tests.simulation import simulated

ROOT = Path(__file__).parent.parent


def assert_right(bundle, case):
    with simulated(bundle), partitioner.InferenceSession(bundle, "cuda") as session:
        outputs = session.run(None, case.feed)
        assert not any(placement.reason for placement in session.placements())
    np.testing.assert_allclose(outputs[0].reshape(-1), case.right, rtol=1e-3)
    assert [y.shape for y in outputs] == [y.shape for y in reference(case.proto, case.feed)]


@pytest.mark.parametrize("name", CASES)
def test_a_rule_alone_gives_the_right_value(build, name):
    case = CASES[name]
    bundle, plan = build(case.proto, no_check=True, **case.options)
    assert_right(bundle, case)
    wanted = (0, ["mistranslated"]) if case.stays_on_cpu else (1, [])
    assert (plan.summary.engines, list(reasons(plan).values())) == wanted


@pytest.mark.parametrize("name", CASES)
def test_without_its_rule_the_build_finds_the_fault(build, monkeypatch, name):
    case = CASES[name]
    for module, table in ((lowering, "MENDS"), (rules, "_RULES")):
        kept = [row for row in getattr(module, table) if row[1] not in case.mended_by]
        monkeypatch.setattr(module, table, kept)
    bundle, plan = build(case.proto, samples=[case.feed], **case.options)
    assert_right(bundle, case)
    moved = [fallback.detail for fallback in plan.fallbacks]
    (words,) = moved or plan.blocks[0].float32_nodes.values()
    assert "on the samples" in words or "TensorRT gives y the shape" in words


@pytest.mark.parametrize(
    ("text", "feed", "right"),
    [
        (
            """(float[N,1,10,10] x) => (y) <float[4] s = {1,1,0.7,0.7}, int64 two = {2}, int64[1] ax = {2}> {
                r = Resize(x, , s)  q = Shape(r)  h = Gather(q, two)  f = Cast<to=1>(h)  t = ReduceSum(r, ax)  y = Div(t, f)
            }""",
            {"x": np.ones((1, 1, 10, 10), np.float32)},
            [1] * 7,
        ),
        (
            """(float[1,4] x, float[3,2] z) => (y) <int64 zero = {0}> {
                r = Einsum<equation="ij,ik->ik">(x, z)  s = Shape(r)  y = Gather(s, zero)
            }""",
            {"x": noise(1, 4), "z": noise(3, 2)},
            [3],
        ),
        (
            "(float[N,4] x, float[2,1,4] z) => (y) { r = PRelu(x, z)  y = Shape(r) }",
            {"x": noise(1, 4), "z": noise(2, 1, 4)},
            [2, 1, 4],
        ),
        (
            """(float[3] x) => (y) <int64[1] s = {-1}, int64[1] e = {9223372036854775807}, int64[1] a = {0}> {
                r = Slice(x, s, e, a, s)  y = Size(r)
            }""",
            {"x": noise(3)},
            [3],
        ),
        (
            "(float[1,3] x) => (y) <int64[0] a = {}> { r = Squeeze(x, a)  y = Shape(r) }",
            {"x": noise(1, 3)},
            [3],
        ),
    ],
    ids="Resize Einsum PRelu Slice Squeeze".split(),
)
@pytest.mark.parametrize("excluded", [False, True])
def test_sizes_are_those_of_onnx_runtimes_kernels(build, text, feed, right, excluded):
    bundle, _ = build(model(text, 19), exclude_node=["r"] * excluded)
    with simulated(bundle), partitioner.InferenceSession(bundle, "cuda") as session:
        assert session.run(None, feed)[0].reshape(-1).tolist() == right


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("width", ["640", "W"])
def test_a_640_wide_image_resized_by_seven_tenths_is_448_wide(build, mode, width):
    text = (
        f'(float[1,1,2,{width}] x) => (y) {{ r = Resize<mode="{mode}">(x, , s)  y = Conv(r, w) }}'
    )
    proto = model(text, s=f32([1, 1, 1, 0.7]), w=noise(2, 1, 1, 1))
    bundle, plan = build(
        proto, shapes={"x": "1x1x2x640" if width == "640" else "1x1x2x9:1x1x2x640:1x1x2x700"}
    )
    assert (plan.summary.engines, plan.fallbacks) == (1, [])
    assert check(bundle, proto, {"x": noise(1, 1, 2, 640)})[0].shape == (1, 2, 2, 448)


def test_fp16_does_not_round_the_positions_of_a_resize(build):
    text = "(float[1,1,W] x) => (y) { c = Conv(x, k)  z = Resize(c, , , s)  y = Conv(z, k) }"
    proto = model(text, s=i64([1, 1, 224]), k=f32([[[1]]]))
    bundle, plan = build(proto, dims={"W": "64:224:640"}, precision="fp16")
    assert "y" not in plan.blocks[0].float32_nodes
    check(bundle, proto, *({"x": f32([[np.arange(width)]])} for width in (300, 481, 640)))


@pytest.mark.parametrize(("step", "on_cpu"), [(0.1, {"y": "mistranslated"}), (0.25, {})])
def test_a_range_of_floats_has_onnx_runtimes_length(build, step, on_cpu):
    text = "(float[N] x) => (y) { n = Size(x)  f = Cast<to=1>(n)  b = Mul(f, step)  y = Range(zero, b, step) }"
    proto = model(text, step=f32(step), zero=f32(0))
    bundle, plan = build(proto, dims={"N": "1:8:64"})
    assert reasons(plan) == on_cpu
    check(bundle, proto, *({"x": noise(size)} for size in range(1, 20)))


def test_a_test_for_nan_is_seen_through_the_inputs_of_a_body():
    text = """(float[2,4] x) => (z) { s = ReduceMax(x)  u = Add(x, s)
        z = Scan(u)<num_scan_inputs=1, body = b(float[4] v) => (bool[4] f) { f = IsNaN(v) }>
    }"""
    assert reasons(partitioner.plan(model(text), strategy="fewest"))["s"] == "mistranslated"


def test_a_resize_that_tensorrt_computes_exactly_keeps_its_own_layer():
    proto = model("(float[1,1,4,4] x) => (y) { y = Resize(x, , s) }", s=f32([1, 1, 2, 0.5]))
    assert partitioner.plan(proto, strategy="fewest").blocks[0].ops == ["Resize"]


def test_nan_costs_nothing_in_a_model_that_does_not_test_for_it(build):
    steps = "p = MaxPool<kernel_shape=[2]>(x)  c = Clip(p, lo, hi)"
    plain, testing = (
        model(f"(float[1,1,4] x) => (y) {{ {steps}  y = {last}(c) }}", lo=f32(0), hi=f32(1))
        for last in ("Abs", "IsInf")
    )
    bundle, plan = build(plain)
    assert (plan.blocks[0].ops, plan.settings.strict_nans) == (["MaxPool", "Clip", "Abs"], False)
    bundle, plan = build(testing)
    assert (reasons(plan), plan.settings.strict_nans) == ({"p": "mistranslated"}, True)
    assert partitioner.rebuild(bundle).settings.strict_nans


def test_the_builder_is_told_to_keep_nan_in_a_model_that_tests_for_it(build, sabotage):
    sabotage("Sub", "assert asked.strict_nans")
    plan = build(model("(float[4] x) => (y) { d = Sub(x, x)  y = IsNaN(d) }"), no_cache=True)[1]
    assert (plan.summary.engines, plan.fallbacks) == (1, [])


def test_the_nodes_that_mend_a_loop_stay_with_it():
    text = """(float[2,2] x, int64 n) => (y) <bool yes = {1}> {
        y = Loop(n, yes, x)<body = b(int64 i, bool go, float[2,2] v) => (bool on, float[2,2] w) {
            on = Identity(go)  d = Cast<to=11>(v)  w = Cast<to=1>(d)
        }>
    }"""
    assert partitioner.plan(model(text), strategy="fewest").summary.engines == 0


@pytest.mark.parametrize(("most", "refused"), [(3840, False), (3841, True)])
def test_a_k_that_can_pass_the_limit_of_an_engine_stays_on_the_cpu(most, refused):
    proto = model("(float[N] x) => (v, i) { k = Shape(x)  v, i = TopK(x, k) }")
    plan = partitioner.plan(proto, strategy="fewest", dims={"N": (16, 2048, most)})
    assert any("3840" in fallback.detail for fallback in plan.fallbacks) == refused


WARP = '(float[1,1,4,4] x, float[1,2,2,2] g) => (y) {{ y = GridSample<mode="{}">(x, g) }}'
BRANCHED = """(float[N,1,4,4] x, bool c) => (y) <int64[4] size = {1,1,6,6}> {
    b = If(c)<then_branch = t() => (float[N,1,4,4] u) { u = Relu(x) }, else_branch = e() => (float[N,1,4,4] v) { v = Abs(x) }>
    t = Transpose<perm=[0,1,3,2]>(b)  y = Resize<mode="cubic">(t, , , size)
}"""


@pytest.mark.parametrize(
    ("text", "opset", "refused_by"),
    [
        (WARP.format("linear"), 20, ["classic 10.16.1", "classic 11.4.0"]),
        (WARP.format("bilinear"), 16, []),
        (BRANCHED, 18, ["classic 11.4.0"]),
    ],
    ids=["new names of modes", "old names of modes", "Resize after If"],
)
def test_a_fault_of_some_releases_counts_only_there(monkeypatch, text, opset, refused_by):
    found = []
    for release in ("rtx 1.7.1", "classic 10.16.1", "classic 11.4.0"):
        monkeypatch.setattr(Service, "toolchain", Toolchain(*release.split(), "sm_86", "linux"))
        plan = partitioner.plan(model(text, opset), strategy="fewest")
        found += [release] * (reasons(plan).get("y") == "mistranslated")
    assert found == refused_by


def test_log_sum_exp_reaches_no_engine_unchanged(build):
    proto = model("(float[2,3] x) => (y) { y = ReduceLogSumExp<keepdims=0>(x, a) }", 18, a=i64([1]))
    bundle, plan = build(proto)
    assert ("ReduceLogSumExp" in plan.blocks[0].ops, plan.fallbacks) == (False, [])
    y = check(bundle, proto, {"x": f32([[200, 200, -np.inf], [-np.inf] * 3])})[0]
    np.testing.assert_allclose(y, [200.69315, -np.inf])


class TestTheSweep:
    def test_it_has_every_operator_and_attribute_that_may_enter_an_engine(self):
        assert set(RECIPES) == set(vocabulary.ATTRIBUTES)
        drawn = defaultdict(set)
        for op, allowed in vocabulary.ATTRIBUTES.items():
            cases = (case for seed in range(400) if (case := draw(op, seed)))
            while not allowed <= drawn[op] and (case := next(cases, None)):
                drawn[op].update(found.name for found in case.model.graph.node[0].attribute)
            assert allowed <= drawn[op], op

    @pytest.mark.parametrize("part", range(2))
    def test_a_slice_of_it_finds_nothing(self, tmp_path, part):
        ops = sorted(vocabulary.ATTRIBUTES)[part::2]
        command = [
            "-m",
            "bench.sweep",
            "--cases=4",
            "--jobs=1",
            "--json",
            tmp_path / "all.json",
            *ops,
        ]
        done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        outcomes = [row[2] for row in json.loads((tmp_path / "all.json").read_text())]
        assert outcomes.count("agrees") > 0.7 * len(outcomes) > 0

    def test_it_notices_a_missing_rule(self):
        code = """
from partitioner.model.lowering import rules
rules.MENDS[:] = [row for row in rules.MENDS if "GlobalLpPool" not in row[0]]
from bench.sweep.__main__ import main
raise SystemExit(main())"""
        command = [sys.executable, "-c", code, "--cases=30", "--jobs=1", "GlobalLpPool"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert (done.returncode, "differs by up to" in done.stdout) == (1, True)

    def test_the_manual_lists_each_known_difference(self):
        manual = (ROOT / "docs/checking.md").read_text("utf-8")
        assert [words for words in KNOWN if words not in manual] == []
