"""A library's handles, which can be neither made nor destroyed during graph capture."""

import contextlib
import functools
import os
import threading
from typing import Any

import torch

import gemm_router as gr
from gemm_router import kit
from gemm_router_common.lt.library import HANDLE, Library, Owned

_SPARE_HANDLES = 2

_unfreed: list[tuple[Library, gr.Device, Any]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unfreed.clear)


def _destroy(library: Library, device: gr.Device, handle: Any) -> None:
    """Destroying a handle synchronises the device, so during a capture it has to wait."""
    if kit.capturing(device):
        _unfreed.append((library, device, handle))
    else:
        with kit.activated(device):
            library.call("Destroy", handle)


def free_waiting() -> None:
    """Destroy the handles that lost their last user during a capture, unless this is one too."""
    with contextlib.suppress(IndexError):  # another thread took the rest
        for _ in range(len(_unfreed)):
            _destroy(*_unfreed.pop(0))


def new_handle(library: Library, device: gr.Device) -> Owned:
    """A handle on the device, which must be current."""
    return Owned(library.create(HANDLE), functools.partial(_destroy, library, device))


class StreamHandles(dict[int, Any]):
    """A handle for each stream, where a handle holds counters that its kernels wait on.

    Making one allocates device memory, which a capture forbids, and the stream that captures is
    usually one that has run nothing yet. So some are made ahead.
    """

    def __init__(self, library: Library, device: gr.Device, first: Owned) -> None:
        self._library, self._device, self._lock = library, device, threading.RLock()
        self._spare, self._taken = [first], list[Owned]()

    def replenish(self) -> None:
        """Make the handles that the next capture may need, if memory and capture allow."""
        with self._lock, contextlib.suppress(torch.OutOfMemoryError):
            while len(self._spare) < _SPARE_HANDLES and not kit.capturing(self._device):
                self._spare.append(new_handle(self._library, self._device))

    def __missing__(self, stream: int) -> Any:
        with self._lock:
            if stream not in self:
                if not self._spare and not kit.capturing(self._device):
                    self._spare.append(new_handle(self._library, self._device))
                if not self._spare:
                    raise RuntimeError(
                        f"{self._library.prefix} needs a handle for each stream, and none can be "
                        "made during graph capture; run once on this stream before capturing"
                    )
                self._taken.append(self._spare.pop())
                self[stream] = self._taken[-1].value
                self.replenish()
            return self[stream]
