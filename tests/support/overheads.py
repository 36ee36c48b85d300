"""Cuts what the memory managers cost a long run of small tests."""

import ctypes
import gc
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def pytest_configure():
    """glibc would give freed tensors back to the system, and fault each page in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 256 << 20)
        mallopt(M_MMAP_THRESHOLD, 32 << 20)


def pytest_collection_finish():
    """The libraries and the tests last to the end, so no collection need go through them."""
    gc.freeze()


def pytest_sessionfinish():
    """Nor need the five that pytest makes before it exits."""
    gc.collect()
    gc.freeze()
