"""Gives the memory that libraries have freed back to the system."""

import ctypes
import sys


def return_freed_memory() -> None:
    """Trim the heap. Else glibc keeps what one library has freed, on top of what the next takes."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
