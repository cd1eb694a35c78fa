"""The two checksums that we keep of a large file.

SHA-256 names it. XXH128 is several times as fast, and so recognises it when a session opens.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import xxhash

_CHUNK = 256 << 10  # it stays in the processor's cache between the read and the hashes

Chunks = Iterable[bytes | memoryview]


class Digests(NamedTuple):
    sha256: str
    xxh128: str


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(_CHUNK):
        yield chunk


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def xxh128(contents: Chunks, *attachments: Chunks) -> str:
    """Hash the contents, and then each attachment's digest."""
    digest = xxhash.xxh128()
    for chunk in contents:
        digest.update(chunk)
    for attachment in attachments:
        digest.update(bytes.fromhex(xxh128(attachment)))
    return digest.hexdigest()


def digests_of(contents: Chunks, *attachments: Chunks) -> Digests:
    """As `xxh128`, with both checksums. They come from one read, so they are of the same bytes."""
    strong, quick = hashlib.sha256(), xxhash.xxh128()
    for chunk in contents:
        strong.update(chunk)
        quick.update(chunk)
    for attached in map(digests_of, attachments):
        strong.update(bytes.fromhex(attached.sha256))
        quick.update(bytes.fromhex(attached.xxh128))
    return Digests(strong.hexdigest(), quick.hexdigest())
