"""The fixtures and hooks of every test. pyproject.toml loads this module as a plugin."""

import contextlib
import functools
import gc
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import partitioner
from partitioner.cli.main import run
from partitioner.engines import processes
from partitioner.kernels.device import gpu_info
from partitioner.ops.registry import SPECS
from tests.simulator.machine import simulated
from tests.support.bundles import NEW, OLD, OPTIONS
from tests.support.device_memory import Caller
from tests.support.models import DATA_SHEETS, THREE_ENGINES, f32, has_operator, model, noise
from tests.support.operators import ATTRIBUTES, without_rules
from tests.support.runtime_cases import CHAIN
from tests.support.warm_workers import WarmWorkers


@functools.cache
def missing_gpu():
    try:
        gpu_info(0)
    except partitioner.DeviceError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    if "no_gpu" in item.fixturenames:
        missing_gpu()  # asked now, before a fixture puts the simulated GPU in the driver's place
    if item.get_closest_marker("gpu") and missing_gpu():
        pytest.skip(f"needs a GPU: {missing_gpu()}")


@pytest.fixture(scope="session", autouse=True)
def _private_cache():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "PARTITIONER_CACHE_DIR", folder)
        yield


@pytest.fixture(scope="session", autouse=True)
def _warm_workers():
    with WarmWorkers().installed():
        yield


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Many tests end with a collection, which would walk every library and every collected test."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def no_gpu():
    if not missing_gpu():
        pytest.skip("needs a machine with no GPU")


@pytest.fixture
def build(tmp_path):
    """Builds with `fewest` and no TF32. Neg stays on the CPU, standing in for an unsupported operator."""
    numbers = itertools.count()

    def build_bundle(proto, **options):
        bundle = tmp_path / f"model{next(numbers)}.bundle"
        options = {"strategy": "fewest", "tf32": False, "device_profile": DATA_SHEETS, **options}
        if not isinstance(proto, os.PathLike) and has_operator(proto.graph, "Neg"):
            options.setdefault("exclude_op", "Neg")
        return bundle, partitioner.build(proto, bundle, **options)

    return build_bundle


@pytest.fixture
def files(build, tmp_path):
    """The arguments of `verify` and `bench`, for a bundle of three engines."""
    onnx.save(proto := model(THREE_ENGINES, w=f32(2)), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=noise(2, 4))
    return [build(proto)[0], "--model", tmp_path / "m.onnx", "--input", tmp_path / "x.npz"]


@pytest.fixture
def gpu():
    with simulated() as device:
        yield device
        gc.collect()  # device arrays must be freed on the GPU that made them


@pytest.fixture
def caller(gpu):
    with contextlib.closing(Caller()) as instance:
        yield instance


@pytest.fixture
def cli(capsys):
    def command(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return command


@pytest.fixture
def forget_rules(monkeypatch):
    """Lets every form of these operators, or of all, reach TensorRT unchanged."""

    def forget(*ops):
        for key, spec in without_rules(ops or ATTRIBUTES).items():
            monkeypatch.setitem(SPECS, key, spec)

    return forget


@pytest.fixture
def sabotage(monkeypatch):
    """Runs a statement in the worker before each real build of a model that holds the operator."""

    def arrange(op, statement):
        code = f"""
import os, time
from partitioner.engines import builder, request
real = builder.Builder.answer
def call(self, asked, folder, target):
    if asked.build and {bytes([0x22, len(op), *op.encode()])!r} in asked.model:
        {statement}
    return real(self, asked, folder, target)
builder.Builder.answer = call
"""
        monkeypatch.setattr(processes, "START", f"exec({code!r}); {processes.START}")

    return arrange


@pytest.fixture(scope="module")
def chain_bundle(tmp_path_factory):
    bundle = tmp_path_factory.mktemp("chain") / "bundle"
    partitioner.build(
        CHAIN, bundle, strategy="fewest", exclude_op="Neg", tf32=False, dims={"N": "0:4:64"}
    )
    return bundle


@pytest.fixture
def chain(chain_bundle, gpu):
    gpu.blueprints = gpu.tensorrt.learn(chain_bundle)
    return chain_bundle


@pytest.fixture(scope="module")
def original_bundle(tmp_path_factory):
    partitioner.build(OLD, bundle := tmp_path_factory.mktemp("original") / "b", **OPTIONS)
    return bundle


@pytest.fixture
def bundle(original_bundle, tmp_path):
    """A bundle of OLD that a test may damage or replace, with NEW beside it as new.onnx."""
    onnx.save(NEW, tmp_path / "new.onnx")
    return Path(shutil.copytree(original_bundle, tmp_path / "b"))
