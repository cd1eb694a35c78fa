"""Whom a build blames for an error that is not the model's."""

import dataclasses
import errno
from functools import partial

import numpy as np
import onnx
import pytest

import partitioner
from partitioner.building import pipeline, single_engine
from partitioner.errors import InternalError
from partitioner.ops.registry import SPECS
from tests.support.models import check, model

CHAIN = model(
    "(float[N,4] x) => (float[N,4] y) { a = Abs(x) b = Tanh(a) c = Add(b, a) y = Relu(c) }"
)


@pytest.mark.parametrize("error", ["AttributeError", "TypeError", "KeyError", "ValueError"])
def test_a_fault_of_ours_in_the_worker_is_not_blamed_on_tensorrt(build, sabotage, error):
    sabotage("Tanh", f"raise {error}('a typo')")
    with pytest.raises(InternalError, match=f"(?s)Traceback.*{error}: '?a typo"):
        build(CHAIN, no_cache=True)


def test_a_fault_of_ours_has_an_exit_status_of_its_own(cli, sabotage, tmp_path):
    sabotage("Tanh", "raise TypeError('a typo')")
    onnx.save(CHAIN, tmp_path / "m.onnx")
    result = cli(
        "build", tmp_path / "m.onnx", "-o", tmp_path / "b", "--strategy=fewest", "--no-cache"
    )
    assert (result.status, "not in your input" in result.err) == (70, True)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            OSError(errno.EMFILE, "Too many open files"),
            "the system refused a request: Too many open",
        ),
        (
            OSError(errno.EACCES, "Permission denied", "/elsewhere/x"),
            "cannot use /elsewhere/x: Perm",
        ),
        (OSError(errno.ENOSPC, "No space left on device"), "cannot write"),
    ],
)
def test_only_a_failure_to_write_is_reported_as_one(build, monkeypatch, error, message):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(pipeline, "normalise", fail)
    for command in (build, partitioner.plan):
        with pytest.raises(partitioner.PartitionerError, match=message):
            command(CHAIN)


def slip(*_, **__):
    return {}["a typo"]


@pytest.mark.parametrize("stage", ["normalise", "analyse", "place", "describe"])
def test_a_slip_in_any_stage_is_an_internal_error(build, monkeypatch, stage):
    monkeypatch.setattr(pipeline, stage, slip)
    if stage == "place":
        monkeypatch.setattr(single_engine, stage, slip)
    for command in (build, partitioner.plan):
        with pytest.raises(partitioner.InternalError, match="KeyError: 'a typo'") as raised:
            command(CHAIN)
        assert isinstance(raised.value.__cause__, KeyError)


def test_a_slip_in_a_call_is_an_internal_error(build, monkeypatch):
    feed = {"x": np.ones((1, 4), np.float32)}
    with partitioner.InferenceSession(build(CHAIN)[0], "cpu") as session:
        monkeypatch.setattr("partitioner.runtime.schedule.Schedule.run", slip)
        for call in (partial(session.run, None), session.profile, session.warm_up):
            with pytest.raises(partitioner.InternalError, match="a typo"):
                call(feed)


@pytest.mark.parametrize("asked", ["", "1"])
def test_the_traceback_is_printed_on_request(cli, monkeypatch, asked):
    monkeypatch.setattr("partitioner.bundle.reader.Bundle.__init__", slip)
    monkeypatch.setenv("PARTITIONER_TRACEBACK", asked)
    result = cli("inspect", "anything")
    assert (result.status, "Traceback (most" in result.err) == (70, bool(asked))
    assert "not in your input: KeyError: 'a typo'" in result.err


@pytest.mark.parametrize("field", ["shape", "contents"])
@pytest.mark.parametrize(
    "error", [TypeError, AttributeError, IndexError, ValueError, ZeroDivisionError]
)
def test_a_slip_in_a_shape_rule_is_not_taken_for_an_unknown_size(monkeypatch, field, error):
    def rule(*_):
        raise error("a typo")

    monkeypatch.setitem(
        SPECS, ("", "Concat"), dataclasses.replace(SPECS["", "Concat"], **{field: rule})
    )
    text = "(float[N] x) => (y) { n = Shape(x)  s = Concat<axis=0>(n, n)  y = Expand(x, s) }"
    with pytest.raises(partitioner.InternalError, match="a typo"):
        partitioner.plan(model(text))


def test_an_invalid_node_that_never_runs_is_no_fault_of_its_shape_rule(build):
    text = """(float[N] x, bool c) => (y) {
        y = If(c)<then_branch = t() => (p) { p = Abs(x) },
                  else_branch = e() => (q) { r = Squeeze(x)  g = Gather<axis=3>(r, s)  q = Reshape(g, s) }>
    }"""
    proto, feed = model(text, s=np.array([-1])), {"x": np.ones(2, np.float32), "c": np.array(True)}
    check(build(proto, samples=[feed])[0], proto, feed)
