"""Whole bundles in the cache, for `build` and for `partitioner.ort`.

Each is a folder named for its key, and is written under a file lock. The key of a drop-in session
includes its machine, so such a session never takes a bundle that has not passed its comparison.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import os
import pickle
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import filelock

import partitioner
from partitioner import engines, kernels
from partitioner.bundle.cache import FOLDER_VARIABLE, Cache
from partitioner.bundle.modes import PRIVATE_FILE, PRIVATE_FOLDER
from partitioner.bundle.reader import CHECKSUMS
from partitioner.bundle.writer import swap
from partitioner.engines import onnx_runtime
from partitioner.errors import BundleError
from partitioner.options import DECLARED, Options
from partitioner.system.digests import sha256, xxh128
from partitioner.system.paths import as_path, listed

_POLL_INTERVAL = 0.1  # seconds


def bundle_key(model_digest: str, options: Options, *circumstances: object) -> str:
    """Return a bundle's key: a digest of the model, the options, our code and `circumstances`.

    Ranges that a drop-in session learns are left out, so a wider bundle replaces the one before.
    """
    parts = model_digest, code_digest(), circumstances, list(_describe_options(options))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def code_digest() -> bytes:
    """Identify our source and the libraries' versions, which decide plans and checks."""
    folders = [Path(package.__file__ or "").parent for package in (partitioner, engines, kernels)]
    files = [file for folder in folders for file in sorted(_python_files(folder))]
    libraries = "onnx", "onnx-ir", "onnx-shape-inference", "numpy", "scipy"
    versions = map(importlib.metadata.version, libraries)
    return " ".join([onnx_runtime.VERSION, *versions, xxh128(map(_contents, files))]).encode()


def _python_files(folder: Path) -> Iterator[str]:
    """Yield the paths as text, since every session waits for this, and `rglob` is slow."""
    for inner, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        yield from (f"{inner}/{name}" for name in names if name.endswith(".py"))


def _contents(file: str) -> bytes:
    with open(file, "rb", buffering=0) as stream:
        return stream.readall()


class BundleStore:
    """The place of one bundle in the cache. Under `no_cache` it is a temporary folder."""

    def __init__(self, key: str, options: Options) -> None:
        self._key = key
        self._use(Cache(self._temporary_folder() if options.no_cache else options.cache_dir))

    @property
    def folder(self) -> Path:
        return self._cache.folder

    def leave_if_read_only(self) -> bool:
        """Move to a temporary folder if the cache cannot be written, and return whether it has."""
        if self._cache.is_writable():
            return False
        self._use(Cache(self._temporary_folder()))
        return True

    def has_accepted(self, other: BundleStore) -> bool:
        """Whether another store's bundle has passed the comparison that this key stands for."""
        return self._cache.get("accepted", self._pair_key(other)) is not None

    def accept(self, other: BundleStore) -> None:
        if self._cache.is_writable():
            self._cache.put("accepted", self._pair_key(other), b"")

    def _pair_key(self, other: BundleStore) -> str:
        return hashlib.sha256(self._key.encode() + other.version()).hexdigest()

    def _use(self, cache: Cache) -> None:
        self._cache = cache
        cache.make_private()
        self.bundle = cache.folder / f"bundle-{self._key}"
        self._lock_file = cache.folder / f"lock-{self._key}"

    def _temporary_folder(self) -> str:
        """Make a folder that lasts as long as this store."""
        folder = tempfile.mkdtemp(prefix="partitioner-")
        weakref.finalize(self, _remove_folder, folder, os.getpid())
        return folder

    def version(self) -> bytes:
        """Return bytes that tell one stored bundle from the next, or b"" if there is none."""
        try:
            return (self.bundle / CHECKSUMS).read_bytes()
        except OSError:
            return b""

    def mark_used(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.bundle)

    @contextlib.contextmanager
    def locked(self, while_waiting: Callable[[], None] = lambda: None) -> Iterator[Path]:
        """Take the lock, and yield a scratch folder. `while_waiting` may raise to give up."""
        name = f"{self.bundle.name}.{secrets.token_hex(4)}.partial"
        scratch = self.bundle.with_name(name)
        lock = filelock.FileLock(self._lock_file, mode=PRIVATE_FILE)
        try:
            self._cache.create()
            while not _try_acquire(lock):
                while_waiting()
            for stale in self._cache.folder.glob(f"{self.bundle.name}.*.partial"):
                shutil.rmtree(stale, ignore_errors=True)
            scratch.mkdir(PRIVATE_FOLDER)
            yield scratch
        except OSError as error:
            raise BundleError(
                f"cannot build in the cache {self._cache.folder}: {error.strerror or error}; set "
                f"{FOLDER_VARIABLE} to a folder with room"
            ) from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.release()

    def keep(self, built: Path) -> None:
        """Move a built bundle into the store, in place of the earlier one, and trim the cache."""
        swap(built, self.bundle)
        self.mark_used()
        self._cache.trim()


def _remove_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a process that was forked from it
        shutil.rmtree(folder, ignore_errors=True)


def _try_acquire(lock: filelock.BaseFileLock) -> bool:
    try:
        lock.acquire(timeout=_POLL_INTERVAL)
    except filelock.Timeout:
        return False
    return True


def _describe_options(options: Options) -> Iterator[object]:
    """Yield the options that belong in a bundle's key, with digests in place of files."""
    for name, declared in DECLARED.items():
        value = getattr(options, name)
        if declared.in_key and declared.is_file and value:
            yield name, list(map(_digest, listed(name, value)))
        elif declared.in_key:
            yield name, value


def _digest(item: object) -> tuple[str, str]:
    """Return the name and digest of a file, or the digest of what is given in its place."""
    if isinstance(item, str | os.PathLike) and as_path(item).is_file():
        return as_path(item).name, sha256(as_path(item))
    return "", hashlib.sha256(pickle.dumps(item)).hexdigest()
