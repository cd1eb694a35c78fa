"""Closing a session, and the errors of TensorRT's own threads."""

import _thread
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorrt_rtx

import partitioner
from partitioner import InferenceSession
from partitioner.engines import flavour
from tests.support import ROOT
from tests.support.models import model
from tests.support.runtime_cases import recorded_warnings, run_and_compare


def test_closing_frees_everything_and_so_does_forgetting(chain, gpu):
    session = InferenceSession(chain, "cuda")
    session.warm_up()
    session.close()
    assert not gpu.leaks
    with pytest.raises(partitioner.PartitionerError, match="closed"):
        run_and_compare(session, 4)
    InferenceSession(chain, "cuda").warm_up()
    assert not gpu.leaks


def test_objects_are_released_before_those_that_they_need(build, gpu):
    bundle, _ = build(model("(float[N] x) => (float[N] y) { y = Abs(x) }"))
    gpu.tensorrt.learn(bundle)
    with InferenceSession(bundle, "cuda") as session:
        session.warm_up()
        gpu.tensorrt.destroyed.clear()
    order = ["context"] * 8 + ["configuration"] * 4 + ["cache", "engine", "runtime"]
    assert gpu.tensorrt.destroyed == order


@pytest.mark.parametrize("fails", [False, True])
def test_closing_during_a_compile_does_not_wait_for_the_gil(chain, gpu, fails):
    if fails:
        gpu.tensorrt.fail(gpu.blueprints["b0"], "compile")
    with InferenceSession(chain, "cuda") as session:
        run_and_compare(session, 9)
    assert (gpu.counts["compile"], gpu.faults, gpu.leaks) == (0, [], [])


def test_an_error_in_a_background_compile_is_told_once_and_blames_no_call(chain, gpu):
    gpu.tensorrt.fail(gpu.blueprints["b0"], "compile", "the compiler gave up")
    with recorded_warnings() as warned, InferenceSession(chain, "cuda") as session:
        for rows in (1, 2, 3, 4):
            run_and_compare(session, rows)
            assert not any(placement.reason for placement in session.placements())
    assert ["the compiler gave up" in message for message in warned] == [True]


def test_the_logger_gives_errors_of_tensorrts_threads_but_not_of_other_callers():
    logger, done = flavour.logger(tensorrt_rtx), threading.Event()
    logger.take()
    error = tensorrt_rtx.ILogger.Severity.ERROR
    _thread.start_new_thread(lambda: (logger.log(error, "its own"), done.set()), ())
    done.wait()
    with ThreadPoolExecutor(1) as other:
        other.submit(logger.log, error, "another caller's").result()
        logger.log(error, "mine")
        assert (logger.take(), logger.take()) == (["mine", "its own"], [])
        assert other.submit(logger.take).result() == ["another caller's"]


def test_the_real_runtime_reports_its_errors_to_us_and_prints_nothing(capfd):
    errors = flavour.Errors()
    runtime = flavour.new_runtime(tensorrt_rtx, errors)
    assert type(runtime.logger) is tensorrt_rtx.Logger
    assert runtime.deserialize_cuda_engine(bytes(200)) is None
    assert "Serialization" in errors.take()[0]
    assert capfd.readouterr().out == ""


def test_compiled_kernels_survive_an_exit_with_no_close(chain, gpu, tmp_path):
    code = """if True:
        import sys, numpy, partitioner
        from tests.simulator.machine import simulated
        (machine := simulated(sys.argv[1])).__enter__()
        session = partitioner.InferenceSession(sys.argv[1], "cuda", cache_dir=sys.argv[2])
        session.run(None, {"x": numpy.ones((4, 4), "f")})
    """
    subprocess.run([sys.executable, "-c", code, chain, tmp_path], cwd=ROOT, check=True)
    with InferenceSession(chain, "cuda", cache_dir=tmp_path):
        assert gpu.tensorrt.runtime_caches == [b"compiled kernels"] * 3


def test_a_call_in_flight_on_a_daemon_thread_does_not_hold_up_the_exit(chain_bundle):
    code = """if True:
        import sys, threading, numpy, partitioner
        from tests.simulator.machine import simulated
        gpu = (machine := simulated(sys.argv[1])).__enter__()
        session, inside = partitioner.InferenceSession(sys.argv[1], "cuda"), threading.Event()
        gpu.hooks["wait"] = lambda: (inside.set(), threading.Event().wait())
        feed = {"x": numpy.ones((4, 4), "f")}
        threading.Thread(target=session.run, args=(None, feed), daemon=True).start()
        print(inside.wait())
    """
    done = subprocess.run(
        [sys.executable, "-c", code, chain_bundle],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")
