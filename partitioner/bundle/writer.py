"""Writes a folder beside its destination and swaps it in, so that it never half-exists."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import re
import secrets
import shutil
import socket
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import psutil

from partitioner.bundle.format import Plan, all_blocks
from partitioner.bundle.modes import OTHERS, PRIVATE_FOLDER, copy_tree_access
from partitioner.bundle.reader import CHECKSUMS, DEFAULTS, ENGINES, MODELS, ORIGINAL, PLAN
from partitioner.bundle.sizes import record_file_sizes
from partitioner.errors import EXHAUSTED, BundleError, system_error
from partitioner.system.digests import sha256
from partitioner.system.paths import PathLike, real_path
from partitioner.system.protos import WEIGHTS, external_locations, parse_model

_OURS = re.compile(
    rf"{PLAN}|{CHECKSUMS}|{ORIGINAL}|{DEFAULTS}|{MODELS}(/b\d+(\.guarded)?\.onnx|/{WEIGHTS}(/[0-9a-f]{{64}})?)?"
    rf"|{ENGINES}(/[0-9a-f]+\.engine)?"
)
_IN_OUR_PLAN = re.compile(rb'"producer":\s*"partitioner ')
_IN_OUR_CHECKSUMS = re.compile(rf"[0-9a-f]{{64}}  {MODELS}/b\d+\.onnx\n".encode())
_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def is_bundle_file(name: str) -> bool:
    """Whether a bundle can hold a file or folder at this relative path."""
    return _OURS.fullmatch(name) is not None


def not_a_bundle(folder: Path) -> str | None:
    """Return why this folder is not a bundle, and so must not be replaced; or None."""
    for path in folder.rglob("*"):
        if not is_bundle_file(name := path.relative_to(folder).as_posix()):
            return f"it holds {name}, which is no part of a bundle"
    # Either file is proof enough, since the other may be damaged.
    for name, mark in ((PLAN, _IN_OUR_PLAN), (CHECKSUMS, _IN_OUR_CHECKSUMS)):
        if (folder / name).is_file() and mark.search((folder / name).read_bytes()):
            return None
    return "it is not a bundle"


@contextlib.contextmanager
def staged(destination: PathLike, objection: Callable[[Path], str | None]) -> Iterator[Path]:
    """Yield an empty folder that replaces `destination` on success, and takes its modes.

    Until then, only its owner can enter it. `objection` returns why a destination that is not empty
    must not be replaced; it is asked both before and after the body.
    """
    target = real_path(destination)
    name = f".{target.name}.{_HOST}-{os.getpid()}-{secrets.token_hex(4)}.partial"
    staging = target.with_name(name) if target.name else target
    in_body = False
    try:
        _check_replaceable(target, objection)
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target)
        staging.mkdir()
        try:
            usual_mode = staging.stat().st_mode
            staging.chmod(usual_mode & ~OTHERS)
            in_body = True
            yield staging
            in_body = False
            _check_replaceable(target, objection)
            if target.exists():
                copy_tree_access(target, staging)
            else:
                staging.chmod(usual_mode)
            swap(staging, target)
        finally:
            _remove(staging)
    except OSError as error:
        if in_body and not is_write_failure(error, staging):
            raise system_error(error) from error
        remedy = "free some space" if error.errno in _NO_ROOM else "check the path"
        raise BundleError(
            f"cannot write {target}: {error.strerror or error}; {remedy} and try again (whatever "
            "was there is unchanged)"
        ) from error


def is_write_failure(error: OSError, folder: Path) -> bool:
    """Whether writing under the folder failed. A full disk is reported without a file's name."""
    if error.filename is None or isinstance(error.filename, int):
        return error.errno in _NO_ROOM
    return error.errno not in EXHAUSTED and Path(os.fsdecode(error.filename)).is_relative_to(folder)


def seal(folder: Path, plan: Plan, known: Mapping[str, str] | None = None) -> None:
    """Write the plan and the checksums, and delete every file that the plan does not use.

    The plan gets the files' sizes. `known` gives the checksums of those that need not be read.
    """
    weights = {model: weights_of(folder / model) for model in plan.models}
    record_file_sizes(plan, folder, weights)
    (folder / PLAN).write_bytes(plan.to_json().encode() + b"\n")
    engines = {block.engine for block in all_blocks(plan.blocks) if block.engine}
    known = known or {}
    sums = {name: known.get(name) or sha256(folder / name) for name in {PLAN, *weights, *engines}}
    # A weight is named for its checksum.
    stored = {name for files in weights.values() for name in files} - plan.borrowed.keys()
    sums |= {name: Path(name).name for name in stored}
    for path in list(folder.rglob("*")):
        if path.is_file() and path.relative_to(folder).as_posix() not in sums:
            path.unlink()
    listing = "".join(f"{sums[name]}  {name}\n" for name in sorted(sums))
    (folder / CHECKSUMS).write_bytes(listing.encode())


def weights_of(model: Path) -> list[str]:
    return [f"{MODELS}/{path}" for path in external_locations(parse_model(model.read_bytes()))]


def _check_replaceable(target: Path, objection: Callable[[Path], str | None]) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        problem = "it is a file"
    elif os.path.ismount(target):
        problem = "it is a mount point"
    else:
        problem = (any(target.iterdir()) and objection(target)) or ""
    if problem:
        raise BundleError(
            f"will not replace {target}: {problem}; move that away, or name a new folder"
        )


def _remove_abandoned(target: Path) -> None:
    """Delete what builds that were killed on this host left behind."""
    pattern = re.compile(rf"\.{re.escape(target.name)}\.{_HOST}-(\d+)-[0-9a-f]{{8}}\.partial")
    for path in target.parent.iterdir():
        if (match := pattern.fullmatch(path.name)) and not psutil.pid_exists(int(match[1])):
            _remove(path)


def _remove(folder: Path) -> None:
    """Delete a folder, even one that has been made read-only."""
    for inner, _, _ in os.walk(folder):
        with contextlib.suppress(OSError):
            os.chmod(inner, PRIVATE_FOLDER)
    shutil.rmtree(folder, ignore_errors=True)


def swap(staging: Path, target: Path) -> None:
    """Put the folder `staging` in the place of `target`, which may be left at `staging`."""
    try:
        staging.rename(target)
        return
    except OSError:
        if not target.exists():
            raise
    for path in staging.rglob("*"):  # the old contents must outlast a power cut until these do
        if path.is_file():
            with path.open("r+b" if os.access(path, os.W_OK) else "rb") as file:
                os.fsync(file.fileno())
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    old, new = bytes(target), bytes(staging)
    if exchange and exchange(_AT_FDCWD, new, _AT_FDCWD, old, _RENAME_EXCHANGE) == 0:
        return
    # Some file systems cannot exchange. A kill between these renames leaves the old one aside.
    aside = staging.with_suffix(".previous")
    target.rename(aside)
    try:
        staging.rename(target)
    except OSError:
        aside.rename(target)
        raise
    _remove(aside)
