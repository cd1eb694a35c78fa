"""Tensors that the bodies of control flow read from outside."""

import numpy as np
import pytest

from partitioner.graph.nodes import Reads
from tests.support.models import (
    check,
    engines,
    f32,
    i64,
    model,
    nested_ifs,
    noise,
)


def test_thirty_levels_of_if_are_each_analysed_a_fixed_number_of_times(build, monkeypatch):
    counts, real = [], Reads.captures
    monkeypatch.setattr(Reads, "captures", lambda *args: (counts.append(1), real(*args))[1])
    visits = []
    for depth in (3, 30):
        counts.clear()
        bundle, plan = build(nested_ifs(depth), exclude_op="Neg")
        visits.append(len(counts))
    assert visits[1] <= 10 * visits[0]
    assert plan.summary.engines == 31
    check(bundle, nested_ifs(30), *({"x": f32([2]), "c": np.array(side)} for side in (True, False)))


class TestControlFlow:
    """From a fault that users of other partitioners have reported."""

    NESTED = """(float[1] x, bool c) => (float[1] y) {
        t = Relu(x)
        y = If(c)<then_branch = a() => (float[1] y1) {
            y1 = If(c)<then_branch = b() => (float[1] y2) {
                y2 = If(c)<then_branch = c() => (float[1] y3) { y3 = Add(t, one) },
                           else_branch = d() => (float[1] n3) { n3 = Neg(one) }>
            }, else_branch = e() => (float[1] n2) { n2 = Identity(one) }>
        }, else_branch = f() => (float[1] n1) { n1 = Neg(x) }>
    }"""

    @pytest.mark.parametrize(("excluded", "count"), [("If", 1), ("Neg", 2)])
    def test_a_capture_three_levels_down_is_a_block_output(self, build, excluded, count):
        proto = model(self.NESTED, one=f32([1]))
        bundle, plan = build(proto, exclude_op=excluded)
        assert (plan.blocks[0].outputs, plan.summary.engines) == (["t"], count)
        feeds = [
            {"x": f32([2]), "c": np.array(side)}
            for side in (True, False, True, True, True, True, False)
        ]
        assert check(bundle, proto, *feeds)[0].tolist() == [3]

    @pytest.mark.parametrize(
        ("then", "otherwise"),
        [
            ("Reshape(c, flat)", "ReduceSum<keepdims=0>(c, axes)"),
            ("Squeeze(c, axes)", "Identity(c)"),
        ],
    )
    def test_branches_of_different_shapes_do_not_cost_the_conv(self, build, then, otherwise):
        proto = model(
            f"""(float[1, 1, 4] x, bool flag) => (float[] y) {{
            c = Conv(x, w)
            i = If(flag)<then_branch = a() => (float[] p) {{ p = {then} }},
                         else_branch = b() => (float[] q) {{ q = {otherwise} }}>
            y = Relu(i)
        }}""",
            w=noise(1, 1, 3),
            flat=i64([-1]),
            axes=i64([1, 2] if "Sum" in otherwise else [1]),
        )
        bundle, plan = build(proto)
        assert "c" in engines(plan)[0].nodes
        check(
            bundle,
            proto,
            *({"x": noise(1, 1, 4), "flag": np.array(side)} for side in (True, False, True)),
        )
