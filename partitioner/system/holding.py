"""Keeps files readable after they have been deleted or renamed over."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Collection
from pathlib import Path

_MOST_HELD = 32  # for one holder, since a process may have few descriptors


def hold_open(files: Collection[Path], holder: object) -> dict[Path, int]:
    """Return descriptors that stay open as long as `holder` lives; none if the files are many."""
    descriptors: dict[Path, int] = {}
    if len(files) <= _MOST_HELD and sys.platform != "win32":
        with contextlib.suppress(OSError):  # whoever needs the file will say what is wrong
            for file in files:
                descriptors[file] = os.open(file, os.O_RDONLY)
                weakref.finalize(holder, os.close, descriptors[file])
    return descriptors


def held_path(file: Path, descriptors: dict[Path, int]) -> Path:
    """Return the path that leads to the file as it was when it was opened, if it is held."""
    return Path(f"/dev/fd/{descriptors[file]}") if file in descriptors else file
