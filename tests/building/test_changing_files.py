"""A model whose files change while it is built."""

import contextlib
from pathlib import Path

import onnx
import pytest

import partitioner
from partitioner.building import pipeline
from tests.support.bundles import FEED, NEW, OLD, OPTIONS, answer
from tests.support.changes import WAYS, save_two_versions
from tests.support.models import DATA_SHEETS, assert_same, model, noise, reference


def build(path, folder):
    options = {"cache_dir": folder / "cache", "device_profile": DATA_SHEETS, **OPTIONS}
    partitioner.build(path, folder / "b", **options)
    return folder / "b"


@pytest.mark.parametrize("way", WAYS)
def test_one_that_is_replaced_and_put_back_does_not_poison_the_cache(tmp_path, monkeypatch, way):
    path, normalise = save_two_versions(tmp_path, OLD, NEW), pipeline.normalise

    def load_the_other(*arguments, **options):
        with WAYS[way](tmp_path):
            return normalise(*arguments, **options)

    with monkeypatch.context() as patch, contextlib.suppress(partitioner.ModelError):
        patch.setattr(pipeline, "normalise", load_the_other)
        build(path, tmp_path)
    assert_same(answer(build(path, tmp_path)), reference(OLD, FEED))


def test_weights_that_change_fail_the_build(tmp_path, monkeypatch):
    copy, analyse = onnx.ModelProto.FromString(OLD.SerializeToString()), pipeline.analyse
    onnx.save(copy, path := tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")

    def change_them(*arguments):
        (tmp_path / "w.bin").write_bytes(NEW.graph.initializer[0].raw_data)
        return analyse(*arguments)

    monkeypatch.setattr(pipeline, "analyse", change_them)
    with pytest.raises(partitioner.ModelError, match=r"w\.bin changed during the build"):
        build(path, tmp_path)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("change", [lambda path: path.write_bytes(b"short"), Path.unlink])
def test_a_large_file_that_changes_before_its_weights_are_read_fails_the_build(
    tmp_path, monkeypatch, change
):
    proto = model("(float[1, 600] x) => (y) { y = MatMul(x, w) }", w=noise(600, 512))
    onnx.save(proto, path := tmp_path / "m.onnx")
    analyse = pipeline.analyse
    monkeypatch.setattr(pipeline, "analyse", lambda *given: (change(path), analyse(*given))[1])
    with pytest.raises(partitioner.ModelError, match=r"m\.onnx changed during the build"):
        partitioner.build(path, tmp_path / "b", device_profile=DATA_SHEETS)
