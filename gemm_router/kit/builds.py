"""The build cache: compiled kernels, named by their content and shared among processes."""

import atexit
import contextlib
import functools
import hashlib
import itertools
import os
import shutil
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from gemm_router.device.lazy import lazy
from gemm_router.errors import announce, raise_if_out_of_memory, summary, warn_once
from gemm_router.kit import files
from gemm_router.settings import current, warn_of_no_home
from gemm_router.system import is_private, total_memory

VERSION = 1  # of the folder's arrangement
_MEMORY_SHARE = 0.5  # of the machine's, for all builds together

Record = TypeVar("Record", bound=tuple[object, ...])


class BuildError(Exception):
    """A compiler failed. `log` is what it printed."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


def _check_plain(value: object) -> None:
    """Refuse a record whose text may differ between processes, or hide what it holds."""
    if isinstance(value, tuple):
        for item in value:
            _check_plain(item)
    elif not isinstance(value, str | int | float | None):
        raise TypeError(f"a build's record holds tuples, strings, numbers and None, not {value!r}")


@functools.cache
def _scratch(pid: int) -> Path:
    folder = tempfile.mkdtemp(prefix="gemm_router-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == pid:  # a forked child inherits this, and has a folder of its own
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def private_cache() -> Path:
    """For builds that the cache cannot take. It lasts as long as the process."""
    return _scratch(os.getpid())


@contextlib.contextmanager
def _share_of_memory(root: Path, memory: int) -> Iterator[None]:
    """Wait until fewer builds are running than the machine's memory and cores allow."""
    slots = max(1, min(int(total_memory() * _MEMORY_SHARE) // memory, os.cpu_count() or 1))
    with contextlib.ExitStack() as stack:
        for slot in itertools.cycle(range(slots)):
            with contextlib.suppress(TimeoutError):
                stack.enter_context(files.locked(root / f"slot-{slot}", 0.1))
                break
        yield


class BuildCache(Generic[Record]):
    """One backend's compiled kernels, under `cache_dir`.

    `compile(record, folder)` writes into an empty folder, which is then renamed, so nothing in it
    may name its own path. The record is a `NamedTuple` of plain values, and must be all that the
    result depends on besides `sources`, which are files or folders, and `stamp()`, which gives the
    toolchain's versions. Those three name the build. A slow build states the bytes of `memory`
    that it takes: it is then announced on standard error, and waits for its share.
    """

    def __init__(
        self,
        name: str,
        compile: Callable[[Record, Path], object],
        *,
        sources: Iterable[Path] = (),
        stamp: Callable[[], str] = str,
        memory: int = 0,
    ) -> None:
        self._name, self._compile, self._stamp, self._memory = name, compile, stamp, memory
        self._sources = tuple(sources)
        self._failures: dict[tuple[Path, str], str] = {}

    @lazy
    def _content(self) -> bytes:
        digest = hashlib.sha256()
        for source in self._sources:
            for path in sorted(source.rglob("*")) if source.is_dir() else [source]:
                if "__pycache__" not in path.parts and not path.is_dir():
                    digest.update(repr((path.name, path.read_bytes())).encode())
        return digest.digest()

    def _folder_name(self, record: Record) -> str:
        _check_plain(record)
        text = repr((self._stamp(), record)).encode()
        digest = hashlib.sha256(self._content + text).hexdigest()[:32]
        return f"{self._name}-{digest}".replace(".", "_")

    def _find(self, name: str) -> Path | None:
        root = _root()
        with contextlib.suppress(OSError):
            if root and is_private(root) and is_private(root / name):
                return root / name
        if _scratch.cache_info().currsize and (own := _own_root() / name).exists():
            return own
        return None

    def has(self, record: Record) -> bool:
        """Whether `get` would return at once."""
        return self._find(self._folder_name(record)) is not None

    def get(self, record: Record) -> Path:
        """The build's folder. Of the processes that want it together, one builds and the rest wait.

        Raises `BuildError`, which names the log. A process does not repeat a build that failed.
        """
        name = self._folder_name(record)
        if found := self._find(name):
            return found
        with contextlib.ExitStack() as stack:
            root = _lock_for_writing(name, stack)
            if failure := self._failures.get((root, name)):
                raise BuildError(failure)
            if not self._find(name):
                if self._memory:
                    stack.enter_context(_share_of_memory(root, self._memory))
                    stack.enter_context(_announced(f"{self._name} kernel {record}"))
                self._build(record, root / name)
        return self._find(name) or root / name

    def _build(self, record: Record, target: Path) -> None:
        draft, log = target.with_suffix(".draft"), target.with_suffix(".log")
        for stale in (draft, target):  # a dead builder's, or one that others could write
            shutil.rmtree(stale, ignore_errors=True)
        try:
            draft.mkdir(mode=0o755)
            self._compile(record, draft)
            draft.rename(target)
            log.unlink(missing_ok=True)
        except Exception as error:
            raise_if_out_of_memory(error)
            failure = str(error) if isinstance(error, BuildError) else summary(error)
            text = f"{record}\n{traceback.format_exc()}\n{getattr(error, 'log', '')}"
            with contextlib.suppress(OSError):
                log.write_text(text, encoding="utf-8", errors="replace")
                failure = f"{failure[:500]}; the log is {log}"
            self._failures[target.parent, target.name] = failure
            raise BuildError(failure, text) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _root() -> Path | None:
    cache = current().cache_path
    return cache and cache / f"builds-v{VERSION}"


def _own_root() -> Path:
    return private_cache() / f"builds-v{VERSION}"


def _lock_for_writing(name: str, stack: contextlib.ExitStack) -> Path:
    """Take the build's lock in the cache, or else in a folder that lasts as long as the process."""
    root = _root()
    if not root and not current().frozen:
        warn_of_no_home()
    if root and not current().frozen:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not is_private(root):
                raise PermissionError("another user owns it or can write to it")
            stack.enter_context(files.locked(root / name, -1))
            return root
        except OSError as error:
            warn_once(
                ("builds", root),
                f"kernels are compiled anew in each process, as {root} cannot be used "
                f"({summary(error)}); set cache_dir to a folder of your own",
            )
    stack.enter_context(files.locked(_own_root() / name, -1))
    return _own_root()


@contextlib.contextmanager
def _announced(what: str) -> Iterator[None]:
    start, finished = time.monotonic(), threading.Event()

    def report() -> None:
        while not finished.wait(30):
            announce(f"still compiling, after {time.monotonic() - start:.0f} s")

    announce(f"compiling {what}, once for this cache")
    try:
        threading.Thread(target=report, daemon=True).start()
        yield
    finally:
        finished.set()
