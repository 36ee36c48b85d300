"""The tuned results: one file that many processes share, and this process's view of it."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from gemm_router.errors import warn_once
from gemm_router.kit import files
from gemm_router.registry import registry
from gemm_router.settings import Settings, warn_of_no_home
from gemm_router.system import at_fork
from gemm_router.tuning import entries
from gemm_router.tuning.entries import Entry, LayoutRace, Limits, Race
from gemm_router.tuning.family import Family, WeightFamily

NAME = "tuning.json"
LOCK_SECONDS = 60.0

Table = dict[tuple[Family | WeightFamily, Limits], Entry]


class Unusable(Exception):
    """The file cannot be read or written, and must be left as it is."""

    def __str__(self) -> str:
        return "{} is left as it is: {}".format(*self.args)


class Store:
    """What the file held when it was last read, under whatever has not been saved yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.families: dict[Family, list[Race]] = {}  # replaced whole, so readers take no lock
        self.layouts: dict[WeightFamily, list[LayoutRace]] = {}  # likewise
        self._saved: Table = {}
        self._pending: Table = {}
        self._text = b""  # that `_saved` stands for
        self._lock = threading.RLock()

    def races(self) -> list[Entry]:
        """Every entry."""
        return [*itertools.chain(*self.families.values()), *itertools.chain(*self.layouts.values())]

    def add(self, races: Iterable[Entry]) -> None:
        """Use these from the next call on, in place of any with their keys."""
        with self._lock:
            self._pending.update({race.key: race for race in races})
            self._publish()

    def refresh(self, frozen: bool) -> None:
        """Take in what other processes have saved. A fault is only a warning."""
        with self._lock, self._forgiving():
            try:
                self._read()
            except ValueError as error:
                if frozen:
                    raise Unusable(self.path, f"it is damaged ({error})") from None
                self.check()
            self._publish()

    def check(self) -> None:
        """Raise `Unusable` now, where `save` surely would. A damaged file is set aside."""
        with self._lock, self._locked():
            self._publish()

    def save(self) -> None:
        """Merge what is new into the file. Raises `Unusable`, and then keeps it in memory."""
        with self._lock:
            if not self._pending:
                return
            with self._locked():
                if (merged := self._saved | self._pending) != self._saved:
                    self._write(merged)
            self._pending = {}
            self._publish()

    def try_to_save(self) -> None:
        """`save`, where a fault is only a warning."""
        with self._forgiving():
            self.save()

    def clear(self) -> int:
        """Forget every entry, and say how many there were. Raises `Unusable`."""
        with self._lock, self._locked():
            count = len(self._saved | self._pending)
            self.path.unlink(missing_ok=True)
            self._saved, self._pending, self._text = {}, {}, b""
            self._publish()
        return count

    def _publish(self) -> None:
        families: dict[Family, list[Race]] = {}
        layouts: dict[WeightFamily, list[LayoutRace]] = {}
        for race in (self._saved | self._pending).values():
            if isinstance(race, Race):
                families.setdefault(race.problem, []).append(race)
            else:
                layouts.setdefault(race.problem, []).append(race)
        self.layouts = layouts
        if families != self.families:
            self.families = families
            if self in list(_stores.values()):  # or else no plan has come from it yet
                registry.generation += 1

    def _read(self) -> None:
        """Raises `ValueError` if the file is damaged."""
        try:
            text = files.read_bytes(self.path, entries.MAX_BYTES)
            if not text or text != self._text:
                self._saved, self._text = {race.key: race for race in entries.loads(text)}, text
        except (FileNotFoundError, NotADirectoryError):
            self._saved, self._text = {}, b""
        except files.NewerFile as error:
            raise Unusable(self.path, f"{error}, so upgrade or set cache_dir") from None
        except OSError as error:
            raise Unusable(self.path, error.strerror or error) from None

    def _write(self, table: Table) -> None:
        text = entries.dumps(table.values())
        if len(text) > entries.MAX_BYTES:
            raise Unusable(self.path, f"it would pass {entries.MAX_BYTES:,} bytes")
        files.replace(self.path, text)
        self._saved, self._text = table, text

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the file's lock, with the file read again under it, or set aside if damaged."""
        try:
            with files.locked(self.path, LOCK_SECONDS):
                try:
                    self._read()
                except ValueError as error:
                    self._set_aside(error)
                yield
        except OSError as error:
            raise Unusable(self.path, error.strerror or error) from None

    def _set_aside(self, error: ValueError) -> None:
        names = (self.path.with_name(f"{self.path.name}.damaged-{i}") for i in itertools.count(1))
        aside = self.path.rename(next(name for name in names if not os.path.lexists(name)))
        self._pending, self._saved, self._text = self._saved | self._pending, {}, b""
        warn_once(
            ("store", aside),
            f"{self.path} is damaged ({error}), so it is set aside as {aside.name}; tune again",
        )

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Unusable as error:
            warn_once(("store", self.path), f"{error}; tuned results last as long as the process")


class _MemoryStore(Store):
    """For a process with no home folder and no `cache_dir`."""

    def __init__(self) -> None:
        super().__init__(Path(os.devnull))

    def refresh(self, frozen: bool) -> None:
        pass

    def save(self) -> None:
        if self._pending:
            warn_of_no_home()


_stores: dict[Path | None, Store] = {}  # by folder


def store_for(settings: Settings) -> Store:
    """The store in `cache_dir`, which is read on first use."""
    folder = settings.cache_path
    if folder not in _stores:
        store = Store(folder / NAME) if folder else _MemoryStore()
        store.refresh(settings.frozen)
        _stores.setdefault(folder, store)
    return _stores[folder]


def _after_fork() -> None:
    for store in _stores.values():
        store._lock = threading.RLock()


at_fork(after_in_child=_after_fork)
