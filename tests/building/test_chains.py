"""Long chains of nodes."""

import pytest

import partitioner
from partitioner.engines import processes
from partitioner.system import limits
from tests.support.models import model


def chain(length):
    nodes = " ".join(f"t{n + 1} = Relu(t{n})" for n in range(length))
    return model(f"(float[4] t0) => (float[4] t{length}) {{ {nodes} }}")


def test_a_chain_does_not_overflow_the_workers_stack(build, monkeypatch):
    """The usual 8 MiB overflow at 4,000 nodes, which take half a minute. This is an eighth."""
    small = "import resource; resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, 1 << 20))"
    monkeypatch.setattr(processes, "START", f"{small}; {processes.START}")
    _, plan = build(chain(600), no_check=True, no_cache=True)
    assert (plan.summary.engines, plan.fallbacks) == (1, [])


def test_one_past_the_limit_is_refused_until_it_is_cut(build, monkeypatch):
    monkeypatch.setattr(limits, "CHAIN", 5)
    with pytest.raises(partitioner.ModelError, match="'t6' ends a chain of more than 5 nodes"):
        build(chain(10))
    assert build(chain(10), cut_at="t5")[1].summary.engines == 2
    assert partitioner.plan(chain(10), strategy="fewest").summary.engines == 1
