"""Bundles that leave their weights in the source model."""

import shutil

import numpy as np
import onnx
import pytest

import partitioner
from partitioner import BundleError, InferenceSession, OptionError, PartitionerWarning
from partitioner.bundle.reader import Bundle
from partitioner.cli.main import run
from partitioner.measure.verify import verify
from tests.support.models import DATA_SHEETS, assert_same, check, model, noise, reference

WEIGHTS = {name: noise(160, 160, seed=seed) / 12 for seed, name in enumerate("uvw")}
MODEL = model(
    """(float[N, 160] x, bool c) => (float[N, 160] y) {
        a = MatMul(x, u)  b = Neg(a)  doubled = Add(v, v)  d = MatMul(b, doubled)
        y = If(c) <
            then_branch = t () => (float[N, 160] p) { p = MatMul(d, w) },
            else_branch = e () => (float[N, 160] q) { q = Tanh(d) }
        >
    }""",
    **WEIGHTS,
)
# The weight that only a branch reads lies inside that branch.
MODEL.graph.node[-1].attribute[0].g.initializer.append(MODEL.graph.initializer.pop())
FEED = {"x": noise(2, 160), "c": np.array(True)}
WIDE = FEED | {"x": noise(9, 160)}


def lean(folder, *, is_external=False, **options):
    folder.mkdir(exist_ok=True)
    copy = onnx.ModelProto.FromString(MODEL.SerializeToString())
    onnx.save(copy, folder / "m.onnx", save_as_external_data=is_external, location="m.bin")
    options = {"strategy": "fewest", "device_profile": DATA_SHEETS, "exclude_op": "Neg"} | options
    partitioner.build(folder / "m.onnx", folder / "b", lean=True, dims={"N": "1:2:4"}, **options)
    return folder / "b"


def answer(bundle):
    with InferenceSession(bundle, "cpu") as session:
        return session.run(None, FEED)


@pytest.mark.parametrize("is_external", [False, True])
def test_it_holds_only_the_weights_that_the_model_lacks_and_moves_with_it(
    tmp_path, gpu, is_external
):
    for _ in range(2):  # the second comes whole from the cache
        lean(tmp_path / "first", is_external=is_external, cache_dir=tmp_path / "cache")
    bundle = (tmp_path / "first").rename(tmp_path / "moved") / "b"
    plan = Bundle(bundle).plan
    (held,) = bundle.glob("models/weights/*")
    assert held.read_bytes() == (2 * WEIGHTS["v"]).tobytes()
    assert plan.summary.weight_bytes == held.stat().st_size
    files = [weight.file for weight in plan.borrowed.values()]
    assert files == ["../m.bin" if is_external else "../m.onnx"] * 2
    assert_same(answer(bundle), reference(MODEL, FEED))
    gpu.tensorrt.learn(bundle)
    with (
        InferenceSession(bundle, "cuda") as session,
        pytest.warns(PartitionerWarning, match="outside"),
    ):
        assert_same(session.run(None, WIDE), reference(MODEL, WIDE))


def test_every_tool_takes_one(tmp_path, capsys):
    bundle = lean(tmp_path, exclude_op=())
    assert verify(bundle, tmp_path / "m.onnx", FEED, device="cpu").passed
    assert len(partitioner.rebuild(bundle).borrowed) == 2
    assert run(["inspect", str(bundle)]) == 0
    assert "200.0 KiB of weights stay in ../m.onnx" in capsys.readouterr().out
    assert run(["export", str(bundle), "--format=triton", "--name=m", f"-o{tmp_path}/served"]) == 0
    (tmp_path / "m.onnx").unlink()
    assert_same(answer(export := tmp_path / "served/m/1/bundle"), reference(MODEL, FEED))
    assert not Bundle(export).plan.borrowed
    assert (export / "SHA256SUMS").read_text().count("models/weights/") == 3


@pytest.mark.filterwarnings("ignore:.*outside")
def test_an_open_session_outlasts_the_bundle_and_a_model_that_is_renamed_over(tmp_path, gpu):
    gpu.tensorrt.learn(bundle := lean(tmp_path))
    with InferenceSession(bundle, "cuda") as session:
        shutil.rmtree(bundle)
        (tmp_path / "new").write_bytes(b"another model")
        (tmp_path / "new").replace(tmp_path / "m.onnx")
        assert_same(session.run(None, WIDE), reference(MODEL, WIDE))


def test_another_link_to_the_weights_is_not_taken_for_their_name(tmp_path):
    (tmp_path / "latest.bin").symlink_to("m.bin")
    plan = Bundle(lean(tmp_path, is_external=True)).plan
    assert {weight.file for weight in plan.borrowed.values()} == {"../m.bin"}


def test_a_source_that_is_gone_or_has_changed_is_an_error(tmp_path):
    bundle, source = lean(tmp_path), tmp_path / "m.onnx"
    data = source.read_bytes()
    source.write_bytes(data.replace(WEIGHTS["u"].tobytes()[:8], bytes(8)))
    for use in (answer, Bundle):
        with pytest.raises(BundleError, match=r"weights from .*m\.onnx, which has changed; put"):
            use(bundle)
    source.write_bytes(data[:1000])
    with pytest.raises(BundleError, match="which has changed"):
        Bundle(bundle, check_weights=False)
    source.unlink()
    with pytest.raises(BundleError, match="which is missing"):
        Bundle(bundle, check_weights=False)


def test_a_model_in_a_hubs_cache_is_named_by_its_links(tmp_path):
    lean(tmp_path / "blobs", is_external=True)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.bin"):
        (snapshot / name).symlink_to(tmp_path / "blobs" / name)
    partitioner.build(snapshot / "m.onnx", snapshot / "b", lean=True, dims={"N": "1:2:4"})
    copy = shutil.copytree(snapshot, tmp_path / "elsewhere/copy")
    shutil.rmtree(tmp_path / "blobs")
    assert_same(answer(copy / "b"), reference(MODEL, FEED))


def test_a_model_in_memory_cannot_lend_its_weights(tmp_path):
    with pytest.raises(OptionError, match="refers to the model's file"):
        partitioner.build(MODEL, tmp_path / "b", lean=True)


def test_a_tied_table_is_borrowed_though_the_build_pads_it(tmp_path):
    proto = model(
        """(int64[3] ids) => (y) {
            rows = Gather(table, ids)  flipped = Transpose(table)  y = MatMul(rows, flipped)
        }""",
        table=noise(4099, 64),
    )
    onnx.save(proto, path := tmp_path / "m.onnx")
    plan = partitioner.build(path, tmp_path / "b", lean=True, strategy="fewest")
    assert [weight.padding for weight in plan.borrowed.values()] == [5 * 64 * 4]
    assert plan.summary.weight_bytes == 0
    check(tmp_path / "b", proto, {"ids": np.array([0, 4098, 7])})


@pytest.mark.parametrize("is_lean", [False, True])
def test_onnx_runtime_maps_the_weights_unless_they_are_borrowed(tmp_path, monkeypatch, is_lean):
    bundle = lean(tmp_path, exclude_op=())
    if not is_lean:
        partitioner.build(MODEL, bundle, strategy="fewest", dims={"N": "1:2:4"})
    monkeypatch.delattr(Bundle, "check_weights" if is_lean else "read_weights")
    assert_same(answer(bundle), reference(MODEL, FEED))
