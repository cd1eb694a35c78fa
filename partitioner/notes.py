"""What we tell the user beside a result: notes, warnings and progress."""

from __future__ import annotations

import logging
import warnings
from enum import IntEnum, auto
from typing import NamedTuple

from partitioner.errors import PartitionerWarning

log = logging.getLogger("partitioner")


class Topic(IntEnum):
    """In the order in which a plan lists its notes."""

    OPSET = auto()
    FOLDING = auto()
    RANGES = auto()
    PRECISION = auto()
    PLACEMENT = auto()


class Note(NamedTuple):
    """Something that a stage had to assume or change. Each stage returns its own."""

    topic: Topic
    text: str


class Warner:
    """Warns once per subject, or every time if the caller has made the warning an error."""

    def __init__(self, *, silent: bool = False) -> None:
        self._silent = silent
        self._said: dict[str, object] = {}

    @property
    def subjects(self) -> list[str]:
        return list(self._said)

    def progress(self, words: str) -> None:
        log.log(logging.DEBUG if self._silent else logging.INFO, "%s", words)

    def warn(self, subject: str, words: str = "") -> None:
        """Without `words`, the subject is the whole message."""
        turn = object()  # of several threads, one sets it
        if not self._silent and self._said.setdefault(subject, turn) is turn:
            try:
                warnings.warn(words or subject, PartitionerWarning, stacklevel=2)
            except PartitionerWarning:
                del self._said[subject]
                raise
