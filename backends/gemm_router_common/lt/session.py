"""A library's state on one device: its handles, and the algorithms that it has given."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import TypeVar

import torch

import gemm_router as gr
from gemm_router import kit
from gemm_router_common.constants import device_constant
from gemm_router_common.lt.handles import StreamHandles, new_handle
from gemm_router_common.lt.library import Algorithm, Library, Query, StatusError
from gemm_router_common.lt.product import Product

MOST_TACTICS = 8  # from one answer of the heuristic
_FEWEST_TACTICS = 4
_MOST_PRODUCTS = 1024
_CHECK_STEP = 256  # the router checks a tall problem at fewer rows, by a multiple of this

K = TypeVar("K")
V = TypeVar("V")

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def _after_fork() -> None:
    for session in _sessions:
        session.inherited = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _keep(recent: dict[K, V], key: K, value: V, limit: int) -> None:
    """Make it the newest entry, and drop the oldest past the limit."""
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > limit:
        del recent[next(iter(recent))]


class Session:
    """What a backend and its kernels share on a device. Make it with that device current.

    It lasts while either does. The heuristic needs a handle where there is no plan yet, and to
    make and destroy one for each new shape would synchronise the device each time.
    """

    def __init__(self, library: Library, device: gr.Device) -> None:
        self.library, self.device, self.inherited = library, device, False
        library.enter_thread(device)
        self.handle = new_handle(library, device)
        # Where alpha is on the device, beta must be.
        self.betas = device_constant([[0.0] * 4, [1.0] * 4], torch.float32, device)
        self._lock = threading.RLock()
        self._anchors: dict[Product, list[Algorithm]] = {}
        self._built: dict[Product, dict[str, tuple[int, Algorithm]]] = {}
        self._streams: weakref.ref[StreamHandles] | None = None
        _sessions.add(self)

    def stream_handles(self) -> StreamHandles | None:
        """The handles that kernels use, if not the session's own. They go with the last kernel."""
        if not self.library.handle_per_stream:
            return None
        with self._lock:
            handles = self._streams() if self._streams else None
            if handles is None:
                handles = StreamHandles(self.library, self.device, self.handle)
                self._streams = weakref.ref(handles)
        handles.replenish()
        return handles

    def note_built(self, product: Product, algorithm: Algorithm) -> None:
        """Remember it, for the times when the router needs the same tactic at another M."""
        key = product.with_m(1)
        with self._lock:
            built = self._built.get(key, {})
            _keep(built, algorithm.name, (product.d.columns, algorithm), MOST_TACTICS)
            _keep(self._built, key, built, _MOST_PRODUCTS)

    def _recalled(self, product: Product) -> list[Algorithm]:
        """Those built at other M that the router may be looking for.

        A capture can use only what has been checked, and a check may want the latest at fewer
        rows. At other times none is offered, so that tuning does not depend on what came before.
        """
        with self._lock:
            built = list(self._built.get(product.with_m(1), {}).values())
        if kit.capturing(self.device):
            return [algorithm for _, algorithm in reversed(built)]
        m = product.d.columns
        return [one for rows, one in built[-1:] if rows > m and (rows - m) % _CHECK_STEP == 0]

    @contextlib.contextmanager
    def _asking(self, product: Product) -> Iterator[Query]:
        """Turns the library's refusal into ours."""
        self.library.enter_thread(self.device)
        try:
            yield Query(self.library, product)
        except StatusError as error:
            gr.require(not error.status.endswith(self.library.refusals), str(error))
            raise

    def _anchored(self, anchor: Product) -> list[Algorithm]:
        found = self._anchors.get(anchor)
        if found is None:
            found = []
            with contextlib.suppress(gr.Unsupported), self._asking(anchor) as query:
                found = self.library.heuristic(self.handle.value, query, MOST_TACTICS)
            with self._lock:
                _keep(self._anchors, anchor, found, _MOST_PRODUCTS)
        return found

    def first(self, product: Product) -> Algorithm:
        """The heuristic's first choice. Asked for more, a library may search or compile."""
        with self._asking(product) as query:
            found = self.library.heuristic(self.handle.value, query, 1)
        gr.require(found, "its heuristic has no algorithm for this problem")
        return found[0]

    def algorithms(self, product: Product, anchor_m: int) -> list[Algorithm]:
        """The heuristic's first choice for the product, and then others that can run it.

        The others are its choices at `anchor_m`, which is the same for every M that shares a tuned
        result, so a name that was tuned at one M is still offered at the next.
        """
        first = self.first(product)
        others = self._anchored(product.with_m(anchor_m)) + self._recalled(product)
        with self._asking(product) as query:
            own, kept = self.library.fitting(self.handle.value, query, others)
        chosen: dict[str, Algorithm] = {}
        for algorithm in (first, *kept):
            chosen.setdefault(algorithm.name, algorithm)
        for algorithm in own:
            if len(chosen) < _FEWEST_TACTICS:
                chosen.setdefault(algorithm.name, algorithm)
        return list(chosen.values())
