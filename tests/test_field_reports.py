"""Faults that users of other partitioners have reported, each as the smallest graph of its kind."""

import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime_extensions
import pytest

import partitioner
from partitioner import InferenceSession, PartitionerWarning
from partitioner.engines import pool
from tests.models import check, engines, f32, i64, layout, model, noise, reasons, reference

NON_ZERO = """(float[N, 4] x) => (float[2, ?] y) {
    r = Relu(x)
    found = NonZero(r)
    c = Cast<to=1>(found)
    y = Mul(c, two)
}"""


class TestShapesAtBoundaries:
    def test_an_undescribed_inner_tensor_gets_a_proven_range_and_may_be_empty(self, build):
        proto = model(NON_ZERO, two=f32(2))
        bundle, plan = build(proto, dims={"N": "1:2:8"})
        low, _, high = plan.blocks[-1].ranges["found"]
        assert (low, high, plan.blocks[-1].range_basis) == ([2, 0], [2, 32], {"found": "proven"})
        some, none = {"x": f32([[1, 0, 0, 2]])}, {"x": f32([[0, 0, 0, 0]])}
        assert check(bundle, proto, some, none, some)[0].tolist() == [[0, 0], [0, 6]]

    def test_inner_ranges_follow_from_the_inputs_through_an_optional(self, build):
        proto = model("""(optional(float[N, 4]) x) => (float[?, 4] y) {
            e = OptionalGetElement(x)
            c = Concat<axis=0>(e, e)
            y = Relu(c)
        }""")
        bundle, plan = build(proto, dims={"N": (1, 2, 8)}, exclude_op="Concat")
        assert plan.blocks[-1].ranges == {"c": ([2, 4], [4, 4], [16, 4])}
        check(bundle, proto, {"x": noise(1, 4)}, {"x": noise(8, 4)})

    def test_no_call_builds_and_a_shape_out_of_range_runs_the_twin(self, build, gpu, monkeypatch):
        proto = model(
            "(float[T, 80] x) => (float[T, 8] y) { m = MatMul(x, w) y = Relu(m) }", w=noise(80, 8)
        )
        bundle, _ = build(proto, dims={"T": (500, 1000, 2100)})
        gpu.tensorrt.learn(bundle)
        monkeypatch.delattr(pool, "_Worker")
        with InferenceSession(bundle, "cuda") as session:
            for length in (1444, 614, 2033):
                session.run(None, {"x": noise(length, 80)})
                assert session.placements()[0].device == "tensorrt"
            feed = {"x": noise(2200, 80)}
            with pytest.warns(PartitionerWarning, match=r"'x' has shape \[2200, 80\], outside"):
                np.testing.assert_allclose(session.run(None, feed)[0], reference(proto, feed)[0])
            assert session.placements()[0].device == "cpu"

    def test_an_engine_may_end_in_a_shape(self, build):
        proto = model(
            "(float[N, M] x) => (float[N, M] y) { a = Add(x, x) s = Shape(a) y = ConstantOfShape(s) }"
        )
        bundle, plan = build(proto, shapes={"x": "1x1:2x3:4x6"}, exclude_op="ConstantOfShape")
        assert layout(plan) == [("tensorrt", ["a", "s"]), ("cpu", ["y"])]
        assert check(bundle, proto, {"x": noise(2, 3)}, {"x": noise(4, 1)})[0].shape == (2, 3)

    def test_a_shape_from_the_cpu_is_a_bounded_host_input(self, build):
        proto = model(
            """(float[N, M] x) => (float[M, N] y) {
            s = Shape(x)
            swapped = Gather(s, order)
            r = Relu(x)
            y = Reshape(r, swapped)
        }""",
            order=i64([1, 0]),
        )
        bundle, plan = build(proto, shapes={"x": "1x1:2x3:4x6"}, exclude_op=["Shape", "Gather"])
        assert plan.blocks[1].shape_inputs == ["swapped"]
        assert plan.blocks[1].value_ranges["swapped"] == ([1, 1], [3, 2], [6, 4])
        check(bundle, proto, *[{"x": noise(2, 3)}] * 5, {"x": noise(3, 2)}, {"x": noise(4, 6)})

    def test_an_omitted_operand_is_no_block_input(self, build):
        proto = model(
            '(float[1, 1, 2, 2] x) => (float[1, 1, 4, 4] y) { u = Neg(x) y = Resize(u, "", s) }',
            s=f32([1, 1, 2, 2]),
        )
        bundle, plan = build(proto)
        assert (plan.blocks[1].device, plan.blocks[1].inputs) == ("tensorrt", ["u"])
        check(bundle, proto, {"x": noise(1, 1, 2, 2)})


class TestFallbackThatFailsOrHides:
    def test_a_refused_build_costs_only_the_guilty_node(self, build, sabotage):
        sabotage("Add", "return request.Reply('no tactic for this')")
        proto = model(
            "(int32[1] x) => (int32[1] y) { a = Abs(x) b = Add(a, one) y = Abs(b) }",
            one=np.int32(1),
        )
        bundle, plan = build(proto, no_cache=True)
        assert layout(plan) == [("tensorrt", ["a"]), ("cpu", ["b"]), ("tensorrt", ["y"])]
        assert (plan.fallbacks[0].reason, plan.fallbacks[0].detail) == (
            "build_failed",
            "no tactic for this",
        )
        assert check(bundle, proto, {"x": np.array([-2], np.int32)})[0].tolist() == [3]

    def test_a_custom_operator_runs_on_the_cpu_once_its_library_is_named(self, build):
        proto = model(
            "(float[N] x) => (float[N] y) { a = Relu(x) n, p = ai.onnx.contrib.NegPos(a) y = Relu(p) }"
        )
        proto.opset_import.add(domain="ai.onnx.contrib", version=1)
        library = onnxruntime_extensions.get_library_path()
        with pytest.raises(partitioner.ModelError, match="--custom-op-library"):
            build(proto)
        bundle, plan = build(proto, custom_op_library=library)
        assert layout(plan) == [("tensorrt", ["a"]), ("cpu", ["n"]), ("tensorrt", ["y"])]
        with pytest.raises(partitioner.BundleError, match="custom_op_libraries"):
            InferenceSession(bundle, "cpu")
        with InferenceSession(bundle, "cpu", custom_op_libraries=[library]) as session:
            assert session.run(None, {"x": f32([-1, 2])})[0].tolist() == [0, 2]

    def test_a_microsoft_operator_keeps_its_opset(self, build):
        proto = model(
            "(float[N, 2, 2] x) => (float[N, 2, 2] y) { a = Relu(x) b = com.microsoft.Inverse(a) y = Relu(b) }"
        )
        bundle, plan = build(proto)
        assert (reasons(plan), plan.summary.engines) == ({"b": "domain"}, 2)
        check(bundle, proto, {"x": f32([[[2, 0], [1, 4]]])})

    def test_a_local_function_is_not_taken_for_the_operator_of_its_name(self, build):
        proto = model("""(float[2] x) => (float[2] y) { a = Relu(x) b = local.Relu(a) y = Abs(b) }
            <domain: "local", opset_import: ["": 17]> Relu(p) => (q) { q = Exp(p) }""")
        bundle, plan = build(proto)
        assert plan.blocks[0].ops == ["Relu", "Exp", "Abs"]
        assert list(plan.origins.values()) == ["b"]
        check(bundle, proto, {"x": f32([-1, 2])})

    def test_with_no_gpu_the_cpu_is_used_only_if_allowed_and_never_hidden(self, build, no_gpu):
        proto = model(
            "(float[1, 1, 4, 4] x) => (float[1, 1, 2, 2] y) { c = Conv(x, w) y = Relu(c) }",
            w=noise(1, 1, 3, 3),
        )
        bundle, _ = build(proto)
        with pytest.raises(partitioner.DeviceError, match="no NVIDIA driver"):
            InferenceSession(bundle, "cuda")
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            InferenceSession(bundle) as session,
        ):
            for _ in range(2):
                session.run(None, {"x": noise(1, 1, 4, 4)})
            assert session.placements() == [
                ("b0", "tensorrt", "cpu", "no NVIDIA driver is installed")
            ]
        assert [str(warning.message) for warning in caught] == [
            "every block runs on the CPU: no NVIDIA driver is installed"
        ]

    def test_external_weights_stay_external_and_the_bundle_can_move(
        self, build, tmp_path, monkeypatch
    ):
        text = "(float[2, 128] x) => (float[2, 128] y) { a = MatMul(x, v) u = Neg(a) b = MatMul(u, w) y = MatMul(b, v) }"
        proto, source = (
            model(text, v=noise(128, 128) / 9, w=noise(128, 128, seed=1) / 9),
            tmp_path / "source",
        )
        source.mkdir()
        onnx.save(
            model(text, v=noise(128, 128) / 9, w=noise(128, 128, seed=1) / 9),
            source / "m.onnx",
            save_as_external_data=True,
            location="w.bin",
        )
        monkeypatch.chdir("/")
        bundle, _ = build(source / "m.onnx", exclude_op="Neg")
        shutil.rmtree(source)
        moved = bundle.rename(tmp_path / "elsewhere")
        assert all(path.stat().st_size < 2000 for path in moved.glob("models/*.onnx"))
        assert len(list(moved.glob("models/weights/*"))) == 2
        check(moved, proto, {"x": noise(2, 128)})


class TestBoundaryWiringAndTypes:
    def test_the_declared_order_of_inputs_survives(self, build):
        proto = model("(float[1] a, float[1] b) => (float[1] y) { y = Sub(b, a) }")
        bundle, _ = build(proto)
        assert check(bundle, proto, {"b": f32([5]), "a": f32([2])})[0].tolist() == [3]
        assert [port.name for port in InferenceSession(bundle, "cpu").get_inputs()] == ["a", "b"]

    @pytest.mark.parametrize(
        ("outputs", "more", "exported"),
        [
            ("t, y", "", ["t", "y"]),
            ("t, y, z", "z = Mul(t, t)", ["t", "y", "z"]),
            ("x, y, one", "", ["y"]),
            ("y, k, y", "k = Constant<value = float[2] {1, 2}>()", ["y"]),
            ("p", "p, unused = Split(y)", ["p"]),
        ],
    )
    def test_exactly_what_is_needed_leaves_a_block(self, build, outputs, more, exported):
        proto = model(
            f"(float[2] x) => ({outputs}) {{ t = Relu(x) y = Add(t, one) {more} }}", one=f32([1])
        )
        for output in proto.graph.output:
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(1, [None]))
        bundle, plan = build(proto)
        assert [block.outputs for block in engines(plan)] == [exported]
        feed = {"x": f32([-1, 2])}
        assert not any(
            np.shares_memory(result, feed["x"]) for result in check(bundle, proto, feed, feed)
        )

    def test_int64_is_not_narrowed(self, build):
        proto = model("(int64[1] x) => (int64[1] y) { a = Add(x, one) y = Neg(a) }", one=i64(1))
        bundle, plan = build(proto)
        assert layout(plan) == [("tensorrt", ["a"]), ("cpu", ["y"])]
        assert check(bundle, proto, {"x": i64([2**40])})[0].tolist() == [-(2**40 + 1)]

    def test_float64_keeps_its_digits(self, build):
        proto = model(
            "(double[1] x) => (double[1] y) { a = Add(x, one) y = Neg(a) }", one=np.float64(1)
        )
        bundle, plan = build(proto)
        assert reasons(plan)["a"] == "type"
        assert check(bundle, proto, {"x": np.array([1e-12])})[0].tolist() == [-(1 + 1e-12)]


class TestControlFlow:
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


class TestStaleOrDamagedCaches:
    def test_a_weight_an_attribute_or_an_external_file_each_miss_the_cache(self, tmp_path):
        path, bundle = tmp_path / "m.onnx", tmp_path / "b"
        options = {"strategy": "fewest", "cache_dir": tmp_path / "cache"}

        def run(weight, alpha, size=1):
            text = f"(float[{size}] x) => (float[{size}] y) {{ m = Mul(x, w) y = LeakyRelu<alpha={alpha}>(m) }}"
            (tmp_path / "w.bin").unlink(missing_ok=True)
            onnx.save(
                model(text, w=np.full(size, weight, np.float32)),
                path,
                save_as_external_data=True,
                location="w.bin",
            )
            hits = partitioner.build(path, bundle, **options).summary.cache_hits
            return hits, check(bundle, path, {"x": np.ones(size, np.float32)})[0][0]

        assert [run(2, 0.5), run(3, 0.5), run(2, 0.5), run(-2, 0.5), run(-2, 0.25)] == [
            (0, 2),
            (0, 3),
            (1, 2),
            (0, -1),
            (0, -0.5),
        ]
        assert [run(2, 0.5, 8192), run(3, 0.5, 8192), run(2, 0.5, 8192)] == [(0, 2), (0, 3), (1, 2)]

    def test_four_processes_share_a_cache_and_a_short_entry_is_rebuilt(self, tmp_path):
        proto = model(
            "(float[1, 1, 4, 4] x) => (float[1, 1, 2, 2] y) { c = Conv(x, w) y = Relu(c) }",
            w=noise(1, 1, 3, 3),
        )
        onnx.save(proto, tmp_path / "m.onnx")
        command = [
            sys.executable,
            "-m",
            "partitioner",
            "build",
            "m.onnx",
            "--strategy=fewest",
            "--cache-dir=cache",
        ]
        builds = [
            subprocess.Popen(
                [*command, f"-ob{n % 3}"],
                cwd=tmp_path,
                stderr=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
            )
            for n in range(4)
        ]
        errors = [process.communicate()[1] for process in builds]
        assert [process.returncode for process in builds] == [0] * 4, errors
        (entry,) = tmp_path.glob("cache/engine-*")
        entry.write_bytes(entry.read_bytes()[:-1000])
        for hits in (0, 1):
            plan = partitioner.build(
                proto, tmp_path / "b3", strategy="fewest", cache_dir=tmp_path / "cache"
            )
            assert plan.summary.cache_hits == hits
        for n in range(4):
            check(tmp_path / f"b{n}", proto, {"x": noise(1, 1, 4, 4)})


def test_a_new_process_loads_and_runs_without_the_parser_the_builder_or_the_planner(build):
    text = "(float[1, 1, 5, 5] x) => (float[1, 1, 1, 1] y) { a = Conv(x, w) u = Neg(a) y = Conv(u, w) }"
    bundle, _ = build(model(text, w=np.ones((1, 1, 3, 3), np.float32)))
    code = """if True:
        import sys, numpy, partitioner
        from tests.simulation import simulated
        with simulated(sys.argv[1]), partitioner.InferenceSession(sys.argv[1], "cuda") as session:
            assert not {"Builder", "OnnxParser"} & set(dir(sys.modules["tensorrt_rtx"]))
            print(session.run(None, {"x": numpy.ones((1, 1, 5, 5), "f")})[0].item())
        assert not {"onnx_ir", "scipy", "partitioner.engines.pool"} & set(sys.modules)
    """
    root = __file__.rpartition("tests")[0]
    assert (
        subprocess.check_output([sys.executable, "-c", code, bundle], cwd=root, text=True)
        == "-81.0\n"
    )


class TestThreadsAndGraphs:
    @pytest.mark.parametrize("device", ["cpu", "cuda"])
    def test_eight_threads_get_their_own_results_and_keep_them(self, build, gpu, device):
        proto = model(
            "(float[N] x) => (float[N] y) { a = Add(x, one) u = Neg(a) y = Mul(u, two) }",
            one=f32(1),
            two=f32(2),
        )
        bundle, _ = build(proto, dims={"N": "1:4:8"})
        gpu.tensorrt.learn(bundle)
        inputs = [np.full(1 + n % 3, n, np.float32) for n in range(400)]
        with (
            InferenceSession(bundle, device, max_concurrency=3) as session,
            ThreadPoolExecutor(8) as threads,
        ):
            results = list(threads.map(lambda x: session.run(None, {"x": x})[0], inputs))
            assert sum(type(item).__name__ == "Stream" for item in gpu.handles.values()) <= 3
        assert all((y == -2 * (x + 1)).all() for x, y in zip(inputs, results, strict=True))

    def test_cpu_steps_run_every_time_between_replayed_graphs(self, build, gpu):
        proto = model(
            "(float[N] x) => (float[N] y) { a = Add(x, two) m = Mul(a, half) y = Relu(m) }",
            two=f32(2),
            half=f32(0.5),
        )
        bundle, _ = build(proto, dims={"N": "1:4:8"}, exclude_op="Mul")
        gpu.tensorrt.learn(bundle)
        with InferenceSession(bundle, "cuda") as session:
            session.warm_up(*({"x": noise(size)} for size in (1, 3, 8)))
            gpu.counts.clear()
            for call in range(40):
                size = (1, 3, 3, 8)[call % 4]
                assert (
                    session.run(None, {"x": np.full(size, 2 * call, np.float32)})[0].tolist()
                    == [call + 1] * size
                )
        assert gpu.counts["launch_graph"] == 80


def test_a_cheap_tail_stays_on_the_cpu_and_the_crossings_are_reported():
    tail = " ".join(f"u{n} = Neg(a{n}) a{n + 1} = Abs(u{n})" for n in range(20))
    proto = model(
        f"(float[1, 64, 128, 128] x) => (float[1, 64, 128, 128] a20) {{ a0 = Conv<pads=[1,1,1,1]>(x, w) {tail} }}",
        w=noise(64, 64, 3, 3),
    )
    plan = partitioner.plan(proto, exclude_op="Neg")
    assert [block.nodes for block in engines(plan)] == [["a0"]]
    assert (plan.summary.transfers, plan.summary.transfer_bytes) == (2, 2 * 4 * 2**20)
    declined = [fallback for fallback in plan.fallbacks if fallback.op == "Abs"]
    assert len(declined) == 20
    assert all(
        fallback.reason == "unprofitable" and " us of copies" in fallback.detail
        for fallback in declined
    )


class TestCyclesAndPartitionTime:
    @pytest.mark.parametrize("strategy", ["fewest", "paddle", "mxnet"])
    def test_a_path_that_leaves_and_returns_separates_its_ends(self, build, strategy):
        proto = model(
            "(float[2] x) => (float[2] c) { a = Relu(x) b = Abs(a) u = Neg(a) c = Add(b, u) }"
        )
        bundle, plan = build(proto, strategy=strategy)
        assert not any({"a", "c"} <= set(block.nodes) for block in plan.blocks)
        assert check(bundle, proto, {"x": f32([1, 2])})[0].tolist() == [0, 0]

    @pytest.mark.parametrize(("strategy", "count"), [("fewest", 2), ("paddle", 3), ("mxnet", 1)])
    def test_two_chains_that_are_each_convex_do_not_form_a_cycle(self, build, strategy, count):
        proto = model("""(float[2] x) => (float[2] a2, float[2] b2) {
            a1 = Relu(x)  b1 = Abs(x)  ua = Neg(a1)  ub = Neg(b1)  a2 = Add(a1, ub)  b2 = Add(b1, ua)
        }""")
        bundle, plan = build(proto, strategy=strategy)
        assert plan.summary.engines == count
        check(bundle, proto, {"x": f32([-1, 2])})

    def test_ten_thousand_nodes_give_the_same_blocks_in_any_order(self):
        steps = [
            f"v{n + 2} = {f'Neg(v{n + 1})' if n % 100 == 99 else f'Add(v{n + 1}, v{n})'}"
            for n in range(10_000)
        ]
        plans = [
            partitioner.plan(
                model(f"(float[4] v0, float[4] v1) => (float[4] v10001) {{ {' '.join(order)} }}"),
                strategy="fewest",
                exclude_op="Neg",
            )
            for order in (steps, steps[::-1])
        ]
        assert plans[0].summary.engines == plans[0].summary.engine_lower_bound == 100
        assert layout(plans[0]) == layout(plans[1])


@pytest.mark.parametrize("samples", [[], [{"x": f32([[300, -300]])}]])
@pytest.mark.parametrize("square", ["Pow(d, two)", "Mul(d, d)"])
def test_a_spelt_out_layer_norm_keeps_float32_under_fp16(build, samples, square):
    proto = model(
        f"""(float[1, 2] x) => (float[1, 2] y) {{
        r = Identity(x)
        mean = ReduceMean<axes=[-1]>(r)  d = Sub(r, mean)  p = {square}  v = ReduceMean<axes=[-1]>(p)
        e = Add(v, epsilon)  s = Sqrt(e)  y = Div(d, s)
    }}""",
        two=f32(2),
        epsilon=f32(1e-12),
    )
    bundle, plan = build(proto, precision="fp16", samples=samples)
    # The generated input has no variance, which makes the divisor too small for float16 as well.
    kept = {"mean", "p", "v", "e", "s"} | (set() if samples else {"y"})
    assert set(plan.blocks[0].float32_nodes) == kept
    assert check(bundle, proto, {"x": f32([[300, -300]])}, tolerance=1e-3)[0].tolist() == [[1, -1]]
