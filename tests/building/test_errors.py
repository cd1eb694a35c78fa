"""Whom a build blames for an error that is not the model's."""

import errno

import onnx
import pytest

import partitioner
from partitioner.building import pipeline
from partitioner.errors import InternalError
from tests.support.models import model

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
    ("error", "words"),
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
def test_only_a_failure_to_write_is_reported_as_one(build, monkeypatch, error, words):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(pipeline, "normalise", fail)
    for command in (build, partitioner.plan):
        with pytest.raises(partitioner.PartitionerError, match=words):
            command(CHAIN)
