"""`--lean`: drops from a bundle the weights that its source model's files hold byte for byte."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from partitioner.bundle.format import BorrowedWeight, Plan
from partitioner.bundle.reader import PLAN, read_checksums
from partitioner.bundle.writer import seal, weights_of
from partitioner.errors import OptionError
from partitioner.model.watch import opened
from partitioner.system.paths import PathLike, as_path, real_path
from partitioner.system.protos import external_locations, tensors_in
from partitioner.system.wire import ByteRange, mapped_bytes, weight_ranges

if TYPE_CHECKING:
    from partitioner.model.load import Source

_CHUNK = 1 << 20
_MOST_PADDING = 1 << 20  # bytes; a tied table gets up to seven rows of zeros


def require_file(model: Source) -> PathLike:
    """Return the model's path, or raise OptionError if no bundle could refer to it."""
    if not isinstance(model, str | os.PathLike) or _is_stream(as_path(model)):
        raise OptionError("--lean refers to the model's file, and there is none; save it first")
    return model


def _is_stream(path: Path) -> bool:
    folder = real_path(path.absolute().parent)  # as for /dev/stdin or /dev/fd/3
    return path.is_fifo() or folder == Path("/dev") or folder.is_relative_to("/proc")


def relative_to(bundle: PathLike) -> Callable[[Path], str]:
    """Return a function that gives the way to a file from the place where the bundle will lie."""
    return lambda file: os.path.relpath(file, real_path(bundle))


def make_lean(folder: Path, plan: Plan, model: PathLike, address: Callable[[Path], str]) -> None:
    """Seal a bundle again, without those weights. `address` gives the plan's path for a file."""
    names = {name for path in plan.models for name in weights_of(folder / path)}
    by_digest = {Path(name).name: name for name in names}
    sizes = {(folder / name).stat().st_size for name in names}
    borrowed = {}
    for source, path, place in _weights_in(model):
        most = min(place.length, _MOST_PADDING)
        paddings = [size - place.length for size in sizes if 0 <= size - place.length <= most]
        for padding, digest in _padded_digests(source, place, paddings):
            if name := by_digest.get(digest):
                borrowed[name] = BorrowedWeight(_as_text(address(path)), *place, padding)
    plan.borrowed = dict(sorted(borrowed.items()))
    seal(folder, plan, {n: digest for n, digest in read_checksums(folder).items() if n != PLAN})


def _weights_in(model: PathLike) -> Iterator[tuple[PathLike, Path, ByteRange]]:
    """Yield each weight's file, that file's lasting path, and its bytes there.

    A link keeps its name, so that the model and the bundle can be copied out of a hub's cache.
    """
    from partitioner.model.identity import parse_graph  # a build from the cache does without these
    from partitioner.model.load import load_structure

    path = real_path(as_path(model).absolute().parent) / as_path(model).name
    with opened(model) as file:
        places = weight_ranges(mapped_bytes(file))
    yield from ((model, path, place) for place in places)
    files = (path.parent / location for location in external_locations(parse_graph(model)))
    names = {real_path(file): file for file in files}
    for tensor in tensors_in(load_structure(model)):
        if entries := {entry.key: entry.value for entry in tensor.external_data}:
            real = Path(entries["location"])
            yield (
                real,
                names.get(real, real),
                ByteRange(int(entries["offset"]), int(entries["length"])),
            )


def _padded_digests(
    source: PathLike, place: ByteRange, paddings: list[int]
) -> Iterator[tuple[int, str]]:
    """Yield each padding, with the SHA-256 of the bytes at `place` followed by so many zeros."""
    if not paddings:
        return
    digest = hashlib.sha256()
    with opened(source) as file:
        file.seek(place.offset)
        for start in range(0, place.length, _CHUNK):
            digest.update(file.read(min(_CHUNK, place.length - start)))
    for padding in paddings:
        (padded := digest.copy()).update(bytes(padding))
        yield padding, padded.hexdigest()


def _as_text(path: str) -> str:
    try:
        path.encode()
    except UnicodeEncodeError:
        message = f"--lean writes the path {path!r} into the plan, and it is not text; rename it"
        raise OptionError(message) from None
    return path
