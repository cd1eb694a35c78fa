"""Whole builds of random models."""

import pytest

from tests.support.random_models import STRATEGIES, check_seed


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("seed", range(8))
def test_random_models_equal_onnx_runtime(tmp_path, seed, strategy):
    check_seed(seed, tmp_path, strategy)
