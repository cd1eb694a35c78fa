"""Closed pipes, full disks and odd names, as a shell presents them."""

import itertools
import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import psutil
import pytest

import partitioner
from partitioner.tensors.feeds import read_feed
from partitioner.tensors.signature import Port, Signature
from tests.support import ROOT
from tests.support.models import model, noise
from tests.support.runaways import RUNAWAYS

STORED = ROOT / "tests/fixtures/format1.bundle"


def shell(redirection, *arguments, **streams):
    line = f'exec "$0" -m partitioner "$@" {redirection}'
    streams = {"stdout": -1, "stderr": -1} | streams
    return subprocess.run(["sh", "-c", line, sys.executable, *arguments], text=True, **streams)


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize(
    ("redirection", "cause"),
    [(">/dev/full", "No space left on device"), (">&-", "Bad file descriptor")],
)
def test_output_that_cannot_be_written_is_one_error(flags, redirection, cause):
    done = shell(redirection, "inspect", STORED, *flags)
    assert done.returncode == 2
    assert [line for line in done.stderr.splitlines() if not line.startswith("note")] == [
        f"error: cannot write to standard output: {cause}"
    ]


@pytest.mark.parametrize(
    "arguments", [["inspect", STORED], ["inspect", STORED, "--json"], ["--help"]]
)
def test_a_closed_pipe_ends_it_quietly_as_sigpipe_would(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = shell("", *arguments, stdout=writer)
    os.close(writer)
    assert (done.returncode, "error" in done.stderr.lower()) == (141, False)


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_progress_that_cannot_be_written_does_not_stop_the_build(tmp_path, redirection):
    onnx.save(model("(float[4] x) => (y) { y = Exp(x) }"), tmp_path / "m.onnx")
    assert shell(redirection, "build", tmp_path / "m.onnx", "-o", tmp_path / "b").returncode == 0
    assert (tmp_path / "b/plan.json").exists()


def test_a_folder_whose_name_is_not_utf8_works(tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    proto = model(
        "(float[2,96] x) => (y) { a = MatMul(x, w)  n = Neg(a)  y = MatMul(n, w) }", w=noise(96, 96)
    )
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    np.savez(folder / "x.npz", x=noise(2, 96))
    for arguments in (
        "build m.onnx -o b --strategy=fewest --exclude-op=Neg --cache-dir=c",
        "verify b --model m.onnx -i x.npz --device=cpu",
        "rebuild b --cache-dir=c",
    ):
        done = shell("", *arguments.split(), cwd=folder)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("shape", [(10**13,), (10**10, 10**10), (2**70,)])
def test_an_npy_file_that_claims_a_vast_array_is_refused(cli, files, tmp_path, shape):
    with (tmp_path / "vast.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": shape}
        )
    result = cli(
        "run", files[0], "-i", tmp_path / "vast.npy", "-o", tmp_path / "y.npz", "--device=cpu"
    )
    assert (result.status, "vast.npy" in result.err, "save it again" in result.err) == (
        2,
        True,
        True,
    )


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_run_that_is_stuck_inside_onnx_runtime(build, tmp_path, stop):
    bundle, _ = build(RUNAWAYS["a Loop that never ends"].proto, samples=[{"x": np.float32([0.5])}])
    np.savez(tmp_path / "x.npz", x=np.float32([1]))
    command = [sys.executable, "-m", "partitioner", "run", bundle, "-i", "x.npz", "-o", "y.npz"]
    child = psutil.Popen(["env", "--default-signal", *command, "--device=cpu"], cwd=tmp_path)
    try:
        while sum(child.cpu_times()[:2]) < 2:
            child.cpu_percent(0.05)
        child.send_signal(stop)
        assert child.wait(60) == 130
    finally:
        if child.is_running():
            child.kill()


@pytest.mark.parametrize(
    "arguments",
    [
        "inspect ~nobody-of-this-name",
        "inspect loop",
        "bench {b} -i x.npz --seconds nan",
        "run {b} -i ~x.npz -o y.npz",
    ],
)
def test_a_plain_mistake_is_not_taken_for_a_fault_of_ours(cli, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    os.symlink("loop", "loop")
    assert cli(*arguments.format(b=STORED).split()).status == 2


def test_a_feed_file_with_any_one_byte_changed_is_read_or_refused(tmp_path):
    signature = Signature([Port("x", "tensor(float)", [2], True)], [], [])
    np.savez_compressed(tmp_path / "x.npz", x=noise(2))
    np.save(tmp_path / "x.npy", noise(2))
    (tmp_path / "x.pb").write_bytes(onnx.numpy_helper.from_array(noise(2), "x").SerializeToString())
    refused = 0
    for path in list(tmp_path.iterdir()):
        data = path.read_bytes()
        for index, change in itertools.product(range(len(data)), (1, 0x40, 0xFF)):
            path.write_bytes(data[:index] + bytes([data[index] ^ change]) + data[index + 1 :])
            try:
                read_feed(path, signature)
            except partitioner.FeedError:
                refused += 1
    assert refused > 500
