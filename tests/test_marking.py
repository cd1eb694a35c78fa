"""What TensorRT would accept and then compute differently, and what it refuses."""

import numpy as np
import onnx
import pytest

import partitioner
from partitioner.build.service import Service
from partitioner.engines.form import engine_form
from partitioner.model import vocabulary
from partitioner.model.normalise import tidy
from partitioner.planning.options import Options
from partitioner.planning.rules import Rules
from tests.models import check, engines, f32, i64, layout, model, noise, reasons

LOOP = """(float[2] x, int64 n) => (float[2] y, float[?, 2] all) {{
    y, all = Loop(n, yes, x)<body = b(int64 i, bool going, float[2] v) => (bool more, float[2] w, float[2] row) {{
        w = Add(v, v)  row = Identity(w)  total = ReduceSum<keepdims=0>(w)  more = {more}
    }}>
}}"""
RECURRENT = "(float[2, 3, 4] x) => (y) {{ y = {op}<hidden_size=2, layout=1>(x, w, r) }}"
POOL = "(float[1, 1, {size}, {size}] x) => (y) {{ y = {op}<kernel_shape=[{k},{k}], strides=[2,2], ceil_mode=1{more}>(x) }}"

REFUSED = {
    "foreign domain": (
        "(float[2, 2] x) => (y) { y = com.microsoft.Trilu(x) }",
        17,
        {},
        "domain",
        "com.microsoft::Trilu",
    ),
    **{
        f"{op} layout": (
            RECURRENT.format(op=op),
            17,
            {"w": noise(1, 2 * gates, 4), "r": noise(1, 2 * gates, 2)},
            "mistranslated",
            "layout=1",
        )
        for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
    },
    "SpaceToDepth": (
        '(float[1, 2, 2, 2] x) => (y) { y = SpaceToDepth<blocksize=2, mode="CRD">(x) }',
        28,
        {},
        "mistranslated",
        "mode='CRD'",
    ),
    "MaxPool": (
        POOL.format(op="MaxPool", size=2, k=1, more=""),
        22,
        {},
        "mistranslated",
        "ceil_mode",
    ),
    "AveragePool": (
        POOL.format(op="AveragePool", size=2, k=1, more=""),
        22,
        {},
        "mistranslated",
        "ceil_mode",
    ),
    "padding counted": (
        POOL.format(op="AveragePool", size=4, k=3, more=", count_include_pad=1"),
        22,
        {},
        "mistranslated",
        "ceil_mode",
    ),
    "nonpad_kv_seqlen": (
        '(float16[1, 1, 4, 64] x, int64[1] n) => (y) { y = Attention(x, x, x, "", "", "", n) }',
        24,
        {},
        "mistranslated",
        "nonpad_kv_seqlen",
    ),
    "early exit": (
        LOOP.format(more="Less(total, cap)"),
        17,
        {"yes": np.array(True), "cap": f32(9)},
        "mistranslated",
        "end early",
    ),
    "float64 cast": ("(float[2] x) => (y) { y = Cast<to=11>(x) }", 17, {}, "type", "float64"),
    "uint8 by default": (
        "(float[2] x) => (y) { y = QuantizeLinear(x, s) }",
        17,
        {"s": f32(0.1)},
        "type",
        "uint8",
    ),
    "uint8 zero point": (
        "(float[2] x) => (y) { y = QuantizeLinear(x, s, z) }",
        17,
        {"s": f32(0.1), "z": np.uint8(0)},
        "type",
        "uint8",
    ),
    "unknown rank": ("(float[N, 2] x) => (y) { y = Squeeze(x) }", 17, {}, "rank", "rank"),
    "rank 9": (
        "(float[1, 1, 1, 1, 1, 1, 1, 1, 2] x) => (y) { y = Relu(x) }",
        17,
        {},
        "rank",
        "rank 9",
    ),
    "int16": ("(int16[2] x) => (y) { y = Abs(x) }", 17, {}, "type", "int16"),
    "integer power": (
        "(int64[2] x) => (y) { y = Pow(x, x) }",
        17,
        {},
        "mistranslated",
        "lose digits",
    ),
    "random": ("(float[2] x) => (y) { y = RandomNormalLike(x) }", 17, {}, "random", "random"),
    "no such operator": ("(float[2, 2] x) => (y) { y = Det(x) }", 17, {}, "operator", "Det"),
    "by the parser": (
        "(float[2] x) => (y) { y = NonZero(x) }",
        17,
        {},
        "operator",
        "NonZero plugin",
    ),
    "by the builder": (
        "(float[5000] x) => (y, i) { y, i = TopK(x, k) }",
        17,
        {"k": i64([4000])},
        "operator",
        "3840",
    ),
    "zero point": (
        "(int8[2] x) => (y) { y = DequantizeLinear(x, s, z) }",
        17,
        {"s": f32(0.1), "z": np.int8(3)},
        "operator",
        "zero",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_stays_on_the_cpu_with_its_reason(name, no_gpu):
    text, opset, weights, reason, words = REFUSED[name]
    plan = partitioner.plan(model(text, opset, **weights), strategy="fewest")
    fallback = next(fallback for fallback in plan.fallbacks if fallback.node == "y")
    assert (plan.summary.engines, fallback.reason) == (0, reason)
    assert words in fallback.detail


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        (POOL.format(op="MaxPool", size=6, k=3, more=""), {}),
        (
            RECURRENT.format(op="RNN").replace("layout=1", "layout=0"),
            {"w": noise(1, 2, 4), "r": noise(1, 2, 2)},
        ),
        (
            LOOP.format(more="Identity(going)").replace(", int64 n", ""),
            {"yes": np.array(True), "n": i64(3)},
        ),
    ],
)
def test_the_harmless_form_of_a_refused_node_is_taken(build, text, weights):
    proto = model(text, **weights)
    bundle, plan = build(proto)
    assert (plan.summary.engines, plan.fallbacks) == (1, [])
    check(bundle, proto, {"x": noise(*plan.input_ranges["x"][0])})


@pytest.mark.parametrize(
    ("op", "name"), [("Relu", "leak"), ("MeanVarianceNormalization", "epsilon")]
)
def test_an_attribute_that_is_not_allowed_is_refused_should_onnx_runtime_ever_take_it(op, name):
    prepared = tidy(model(f"(float[1, 2, 2, 2] x) => (y) {{ y = {op}<{name}=0.5>(x) }}"))
    rejection = Rules(prepared, None, None, plugins=False)(prepared.graph[0])
    assert (rejection.reason, rejection.detail) == (
        "mistranslated",
        f"TensorRT would ignore {name}=0.5",
    )


def test_an_unchecked_opset_is_not_trusted(monkeypatch):
    monkeypatch.setattr(vocabulary, "NEWEST_OPSET", 16)
    assert reasons(partitioner.plan(model("(float[2] x) => (y) { y = Relu(x) }"))) == {
        "y": "mistranslated"
    }


def test_trilu_gets_its_default_written_out(build):
    """TensorRT reads a missing `upper` as 0, so the engine must be the one for 1."""
    bundles = [
        build(model(f"(float[3, 3] x) => (y) {{ y = Trilu{given}(x) }}"))
        for given in ("", "<upper=1>", "<upper=0>")
    ]
    default, upper, lower = (plan.blocks[0].engine for _, plan in bundles)
    assert default == upper != lower


def test_an_initializer_listed_as_an_input_is_frozen_and_feeding_it_says_so(build):
    proto = model("(float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=f32([2, 3]))
    bundle, plan = build(proto)
    assert plan.blocks[0].inputs == ["x"]
    check(bundle, proto, {"x": f32([1, 1])})
    with pytest.raises(partitioner.FeedError, match="'w' has a stored value"):
        partitioner.InferenceSession(bundle, "cpu").run(None, {"x": f32([1, 1]), "w": f32([0, 0])})


def test_stale_declared_shapes_are_ignored(build):
    proto = model(
        "(float[2, 3] x) => (float[7] y) <float[9, 9] t> { t = Transpose(x) u = Neg(t) s = Shape(u) y = Reshape(x, s) }"
    )
    bundle, _ = build(proto)
    with partitioner.InferenceSession(bundle, "cpu") as session:
        assert (
            session.run(None, {"x": noise(2, 3)})[0].shape
            == (3, 2)
            == tuple(session.get_outputs()[0].shape)
        )


@pytest.mark.parametrize(
    ("text", "shape", "words"),
    [
        (
            "(float[2] x) => (double[2] y) { y = Cast<to=11>(x) }",
            [2],
            "makes y float32, and ONNX makes it float64",
        ),
        (
            POOL.format(op="MaxPool", size=2, k=1, more="").replace("(y)", "(float[] y)"),
            [1, 1, 1, 1],
            "shape [1, 1, 2, 2], and ONNX gives it [1, 1, 1, 1]",
        ),
    ],
)
def test_the_parsed_network_is_compared_with_its_twin(tmp_path, text, shape, words):
    """Behind the rules stands the real parser, here given what the rules would have caught."""
    twin = model(text, 22)
    given = [dim.dim_value for dim in twin.graph.input[0].type.tensor_type.shape.dim]
    form = engine_form(twin, {"x": (given,) * 3}, {}, [shape], build=False)
    with Service(Options(), tmp_path) as service:
        assert words in form.restore(service.probe(form.request).error)


def test_each_signature_is_probed_once(monkeypatch):
    asked, real = [], Service.probe
    monkeypatch.setattr(
        Service, "probe", lambda self, request: (asked.append(request), real(self, request))[1]
    )
    steps = " ".join(f"m{n} = Mul(v{n}, w{n}) v{n + 1} = Relu(m{n})" for n in range(50))
    partitioner.plan(
        model(
            f"(float[4] v0) => (float[4] v50) {{ {steps} }}",
            **{f"w{n}": noise(4, seed=n) for n in range(50)},
        )
    )
    assert len(asked) == 2


def test_values_that_no_engine_can_take_pass_between_cpu_blocks(build):
    proto = model(
        """(string[2] words, float[2] x) => (string[2] same, float[2] y, float[2] z) {
        pair = SequenceConstruct(x, x)  brain = Cast<to=16>(x)  first = SequenceAt(pair, zero)
        r = Relu(first)  longer = SequenceInsert(pair, r)  y = SequenceAt(longer, two)
        same = Identity(words)  z = Cast<to=1>(brain)
    }""",
        zero=i64(0),
        two=i64(2),
    )
    bundle, plan = build(proto)
    assert [block.nodes for block in engines(plan)] == [["r"]]
    check(bundle, proto, {"words": np.array(["a", "é"]), "x": f32([-1, 2])})


def test_a_type_that_numpy_lacks_can_cross_a_cut(build):
    proto = model("(float[2] x) => (float[2] y) { brain = Cast<to=16>(x) y = Cast<to=1>(brain) }")
    bundle, plan = build(proto, cut_at="brain")
    assert layout(plan) == [("cpu", ["brain"]), ("cpu", ["y"])]
    check(bundle, proto, {"x": f32([1.001, -2])})


def test_uint8_lies_only_on_an_engines_edge(build):
    proto = model(
        "(uint8[2] x) => (float[2] y) { f = Cast<to=1>(x) r = Sqrt(f) b = Cast<to=2>(r) y = Cast<to=1>(b) }"
    )
    bundle, plan = build(proto)
    assert layout(plan) == [("tensorrt", ["f", "r", "b"]), ("tensorrt", ["y"])]
    check(bundle, proto, {"x": np.array([200, 9], np.uint8)})


class TestSteering:
    CHAIN = "(float[2] x) => (float[2] d) { a = Relu(x) b = Abs(a) c = Exp(b) d = Tanh(c) }"

    @pytest.mark.parametrize(
        "option", [{"exclude_op": "Abs"}, {"exclude_nodes": ["[b]*"]}, {"exclude_tensor": "b"}]
    )
    def test_exclusions(self, option):
        plan = partitioner.plan(model(self.CHAIN), strategy="fewest", **option)
        assert layout(plan) == [("tensorrt", ["a"]), ("cpu", ["b"]), ("tensorrt", ["c", "d"])]
        assert reasons(plan) == {"b": "excluded"}
        assert plan.lower_bound_path == ["a", "c"]

    @pytest.mark.parametrize("strategy", ["fewest", "paddle", "mxnet"])
    @pytest.mark.parametrize("option", [{"cut_at": "b"}, {"input_only_op": "Exp"}])
    def test_cuts(self, strategy, option):
        plan = partitioner.plan(model(self.CHAIN), strategy=strategy, **option)
        assert layout(plan) == [("tensorrt", ["a", "b"]), ("tensorrt", ["c", "d"])]

    def test_a_minimum_size_keeps_blocks_of_exactly_that_size(self):
        plan = partitioner.plan(
            model(self.CHAIN), strategy="fewest", exclude_op="Abs", min_block_size=2
        )
        assert layout(plan) == [("cpu", ["a", "b"]), ("tensorrt", ["c", "d"])]
        assert reasons(plan)["a"] == "small_block"

    @pytest.mark.parametrize(
        "option", ["exclude_op", "exclude_node", "exclude_tensor", "cut_at", "input_only_op"]
    )
    def test_a_name_that_matches_nothing_is_a_warning(self, option):
        with pytest.warns(
            partitioner.PartitionerWarning, match=f"--{option.replace('_', '-')} 'typo' matches no"
        ):
            partitioner.plan(model(self.CHAIN), **{option: "typo"})


def test_a_loop_that_tensorrt_refuses_stays_whole_on_the_cpu_and_names_the_cause(build):
    proto = model(
        LOOP.format(more="Identity(going)").replace("Add(v, v)", "Neg(v)"), yes=np.array(True)
    )
    bundle, plan = build(proto)
    assert reasons(plan) == {"y": "control_flow"}
    assert "'w' (Neg) inside it" in plan.fallbacks[0].detail
    check(bundle, proto, {"x": noise(2), "n": i64(3)})


def test_the_vocabulary_names_only_real_operators_and_attributes():
    known = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain == "":
            known.setdefault(schema.name, set()).update(schema.attributes)
    assert [
        op for op, attributes in vocabulary.ATTRIBUTES.items() if not attributes <= known[op]
    ] == []
    assert all(name in known[op] for op, name in vocabulary.IGNORED_AT)
