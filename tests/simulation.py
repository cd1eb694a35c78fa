"""Puts the product on the simulated GPU."""

import contextlib
import ctypes
import functools
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from partitioner.kernels import compiler, on_bindings
from tests.simulated_gpu import Fault, Gpu, fake_driver, fake_pycuda
from tests.simulated_tensorrt import Library


class HostKernels:
    """The product's CUDA source, compiled for the host."""

    @functools.cached_property
    def _library(self):
        names = re.findall(r"__global__ void (\w+)", compiler.source())
        text = Path(__file__).with_name("host_kernels.cpp").read_text() + compiler.source()
        text += "".join(f"EXPORT({name})\n" for name in names)
        with tempfile.TemporaryDirectory() as folder:
            flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-x", "c++", "-"]
            subprocess.run(
                ["g++", *flags, "-o", f"{folder}/kernels.so"], input=text.encode(), check=True
            )
            library = ctypes.CDLL(f"{folder}/kernels.so")
        return {name: getattr(library, f"run_{name}") for name in names}

    @functools.cached_property
    def parameters(self):
        sizes = (ctypes.c_int * 64)()
        return {
            name: list(sizes[: call(0, 0, None, sizes)]) for name, call in self._library.items()
        }

    def run(self, name, blocks, threads, values):
        buffers = [ctypes.create_string_buffer(value, 16) for value in values]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, buffers))
        if not self._library[name](blocks, threads, pointers, None):
            raise Fault(f"the threads of {name} diverge at a barrier")


_KERNELS = HostKernels()


@contextlib.contextmanager
def simulated(*bundles):
    """Yields the GPU. Its `tensorrt` must `learn` each bundle before a session opens it."""
    gpu = Gpu()
    gpu.kernels, gpu.tensorrt = _KERNELS, Library(gpu)
    for bundle in bundles:
        gpu.tensorrt.learn(bundle)
    modules = {
        "tensorrt_rtx": gpu.tensorrt.module(),
        "pycuda": SimpleNamespace(driver=fake_pycuda(gpu)),
    }
    saved = {
        name: sys.modules.pop(name, None) for name in (*modules, "partitioner.kernels.on_pycuda")
    }
    sys.modules.update(modules)
    on_bindings.open_device.cache_clear()
    try:
        with mock.patch.object(on_bindings, "driver", fake_driver(gpu)):
            yield gpu
    finally:
        on_bindings.open_device.cache_clear()
        for name, module in saved.items():
            sys.modules.pop(name, None)
            if module is not None:
                sys.modules[name] = module
