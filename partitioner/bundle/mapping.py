"""Keeps a file readable after it has been deleted or replaced, at no cost until it is read."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def mapped(path: Path) -> NDArray[np.uint8]:
    """Map a file read-only. Unlike `mmap`, this holds no descriptor: a bundle has many files."""
    with path.open("rb") as file:
        if not (size := os.fstat(file.fileno()).st_size):
            return np.empty(0, np.uint8)
        if sys.platform == "win32":
            return np.memmap(file, mode="r")
        libc, length, start = _libc(), ctypes.c_size_t(size), ctypes.c_long(0)
        address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), start)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return np.frombuffer(memoryview(memory), np.uint8)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    return libc
