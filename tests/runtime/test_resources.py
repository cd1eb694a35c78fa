"""What an open session holds: its files, and its threads."""

import shutil
import time
import warnings

import numpy as np
import psutil
import pytest

import partitioner
from partitioner import InferenceSession, PartitionerWarning
from partitioner.bundle.reader import Bundle
from partitioner.runtime.threads import threaded_blocks
from tests.support.models import assert_same, model, noise, reference
from tests.support.runtime_cases import chain_feed, many_blocks


def weighted(seed):
    text = "(float[N,96] x) => (y) { a = MatMul(x, w)  n = Neg(a)  y = MatMul(n, v) }"
    return model(text, w=noise(96, 96, seed=seed), v=noise(96, 96, seed=seed + 1))


@pytest.mark.filterwarnings("ignore::partitioner.errors.PartitionerWarning")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("fate", ["deleted", "built over"])
def test_a_session_outlives_its_folder(build, gpu, device, fate):
    bundle, _ = build(proto := weighted(0), dims={"N": "1:2:4"})
    gpu.tensorrt.learn(bundle)
    descriptors = psutil.Process().num_fds()
    with InferenceSession(bundle, device) as session:
        assert psutil.Process().num_fds() <= descriptors
        if fate == "deleted":
            shutil.rmtree(bundle)
        else:
            partitioner.build(weighted(5), bundle, dims={"N": "1:2:4"}, no_check=True)
        for rows in (2, 9):  # the second needs the fallback models
            feed = {"x": noise(rows, 96)}
            assert_same(session.run(None, feed), reference(proto, feed))
        assert [placement.device for placement in session.placements()] == ["cpu"] * 3


def test_threads_do_not_grow_with_the_number_of_blocks(build):
    bundle, plan = build(proto := many_blocks(30, 20_000), no_check=True)
    before = {thread.id for thread in psutil.Process().threads()}
    with InferenceSession(bundle, "cpu", threads=3) as session:
        for _ in range(100):  # the system still lists a thread for a moment after its `join`
            started = {thread.id for thread in psutil.Process().threads()} - before
            if len(started) <= 4 * 2:
                break
            time.sleep(0.01)
        assert (len(plan.blocks), len(started)) == (60, 4 * 2)
        feed = {"x": noise(20_000)}
        assert_same(session.run(None, feed), reference(proto, feed))


@pytest.mark.parametrize(("pairs", "size", "pools"), [(5, 8, 0), (5, 10**6, 10), (20, 10**6, 32)])
def test_heavy_blocks_all_get_threads_up_to_a_limit(build, pairs, size, pools):
    assert len(threaded_blocks(Bundle(build(many_blocks(pairs, size), no_check=True)[0]))) == pools


def test_the_heaviest_of_the_light_blocks_get_the_threads(build):
    steps = (
        "a = Neg(x)  b = Abs(a)  c = Neg(b)  d = Tile(c, two)  e = Neg(d)  f = Abs(e)  y = Neg(f)"
    )
    bundle, _ = build(
        model(f"(float[N] x) => (y) {{ {steps} }}", two=np.array([2])), dims={"N": "1:100:99999"}
    )
    assert threaded_blocks(Bundle(bundle)) == {"b3", "b4", "b5", "b6"}


def test_a_fallback_that_is_an_error_stays_one(chain):
    with InferenceSession(chain, "cuda") as session, warnings.catch_warnings(action="error"):
        for _ in range(3):
            with pytest.raises(PartitionerWarning, match="runs on the CPU"):
                session.run(None, chain_feed(99))


def test_a_sequence_that_is_passed_through_is_the_callers_no_longer(build):
    bundle, _ = build(model("(seq(float[2]) s, float[2] x) => (seq(float[2]) s, y) { y = Abs(x) }"))
    given = [noise(2)]
    with InferenceSession(bundle, "cpu") as session:
        (returned,), _ = session.run(None, {"s": given, "x": noise(2)})
    assert (returned == given[0]).all() and not np.shares_memory(returned, given[0])


def test_naming_outputs_does_not_search_the_list_for_each(build):
    class Name(str):
        __hash__ = str.__hash__
        comparisons = 0

        def __eq__(self, other):
            Name.comparisons += 1
            return str.__eq__(self, other)

    names = [f"y{index}" for index in range(200)]
    text = f"(float[200] x) => ({', '.join(names)}) {{ {', '.join(names)} = Split(x) }}"
    with InferenceSession(build(model(text, 13), exclude_op="Split")[0], "cpu") as session:
        assert len(session.run(list(map(Name, names)), {"x": noise(200)})) == 200
    assert Name.comparisons <= 2 * len(names)
