"""Progress goes to the `partitioner` logger; warnings go through `warnings`."""

import logging
import warnings

from partitioner.errors import PartitionerWarning

log = logging.getLogger("partitioner")


def warn(words: str) -> None:
    warnings.warn(words, PartitionerWarning, stacklevel=2)
