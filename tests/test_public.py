"""What programs and stored bundles rely on. That is what the manual shows, and no more."""

import inspect
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import partitioner
import partitioner.ort
from partitioner.bundle.reader import Bundle
from partitioner.bundle.writer import seal
from partitioner.cli.main import cli as commands
from partitioner.measure import results
from partitioner.options import KEYWORDS
from partitioner.ort.settings import BUILD_VARIABLE, PROVIDERS_VARIABLE
from partitioner.runtime.binding import IOBinding
from partitioner.runtime.bound import BoundValue
from partitioner.runtime.state import State
from partitioner.schema.loops import Carried, Loop, Sliced
from partitioner.schema.reasons import Reason
from tests.simulator.machine import simulated
from tests.support.models import f32, model

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

BUILDER = "--tensorrt --plugin-library --cache-dir --no-cache --jobs --build-timeout --no-check"
BUILDER += """ --target --workspace --mem-pool-size --memPoolSize --sparsity --optimization-level --builder-optimization-level
    --builderOptimizationLevel --weight-streaming --no-weight-streaming --allow-weight-streaming --allowWeightStreaming
    --hardware-compatibility --hardware-compatibility-level --hardwareCompatibilityLevel"""
PLANNER = f"""{BUILDER} --shape --shapes --dim --min-shapes --minShapes --opt-shapes --optShapes --max-shapes
    --maxShapes --sample --strategy --min-block-size --exclude-op --exclude-node --exclude-tensor --cut-at
    --input-only-op --fed-initializer --precision --float32-node --dequantize --narrow-float64 --tf32 --no-tf32 --kernels --device-profile --time-plans --lean --custom-op-library --json --max-cpu-nodes"""
SESSION = "--input --device --device-id --custom-op-library --plugin-library"
FLAGS = {
    "plan": PLANNER,
    "build": f"{PLANNER} --output -o",
    "exec": f"{PLANNER.replace(' --json', '')} --wait",
    "diff": "--json",
    "rebuild": BUILDER,
    "inspect": "--json --html --times",
    "export": "--format --output -o --name --instances --instance-kind --max-batch-size",
    "run": f"{SESSION} --output -o",
    "verify": f"{SESSION} --model --rtol --atol --json",
    "bench": f"{SESSION} --model --json --seconds --concurrency --trace --write-profile --on-device --state --steps --layers --fallback-provider",
    "doctor": "",
    "demo": "--output -o",
    "cache": "",
}
FIELDS = {
    "": "source source_xxh128 borrowed engine_notes format producer blocks fallbacks summary signature input_ranges profiles tensors origins lower_bound_path settings toolchain advice notes metadata defaults original weight_names",
    "blocks": """id device nodes inputs outputs engine model ranges value_ranges profiles range_basis output_shapes shape_inputs capturable ops
        copied_nodes float32_nodes flops kernel condition branches loop checked check_note equal_axes engine_bytes engine_xxh128 weight_bytes
        guarded_model guarded_nodes full_precision""",
    "fallbacks": "node op reason detail",
    "summary": "engines engine_lower_bound gpu_flop_share transfer_bytes cache_hits transfers boundary_bytes predicted_latency_us predicted_cpu_latency_us predicted_gains_us offloaded_time_share cpu_measured engine_bytes model_bytes weight_bytes original_bytes repeated_bytes",
    "signature": "inputs outputs frozen overridable",
    "metadata": "producer_name graph_name graph_description domain description version custom_metadata_map",
    "settings": "strategy precision dequantize tf32 device_profile strict_nans narrow_float64 calibration workspace optimization_level sparsity weight_streaming hardware_compatibility",
    "toolchain": "flavour version target platform target_named gpu multiprocessors",
    "advice": "text engines predicted_gain_us",
}


def undocumented(names):
    """Return the names that the manual never shows as code."""
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    code = " ".join(part for _, part in re.findall(r"(```|`)(.+?)\1", manual, re.DOTALL))
    return [name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", code)]


def parameters(function):
    return " ".join(inspect.signature(function).parameters)


def test_the_python_interface():
    errors = "BundleError DeviceError FeedError GateError GuardError ModelError OptionError".split()
    assert sorted(partitioner.__all__) == sorted(
        [
            *errors,
            *"InferenceSession InternalError PartitionerError PartitionerWarning Plan build plan rebuild".split(),
        ]
    )
    assert all(
        issubclass(getattr(partitioner, name), partitioner.PartitionerError) for name in errors
    )
    assert [parameters(f) for f in (partitioner.plan, partitioner.build, partitioner.rebuild)] == [
        "model options",
        "model output options",
        "bundle options",
    ]
    session = partitioner.InferenceSession
    assert (
        parameters(session)
        == "bundle device device_id backend fallback_provider max_concurrency cuda_graphs threads custom_op_libraries plugin_libraries cache_dir no_cache"
    )
    assert parameters(session.run) == "self output_names input_feed run_options output_device state"
    assert parameters(session.run_with_iobinding) == "self iobinding run_options stream state"
    assert parameters(session.new_state) == "self pairs initial"
    assert parameters(session.warm_up) == "self feeds output_device concurrency state"
    for kind, names in {
        session: "close device get_inputs get_modelmeta get_outputs get_overridable_initializers io_binding new_state placements plan profile status run run_with_iobinding warm_up",
        IOBinding: """bind_cpu_input bind_input bind_ortvalue_input bind_ortvalue_output bind_output clear_binding_inputs
            clear_binding_outputs copy_outputs_to_cpu get_outputs synchronize_inputs synchronize_outputs""",
        BoundValue: "data_ptr data_type device_name element_type is_tensor numpy shape tensor_size_in_bytes",
        State: "reset steps values",
    }.items():
        assert [name for name in names.split() if not hasattr(kind, name)] == []
        assert undocumented(names.split()) == []
    assert undocumented([*partitioner.__all__, *parameters(session).split()]) == []
    for name in dir(IOBinding):
        if name[0] != "_":
            assert parameters(getattr(IOBinding, name)) == parameters(getattr(ort.IOBinding, name))
    keywords = """shapes min_shapes opt_shapes max_shapes dims samples strategy min_block_size exclude_ops exclude_nodes exclude_tensors
        cut_at input_only_ops fed_initializers precision float32_nodes dequantize narrow_float64 kernels tensorrt target workspace
        optimization_level sparsity weight_streaming hardware_compatibility tf32 device_profile custom_op_libraries plugin_libraries
        cache_dir no_cache jobs build_timeout no_check time_plans max_cpu_nodes"""
    assert set(keywords.split()) <= set(KEYWORDS)


def test_what_the_drop_in_session_adds_and_that_the_manual_names_each():
    """tests/ort/test_interface.py compares the rest with ONNX Runtime."""
    assert parameters(partitioner.ort.InferenceSession.wait_for_build) == "self timeout"
    fields = (
        "running reason build builds bundle ranges engine_calls onnxruntime_calls fallbacks".split()
    )
    assert list(partitioner.ort.Status("engines", "")) == fields
    manual = "".join(
        (ROOT / f"docs/{page}.md").read_text("utf-8") for page in ("drop-in", "service")
    )
    names = [*fields, "build_options", PROVIDERS_VARIABLE, BUILD_VARIABLE]
    assert [name for name in names if f"`{name}" not in manual] == []
    assert names[-2:] == ["PARTITIONER_PROVIDERS", "PARTITIONER_BUILD"]


def test_the_flags_and_that_the_manual_names_each():
    assert set(FLAGS) <= set(commands.commands)
    for name, command in commands.commands.items():
        flags = {flag for option in command.params for flag in option.opts + option.secondary_opts}
        assert set(FLAGS.get(name, "").split()) <= flags
        assert undocumented(flag for flag in flags if flag.startswith("--")) == []


def test_the_json_fields_and_that_the_manual_names_each():
    document = partitioner.plan(
        model("(float[2] x) => (y) { a = Abs(x) y = NonZero(a) }"), strategy="fewest"
    ).to_dict()
    manual = (ROOT / "docs/bundle.md").read_text("utf-8")
    for name, fields in FIELDS.items():
        part = document[name] if name else document
        written = set(part[0] if isinstance(part, list) else part)
        assert set(fields.split()) <= written
        assert [field for field in written if f"`{field}`" not in manual] == []
    loop = [" ".join(kind.__struct_fields__) for kind in (Loop, Carried, Sliced)]
    assert loop == [
        "count condition goes_on number running carried scanned stacked constants trips",
        "start inner result output",
        "whole part axis reverse empty",
    ]
    assert [field for field in " ".join(loop).split() if f"`{field}`" not in manual] == []
    assert all(
        f"| `{reason}` |" in (ROOT / "docs/partitioning.md").read_text("utf-8") for reason in Reason
    )
    timing_fields = [
        " ".join(kind.__struct_fields__)
        for kind in (
            results.Results,
            results.Contender,
            results.Latency,
            results.Part,
            results.LayerTime,
            results.Decoding,
        )
    ]
    assert undocumented(" ".join(timing_fields).split()) == []
    assert timing_fields == [
        "environment contenders parts mode decoding layers notes plan_sha256",
        "name status reason load_s first_call_ms latency_ms calls_per_s host_memory_bytes gpu_memory_bytes max_abs_error max_rel_error mismatch precision setup nodes prompt_ms tokens_per_s",
        "median p90 p99 runs",
        "kind name median_ms",
        "block name nodes median_ms",
        "prompt_tokens steps masks positions",
    ]


def test_a_stored_format_1_bundle_opens_runs_and_rebuilds(tmp_path):
    """It has an engine, a kernel, external weights and an If on the host. It reverses each row."""

    def check(device):
        with partitioner.InferenceSession(bundle, device) as session:
            found, y = session.run(None, {"x": f32([[0, 5, 0, -7]]), "c": True})
        assert (found.tolist(), y.tolist()) == ([[0, 0], [0, 2]], [[7, 0, -5, 0]])

    bundle = shutil.copytree(ROOT / "tests/fixtures/format1.bundle", tmp_path / "bundle")
    check("cpu")
    with partitioner.InferenceSession(bundle, "cpu") as session:
        assert session.plan.blocks[0].checked == "none"
    assert partitioner.rebuild(bundle, tensorrt="rtx").blocks[0].checked != "none"
    with simulated(bundle):
        check("cuda")


def test_a_stored_format_2_bundle_opens_runs_and_rebuilds(tmp_path):
    """It has a scatter kernel, which format 1 lacks, between two engines."""

    def check(device):
        feed = {"x": f32([[1, 2], [3, -4], [-5, 6]]), "at": np.array([[0, 0], [0, 1], [1, 1]])}
        with partitioner.InferenceSession(bundle, device) as session:
            assert session.run(None, feed)[0].tolist() == [[-10, -11], [6, 5]]

    bundle = shutil.copytree(ROOT / "tests/fixtures/format2.bundle", tmp_path / "bundle")
    check("cpu")
    assert partitioner.rebuild(bundle, tensorrt="rtx").to_dict()["format"] == 3
    with simulated(bundle):
        check("cuda")


def test_a_stored_format_2_bundle_with_a_loop_opens_runs_and_rebuilds(tmp_path):
    """Each trip negates a value, appends 1 to it, and stacks its sum."""

    def check(device):
        with partitioner.InferenceSession(bundle, device) as session:
            y, sums = session.run(None, {"x": f32([2, 3])})
        assert (y.tolist(), sums.tolist()) == ([-2, -3, 1, -1, 1], [-4, 5, -4])

    bundle = shutil.copytree(ROOT / "tests/fixtures/format2_loop.bundle", tmp_path / "bundle")
    check("cpu")
    assert partitioner.rebuild(bundle, tensorrt="rtx").to_dict()["format"] == 3
    with simulated(bundle):
        check("cuda")


def test_a_stored_format_3_bundle_opens_runs_and_rebuilds(tmp_path):
    """Its engine looks up two elements, and has a guard on their indices."""

    def check(device):
        x = f32([1, 2, 3, 4])
        with partitioner.InferenceSession(bundle, device) as session:
            assert session.run(None, {"x": x, "at": np.array([3, -4])})[0].tolist() == [4, 1]
            with pytest.raises(partitioner.FeedError, match="out of data bounds"):
                session.run(None, {"x": x, "at": np.array([0, 4])})

    bundle = shutil.copytree(ROOT / "tests/fixtures/format3.bundle", tmp_path / "bundle")
    check("cpu")
    assert partitioner.rebuild(bundle, tensorrt="rtx").blocks[0].guarded_nodes == ["y"]
    with simulated(bundle):
        check("cuda")


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(["partitioner", *path.parent.relative_to(ROOT / top).parts])
        for top, pattern in [("partitioner", ""), (".", "engines/"), (".", "kernels/")]
        for path in (ROOT / top).glob(f"{pattern}**/__init__.py")
    }
    assert set(listed) == found


def test_the_reader_migrates_older_plans_and_a_rebuild_drops_their_notes_on_engines(tmp_path):
    bundle = shutil.copytree(ROOT / "tests/fixtures/format1.bundle", tmp_path / "bundle")
    plan = Bundle(bundle).plan
    assert plan.format == 1 and {block.checked for block in plan.blocks if block.engine} == {"none"}
    plan.notes = ["kept", stale := "the engines' numbers were not checked: there is no GPU"]
    seal(bundle, plan)
    assert Bundle(bundle).plan.engine_notes == [stale]
    assert partitioner.rebuild(bundle, tensorrt="rtx", no_check=True).notes == ["kept"]
