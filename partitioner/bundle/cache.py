"""A store of checksummed entries that several processes may share.

An entry is one file: a checksum, a small record, and a payload. It appears by an atomic rename, and
one that does not match its checksum counts as absent. The cache never fails the work that uses it.

A file that bundles hold too is stored bare, so that it can be a hard link, and its checksum is kept
elsewhere. Whoever edits one of its names edits all, so it is checked each time that it is taken.
Whole bundles are entries too: each is a folder, with its own checksums (see `store.py`).

Entries hold users' weights, so only their owner may read them. A hard link has its bundle's mode,
so there are links only in a folder that nobody else can enter.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import secrets
import shutil
import stat
import struct
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import platformdirs

from partitioner.bundle.modes import OTHERS, PRIVATE_FILE, PRIVATE_FOLDER
from partitioner.errors import OptionError
from partitioner.system.digests import sha256
from partitioner.system.notes import Warner
from partitioner.system.paths import PathLike, as_path

FOLDER_VARIABLE, LIMIT_VARIABLE = "PARTITIONER_CACHE_DIR", "PARTITIONER_CACHE_MB"

_DEFAULT_MB = 10_240
_NAME = re.compile(r"(?P<kind>[a-z]+)-[0-9a-f]{64}(?P<partial>\.[0-9a-f]{8}\.partial)?")
_ABANDONED_SECONDS = 3600
_CHUNK = 4 << 20


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    size: int
    used: float
    partial: bool


class Cache:
    def __init__(
        self, folder: PathLike | None = None, warn: Callable[[str], None] | None = None
    ) -> None:
        """`warn` is told, once, if the cache cannot be written."""
        folder = folder or os.environ.get(FOLDER_VARIABLE)
        self.folder = as_path(folder or platformdirs.user_cache_dir("partitioner")).absolute()
        megabytes = os.environ.get(LIMIT_VARIABLE, str(_DEFAULT_MB))
        if not megabytes.isdecimal():
            raise OptionError(f"{LIMIT_VARIABLE} is {megabytes!r}; set it to a whole number of MiB")
        self.limit = int(megabytes) << 20
        self._warn = warn or Warner().warn
        self._warned = self._is_protected = False

    def create(self) -> None:
        """Make the folder, if there is none. Call it before writing there."""
        self.folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        self.make_private()

    def is_writable(self) -> bool:
        try:
            self.create()
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError:
            return False
        return True

    def make_private(self) -> None:
        """Take away other users' access to a cache that exists, as far as we have the right to.

        A folder that holds other things, or is everyone's as /tmp is, keeps its mode.
        """
        if self._is_protected:
            return
        with contextlib.suppress(OSError):
            if (mode := self.folder.stat().st_mode) & OTHERS:
                paths = list(self.folder.iterdir())
                entries = [path for path in paths if _NAME.fullmatch(path.name)]
                if len(entries) == len(paths) and not mode & stat.S_ISVTX:
                    with contextlib.suppress(OSError):
                        self.folder.chmod(mode & ~OTHERS)
                for path in entries:
                    with contextlib.suppress(OSError):
                        self._protect_entry(path)
            self._is_protected = True

    def _protect_entry(self, path: Path) -> None:
        status = path.lstat()
        if not status.st_mode & OTHERS or stat.S_ISLNK(status.st_mode):
            return
        if stat.S_ISDIR(status.st_mode) or status.st_nlink == 1:
            path.chmod(status.st_mode & ~OTHERS)
        elif not self._may_link():
            path.unlink()  # a new mode would be its bundles' too

    def _may_link(self) -> bool:
        """Whether entries may be hard links, which needs a folder that others cannot enter."""
        return not self.folder.stat().st_mode & OTHERS

    def get(self, kind: str, key: str, payload: IO[bytes] | None = None) -> bytes | None:
        """Return an entry's record, or None. `payload` gets its payload, valid only if found."""
        self.make_private()
        path = self.folder / f"{kind}-{key}"
        try:
            file = path.open("rb")
        except OSError:
            return None
        with file:
            stored, header = file.read(32), file.read(4)
            if len(header) < 4:
                return None
            record = file.read(min(struct.unpack("<I", header)[0], os.fstat(file.fileno()).st_size))
            digest = hashlib.sha256(key.encode() + header + record)
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
                if payload is not None:
                    payload.write(chunk)
        if digest.digest() != stored:
            return None
        with contextlib.suppress(OSError):
            path.touch()
        return record

    def put(self, kind: str, key: str, record: bytes, payload: IO[bytes] | None = None) -> None:
        head = struct.pack("<I", len(record)) + record
        digest = hashlib.sha256(key.encode() + head)

        def write(partial: Path) -> None:
            partial.touch(PRIVATE_FILE)
            with partial.open("wb") as file:
                file.write(bytes(32) + head)
                while payload is not None and (chunk := payload.read(_CHUNK)):
                    digest.update(chunk)
                    file.write(chunk)
                file.seek(0)
                file.write(digest.digest())

        self._add(kind, key, write)

    def get_file(self, kind: str, key: str, target: Path, checksum: str, *, link: bool) -> bool:
        """Copy or link an entry to `target`. Return False if it is absent or damaged."""
        return self.copy_out(self.folder / f"{kind}-{key}", target, checksum, link=link)

    def copy_out(self, path: Path, target: Path, checksum: str, *, link: bool) -> bool:
        """Copy or link a file of the cache to `target`. Return whether it has that checksum."""
        self.make_private()
        target.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            linkable = link and self._may_link() and _has_default_access(path, target)
            if not (linkable and _try_link(path, target)):
                shutil.copyfile(path, target)
            if sha256(target) == checksum:
                with contextlib.suppress(OSError):
                    os.utime(path)
                return True
        target.unlink(missing_ok=True)
        return False

    def put_file(self, kind: str, key: str, source: Path, *, link: bool) -> None:
        """Keep a file as it is. The caller keeps its checksum, and never writes to it again."""
        if source.stat().st_size <= self.limit:
            self._add(kind, key, lambda partial: self.copy_in(source, partial, link=link))

    def copy_in(self, source: Path, path: Path, *, link: bool) -> None:
        """Copy or link a file to `path` in the cache, where only its owner can read it."""
        if not (link and self._may_link() and _try_link(source, path)):
            path.touch(PRIVATE_FILE)
            shutil.copyfile(source, path)

    def _add(self, kind: str, key: str, write: Callable[[Path], None]) -> None:
        partial = self.folder / f"{kind}-{key}.{secrets.token_hex(4)}.partial"
        try:
            self.create()
            write(partial)
            partial.replace(self.folder / f"{kind}-{key}")
        except OSError as error:
            if not self._warned:
                self._warned = True
                message = (
                    f"cannot write to the cache {self.folder}: {error.strerror}; set --cache-dir "
                    f"or {FOLDER_VARIABLE}"
                )
                self._warn(message)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def entries(self) -> list[Entry]:
        """List the entries, the most recently used first. Foreign files are never listed."""
        entries = []
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                if match := _NAME.fullmatch(path.name):
                    with contextlib.suppress(OSError):  # another process may be trimming
                        size, used = _size_and_last_use(path)
                        is_partial = bool(match["partial"])
                        entries.append(Entry(path, match["kind"], size, used, is_partial))
        return sorted(entries, key=lambda entry: -entry.used)

    def trim(self, limit: int | None = None) -> int:
        """Delete all but the most recently used entries that fit. Return the bytes freed."""
        room, freed = self.limit if limit is None else limit, 0
        for entry in self.entries():
            if entry.partial and time.time() - entry.used < _ABANDONED_SECONDS:
                continue
            if not entry.partial and entry.size <= room and limit != 0:
                room -= entry.size
                continue
            with contextlib.suppress(OSError):
                (shutil.rmtree if entry.path.is_dir() else os.unlink)(entry.path)
                freed += entry.size
        return freed


def _size_and_last_use(entry: Path) -> tuple[int, float]:
    """Return the size of a file or folder, and the time when it was last used."""
    statuses = [path.stat() for path in (entry, *entry.rglob("*"))]
    size = sum(status.st_size for status in statuses if stat.S_ISREG(status.st_mode))
    return size, max(status.st_mtime for status in statuses)


def _has_default_access(entry: Path, target: Path) -> bool:
    """Whether the entry has the owner and mode that a new `target` would get. Links share them."""
    target.touch()
    new, old = target.stat(), entry.stat()
    target.unlink()
    return (new.st_mode, new.st_uid, new.st_gid) == (old.st_mode, old.st_uid, old.st_gid)


def _try_link(source: Path, target: Path) -> bool:
    """Try to make a hard link, which needs a single file system that supports them."""
    try:
        target.hardlink_to(source)
    except OSError:
        return False
    return True
