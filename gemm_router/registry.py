"""The backends that this process knows, and what each says of a device."""

import difflib
import itertools
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points

import pluggy
import torch

from gemm_router.backend import API_VERSION, PROJECT, Backend
from gemm_router.device import Device, probe
from gemm_router.errors import (
    InvalidRequest,
    Unsupported,
    raise_if_out_of_memory,
    summary,
    warn_once,
)
from gemm_router.quant.layouts import Layout
from gemm_router.settings import current
from gemm_router.spec.features import known_features
from gemm_router.spec.problem import Problem
from gemm_router.system import at_fork

# Release 0.1.0 gave these to every epilogue pass, whatever its backend declared. Never add to them.
_FIRST_ACTIVATIONS = frozenset(
    [f"activation:{name}" for name in ("relu", "gelu", "gelu_tanh", "silu")]
    + [
        f"activation:{backward}{name}"
        for backward in ("", "d")
        for name in ("swiglu", "geglu", "clamped_swiglu", "situglu")
    ]
    + [f"glu_layout:{name}" for name in ("halves", "interleaved", "blocks32")]
)


class _Hooks:
    @pluggy.HookspecMarker(PROJECT)
    def gemm_router_backends(self) -> Iterable[Backend]:
        """The plugin's backends."""
        return ()


@dataclass(frozen=True)
class BackendStatus:
    """One backend on one device. If it is not available, `reason` says why, and the cure."""

    name: str
    available: bool
    reason: str | None
    version: str | None


@dataclass(eq=False)
class Entry:
    """One registration, or one plugin that failed. A backend registered again is a new entry."""

    name: str
    backend: Backend | None
    error: str = ""
    installed: bool = False  # whether another process would find it by its entry point
    serial: int = field(default_factory=itertools.count().__next__)
    crashes: dict[Device, str] = field(default_factory=dict)  # probes that did not just refuse
    _probed: dict[Device, BackendStatus] = field(default_factory=dict)

    @property
    def has_passes(self) -> bool:
        """Whether it may supply any."""
        return self.backend is not None and type(self.backend).build_pass is not Backend.build_pass

    def may_supply(self, kind: str, problem: Problem) -> bool:
        """Whether to ask it for this pass. It never meets an activation that it does not know."""
        if self.backend is None or not self.has_passes:
            return False
        undeclared = problem.features - _FIRST_ACTIVATIONS - self.backend.features
        return not kind.startswith("epilogue") or not any(
            feature.startswith(("activation:", "glu_layout:")) for feature in undeclared
        )

    def is_known_to_refuse(self, device: Device) -> bool:
        """Unlike `status`, it never probes, which may load a library."""
        return device in self._probed and not self._probed[device].available

    def status(self, device: Device) -> BackendStatus:
        """The backend's answer for `device`. It is asked once."""
        if device not in self._probed:
            reason, version = self.error or None, None
            try:
                version = str(self.backend.probe(device)) if self.backend else None
            except Unsupported as error:
                reason = summary(error) or "it does not support this device"
            except Exception as error:
                raise_if_out_of_memory(error)
                self.crashes[device] = f"probe failed: {summary(error)}"
                reason = f"its {self.crashes[device]}"
            self._probed[device] = BackendStatus(self.name, reason is None, reason, version)
        return self._probed[device]


def _check(backend: object) -> Backend:
    if not isinstance(backend, Backend):
        raise InvalidRequest(f"expected an instance of gr.Backend, got {backend!r}")
    name, features = getattr(backend, "name", None), backend.features
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9_.-]+", name):
        raise InvalidRequest(f"backend name {name!r} is not lower-case letters, digits, _, . or -")
    if backend.api_version not in range(1, API_VERSION + 1):
        raise InvalidRequest(
            f"{name} has api_version {backend.api_version!r}, and this release speaks up to "
            f"{API_VERSION}; upgrade gemm-router"
        )
    if not isinstance(features, frozenset | set) or not all(isinstance(f, str) for f in features):
        raise InvalidRequest(f"{name}.features must be a set of strings, got {features!r}")
    if not isinstance(backend.layouts, tuple | list) or not all(
        isinstance(one, Layout) and isinstance(getattr(one, "name", None), str)
        for one in backend.layouts
    ):
        raise InvalidRequest(f"{name}.layouts must be a tuple of named gr.Layouts")
    if not isinstance(backend.pass_priority, int):
        raise InvalidRequest(f"{name}.pass_priority must be an int, got {backend.pass_priority!r}")
    return backend


def warn_of_unknown_features(backend: Backend) -> None:
    """It is no error, since the backend may be written for a later release too."""
    known = sorted(known_features())
    unknown = sorted(f for f in backend.features.difference(known) if not f.startswith("layout:"))
    names = [
        f"{name!r} (the nearest is {difflib.get_close_matches(name.lower(), known, 1, 0)[0]!r})"
        for name in unknown
    ]
    if names:
        warn_once(
            ("features", backend.name, *unknown),
            f"{backend.name} declares features that this release does not know, and so never asks "
            f"for: {', '.join(names)}",
        )


def _load(point: EntryPoint) -> list[Entry]:
    """One plugin's backends. pluggy's own loader would stop at the first broken import."""
    try:
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(_Hooks)
        manager.register(point.load())
        found = [_check(one) for some in manager.hook.gemm_router_backends() for one in some]
        if not found:
            raise InvalidRequest("no @gr.hookimpl function gemm_router_backends() gave a backend")
    except (Exception, SystemExit) as error:
        raise_if_out_of_memory(error)
        reason = f"{point.value} failed to load ({summary(error)}); repair or uninstall it"
        return [Entry(point.name.lower(), None, reason)]
    return [Entry(backend.name, backend, installed=True) for backend in found]


class Registry:
    """Backends by name. `generation` is in every memo key, so a change here reaches every plan."""

    def __init__(self) -> None:
        self.generation = 0
        self._entries: dict[str, Entry] = {}
        self._discovered = False
        self._lock = threading.RLock()

    def entries(self) -> dict[str, Entry]:
        """A snapshot. Plugins load on the first call."""
        with self._lock:
            if not self._discovered:
                self._discovered = True  # first, since a plugin may call back in while it loads
                try:
                    self._discover()
                except BaseException:
                    self._discovered = False
                    raise
                for entry in list(self._entries.values()):  # last, as a filter may make it raise
                    if entry.backend:
                        warn_of_unknown_features(entry.backend)
            return dict(self._entries)

    def _discover(self) -> None:
        # Ours first, so that no plugin takes the name of the last resort.
        points = sorted(
            entry_points(group=PROJECT),
            key=lambda p: (not p.dist or p.dist.name != "gemm-router", p.name),
        )
        loaded = [(point, entry) for point in points for entry in _load(point)]
        entries = dict(self._entries)  # a copy, so that an interruption leaves no name taken
        for point, entry in sorted(loaded, key=lambda pair: pair[1].backend is None):
            if entry.name in entries:
                reason = entry.error or f"the name {entry.name!r} is taken; rename the backend"
                entry = Entry(f"{entry.name} ({point.value})", None, reason)
            entries[entry.name] = entry
        self._entries = entries

    def add(self, backend: Backend) -> None:
        name = _check(backend).name
        warn_of_unknown_features(backend)
        with self._lock:
            taken = self.entries().get(name)
            if taken and taken.backend:
                raise InvalidRequest(f"a backend named {name!r} is registered; unregister it first")
            self._entries[name] = Entry(name, backend)
            self.generation += 1

    def remove(self, name: str) -> None:
        with self._lock:
            self.require_known([name])
            del self._entries[name]
            self.generation += 1

    def layouts(self) -> list[Layout]:
        """Those that any backend offers."""
        return [one for e in self.entries().values() if e.backend for one in e.backend.layouts]

    def require_known(self, names: Iterable[str]) -> None:
        """Refuse a name that nothing has, listing those that exist."""
        known = self.entries()
        for name in sorted(set(names) - known.keys()):
            raise InvalidRequest(f"unknown backend {name!r}; known: {', '.join(sorted(known))}")

    def after_fork(self) -> None:
        """A child asks its own devices, and makes its own plans."""
        self._lock = threading.RLock()
        for entry in self._entries.values():
            entry._probed.clear()
        self.generation += 1


registry = Registry()
at_fork(after_in_child=registry.after_fork)


def entry_of(backend: Backend | str) -> Entry:
    """The registration of that name, or one for an instance that need not be registered."""
    if isinstance(backend, Backend):
        return Entry(backend.name, backend)
    registry.require_known([backend])
    return registry.entries()[backend]


def register_backend(backend: Backend) -> None:
    """Add a backend to this process. It competes from the next call on, in bound layers too."""
    registry.add(backend)


def unregister_backend(name: str) -> None:
    """Remove a backend from this process."""
    registry.remove(name)


def list_backends(device: Device | torch.device | str | int | None = None) -> list[BackendStatus]:
    """Every backend's status on `device`, which defaults to the worker's own."""
    found, disabled = probe(device), current().disable
    return [
        BackendStatus(name, False, "the disable setting names it; take it out of that", None)
        if name in disabled
        else entry.status(found)
        for name, entry in sorted(registry.entries().items())
    ]
