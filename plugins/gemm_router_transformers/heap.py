"""Gives the memory of a converted layer's temporaries back to the system."""

import ctypes
import functools
import sys
from typing import Any


@functools.cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release() -> None:
    """glibc keeps freed memory that lies between live objects, which came to a fifth of a model."""
    if trim := _malloc_trim():
        trim(0)
