"""Notices when a model's files change during a build, also if they are put back afterwards."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from partitioner.errors import ModelError
from partitioner.system.digests import Digests
from partitioner.system.paths import PathLike, as_path, real_path

_Source = TypeVar("_Source")


class WatchedModel(os.PathLike[str]):
    """A model's path. Every read of it must find the file that the first one found, unchanged."""

    def __init__(self, path: PathLike) -> None:
        self._path = as_path(path)
        self._stamp: tuple[int, ...] | None = None
        self._weights: dict[Path, tuple[int, ...]] = {}  # the stamp of each external file
        self.digests: Digests | None = None  # of its files, once they have been hashed

    def __fspath__(self) -> str:
        return str(self._path)

    @property
    def files(self) -> list[Path]:
        """The model, and the external weights that have been seen so far."""
        return [real_path(self._path), *self._weights]

    def confirm_read(self, file: io.BufferedReader) -> None:
        """Raise ModelError if the open file differs, as when a link on its path was switched."""
        if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            self._stamp = self._stamp or stamp(status)
            if self._stamp != stamp(status):
                raise _changed_error(self._path)

    def note_weights(self, path: Path) -> None:
        """Start watching a file of external weights."""
        if path not in self._weights:
            self._weights[path] = stamp(path.stat())

    def confirm_weights(self) -> None:
        """Raise ModelError if the weights have changed. A build reads them lazily, so ask last."""
        for path, first in list(self._weights.items()):
            if not path.exists() or stamp(path.stat()) != first:
                raise _changed_error(path)


def watched(model: _Source) -> _Source | WatchedModel:
    """Wrap a model's path, so that a change to its files is noticed."""
    if isinstance(model, str | os.PathLike) and not isinstance(model, WatchedModel):
        return WatchedModel(model)
    return model


@contextlib.contextmanager
def reopened(model: WatchedModel) -> Iterator[io.BufferedReader]:
    """Open a model that has been read before. If it is gone by now, that is a change too."""
    if not as_path(model).exists():
        raise _changed_error(as_path(model))
    with opened(model) as file:
        yield file


@contextlib.contextmanager
def opened(model: PathLike) -> Iterator[io.BufferedReader]:
    """Open the model for reading. Raise ModelError if it is watched, and has changed."""
    with as_path(model).open("rb") as file:
        if isinstance(model, WatchedModel):
            model.confirm_read(file)
        yield file
        if isinstance(model, WatchedModel):
            model.confirm_read(file)


def stamp(status: os.stat_result) -> tuple[int, ...]:
    """Return a file's fingerprint. A write or a rename sets the ctime, which cannot be set back."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _changed_error(path: Path) -> ModelError:
    return ModelError(f"{path} changed during the build; build again once it is written")
