"""ONNX Runtime's own session, which exists only while calls need it."""

import errno
import gc
import shutil
import time
import warnings
import weakref

import numpy as np
import onnx
import onnxruntime
import pytest

import partitioner
import partitioner.ort as ort
from partitioner.engines import ort_session
from partitioner.model import identity
from partitioner.ort import reference as reference_module
from partitioner.ort import session as session_module
from tests.ort.conftest import MODEL, break_engines, feed_of, opened
from tests.simulator.drop_in import simulated_everywhere
from tests.support.models import assert_same, model, noise, reference

FEED, WIDE = feed_of(3), feed_of(30)
WIDER = model(
    "(float[N, 80] x) => (float[N, 80] y) { a = MatMul(x, w) y = Tanh(a) }", w=noise(80, 80) / 9
)
ROWS, MANY_ROWS = {"x": noise(2, 80)}, {"x": noise(30, 80)}


@pytest.fixture
def sessions(monkeypatch):
    """Weak references to the sessions that ONNX Runtime opens on anything but a stub."""
    found = []

    def open_session(source, *arguments, **keywords):
        session = ort_session.open_session(source, *arguments, **keywords)
        if not (isinstance(source, bytes) and b"RandomUniform" in source):
            found.append(weakref.ref(session))
        return session

    monkeypatch.setattr(session_module, "open_session", open_session)
    return found


@pytest.fixture
def path(built, tmp_path):
    return shutil.copyfile(built.path, tmp_path / "model.onnx")


def description(session):
    sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    meta = session.get_modelmeta()
    names = "producer_name graph_name description domain version custom_metadata_map".split()
    ports = [[(port.name, port.type, port.shape) for port in side] for side in sides]
    return ports, [getattr(meta, name) for name in names], session.get_providers()


def beside(folder, **saving):
    copy = onnx.ModelProto.FromString(WIDER.SerializeToString())
    onnx.save(copy, path := folder / "wider.onnx", **saving)
    partitioner.build(path, folder / "wider.bundle", dims={"N": "1:2:4"}, strategy="fewest")
    return path


@pytest.mark.parametrize("as_bytes", [False, True])
def test_stored_engines_need_no_session_until_a_call_does(gpu, built, sessions, as_bytes):
    source = built.path.read_bytes() if as_bytes else built.path
    session = opened(source, built.cache, build=False)
    assert_same(session.run(None, FEED), reference(MODEL, FEED))
    theirs = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    assert description(session) == description(theirs)
    session.disable_fallback(), session.get_session_options(), session.io_binding()
    assert not hasattr(session, "no_such_thing") and not sessions
    assert session._model_bytes == theirs._model_bytes
    with pytest.warns(partitioner.PartitionerWarning, match="runs on ONNX Runtime"):
        for _ in range(2):
            assert_same(session.run(None, WIDE), reference(MODEL, WIDE))
    assert [ref()._enable_fallback for ref in sessions] == [False]


def test_a_bundle_beside_needs_no_session_and_no_sha256(gpu, tmp_path, sessions, monkeypatch):
    path = beside(tmp_path)
    monkeypatch.setattr(identity, "digests_of", None)
    session = opened(path, tmp_path / "empty")
    assert_same(session.run(None, ROWS), reference(WIDER, ROWS))
    assert (session.status().engine_calls, sessions) == (1, [])


def test_the_switch_frees_the_session_though_the_program_holds_ports_and_a_binding(
    built, tmp_path, sessions
):
    with simulated_everywhere():
        session = opened(built.path, tmp_path, options={"no_check": True})
        ports, binding = session.get_inputs(), session.io_binding()
        for name, array in FEED.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert session.wait_for_build()
        assert [ref() for ref in sessions] == [None]
        assert_same(binding.copy_outputs_to_cpu(), reference(MODEL, FEED)[:1])
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), reference(MODEL, FEED)[:1])
        assert [port.name for port in ports] == ["x", "at"]
        with pytest.raises(Exception, match="INVALID_ARGUMENT"):
            session.run(None, FEED | {"x": noise(3, 5)})
        del binding, session


def test_a_use_that_we_cannot_follow_keeps_the_session(gpu, built, sessions):
    session = opened(built.path, built.cache)
    binding = onnxruntime.IOBinding(session)
    session._InferenceSession__server._reference.release()
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    with pytest.warns(partitioner.PartitionerWarning, match="only a binding that io_binding"):
        session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), reference(MODEL, FEED)[:1])
    assert len(sessions) == 1


@pytest.mark.filterwarnings("ignore:a call runs on ONNX Runtime")
def test_options_that_change_later_do_not_reach_the_late_session(gpu, tmp_path):
    session = opened(beside(tmp_path), tmp_path / "cache", options_ := ort.SessionOptions())
    zeros = ort.OrtValue.ortvalue_from_numpy(np.zeros((80, 80), "f"))
    options_.add_initializer("w", zeros)
    assert_same(session.run(None, MANY_ROWS), reference(WIDER, MANY_ROWS))


def test_options_with_effects_open_the_session_at_once(gpu, built, tmp_path, sessions):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "out.onnx"), 3
    opened(built.path, built.cache, options)
    assert "Gather" in {node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node}
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("N", 3)
    session = opened(built.path, built.cache, options, build=False)
    assert session.get_outputs()[0].shape == [3, 4] and len(sessions) == 2
    assert opened(built.path, built.cache).get_outputs()[0].shape == ["N", 4]


def overwrite(folder):
    for file in folder.glob("wider.*"):
        if file.is_file():
            file.write_bytes(
                file.read_bytes().replace(WIDER.graph.initializer[0].raw_data[:64], bytes(64))
            )


def delete(folder):
    for file in filter(type(folder).is_file, folder.glob("wider.*")):
        file.unlink()


@pytest.mark.filterwarnings("ignore:a call runs on ONNX Runtime")
@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("change", [overwrite, delete])
def test_a_model_that_changes_before_its_session_opens_is_still_the_one_that_answers(
    gpu, tmp_path, change, is_external
):
    path = beside(tmp_path, save_as_external_data=is_external, location="wider.bin")
    session = opened(path, tmp_path / "cache")
    change(tmp_path)
    for _ in range(2):
        assert_same(session.run(None, MANY_ROWS), reference(WIDER, MANY_ROWS))
    assert session.status().fallbacks == [("model", "out_of_range", 2)]


def test_a_model_of_the_same_size_and_time_is_not_taken_for_a_known_one(gpu, built, cache, path):
    other = onnx.load(path)
    other.graph.initializer[0].raw_data = noise(4, 4, seed=9).tobytes()
    assert opened(path, cache, build=False).status().running == "engines"
    onnx.save(other, path)
    shutil.copystat(built.path, path)
    with pytest.warns(partitioner.PartitionerWarning, match="building is forbidden"):
        assert_same(opened(path, cache, build=False).run(None, FEED), reference(other, FEED))


@pytest.mark.parametrize(("lean", "mode"), [(True, 0o444), (True, 0o644), (False, 0o444)])
def test_the_store_borrows_weights_only_if_asked_and_nobody_may_write_them(tmp_path, lean, mode):
    onnx.save(WIDER, path := tmp_path / "m.onnx")
    path.chmod(mode)
    options = {"dims": {"N": "1:2:4"}, "no_check": True, "lean": lean}

    def open_session(**keywords):
        with warnings.catch_warnings(record=True, action="always") as warned:
            session = opened(path, tmp_path / "cache", options=options, **keywords)
        assert ["not be lean" in str(w.message) for w in warned] == [True] * (mode == 0o644)
        return session

    with simulated_everywhere():
        session = open_session()
        assert session.wait_for_build()
        assert len(list(session.status().bundle.glob("models/weights/*"))) == (
            mode == 0o644 or not lean
        )
        session = open_session(build=False)
        path.unlink()
        assert_same(session.run(None, ROWS), reference(WIDER, ROWS))
        with pytest.warns(partitioner.PartitionerWarning, match="outside the ranges"):
            assert_same(session.run(None, MANY_ROWS), reference(WIDER, MANY_ROWS))
        assert session.status().engine_calls == 1


def test_synchronising_a_binding_waits_though_only_a_stub_has_the_cuda_provider(
    gpu, built, monkeypatch
):
    binding, waited = opened(built.path, built.cache).io_binding(), []
    binding._via_host = False
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(FEED["x"], "cuda", 0))
    monkeypatch.setattr("partitioner.ort.binding.synchronize_gpu", waited.append)
    binding.synchronize_inputs()
    assert waited == [0]
    del binding


def test_a_session_that_no_call_has_needed_for_a_while_is_freed_again(
    gpu, built, sessions, monkeypatch
):
    monkeypatch.setattr(reference_module, "IDLE_SECONDS", 0.01)
    session = opened(built.path, built.cache)
    with pytest.raises(ValueError, match="missing"):
        session.run(None, {})
    gc.collect()  # the error's traceback holds it
    deadline = time.monotonic() + 30
    while sessions[0]() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [ref() for ref in sessions] == [None]


def test_shapes_that_are_left_to_inference_are_onnx_runtimes_under_each_option(gpu, tmp_path):
    proto = model(
        "(float[4, 80] x) => (y) { s = Shape(x) r = Reshape(x, s) y = MatMul(r, w) }",
        w=noise(80, 9),
    )
    onnx.save(proto, path := tmp_path / "m.onnx")
    partitioner.build(path, tmp_path / "m.bundle", strategy="fewest")
    levels = ort.GraphOptimizationLevel
    for level in (levels.ORT_DISABLE_ALL, levels.ORT_ENABLE_ALL) * 2:
        options = ort.SessionOptions()
        options.graph_optimization_level = level
        theirs = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        assert description(opened(path, tmp_path / "cache", options)) == description(theirs)


def test_a_model_that_is_deleted_before_its_lean_build_gets_a_whole_bundle(tmp_path):
    onnx.save(WIDER, path := tmp_path / "m.onnx")
    path.chmod(0o444)
    with simulated_everywhere():
        session = opened(path, tmp_path / "cache", options={"no_check": True, "lean": True})
        path.unlink()
        session.run(None, ROWS)
        assert session.wait_for_build()
        assert len(list(session.status().bundle.glob("models/weights/*"))) == 1


@pytest.mark.filterwarnings("ignore:a call runs on ONNX Runtime")
def test_no_room_for_a_copy_of_a_deleted_model_is_said_so_and_passes(gpu, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    session = opened(beside(tmp_path), tmp_path / "cache")
    delete(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", refuse)
        with pytest.raises(partitioner.ModelError, match=r"in TMPDIR: .*No space left"):
            session.run(None, {})
    with pytest.raises(ValueError, match="missing"):
        session.run(None, {})


@pytest.mark.filterwarnings("ignore:.*ONNX Runtime")
def test_engines_that_fail_are_retired_though_the_model_is_lost(gpu, built, cache, path):
    session = opened(path, cache)
    path.write_bytes(b"another model")
    break_engines(gpu)
    with pytest.raises(partitioner.ModelError, match="has changed"):
        session.run(None, FEED)
    assert session.status().running == "onnxruntime"


@pytest.mark.filterwarnings("ignore:.*ONNX Runtime")
def test_the_session_is_kept_once_the_engines_are_retired(gpu, built, sessions, monkeypatch):
    looks = []
    monkeypatch.setattr(reference_module, "_later", lambda _, work: looks.append(work))
    session = opened(built.path, built.cache)
    break_engines(gpu)
    session.run(None, FEED)
    for look in looks:
        look()
    gc.collect()
    assert len(looks) == 1 and sessions[0]() is not None
