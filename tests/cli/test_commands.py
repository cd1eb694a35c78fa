"""The commands, and what they say about bad models, arguments and feeds."""

import io
import json
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

import partitioner
from tests.support.models import DATA_SHEETS, f32, model, noise

SPLIT = model(
    "(float[N, 4] x) => (float[N, 4] y) { a = Relu(x) u = Neg(a) y = Add(u, w) }",
    w=f32([1, 2, 3, 4]),
)
FEWEST = ["--strategy", "fewest", "--exclude-op", "Neg"]
X = f32([[1, -1, 2, 0]])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli") / "my модели 模型"
    folder.mkdir()
    onnx.save(SPLIT, folder / "m.onnx")
    np.savez(folder / "x.npz", x=X)
    partitioner.build(folder / "m.onnx", folder / "b", strategy="fewest", exclude_op="Neg")
    return folder


@pytest.fixture(autouse=True)
def _at_home(home, monkeypatch):
    monkeypatch.chdir(home)


def assert_refused(result, message):
    lines = [line for line in result.err.splitlines() if not line.startswith(("[", "warning: "))]
    assert (result.status, result.out, len(lines)) == (2, "", 1), result.err
    assert lines[0].startswith("error: ")
    assert message in lines[0]


def saved(save, *args, **keywords):
    save(buffer := io.BytesIO(), *args, **keywords)
    return buffer.getvalue()


def test_plan_build_and_inspect_agree(cli, tmp_path):
    planned = json.loads(cli("plan", "m.onnx", *FEWEST, "--shape", "x=1x4:2x4:8x4", "--json").out)
    built = cli("build", "m.onnx", "-o", tmp_path / "b", *FEWEST, "--dim=N=1:2:8")
    assert "Engines:    2 (lower bound 2)" in built.out
    assert "excluded (1): Neg" in built.out
    assert "Engine 2 of 2" in built.err
    stored = json.loads(cli("inspect", tmp_path / "b", "--json").out)
    for plan in (planned, stored):
        assert [
            (b["id"], b["device"], b["nodes"], b["inputs"], b["outputs"]) for b in plan["blocks"]
        ] == [
            ("b0", "tensorrt", ["a"], ["x"], ["a"]),
            ("b1", "cpu", ["u"], ["a"], ["u"]),
            ("b2", "tensorrt", ["y"], ["u"], ["y"]),
        ]
        assert plan["blocks"][2]["ranges"] == {"u": [[1, 4], [2, 4], [8, 4]]}
        assert plan["fallbacks"] == [
            {"node": "u", "op": "Neg", "reason": "excluded", "detail": "--exclude-op Neg"}
        ]
        assert (plan["format"], plan["summary"]["transfer_bytes"]) == (3, 4 * 32)
    assert planned["blocks"][0]["engine"] is None
    assert (tmp_path / "b" / stored["blocks"][0]["engine"]).stat().st_size > 1000


def test_auto_says_so_when_nothing_is_worth_offloading(cli):
    assert (
        "nothing is worth offloading" in cli("plan", "m.onnx", "--device-profile", DATA_SHEETS).out
    )


def test_a_device_profile_changes_what_auto_offloads(cli, tmp_path):
    (tmp_path / "p.json").write_text('{"cpu_node_us": 1000}')
    assert (
        json.loads(cli("plan", "m.onnx", "--device-profile", tmp_path / "p.json", "--json").out)[
            "summary"
        ]["engines"]
        == 1
    )
    (tmp_path / "p.json").write_text('{"cpu_speed": 1}')
    assert_refused(
        cli("plan", "m.onnx", "--device-profile", tmp_path / "p.json"), "unknown field `cpu_speed`"
    )


FEEDS = {
    "a.npz": saved(np.savez_compressed, x=X),
    "positional.npz": saved(np.savez, X),
    "a.npy": saved(np.save, np.asfortranarray(X.astype(">f4"))),
    "a.json": b'\xef\xbb\xbf{\r\n"x": [[1, -1, 2.0, 0]]\r\n}\r\n',
    "utf16.JSON": '{"x": [[1, -1, 2, 0]]}'.encode("utf-16"),
    "bare.txt": b"[[1, -1, 2, 0]]",
    "data/test_data_set_0/input_0.pb": onnx.numpy_helper.from_array(X).SerializeToString(),
}


@pytest.mark.parametrize("name", FEEDS)
def test_run_reads_every_form_of_feed_and_says_where_blocks_ran(cli, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(FEEDS[name])
    result = cli(
        "run",
        "b",
        "--input",
        tmp_path / name.partition("/")[0],
        "-o",
        tmp_path / "out",
        "--device=cpu",
    )
    assert (result.status, result.out) == (0, "y: float32[1, 4]\n")
    assert "2 blocks ran on cpu, as a fallback model" in result.err
    assert np.load(tmp_path / "out")["y"].tolist() == [[0, 2, 1, 4]]


def test_strings_and_maps_are_stored_without_a_pickle(cli, tmp_path):
    text = '(string[N] s, float[N, 2] p) => (string[N] file, z) { file = Identity(s) r = Relu(p) z = ai.onnx.ml.ZipMap<classlabels_strings=["a", "b"]>(r) }'
    partitioner.build(model(text), tmp_path / "b", strategy="fewest")
    np.savez(tmp_path / "in.npz", s=np.array(["é"]), p=f32([[1, -1]]))
    assert (
        cli(
            "run",
            tmp_path / "b",
            "-i",
            tmp_path / "in.npz",
            "-o",
            tmp_path / "out.npz",
            "--device=cpu",
        ).status
        == 0
    )
    out = np.load(tmp_path / "out.npz")
    assert (out["file"].tolist(), json.loads(out["z"].item())) == (["é"], [{"a": 1, "b": 0}])


@pytest.mark.parametrize("name", ["input:0", "a/b=c", "x,y:1x2", "\x1b[31m[bold]</script>\n"])
def test_any_tensor_name_works_and_stays_text(cli, tmp_path, name):
    proto = model("(float[N] x) => (float[N] y) { y = Neg(x) }")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = proto.graph.node[0].name = name
    onnx.save(proto, tmp_path / "m.onnx")
    listed = [f"--{end}-shapes={name}:{size}" for end, size in (("min", 1), ("opt", 2), ("max", 3))]
    for flags in (["--shape", f"{name}=1:2:3"], listed):
        assert json.loads(cli("plan", tmp_path / "m.onnx", *flags, "--json").out)[
            "input_ranges"
        ] == {name: [[1], [2], [3]]}
    shown = cli("plan", tmp_path / "m.onnx", "--exclude-node", name).out
    assert f"    {name.encode('unicode_escape').decode()}: --exclude-node" in shown


def torch_checkpoint():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return buffer.getvalue()


def text_model(text):
    return model(text).SerializeToString()


BAD_MODELS = {
    "is empty": b"",
    "is not an ONNX model": b"hello, world\n",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n",
    "is truncated": SPLIT.SerializeToString()[:60],
    "zip archive, such as a PyTorch checkpoint": torch_checkpoint(),
    "pickle, such as a PyTorch checkpoint": pickle.dumps({"weights": 1}, 2),
    ".ort format": b"\x14\0\0\0ORTM\0\0\0\0",
    "has a cycle: 'y' (Abs) -> 'a' (Add) -> 'y' (Abs)": text_model(
        "(float[1] x) => (y) { a = Add(x, y) y = Abs(a) }"
    ),
    "node 'y' (Add) reads 'ghost', which no node": text_model(
        "(float[1] x) => (y) { y = Add(x, ghost) }"
    ),
    "a graph returns 'z'": text_model("(float[1] x) => (z) { y = Abs(x) }"),
    "'y' is redeclared": text_model("(float[1] x) => (y) { y = Abs(x) y = Exp(x) }"),
    "not a valid Add": text_model("(float[1] x) => (y) { y = Add(x) }"),
    "No Op registered for Frobnicate": text_model("(float[1] x) => (y) { y = Frobnicate(x) }"),
    "ONNX Runtime cannot load the model": text_model(
        "(float[1] x, int64[1] i) => (float[1] y) { y = Add(x, i) }"
    ),
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_bad_model(cli, tmp_path, message):
    (tmp_path / "m.onnx").write_bytes(BAD_MODELS[message])
    assert_refused(cli("build", tmp_path / "m.onnx", "-o", tmp_path / "b"), message)
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan absent.onnx", "cannot read absent.onnx: No such file"),
        ("plan b", "Is a directory"),
        ("plan m.onnx --shape x", "has no name"),
        ("plan m.onnx --shape x=1x4:2x4", "write MIN:OPT:MAX"),
        ("plan m.onnx --shape x=1x4:axb:8x4", "the size 'a'"),
        ("plan m.onnx --shape x=-1x4", "the size '-1'"),
        ("plan m.onnx --shape x=4x4:2x4:8x4", "4:2:8 on axis 0"),
        ("plan m.onnx --shape x=1x4:2:8x4", "different ranks"),
        ("plan m.onnx --shape x=1x5", "the model takes [N, 4]"),
        ("plan m.onnx --shape xx=1x4", "did you mean 'x'"),
        ("plan m.onnx --dim M=1", "no input dimension 'M'"),
        ("plan m.onnx --min-shapes x:1x4", "needs all of"),
        ("plan m.onnx --shapes m.onnx", "not valid JSON"),
        ("plan m.onnx --jobs 0", "above 0"),
        ("plan m.onnx --custom-op-library nowhere.so", "does not exist"),
        (
            "plan m.onnx --custom-op-library x.npz --exclude-op Neg --precision fp16",
            "cannot load the custom operator library",
        ),
        ("plan m.onnx --plugin-library x.npz --tensorrt rtx", "need classic TensorRT"),
        ("build m.onnx -o x.npz", "it is a file"),
        ("build m.onnx -o .", "an input of this build"),
        ("inspect b --html m.onnx", "would destroy a model"),
        ("run b -i x.npz -o x.npz", "would change the input x.npz"),
        ("run b -i x.npz -o b/plan.json", "would change the input b"),
        ("inspect m.onnx", "a bundle is a folder"),
        ("inspect .", "has no plan.json"),
        ("run absent -i x.npz -o y.npz", "absent does not exist"),
        ("run b -i absent.npz -o y.npz --device cpu", "cannot read absent.npz"),
        ("run b -i m.onnx -o y.npz --device cpu", "is not a feed"),
        ("run b -i x.npz -o m.onnx/y.npz --device cpu", "cannot write"),
    ],
)
def test_a_bad_argument(cli, arguments, message):
    assert_refused(cli(*arguments.split()), message)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (saved(np.savez, xs=X), "no input 'xs'; did you mean 'x'"),
        (saved(np.savez, x=X.astype(np.float64)), "is float64, and the model takes float32"),
        (saved(np.savez, x=X[0]), "has rank 1, and the model takes rank 2"),
        (saved(np.savez, x=noise(1, 5)), "has shape [1, 5]"),
        (saved(np.savez, x=np.array([{}], object)), "never unpickled"),
        (saved(np.savez, x=X)[:100], "is damaged"),
        (b"{}", "lacks 'x'"),
        (b'{"x": [[1, 2], [3]]}', "rectangular"),
        (b'{"x": [[1, 2, 3, 1e300]]}', "1e+300 does not fit"),
        (b'{"x": [["1", "2", "3", "4"]]}', "other than numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_feed(cli, tmp_path, data, message):
    (tmp_path / "feed").write_bytes(data)
    assert_refused(
        cli("run", "b", "-i", tmp_path / "feed", "-o", tmp_path / "y.npz", "--device=cpu"), message
    )
    assert not (tmp_path / "y.npz").exists()


def test_the_session_takes_lists_and_strided_arrays_and_behaves_as_onnx_runtime_does():
    with partitioner.InferenceSession("b", "cpu") as session:
        for x in (X.tolist(), np.repeat(X, 2, 1)[:, ::2]):
            assert session.run(["y", "y"], {"x": x})[1].tolist() == [[0, 2, 1, 4]]
        (port,) = session.get_inputs()
        assert (port.name, port.type, port.shape) == ("x", "tensor(float)", ["N", 4])
        with pytest.raises(partitioner.FeedError, match="no output 'z'"):
            session.run(["z"], {"x": X})


def test_a_sequence_can_be_fed_as_json(cli, tmp_path):
    partitioner.build(
        model("(seq(float[N]) x) => (y) { y = ConcatFromSequence<axis=0>(x) }"), tmp_path / "b"
    )
    (tmp_path / "x.json").write_text('{"x": [[1, 2], [3]]}')
    assert (
        cli("run", tmp_path / "b", "-i", tmp_path / "x.json", "-o", tmp_path / "y.npz").out
        == "y: float32[3]\n"
    )


def test_the_demo_matches_onnx_runtime(cli):
    result = cli("demo")
    assert result.status == 0
    assert "The bundle matches ONNX Runtime" in result.out


def test_the_doctor_builds_an_engine_and_names_fixes(cli, no_gpu, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.0")
    out = cli("doctor").out
    assert "NO  GPU: no NVIDIA driver" in out
    assert "built an engine" in out
    assert "both installed, and overwrite each other\n    fix: pip uninstall" in out


def test_the_doctor_knows_a_gpu_that_tensorrt_rtx_does_not_support(cli, gpu, monkeypatch):
    gpu.capability = 90
    monkeypatch.setattr("partitioner.engines.flavour.installed", lambda name: name == "rtx")
    out = cli("doctor").out
    assert 'does not support the Simulated GPU (sm_90)\n    fix: pip install "tensorrt-cu' in out


def test_help_groups_the_options_with_the_common_ones_first(cli):
    text = cli("build", "--help").out
    order = [
        "Common options:",
        "--output",
        "--sample",
        "Placement:",
        "--cut-at",
        "Other options:",
        "--jobs",
    ]
    assert sorted(order, key=text.index) == order


def test_what_a_removed_onnx_runtime_leaves_is_no_fault_of_ours(tmp_path):
    (tmp_path / "onnxruntime.py").touch()
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [
        sys.executable,
        "-m",
        "partitioner",
        "run",
        "b",
        "-i",
        "x.npz",
        "-o",
        tmp_path / "y.npz",
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and "partitioner doctor" in done.stderr


def test_an_interrupt_that_a_native_import_reports_as_its_own_error(cli, monkeypatch):
    def import_fails(*_):
        raise ImportError("initialization failed") from KeyboardInterrupt()

    monkeypatch.setattr("partitioner.api.plan_with", import_fails)
    assert cli("plan", "m.onnx").status == 130
