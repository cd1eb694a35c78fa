"""Keywords as programs really pass them."""

import numpy as np
import pytest

import partitioner
from partitioner.building.pool import BuildPool
from partitioner.engines.request import Request
from partitioner.options import Options
from tests.support.models import model

RELU = model("(float[N] x) => (y) { y = Relu(x) }")


def test_numbers_and_switches_of_other_types_are_taken():
    plan = partitioner.plan(RELU, tf32=0, no_cache="1", jobs=np.int64(1), kernels=np.bool_(False))
    assert plan.settings.tf32 is False


@pytest.mark.parametrize(
    "options",
    [
        {"tf32": "no"},
        {"device_profile": {"copy_us": 1}},
        {"min_shapes": {"x": (1,)}},
        {"cache_dir": True},
        {"cut_at": [1]},
        {"exclude_ops": [None]},
        {"dims": np.array([1, 2, 4])},
        {"build_timeout": float("nan")},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_value_of_the_wrong_type_is_the_callers_error(options):
    with pytest.raises(partitioner.OptionError):
        partitioner.plan(RELU, **options)


def test_a_job_that_the_worker_cannot_read_is_a_fault_and_no_hang(tmp_path):
    with (
        BuildPool(Options(no_cache=True), tmp_path) as pool,
        pytest.raises(partitioner.InternalError, match="tf32"),
    ):
        pool.probe(Request(b"", {}, {}, [], False, tf32="no"))
