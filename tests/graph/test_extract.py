"""Extracting a block as a model of its own."""

from tests.support.models import check, f32, i64, model


def test_a_large_constant_expression_is_repeated_in_each_engine_that_reads_it(build):
    text = "(float[1] x) => (y) { c = ConstantOfShape(s) a = Add(x, c) m = ReduceMax(a) u = Neg(m) y = Add(u, c) }"
    proto = model(text, s=i64([2**19]))
    bundle, plan = build(proto)
    assert [block.inputs for block in plan.blocks] == [["x"], ["m"], ["u"]]
    assert plan.blocks[2].copied_nodes == ["c"]
    check(bundle, proto, {"x": f32([3])})
