"""Makes the product see other packages, or another GPU, than this machine has."""

from partitioner.engines import flavour, packages, processes
from partitioner.kernels.device import GpuInfo


def gpu_of(capability, driver=13000):
    return GpuInfo(0, "GPU", capability, 8 << 30, driver, 64)


def install(monkeypatch, rtx=13, classic=None, classic_release="10.16"):
    """Each flavour is built for this CUDA, or is absent."""
    builds = {"rtx": rtx, "classic": classic}
    versions = {"cuda-bindings": f"{rtx or classic}.9"}
    for name, cuda, version in (
        ("tensorrt-rtx", rtx, "1.7"),
        ("tensorrt", classic, classic_release),
    ):
        if cuda:
            versions |= {f"{name}-cu{cuda}{part}": version for part in ("", "-libs", "-bindings")}
    monkeypatch.setattr(packages, "version", versions.get)
    monkeypatch.setattr(flavour, "_import_errors", {})
    monkeypatch.setattr(flavour, "installed", lambda name: bool(builds[name]))


def in_workers(monkeypatch, code):
    monkeypatch.setattr(processes, "START", f"exec({code!r}); {processes.START}")


def show_workers(monkeypatch, gpu):
    """They see this GPU, and only TensorRT-RTX for CUDA 13. Their TensorRT is still the real one."""
    code = f"""
from partitioner.engines import flavour, packages, worker
from partitioner.kernels.device import GpuInfo
worker.gpu_info = lambda index: {gpu!r}
flavour.installed = lambda name: name == "rtx"
packages.version = {{"tensorrt-rtx-cu13-libs": "1.7"}}.get
"""
    in_workers(monkeypatch, code)


def classic_workers(monkeypatch, gpu, code=""):
    """They take classic TensorRT for this GPU. TensorRT-RTX parses and builds under its name."""
    in_workers(
        monkeypatch,
        f"""
import sys, tensorrt_rtx
from partitioner.engines import builder, worker
from partitioner.kernels.device import GpuInfo
worker.gpu_info = lambda index: {gpu!r}
sys.modules["tensorrt"], tensorrt_rtx.__version__ = tensorrt_rtx, "10.16.0"
{code}""",
    )
