"""Kills, crashes, hangs, full disks and damaged files."""

import errno
import hashlib
import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

import partitioner
from partitioner import BundleError, InferenceSession
from partitioner.bundle.cache import Cache
from partitioner.bundle.reader import Bundle
from tests.models import assert_same, check, layout, model, noise, reference

TEXT = "(float[N, 80] x) => (float[N, 80] y) { a = MatMul(x, w) u = Neg(a) y = Relu(u) }"
OLD, NEW = (model(TEXT, w=noise(80, 80, seed=seed)) for seed in (0, 1))
FEED = {"x": noise(2, 80)}
OPTIONS = {"strategy": "fewest", "exclude_op": "Neg", "tf32": False}
COMMAND = [
    sys.executable,
    "-m",
    "partitioner",
    "build",
    "new.onnx",
    "-o",
    "b",
    "--strategy=fewest",
    "--exclude-op=Neg",
    "--no-cache",
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    partitioner.build(OLD, bundle := tmp_path_factory.mktemp("faults") / "b", **OPTIONS)
    return bundle


@pytest.fixture
def bundle(original, tmp_path):
    onnx.save(NEW, tmp_path / "new.onnx")
    return Path(shutil.copytree(original, tmp_path / "b"))


def answer(bundle):
    with InferenceSession(bundle, "cpu") as session:
        return session.run(None, FEED)


def assert_untouched(bundle):
    assert_same(answer(bundle), reference(OLD, FEED))
    assert sorted(path.name for path in bundle.parent.iterdir()) == ["b", "new.onnx"]


def reseal(bundle):
    files = [path for path in bundle.rglob("*") if path.is_file() and path.name != "SHA256SUMS"]
    lines = [
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(bundle)}\n"
        for path in files
    ]
    (bundle / "SHA256SUMS").write_text("".join(lines))


def edit_plan(bundle, change):
    plan = json.loads((bundle / "plan.json").read_text())
    change(plan)
    (bundle / "plan.json").write_text(json.dumps(plan))
    reseal(bundle)


KILLER = """if True:
    import os, sys, partitioner, partitioner.build.pipeline
    def fork_and_die(step):
        '''Builds in a child that dies at its step-th change to the disk.'''
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        left = [step]
        def hook(event, args):
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and "partial" in str(args[0])
            if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir"):
                left[0] -= 1
                if left[0] == 0:
                    os.kill(os.getpid(), 9)
        sys.addaudithook(hook)
        partitioner.build("new.onnx", "b", strategy="fewest", exclude_op="Neg")
        os._exit(0)
    for line in sys.stdin:
        print(fork_and_die(int(line)), flush=True)
"""


def test_a_build_killed_at_any_point_leaves_one_whole_bundle(bundle, original):
    seen, expected = set(), {"old": reference(OLD, FEED)[0], "new": reference(NEW, FEED)[0]}
    rng, step = random.Random(0), 0
    with subprocess.Popen(
        [sys.executable, "-c", KILLER], cwd=bundle.parent, stdin=-1, stdout=-1, text=True
    ) as killer:
        while True:
            step += rng.randint(1, 3)
            print(step, file=killer.stdin, flush=True)
            status = int(killer.stdout.readline())
            (state,) = (
                name for name, y in expected.items() if abs(answer(bundle)[0] - y).max() < 1e-4
            )
            seen.add((status, state))
            if status == 0:
                break
            shutil.rmtree(bundle)
            shutil.copytree(original, bundle)
            for leftover in sorted(bundle.parent.glob(".b.*"))[1:]:
                shutil.rmtree(leftover)
    assert seen == {(-9, "old"), (-9, "new"), (0, "new")}
    assert not list(bundle.parent.glob(".b.*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_an_interrupted_build(bundle, number):
    hang = "from partitioner.engines import builder; import time; builder.Builder._build = lambda *a: time.sleep(600); "
    # A background job inherits an ignored SIGINT; a terminal would not.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    code += f"from partitioner.engines import pool; pool.START = {hang!r} + pool.START; from partitioner.cli.main import main; main()"
    with subprocess.Popen(
        [sys.executable, "-c", code, *COMMAND[3:]], cwd=bundle.parent, stderr=-1, text=True
    ) as build:
        next(line for line in build.stderr if "Building 2 engines" in line)
        time.sleep(0.3)
        workers = psutil.Process(build.pid).children()
        build.send_signal(number)
        rest = build.stderr.read()
    deadline = time.monotonic() + 30
    while (
        alive := [w for w in workers if w.is_running() and w.status() != "zombie"]
    ) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert workers
    assert not alive
    if number != signal.SIGKILL:
        assert (build.returncode, rest.strip()) == (130, "interrupted")
        assert_untouched(bundle)


@pytest.mark.parametrize(
    ("statement", "words"),
    [("os.abort()", "crashed (Aborted)"), ("time.sleep(600)", "did not finish in 6 s")],
)
def test_a_crash_or_a_hang_costs_one_node_and_is_not_remembered(
    build, sabotage, monkeypatch, tmp_path, statement, words
):
    proto = model("(float[2] x) => (float[2] y) { a = Abs(x) b = Sqrt(a) y = Exp(b) }")
    options = {
        "cache_dir": tmp_path / "cache",
        "build_timeout": 6 if "sleep" in statement else None,
    }
    sabotage("Sqrt", statement)
    bundle, plan = build(proto, **options)
    assert layout(plan) == [("tensorrt", ["a"]), ("cpu", ["b"]), ("tensorrt", ["y"])]
    assert words in plan.fallbacks[0].detail
    check(bundle, proto, {"x": noise(2)})
    monkeypatch.undo()
    assert build(proto, cache_dir=tmp_path / "cache")[1].fallbacks == []


def test_a_failure_that_recurs_in_many_places_is_found_in_one_round(build, sabotage, caplog):
    sabotage("Sqrt", "return request.Reply('refused')")
    steps = " ".join(f"a{n} = Abs(v{n}) v{n + 1} = Sqrt(a{n})" for n in range(6))
    with caplog.at_level("INFO", "partitioner"):
        _, plan = build(model(f"(float[2] v0) => (float[2] v6) {{ {steps} }}"), no_cache=True)
    assert [fallback.op for fallback in plan.fallbacks] == ["Sqrt"] * 6
    assert caplog.text.count("Narrowing") == 1


@pytest.mark.parametrize("limit", [1000, 50_000], ids=["weights", "engine"])
def test_a_file_that_cannot_grow_leaves_the_earlier_bundle(bundle, limit):
    result = subprocess.run(
        COMMAND,
        cwd=bundle.parent,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert result.returncode == 2
    assert "free some space" in result.stderr.splitlines()[-1]
    assert_untouched(bundle)


@pytest.mark.parametrize("name", ["b1.onnx", "plan.json", "SHA256SUMS"])
def test_a_disk_that_fills_at_the_end_leaves_the_earlier_bundle(bundle, monkeypatch, name):
    def write(path, data, real=Path.write_bytes):
        if path.name == name:
            real(path, data[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, data)

    monkeypatch.setattr(Path, "write_bytes", write)
    with pytest.raises(BundleError, match="No space left on device"):
        partitioner.build(NEW, bundle, **OPTIONS)
    assert_untouched(bundle)


@pytest.mark.parametrize("extra", ["notes.txt", "models/mine.onnx"])
def test_a_folder_that_holds_anything_else_is_not_replaced(bundle, extra):
    (bundle / extra).write_text("mine")
    with pytest.raises(BundleError, match=f"it holds {extra}"):
        partitioner.build(NEW, bundle, **OPTIONS)
    assert (bundle / extra).read_text() == "mine"


def test_a_bundle_is_replaced_where_folders_cannot_be_exchanged(bundle, monkeypatch):
    monkeypatch.setattr("partitioner.bundle.writer._RENAME_EXCHANGE", 1 << 20)
    partitioner.build(NEW, bundle, **OPTIONS)
    assert_same(answer(bundle), reference(NEW, FEED))
    assert not list(bundle.parent.glob(".b.*"))


def test_each_damaged_file_is_named(bundle):
    rng, files = random.Random(0), sorted(path for path in bundle.rglob("*") if path.is_file())
    assert len(files) == 8
    for path in files:
        data = path.read_bytes()
        flipped = [bytearray(data) for _ in range(20)]
        for copy in flipped:
            copy[rng.randrange(len(data))] ^= 1 << rng.randrange(7)
        for damaged in (None, b"", data[: len(data) // 2], *flipped):
            path.unlink(missing_ok=True) if damaged is None else path.write_bytes(damaged)
            with pytest.raises(BundleError, match=path.name):
                Bundle(bundle)
        path.write_bytes(data)


def test_rebuild_remakes_damaged_and_foreign_engines(bundle, cli):
    edit_plan(bundle, lambda plan: plan["toolchain"].update(version="0.1"))
    min(bundle.glob("engines/*")).write_bytes(b"")
    assert "run `partitioner rebuild`" in cli("inspect", bundle).err
    assert cli("rebuild", bundle).status == 0
    check(bundle, OLD, FEED)


def test_a_newer_format_is_named(bundle):
    (bundle / "plan.json").write_text('{"format": 2, "blocks": 7}')
    with pytest.raises(BundleError, match="format 2, which is newer .* upgrade"):
        Bundle(bundle)


@pytest.mark.parametrize("path", ["../new.onnx", "{}/new.onnx", "link", "C:\\new.onnx"])
@pytest.mark.parametrize("where", ["model", "engine", "weights"])
def test_a_path_that_leaves_the_bundle_is_refused(bundle, path, where):
    path = path.format(bundle.parent)
    for folder in (bundle, bundle / "models"):
        (folder / "link").symlink_to(bundle.parent / "new.onnx")
    if where == "weights":
        twin = onnx.load(bundle / "models/b0.onnx", load_external_data=False)
        twin.graph.initializer[0].external_data[0].value = path.replace("../", "../../")
        (bundle / "models/b0.onnx").write_bytes(twin.SerializeToString())
    edit_plan(bundle, lambda plan: where == "weights" or plan["blocks"][0].update({where: path}))
    with pytest.raises(BundleError, match="outside its folder"):
        Bundle(bundle)


class TestCache:
    def test_every_setting_that_changes_an_engine_misses(self, tmp_path):
        def hits(**options):
            return partitioner.build(
                OLD, tmp_path / "b", cache_dir=tmp_path / "c", **OPTIONS | options
            ).summary.cache_hits

        assert [
            hits(),
            hits(),
            hits(dims={"N": 3}),
            hits(precision="fp16"),
            hits(tf32=True),
            hits(no_cache=True),
        ] == [0, 2, 0, 0, 0, 0]
        assert (
            partitioner.build(
                NEW, tmp_path / "b", **OPTIONS, cache_dir=tmp_path / "c"
            ).summary.cache_hits
            == 1
        )

    def test_a_whole_build_is_remembered_until_any_input_changes(self, tmp_path, caplog):
        path, sample, cache = tmp_path / "m.onnx", tmp_path / "x.npz", tmp_path / "c"

        def remembered(proto, rows=2, **options):
            onnx.save(
                proto, path, save_as_external_data=options.pop("external", False), location="w.bin"
            )
            np.savez(sample, x=noise(rows, 80))
            caplog.clear()
            with caplog.at_level("INFO", "partitioner"):
                partitioner.build(
                    path, tmp_path / "b", **OPTIONS | options, sample=sample, cache_dir=cache
                )
            check(tmp_path / "b", path, {"x": noise(rows, 80)})
            return "Nothing has changed" in caplog.text

        assert [
            remembered(OLD),
            remembered(OLD),
            remembered(NEW),
            remembered(OLD, 3),
            remembered(OLD, min_block_size=2),
        ] == [False, True, False, False, False]
        for entry in cache.glob("engine-*"):
            entry.write_bytes(b"")
        assert [remembered(OLD), remembered(OLD)] == [False, True]
        for seed in (2, 3):
            (tmp_path / "w.bin").unlink(missing_ok=True)
            assert not remembered(model(TEXT, w=noise(80, 80, seed=seed)), external=True)

    def test_another_tensorrt_version_misses(self, tmp_path, monkeypatch):
        from partitioner.engines import pool

        partitioner.build(OLD, tmp_path / "b", **OPTIONS)
        monkeypatch.setattr(
            pool, "START", "import tensorrt_rtx; tensorrt_rtx.__version__ = '9'; " + pool.START
        )
        assert partitioner.build(OLD, tmp_path / "b", **OPTIONS).summary.cache_hits == 0

    def test_any_damage_makes_an_entry_absent(self, tmp_path):
        cache, key = Cache(tmp_path), "a" * 64
        cache.put("verdict", key, b"record")
        (entry,) = tmp_path.iterdir()
        data = entry.read_bytes()
        assert cache.get("verdict", key) == b"record"
        for index in range(len(data)):
            for damaged in (
                data[:index],
                data[:index] + bytes([data[index] ^ 128]) + data[index + 1 :],
            ):
                entry.write_bytes(damaged)
                assert cache.get("verdict", key) is None

    def test_it_drops_the_least_recently_used_and_nothing_of_the_users(
        self, tmp_path, cli, monkeypatch
    ):
        monkeypatch.setenv("PARTITIONER_CACHE_MB", "1")
        cache, keys = Cache(tmp_path), [digit * 64 for digit in "123"]
        (tmp_path / "mine.txt").write_text("mine")
        for key in keys:
            cache.put("engine", key, bytes(400_000))
            time.sleep(0.02)
        cache.get("engine", keys[0])
        cache.trim()
        assert [cache.get("engine", key) is not None for key in keys] == [True, False, True]
        assert "engine: 2 entries" in cli("cache", "list", "--cache-dir", tmp_path).out
        assert cli("cache", "clear", "--cache-dir", tmp_path).out == "Freed 781.3 KiB\n"
        assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]

    def test_one_that_cannot_be_written_is_a_warning(self, bundle):
        with pytest.warns(partitioner.PartitionerWarning, match="cannot write to the cache"):
            partitioner.build(NEW, bundle, **OPTIONS, cache_dir=bundle.parent / "new.onnx")
