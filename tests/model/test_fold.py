"""Folding constants and known branches."""

from tests.support.models import check, i64, model, noise
from tests.support.normalising import normalised, ops


def test_constants_fold_but_never_random_or_huge_ones():
    assert ops(
        model(
            "(float[2] x) => (y) { s = Shape(x) c = ConstantOfShape(s) e = Exp(c) y = Add(x, e) }"
        )
    ) == ["Add"]
    assert ops(
        model(
            "(float[N, 3] x) => (y) { s = Shape(x) g = Gather(s, one) y = Expand(x, g) }",
            one=i64([1]),
        )
    ) == ["Expand"]
    assert ops(
        model("(float[2] x) => (y) { r = RandomUniformLike(w) y = Add(x, r) }", w=noise(2))
    ) == ["RandomUniformLike", "Add"]
    assert ops(
        model("(float[1] x) => (y) { c = ConstantOfShape(s) y = Add(x, c) }", s=i64([2**20, 2**20]))
    ) == ["ConstantOfShape", "Add"]


def test_a_size_that_onnx_infers_wrongly_is_not_folded():
    text = "(float[B, S, H] x) => (y) { a = Attention<q_num_heads=2, kv_num_heads=2, softmax_precision=1>(x, x, x) s = Shape(a) y = Gather(s, last) }"
    prepared = normalised(model(text, 23, last=i64(2)), exclude_op="Attention")
    assert [node.op_type for node in prepared.graph] == ["Attention", "Shape", "Gather"]


def test_a_branch_whose_condition_is_known_is_folded(build):
    proto = model(
        """(float[N, 3] x) => (y, z) {
        s = Shape(x)  width = Gather(s, one)  wide = Greater(width, one)
        y, z = If(wide)<then_branch = a() => (p, q) { p = Relu(x) q = Identity(one) },
                        else_branch = b() => (r, t) { r = Neg(x) t = Identity(width) }>
    }""",
        one=i64(1),
    )
    assert ops(proto) == ["Relu", "Identity"]
    check(build(proto, exclude_op=[])[0], proto, {"x": noise(2, 3)})
