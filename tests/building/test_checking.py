"""The build's own check of numbers, with and without a GPU."""

import numpy as np
import onnx
import pytest
from cuda.bindings.driver import CUresult

import partitioner
from partitioner.building.pool import BuildPool
from partitioner.engines import processes
from partitioner.system import limits
from tests.simulator.machine import learn_while_building
from tests.support.models import check, engines, f32, layout, model, noise

CHAIN = model(
    "(float[N,4] x) => (float[N,4] y) { a = Abs(x) b = Tanh(a) c = Add(b, a) y = Relu(c) }"
)
TRILUS = model(
    "(float[3,3] x) => (y) { a = Tanh(x)  b = Trilu(a)  c = Add(a, b)  d = Trilu(c)  y = Add(c, d) }"
)


def checks(plan):
    return [(block.checked, block.check_note) for block in engines(plan)]


@pytest.fixture
def no_correctness_rewrites(forget_rules):
    """TensorRT's parser then really gets a Trilu wrong."""
    forget_rules()


@pytest.mark.usefixtures("no_gpu")
class TestWithNoGpu:
    @pytest.mark.parametrize(
        ("samples", "note"),
        [
            ([], "on generated inputs"),
            ([{"x": noise(2, 4)}], "on the samples"),
            ([{"x": noise(9, 4)}], "on generated inputs"),  # out of range
            ([{"x": noise(0, 4)}], "on generated inputs"),  # nothing to compare
        ],
    )
    def test_each_engine_says_what_it_was_compared_on(self, build, samples, note):
        assert checks(build(CHAIN, samples=samples, dims={"N": "0:2:4"})[1]) == [("network", note)]

    def test_a_check_that_compares_nothing_is_none(self, build, cli):
        bundle, plan = build(model("(float[0,4] x) => (y) { y = Tanh(x) }"))
        assert checks(plan) == [("none", "its results are empty or not finite")]
        assert "Unchecked:  1 of 1 (b0): its results are empty" in cli("inspect", bundle).out

    def test_every_wrong_node_is_found_in_one_round_and_no_other_moves(
        self, build, no_correctness_rewrites, caplog
    ):
        with caplog.at_level("INFO", "partitioner"):
            bundle, plan = build(TRILUS)
        assert [(f.node, f.reason) for f in plan.fallbacks] == [
            ("b", "wrong_result"),
            ("d", "wrong_result"),
        ]
        assert "on generated inputs, in TensorRT's network, 'b' differs" in plan.fallbacks[0].detail
        assert caplog.text.count("Checking the numbers") == 2
        check(bundle, TRILUS, {"x": noise(3, 3)})

    def test_an_error_that_the_output_hides_is_found(self, build, no_correctness_rewrites):
        text = "(float[3,3] x) => (y) { t = Trilu(x)  a = Abs(t)  s = ReduceSum(a)  y = Greater(s, zero) }"
        assert [f.node for f in build(model(text, zero=f32(0)))[1].fallbacks] == ["t"]

    def test_rounding_that_the_model_magnifies_blames_no_node(self, build):
        text = (
            "(float[8,64] x) => (y) { m = MatMul(x, w)  e = Exp(m)  big = Mul(e, k)  y = Sin(big) }"
        )
        _, plan = build(model(text, w=noise(64, 64) / 8, k=f32(1e7)))
        assert (checks(plan), plan.fallbacks) == ([("network", "on generated inputs")], [])

    def test_a_float16_overflow_that_onnx_runtime_skips_is_found(self, build):
        proto = model(
            "(float16[4] x) => (y) { a = Mul(x, k)  b = Div(a, k)  y = Abs(b) }", k=np.float16(1000)
        )
        feed = {"x": np.float16([1, 2, 300, 4])}
        bundle, plan = build(proto, samples=[feed])
        assert [f.node for f in plan.fallbacks] == ["a", "b"]
        assert check(bundle, proto, feed)[0].tolist() == [1, 2, 300, 4]

    def test_generated_inputs_suit_roots_and_indices(self, build):
        text = (
            "(float[4] x, int64[3] i) => (y) { r = Sqrt(x)  g = Gather(table, i)  y = Mul(r, g) }"
        )
        _, plan = build(model(text, table=noise(1, 4)))
        assert checks(plan) == [("network", "on generated inputs")]

    def test_a_difference_that_generated_inputs_cannot_confirm_is_not_checked(
        self, build, forget_rules
    ):
        text = "(float[4] x) => (y) { a = Abs(x)  m = Sub(low, a)  r = Sqrt(m)  y = Max(x, r) }"
        forget_rules("Max")
        _, plan = build(model(text, low=f32(-1)))
        ((checked, note),) = checks(plan)
        assert (checked, plan.fallbacks) == ("none", [])
        assert "'y' differs on NaN or infinity; give real inputs" in note

    def test_no_check_skips_it_and_says_so(self, cli, tmp_path, no_correctness_rewrites):
        onnx.save(TRILUS, tmp_path / "m.onnx")
        result = cli(
            "build", tmp_path / "m.onnx", "-o", tmp_path / "b", "--strategy=fewest", "--no-check"
        )
        assert "Unchecked:  1 of 1 (b0): --no-check was given" in result.out
        with pytest.raises(partitioner.BundleError, match="block b0 is not right: at node 'b'"):
            partitioner.rebuild(tmp_path / "b")
        assert checks(partitioner.rebuild(tmp_path / "b", no_check=True))[0][0] == "none"

    def test_the_result_is_cached_for_the_same_engine_and_samples(
        self, build, monkeypatch, tmp_path
    ):
        asked, real = [], BuildPool.check
        monkeypatch.setattr(BuildPool, "check", lambda *a, **k: (asked.append(1), real(*a, **k))[1])
        for seed, count in ((0, 1), (0, 1), (1, 2)):
            _, plan = build(
                CHAIN, samples=[{"x": noise(2, 4, seed=seed)}], cache_dir=tmp_path / "c"
            )
            assert (checks(plan), len(asked)) == ([("network", "on the samples")], count)

    def test_a_loop_that_never_ends_on_generated_inputs_does_not_hang_the_build(
        self, build, in_worker, monkeypatch
    ):
        monkeypatch.setattr(limits, "LOOP_SECONDS", 2)
        in_worker("from partitioner.system import limits; limits.LOOP_SECONDS = 0.2")
        text = """(float[N] x) => (y) { y = Loop(, yes, x)<body = b(int64 i, bool go, float[N] v) => (bool on, float[N] w) {
            w = Abs(v)  top = ReduceMax<keepdims=0>(w)  on = Greater(top, tiny)
        }> }"""
        proto, out_of_range = model(text, yes=np.array(True), tiny=f32(1e-3)), {"x": f32([0] * 9)}
        _, plan = build(proto, samples=[out_of_range], dims={"N": "1:2:4"}, no_cache=True)
        ((checked, note),) = checks(plan)
        assert checked == "none" and note.startswith("its fallback model fails")

    def test_a_check_that_crashes_costs_only_the_check(
        self, build, in_worker, tmp_path, monkeypatch
    ):
        in_worker(
            "import os; from partitioner.engines import check; check.examine = lambda *_: os.abort()"
        )
        _, plan = build(CHAIN, cache_dir=tmp_path / "c")
        message = "the check crashed (Aborted) on generated inputs; give real ones with --sample"
        assert (checks(plan), plan.fallbacks) == ([("none", message)], [])
        monkeypatch.undo()
        assert checks(build(CHAIN, cache_dir=tmp_path / "c")[1])[0][0] == "network"


class TestOnTheSimulatedGpu:
    @pytest.fixture
    def spoil(self, gpu, monkeypatch):
        """Takes a function of each new engine's layers and blueprint."""

        def arrange(change):
            def add(engine, blueprint, real=gpu.tensorrt.add):
                tanh = [
                    layer
                    for layer in blueprint.network.layers
                    if layer.settings.get("type") == "TANH"
                ]
                change(tanh, blueprint)
                return real(engine, blueprint)

            monkeypatch.setattr(gpu.tensorrt, "add", add)
            learn_while_building(gpu, monkeypatch)

        return arrange

    @staticmethod
    def add_one(blueprint):
        blueprint.corrupt = lambda outputs: [output + 1 for output in outputs]

    @pytest.mark.parametrize("options", [{}, {"tf32": True}, {"precision": "fp16"}])
    def test_a_right_engine_is_checked_on_the_gpu(self, build, spoil, gpu, options):
        spoil(lambda *_: None)
        steps = " ".join(f"m{n} = MatMul(v{n}, w)  v{n + 1} = Tanh(m{n})" for n in range(12))
        proto = model(f"(float[8,64] v0) => (v12) {{ {steps} }}", w=noise(64, 64) / 3)
        _, plan = build(proto, no_cache=True, **options)
        assert (checks(plan), plan.fallbacks) == ([("gpu", "on generated inputs")], [])
        assert not gpu.leaks

    @pytest.mark.parametrize("rows", [2, 9], ids=["in range", "out of range"])
    def test_a_node_whose_kernel_is_wrong_goes_to_the_cpu(self, build, spoil, rows):
        spoil(lambda tanh, blueprint: tanh and self.add_one(blueprint))
        _, plan = build(CHAIN, samples=[{"x": noise(rows, 4)}], dims={"N": "1:2:4"}, no_cache=True)
        assert layout(plan) == [("tensorrt", ["a"]), ("cpu", ["b"]), ("tensorrt", ["c", "y"])]
        assert plan.fallbacks[0].reason == "wrong_result"
        assert [checked for checked, _ in checks(plan)] == ["gpu", "gpu"]

    def test_a_node_that_is_wrong_only_in_float16_goes_to_float32(self, build, spoil):
        spoil(
            lambda tanh, blueprint: (
                tanh and tanh[0].outputs[0].dtype == np.float16 and self.add_one(blueprint)
            )
        )
        _, plan = build(CHAIN, precision="fp16", no_cache=True)
        assert (list(plan.blocks[0].float32_nodes), plan.fallbacks) == (["b"], [])

    @pytest.mark.parametrize("call", ["deserialize", "create_context", "enqueue", "specialise"])
    def test_an_engine_that_builds_and_cannot_run_costs_one_node(self, build, spoil, gpu, call):
        spoil(lambda tanh, blueprint: tanh and gpu.tensorrt.fail(blueprint, call))
        _, plan = build(CHAIN, no_cache=True)
        assert [(f.node, f.reason) for f in plan.fallbacks] == [("b", "build_failed")]
        assert "does not run" in plan.fallbacks[0].detail
        assert not gpu.leaks

    def test_an_engine_that_crashes_the_gpu_costs_its_block(self, build, spoil, gpu):
        def crash(outputs):
            gpu.failures["synchronize"] = CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
            return outputs

        spoil(lambda tanh, blueprint: tanh and setattr(blueprint, "corrupt", crash))
        _, plan = build(CHAIN, no_cache=True)
        assert [f.reason for f in plan.fallbacks] == ["build_failed"] * 4
        assert "ILLEGAL_ADDRESS" in plan.fallbacks[0].detail

    @pytest.mark.parametrize("full", [True, False], ids=["is full", "runs no engine"])
    def test_a_gpu_at_fault_blames_no_node(self, build, spoil, gpu, full):
        spoil(lambda _, blueprint: full or gpu.tensorrt.fail(blueprint, "create_context"))
        gpu.limit = 0 if full else None
        _, plan = build(CHAIN, no_cache=True)
        ((checked, note),) = checks(plan)
        assert (checked, "the GPU did not run it" in note, plan.fallbacks) == ("network", True, [])


@pytest.fixture
def in_worker(monkeypatch):
    return lambda code: monkeypatch.setattr(
        processes, "START", f"exec({code!r}); {processes.START}"
    )
