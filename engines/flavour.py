"""Finds TensorRT-RTX or classic TensorRT, and holds the little that differs between them."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import platform
import sys
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec

from partitioner.errors import DeviceError, OptionError

MODULES = {"rtx": "tensorrt_rtx", "classic": "tensorrt"}
TITLES = {"rtx": "TensorRT-RTX", "classic": "TensorRT"}
INSTALL = {"rtx": "pip install tensorrt-rtx", "classic": "pip install tensorrt"}
PORTABLE = "portable"  # TensorRT-RTX's default: every GPU that it supports, from Ampere on


class Toolchain(msgspec.Struct, frozen=True):
    """What an engine was built by and for."""

    flavour: str
    version: str
    target: str  # PORTABLE, or a compute capability such as "sm_90"
    platform: str

    def __str__(self) -> str:
        return f"{TITLES.get(self.flavour, self.flavour)} {self.version}"


def this_platform() -> str:
    return f"{sys.platform}-{platform.machine().lower()}"


def installed(flavour: str) -> bool:
    return importlib.util.find_spec(MODULES[flavour]) is not None


def load(flavour: str) -> Any:
    try:
        return importlib.import_module(MODULES[flavour])
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"{TITLES[flavour]} cannot be imported ({error}); run `{INSTALL[flavour]}`"
        ) from error


def load_plugins(trt: Any, libraries: Sequence[str]) -> None:
    """Each library registers its plugins as it loads."""
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(logger(trt), "")
    for library in libraries:
        try:
            ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise OptionError(
                f"cannot load the plugin library {library}: {error}; name one built for this "
                "TensorRT"
            ) from error


@cache
def logger(trt: Any) -> Any:
    """TensorRT keeps its first logger for good, so there is one, with a list per thread."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self._local = threading.local()

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                vars(self._local).setdefault("errors", []).append(message)

        def take(self) -> list[str]:
            """The errors logged on this thread since the last call."""
            return list(vars(self._local).pop("errors", []))

    return Logger()
