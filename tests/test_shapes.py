"""Ranges of inner tensors."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import partitioner
from partitioner.planning.shapes import size
from tests.models import check, engines, f32, i64, model, noise, reference

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (size.floor_divide, operator.floordiv),
    (size.minimum, min),
    (size.maximum, max),
    (size.equal, lambda a, b: int(a == b)),
]
LEAVES = st.sampled_from("ab") | st.integers(-3, 6)
TREES = st.recursive(
    LEAVES, lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner), max_leaves=7
)


def evaluate(tree, names, side):
    if isinstance(tree, tuple):
        return tree[0][side](evaluate(tree[1], names, side), evaluate(tree[2], names, side))
    return names.get(tree, tree)


@given(TREES)
@settings(derandomize=True, max_examples=400, deadline=None, database=None)
def test_symbolic_bounds_hold_at_every_point_and_opt_is_exact(tree):
    try:
        found = evaluate(
            tree, {"a": size.symbol(size.Atom(0, 2, 5)), "b": size.symbol(size.Atom(1, 3, 7))}, 0
        )
    except size.Unknowable:
        return
    assert size.opt(found) == evaluate(tree, {"a": 2, "b": 3}, 1)
    for a, b in itertools.product(range(6), range(1, 8)):
        assert size.lo(found) <= evaluate(tree, {"a": a, "b": b}, 1) <= size.hi(found)


def range_of_t(steps, ranges, signature="float[N, M] x", **weights):
    """The range with which `t` enters an engine."""
    proto = model(f"({signature}) => (y) {{ {steps} u = Neg(t) y = Abs(u) }}", **weights)
    block = engines(partitioner.plan(proto, strategy="fewest", exclude_op="Neg", dims=ranges))[-1]
    return proto, block.ranges["u"], block.range_basis["u"]


INTS = {
    name: i64([value])
    for name, value in {
        "zero": 0,
        "one": 1,
        "two": 2,
        "four": 4,
        "last": -1,
        "ten": 10,
        "far": -(2**63) + 1,
    }.items()
}
SHAPED = {
    "a remainder peaks between the ends": "s = Shape(x) m = Mod(s, four) t = ConstantOfShape(m)",
    "a difference peaks at the minimum": "s = Shape(x) d = Sub(ten, s) t = ConstantOfShape(d)",
    "reshape": "s = Shape<end=1>(x) c = Concat<axis=0>(one, last, s) t = Reshape(x, c)",
    "slice": "t = Slice(x, one, four, one, two)",
    "reversed slice": "t = Slice(x, last, far, zero, last)",
    "pooling": "w = Unsqueeze(x, zero) t = MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>(w)",
    "tile": "s = Shape(x) t = Tile(x, s)",
    "scaling": "s = Shape(x) f = Cast<to=1>(s) m = Mul(f, scale) r = Ceil(m) i = Cast<to=7>(r) t = ConstantOfShape(i)",
    "resize": 't = Resize(x, "", scale)',
}


@pytest.mark.parametrize("name", SHAPED)
def test_a_proven_range_holds_for_every_input_shape(name):
    proto, (low, typical, high), basis = range_of_t(
        SHAPED[name], {"N": "1:3:8", "M": "2:5:6"}, scale=f32([1, 0.7]), **INTS
    )
    seen = {
        (n, m): reference(proto, {"x": noise(n, m)})[0].shape
        for n in range(1, 9)
        for m in range(2, 7)
    }
    assert (basis, tuple(typical)) == ("proven", seen[3, 5])
    assert (np.min(list(seen.values()), 0) >= low).all()
    assert np.max(list(seen.values()), 0).tolist() == high


def test_related_inputs_and_an_empty_cache(build):
    proto = model(
        """(float[B, past, 2] cache, float[B, new, 2] x, float[B, total] mask) => (y) {
        all = Concat<axis=1>(cache, x)  u = Neg(all)  m = Unsqueeze(mask, last)  y = Mul(u, m)
    }""",
        last=i64([-1]),
    )
    bundle, plan = build(
        proto, dims={"B": "1:1:2", "past": "0:4:16", "new": "1:2:4", "total": "1:6:20"}
    )
    assert plan.blocks[-1].ranges["u"] == ([1, 1, 2], [1, 6, 2], [2, 20, 2])
    check(
        bundle,
        proto,
        *(
            {"cache": noise(2, p, 2), "x": noise(2, n, 2), "mask": noise(2, p + n)}
            for p, n in [(0, 1), (16, 4)]
        ),
    )


def test_a_length_passed_as_a_value_follows_the_length(build):
    proto = model(
        "(float[T] x, int64 n) => (y) { r = Range(zero, n, one) c = Cast<to=1>(r) y = Mul(x, c) }",
        zero=i64(0),
        one=i64(1),
    )
    bundle, plan = build(proto, dims={"T": "1:5:50"}, samples=[{"x": noise(5), "n": i64(5)}])
    assert plan.blocks[0].value_ranges["n"] == ([1], [5], [100])
    check(bundle, proto, *({"x": noise(n), "n": i64(n)} for n in (1, 50, 5)))


def test_a_size_computed_from_data_is_cut_where_it_arises_and_has_headroom(build):
    proto = model(
        """(float[4] durations) => (y) {
        e = Abs(durations)  total = ReduceSum<keepdims=0>(e)  n = Cast<to=7>(total)
        frames = Range(zero, n, one)
        f = Cast<to=1>(frames)  column = Unsqueeze(f, last)  y = MatMul(column, w)
    }""",
        zero=i64(0),
        one=i64(1),
        last=i64([-1]),
        w=noise(1, 8),
    )
    bundle, plan = build(
        proto, samples=[{"durations": f32([1, 2, 3, 4])}, {"durations": f32([9, 2, 3, 4])}]
    )
    assert [(fallback.node, fallback.reason) for fallback in plan.fallbacks] == [
        ("frames", "data_dependent")
    ]
    assert (plan.blocks[-1].ranges["frames"], plan.blocks[-1].range_basis) == (
        ([1], [10], [36]),
        {"frames": "sampled"},
    )
    check(bundle, proto, {"durations": f32([9, 9, 9, 9])}, {"durations": f32([1, 0, 0, 0])})
    check(
        bundle,
        proto,
        {"durations": f32([99, 0, 0, 0])},
        {"durations": f32([0, 0, 0, 0])},
        in_range=False,
    )


def test_an_unknown_operator_is_observed_and_its_range_marked_sampled():
    _, span, basis = range_of_t("t = com.microsoft.Inverse(x)", {"N": "1:3:8"}, "float[N, 2, 2] x")
    assert (span, basis) == (([1, 2, 2], [3, 2, 2], [8, 2, 2]), "sampled")


def test_a_sample_on_which_the_model_fails_is_an_error():
    proto = model(
        "(float[3] x, int64[1] i) => (y) { g = Gather(x, i) found = NonZero(g) y = Abs(found) }"
    )
    with pytest.raises(partitioner.FeedError, match="fails on sample 1"):
        partitioner.plan(proto, samples=[{"x": noise(3), "i": [7]}])


class TestInputRanges:
    PROTO = model(
        "(int64[batch, length] ids, int64[batch, length] mask) => (y) { y = Add(ids, mask) }"
    )

    @pytest.mark.parametrize(
        "options",
        [
            {"shapes": {"ids": "1x1:2x16:8x256"}},
            {
                "shapes": {
                    "ids": ((1, 1), (2, 16), (8, 256)),
                    "mask": np.array([[1, 1], [2, 16], [8, 256]]),
                }
            },
            {"shapes": {"ids": {"min": [1, 1], "opt": "2X16", "max": "[8, 256]"}}},
            {"dims": {"batch": (1, 2, 8), "length": "1:16:256"}},
            {
                "min_shapes": "ids:1x1,mask:1x1",
                "opt_shapes": "'ids':2x16, 'mask':2x16",
                "max_shapes": "mask:8x256,ids:8x256",
            },
            {
                "samples": [
                    {name: np.ones(shape, np.int64) for name in ("ids", "mask")}
                    for shape in [(2, 16), (8, 1), (1, 256)]
                ]
            },
        ],
    )
    def test_every_spelling_gives_the_same_ranges(self, options):
        assert partitioner.plan(self.PROTO, **options).input_ranges == dict.fromkeys(
            ("ids", "mask"), ([1, 1], [2, 16], [8, 256])
        )

    def test_a_leading_axis_gets_a_default_and_a_note(self):
        plan = partitioner.plan(self.PROTO, dims={"length": 4})
        assert plan.input_ranges["ids"] == ([1, 4], [1, 4], [8, 4])
        assert "axis 0 of 'ids' has no range, so it gets 1:1:8" in plan.notes[0]

    def test_any_other_axis_is_an_error_with_the_flag_to_paste(self):
        with pytest.raises(
            partitioner.OptionError, match="--shape ids=1x1:1x64:8x256 --shape mask="
        ):
            partitioner.plan(self.PROTO)
