"""Loading and normalising."""

import numpy as np
import onnx
import pytest
from onnx import helper

import partitioner
from partitioner import ModelError
from partitioner.model import limits
from partitioner.model.functions import by_use
from partitioner.model.graph import Reads, walk
from partitioner.model.load import load
from partitioner.model.normalise import simplify, tidy
from tests.models import check, f32, i64, layout, model, noise


def normalised(proto):
    prepared = tidy(load(proto))
    simplify(prepared, lambda node: False)
    return prepared


def ops(proto):
    return [node.op_type for node in walk(normalised(proto).graph)]


def nested_ifs(depth):
    """Built in place, since protobuf will not copy what it cannot parse."""
    proto = model("(float[1] x, bool c) => (float[1] y0) { t = Relu(x) }")
    graph = proto.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        graph, other = (
            node.attribute.add(name=side, type=5).g for side in ("then_branch", "else_branch")
        )
        other.node.add(op_type="Abs", input=["t"], output=[f"e{level}"])
        for body, name in ((graph, f"y{level + 1}"), (other, f"e{level}")):
            body.name = name
            body.output.add(name=name)
    graph.node.add(op_type="Neg", input=["t"], output=[f"y{depth}"])
    return proto


def test_what_exporters_really_write_is_mended(build):
    proto = model(
        "(float[1, 1, 1] x) => (float[] y) { y = Add(a, b) b = Abs(a) a = Relu(x) dead = Det(x) }"
    )
    first, second, third = proto.graph.input[0].type.tensor_type.shape.dim
    first.dim_value, second.dim_param, third.dim_param = -1, "?", "?"
    for node, name in zip(proto.graph.node, ["same", "same", "", ""], strict=True):
        node.name = name
    before = proto.SerializeToString()
    bundle, plan = build(proto, shapes={"x": "1x1x2:1x3x5:2x4x9"})
    assert layout(plan) == [("tensorrt", ["Relu_a", "same_b", "same"])]
    assert proto.SerializeToString() == before
    check(bundle, model("(float[] x) => (y) { a = Relu(x) y = Add(a, a) }"), {"x": noise(2, 3, 7)})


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
    assert ops(model(text, 23, last=i64(2))) == ["Attention", "Shape", "Gather"]


def test_a_large_constant_expression_is_repeated_in_each_engine_that_reads_it(build):
    text = "(float[1] x) => (y) { c = ConstantOfShape(s) a = Add(x, c) m = ReduceMax(a) u = Neg(m) y = Add(u, c) }"
    proto = model(text, s=i64([2**19]))
    bundle, plan = build(proto)
    assert [block.inputs for block in plan.blocks] == [["x"], ["m"], ["u"]]
    assert plan.blocks[2].copied_nodes == ["c"]
    check(bundle, proto, {"x": f32([3])})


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


def test_names_reused_in_sibling_branches_do_not_collide(build):
    proto = model("""(float[2] x, bool c) => (y) {
        y = If(c)<then_branch = a() => (float[2] o) <float[1] k = {2}> { t = Mul(x, k) u = Neg(t) o = Abs(u) },
                  else_branch = b() => (float[2] o) <float[1] k = {3}> { t = Add(x, k) u = Neg(t) o = Exp(u) }>
    }""")
    bundle, plan = build(proto)
    assert plan.summary.engines == 4
    check(bundle, proto, *({"x": noise(2), "c": np.array(side)} for side in (True, False)))


class TestFunctions:
    HEAD = '<domain: "local", opset_import: ["": {}, "local": 1]>'
    CALL_IN_BODY = "F(c, p) => (q) { q = If(c)<then_branch = a() => (r) { r = local.G(c, p) }, else_branch = b() => (s) { s = Abs(p) }> }"

    def test_defaults_unsorted_bodies_and_another_opset(self, build):
        text = "(float[2] x) => (y) {{ a = local.F(x) y = local.F<k=0.5>(a) }} {} F<k: float = 1.5>(p) => (q) {{ {} }}"
        steps = ["r = LeakyRelu<alpha: float = @k>(p)", "q = Tanh(r)"]
        bundle, plan = build(model(text.format(self.HEAD.format(16), " ".join(steps[::-1]))))
        assert plan.blocks[0].ops == ["LeakyRelu", "Tanh"] * 2
        check(
            bundle, model(text.format(self.HEAD.format(17), " ".join(steps))), {"x": f32([-1, 2])}
        )

    def test_one_whose_opset_means_something_else_stays_a_call(self, build):
        proto = model(
            f"(float[2, 2] x) => (y) {{ a = local.F(x) y = Relu(a) }} {self.HEAD.format(11)} F(p) => (q) {{ q = Softmax(p) }}"
        )
        bundle, plan = build(proto)
        assert layout(plan) == [("cpu", ["a"]), ("tensorrt", ["y"])]
        check(bundle, proto, {"x": noise(2, 2)})

    def test_they_are_ordered_by_use_inside_bodies_too(self):
        import onnx_ir as ir

        head = self.HEAD.format(17)
        proto = model(
            f"(bool c, float[2] x) => (y) {{ y = local.F(c, x) }} {head} {self.CALL_IN_BODY} {head} G(c, p) => (q) {{ q = Exp(p) }}"
        )
        assert [function.name for function in by_use(ir.from_proto(proto))] == ["G", "F"]
        assert sorted(ops(proto)) == ["Abs", "Exp", "If"]

    def test_a_cycle_through_a_body_names_its_members(self):
        head = self.HEAD.format(17)
        proto = model(
            f"(bool c, float[2] x) => (y) {{ y = local.F(c, x) }} {head} {self.CALL_IN_BODY} {head} G(c, p) => (q) {{ q = local.F(c, p) }}"
        )
        with pytest.raises(ModelError, match="local::F -> local::G -> local::F"):
            normalised(proto)

    def test_an_exponential_expansion_is_refused_before_it_starts(self):
        head = self.HEAD.format(17)
        doubling = " ".join(
            f"{head} F{n}(p) => (q) {{ r = local.F{n + 1}(p) q = local.F{n + 1}(r) }}"
            for n in range(40)
        )
        with pytest.raises(ModelError, match="1,099,511,627,776 nodes"):
            normalised(
                model(
                    f"(float[2] x) => (y) {{ y = local.F0(x) }} {doubling} {head} F40(p) => (q) {{ q = Abs(p) }}"
                )
            )


def test_a_cycle_through_a_body_names_its_members():
    proto = model("""(bool c) => (y) {
        a = If(c)<then_branch = t() => (p) { p = Relu(y) }, else_branch = e() => (q) { q = Abs(y) }>
        y = Exp(a)
    }""")
    with pytest.raises(ModelError, match=r"'y' \(Exp\) -> 'a' \(If\) -> 'y' \(Exp\)"):
        normalised(proto)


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


@pytest.mark.parametrize("depth", [32, 200])
def test_nesting_past_protobufs_limit_is_named(tmp_path, depth):
    proto = nested_ifs(depth)
    (tmp_path / "deep.onnx").write_bytes(nested_ifs(max(depth, 40)).SerializeToString())
    for source in (proto, tmp_path / "deep.onnx"):
        with pytest.raises(ModelError, match="more than 31 deep, which is past protobuf's limit"):
            load(source)


@pytest.mark.parametrize(
    ("opset", "ir_version", "note"),
    [
        (6, 3, "converted from opset 6"),
        (9, 3, ""),
        (onnx.defs.onnx_opset_version(), onnx.IR_VERSION, ""),
    ],
)
def test_old_and_new_opsets(build, opset, ir_version, note):
    text = "(float[2] x) => (float[2] y) { r = Relu(x) y = Add(r, x) }"
    proto = model(text, opset)
    del proto.opset_import[1:]
    proto.ir_version = ir_version
    bundle, plan = build(proto)
    assert plan.summary.engines == 1
    assert note in " ".join(plan.notes)
    check(bundle, model(text), {"x": f32([-1, 2])})


def test_an_opset_that_cannot_be_read_safely_is_refused():
    with pytest.raises(ModelError, match="opset 99, and ONNX Runtime .* reads up to"):
        normalised(model("(float[2] x) => (y) { y = Relu(x) }", 99))


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initializers(build, indices):
    proto = model("(float[2, 2] x) => (float[2, 2] y) { y = Add(x, w) }")
    parts = (
        onnx.numpy_helper.from_array(f32([5, 7]), "w"),
        onnx.numpy_helper.from_array(i64(indices)),
    )
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    assert check(build(proto)[0], proto, {"x": np.zeros((2, 2), np.float32)})[0].tolist() == [
        [0, 5],
        [7, 0],
    ]
    proto.graph.sparse_initializer[0].dims[0] = limits.SYNTHESISED_BYTES
    with pytest.raises(ModelError, match="over the limit"):
        load(proto)


class TestExternalWeights:
    @pytest.fixture
    def saved(self, tmp_path):
        (tmp_path / "blobs").mkdir()
        path = tmp_path / "blobs" / "m.onnx"
        onnx.save(
            model("(float[9000] x) => (y) { y = Add(x, w) }", w=noise(9000)),
            path,
            save_as_external_data=True,
            location="w.bin",
        )
        return path

    def test_they_are_not_read_on_loading(self, saved):
        assert load(saved).ByteSize() < 1000

    def test_a_hub_cache_of_links_works(self, saved, tmp_path):
        (tmp_path / "snapshot").mkdir()
        for name in ("m.onnx", "w.bin"):
            (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
        assert (
            partitioner.plan(tmp_path / "snapshot" / "m.onnx", strategy="fewest").summary.engines
            == 1
        )

    @pytest.mark.parametrize(
        ("damage", "words"),
        [
            (lambda path: path.unlink(), "'w.bin', which is missing"),
            (lambda path: path.write_bytes(b"short"), "truncated"),
            (
                lambda path: path.write_bytes(b"version https://git-lfs.github.com/spec/v1"),
                "Git LFS pointer",
            ),
            (
                lambda path: (
                    path.rename(path.parent.parent / "outside"),
                    path.symlink_to("../outside"),
                ),
                "outside the model's folder",
            ),
        ],
    )
    def test_a_bad_weights_file_is_named(self, saved, damage, words):
        damage(saved.with_name("w.bin"))
        with pytest.raises(ModelError, match=words):
            load(saved)

    @pytest.mark.parametrize("location", ["../w.bin", "{}/w.bin", "..\\w.bin"])
    def test_a_path_that_leaves_the_folder_is_refused(self, saved, tmp_path, location):
        saved.with_name("w.bin").rename(tmp_path / "w.bin")
        proto = onnx.load(saved, load_external_data=False)
        proto.graph.initializer[0].external_data[0].value = location.format(tmp_path)
        saved.write_bytes(proto.SerializeToString())
        with pytest.raises(ModelError, match="outside the model's folder"):
            load(saved)
