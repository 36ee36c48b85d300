"""Memory for packed weights, in huge pages, which a kernel reads up to a third faster.

Most layers of a small model are smaller than one such page, so weights share larger regions. Each
still has a storage of its own. A page goes back to the system with the last weight in it, and a new
weight takes the first gap that fits, so that a few survivors do not hold many pages.
"""

import contextlib
import math
import mmap
import os
import threading
import weakref
from collections.abc import Iterator

import torch

_HUGE_PAGE, _REGION, _CACHE_LINE = 2 << 20, 32 << 20, 64
_SMALLEST = 16 << 10  # bytes; anything less stays in cache, or is too little to matter


class _Region(mmap.mmap):
    """`pieces` maps where each live one starts to where it ends. The first page is at `start`."""

    start: int
    pieces: dict[int, int]

    def _gaps(self) -> Iterator[tuple[int, int]]:
        at = self.start
        for begin, end in sorted(self.pieces.copy().items()):  # a finalizer may run at any point
            yield at, begin
            at = end
        yield at, len(self)

    def take(self, size: int) -> memoryview | None:
        at = next((begin for begin, end in self._gaps() if end - begin >= size), None)
        if at is None:
            return None
        self.pieces[at] = at + size + -size % _CACHE_LINE
        piece = memoryview(self)[at : at + size]
        weakref.finalize(piece, self._release, at).atexit = False
        return piece

    def _release(self, at: int) -> None:
        """Only whole huge pages are given back, since giving back less would split one."""
        with _arena.lock:
            del self.pieces[at]
            begin, end = next(gap for gap in self._gaps() if gap[0] <= at < gap[1])
            begin += (self.start - begin) % _HUGE_PAGE
            end -= (end - self.start) % _HUGE_PAGE
            if begin < end:
                with contextlib.suppress(OSError):  # locked memory cannot be given back
                    self.madvise(mmap.MADV_DONTNEED, begin, end - begin)


def _new_region(size: int) -> _Region:
    """Only the pages that are written become resident."""
    try:
        region = _Region(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"no memory for a packed weight of {size:,} bytes") from error
    with contextlib.suppress(OSError):  # it is only advice, and some kernels refuse it
        region.madvise(mmap.MADV_HUGEPAGE)
    region.start = -torch.frombuffer(region, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    region.pieces = {}
    return region


class _Arena:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # a finalizer may take it again, in the thread that holds it
        self._regions: list[weakref.ref[_Region]] = []

    def take(self, size: int) -> memoryview | None:
        if size > _REGION // 2:
            return _new_region(size).take(size)
        with self.lock:
            regions = [region for alive in self._regions if (region := alive()) is not None]
            for region in regions:
                if (piece := region.take(size)) is not None:
                    return piece
            regions.append(_new_region(_REGION))
            self._regions = list(map(weakref.ref, regions))
            return regions[-1].take(size)


_arena = _Arena()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_arena.__init__)  # type: ignore[misc]


def empty(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """`like.new_empty(shape)`, in huge pages where the system has them."""
    size = math.prod(shape) * like.itemsize
    real = type(like) is torch.Tensor and like.is_cpu  # and not a tracer's
    if not (real and size >= _SMALLEST and hasattr(mmap, "MADV_HUGEPAGE")):
        return like.new_empty(shape)
    return torch.frombuffer(_arena.take(size), dtype=like.dtype).view(shape).detach()
