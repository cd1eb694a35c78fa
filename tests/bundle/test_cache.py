"""The cache on disk: damage, trimming and sharing."""

import errno
import hashlib
import os
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest

import partitioner
from partitioner.bundle.cache import Cache
from partitioner.system.digests import sha256
from tests.support.bundles import (
    NEW,
    OPTIONS,
)
from tests.support.models import (
    check,
    model,
    noise,
)


def test_any_damage_makes_an_entry_absent(tmp_path):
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


def test_it_drops_the_least_recently_used_and_nothing_of_the_users(tmp_path, cli, monkeypatch):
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


def test_one_that_cannot_be_written_is_a_warning(bundle):
    with pytest.warns(partitioner.PartitionerWarning, match="cannot write to the cache"):
        partitioner.build(NEW, bundle, **OPTIONS, cache_dir=bundle.parent / "new.onnx")


def test_an_engine_is_shared_by_a_link_and_an_edit_of_it_is_never_reused(build, tmp_path):
    proto = model("(float[2] x) => (float[2] y) { y = Exp(x) }")
    options = {"cache_dir": tmp_path / "cache", "no_check": True}
    first, plan = build(proto, **options)
    engine, (entry,) = first / plan.blocks[0].engine, tmp_path.glob("cache/engine-*")
    assert engine.samefile(entry)
    engine.write_bytes(edited := engine.read_bytes()[:-1] + b"?")
    second, plan = build(proto, **options)
    assert plan.summary.cache_hits == 0
    assert engine.read_bytes() == edited
    check(second, proto, {"x": noise(2)})


def test_a_file_is_copied_where_it_cannot_be_linked(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    cache, key, source, target = Cache(tmp_path / "c"), "a" * 64, tmp_path / "s", tmp_path / "t"
    source.write_bytes(b"engine")
    cache.put_file("engine", key, source, link=True)
    assert cache.get_file("engine", key, target, sha256(source), link=True)
    assert (target.read_bytes(), target.stat().st_nlink) == (b"engine", 1)
    assert not cache.get_file("engine", key, target, "0" * 64, link=True)
    assert not target.exists()


def test_four_processes_share_a_cache_and_a_short_entry_is_rebuilt(tmp_path):
    """From a fault that users of other partitioners have reported."""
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
    short = entry.read_bytes()[:-1000]
    entry.unlink()  # the bundles share its file
    entry.write_bytes(short)
    for hits in (0, 1):
        plan = partitioner.build(
            proto, tmp_path / "b3", strategy="fewest", cache_dir=tmp_path / "cache"
        )
        assert plan.summary.cache_hits == hits
    for n in range(4):
        check(tmp_path / f"b{n}", proto, {"x": noise(1, 1, 4, 4)})


def test_a_file_that_another_bundle_has_made_read_only_is_copied(tmp_path):
    cache, key, first = Cache(tmp_path / "cache"), "0" * 64, tmp_path / "first"
    first.write_bytes(b"engine")
    cache.put_file("engine", key, first, link=True)
    mode, checksum = first.stat().st_mode, hashlib.sha256(b"engine").hexdigest()
    assert cache.get_file("engine", key, tmp_path / "second", checksum, link=True)
    assert first.samefile(tmp_path / "second")
    first.chmod(0o400)
    assert cache.get_file("engine", key, tmp_path / "third", checksum, link=True)
    assert (tmp_path / "third").stat().st_mode == mode
