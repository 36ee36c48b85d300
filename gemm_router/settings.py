"""Settings: the environment, then `configure`, then `settings`, each overriding the last."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from gemm_router.errors import InvalidRequest, warn_once
from gemm_router.system import at_fork

PREFIX = "GEMM_ROUTER_"
_SET_CACHE_DIR = f"set {PREFIX}CACHE_DIR, or the cache_dir setting, to a folder of your own"


class Settings(NamedTuple):
    """The values in force. It is part of every memo key, so it is a plain tuple."""

    backends: frozenset[str] | None = None
    disable: frozenset[str] = frozenset()
    verify: bool = True
    batch_invariant: bool = False
    frozen: bool = False
    cache_dir: str | None = None
    record: str | None = None
    log: bool = False
    tuning: int = 0  # the number of the `autotune` block in force, which alone sets it

    @property
    def cache_path(self) -> Path | None:
        """Where verdicts, builds and tuned results are stored. None with no home folder."""
        return _cache_path(self.cache_dir)

    def require_cache_path(self) -> Path:
        """`cache_path`, for a command that is no use without one."""
        if self.cache_path is None:
            raise InvalidRequest(f"there is no home folder to hold the cache; {_SET_CACHE_DIR}")
        return self.cache_path


@functools.lru_cache(maxsize=64)  # each memo miss asks several times
def _cache_path(cache_dir: str | None) -> Path | None:
    from platformdirs import user_cache_path

    if cache_dir:
        return Path(cache_dir)
    try:
        path = user_cache_path("gemm_router")
    except (RuntimeError, KeyError):
        return None
    return path if path.is_absolute() else None  # older versions leave the "~" in place


def warn_of_no_home() -> None:
    """For where something would have been stored, had there been a `cache_path`."""
    warn_once(
        "no home",
        "there is no home folder, so tuned results, trial verdicts and compiled kernels last as "
        f"long as the process; {_SET_CACHE_DIR}",
    )


SETTABLE = [name for name in Settings._fields if name != "tuning"]


def backend_names(value: object) -> frozenset[str]:
    """The names in a collection, or in a string that separates them with commas or spaces."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset) or not all(
        isinstance(name, str) for name in names
    ):
        raise InvalidRequest(f"expected a backend's name or a list of names, got {value!r}")
    return frozenset(",".join(names).lower().replace(",", " ").split())


@functools.cache
def _model() -> Any:
    # Imported here, since it takes longer than all the rest and most programs set nothing.
    # Not pydantic-settings, which walks `os.environ` on each validation: see `environment`.
    from pydantic import BaseModel, BeforeValidator

    names = BeforeValidator(lambda value: None if value is None else backend_names(value))

    class Model(BaseModel):
        backends: Annotated[frozenset[str] | None, names] = None
        disable: Annotated[frozenset[str] | None, names] = None
        verify: bool = True
        batch_invariant: bool = False
        frozen: bool = False
        cache_dir: Path | None = None
        record: Path | None = None
        log: bool = False

    return Model


def _validate(changes: Mapping[str, object], prefix: str = "") -> dict[str, Any]:
    """`changes` as `Settings` holds them. With a prefix, an error names the variable."""
    from pydantic import ValidationError

    for name in changes.keys() - SETTABLE:
        raise InvalidRequest(f"unknown setting {name!r}; known: {', '.join(SETTABLE)}")
    try:
        model = _model()(**changes)
    except ValidationError as error:
        fault = error.errors()[0]
        field = str(fault["loc"][0])
        name = prefix + field.upper() if prefix else field
        raise InvalidRequest(f"{name}={fault['input']!r}: {fault['msg']}") from None
    if model.backends == frozenset():
        raise InvalidRequest("backends is empty, so nothing could run; None allows them all")
    values: dict[str, Any] = dict(model) | {"disable": model.disable or frozenset()}
    for field in ("cache_dir", "record"):
        try:
            values[field] = values[field] and os.path.abspath(values[field].expanduser())
        except RuntimeError:
            name = prefix + field.upper() if prefix else field
            raise InvalidRequest(f"{name}='{values[field]}': no such home folder") from None
    return {name: values[name] for name in model.model_fields_set}


class _Override:
    """A block's changes, and their result over the process's settings as last seen."""

    def __init__(self, changes: dict[str, Any]) -> None:
        self.changes = changes
        self._last = (Settings(), Settings(**changes))

    def over(self, base: Settings) -> Settings:
        seen, result = self._last
        if seen is not base:
            result = base._replace(**self.changes)
            self._last = (base, result)
        return result


_process: Settings | None = None
_override: ContextVar[_Override | None] = ContextVar("gemm_router_settings", default=None)
_lock = threading.Lock()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


at_fork(after_in_child=_after_fork)


def environment() -> dict[str, str]:
    """A copy of `os.environ`, whose own `copy` raises if another thread deletes a variable."""
    return {name: value for name in os.environ if (value := os.environ.get(name)) is not None}


def _from_environment() -> Settings:
    global _process
    variables = {name.upper(): value for name, value in environment().items()}
    named = {name: value for name in SETTABLE if (value := variables.get(PREFIX + name.upper()))}
    found = Settings(**_validate(named, PREFIX)) if named else Settings()
    with _lock:
        _process = _process or found
        return _process


def current() -> Settings:
    """The settings in force for the caller."""
    base = _process or _from_environment()
    override = _override.get()
    return base if override is None else override.over(base)


def readings_of(values: Settings) -> tuple[tuple[Callable[[], object], object], ...]:
    """Calls, each with a value. While all give theirs, `current` gives `values`.

    Outside a block they are builtins, which C calls without entering the interpreter.
    """
    if _override.get() is not None:
        return ((current, values),)
    return (functools.partial(globals().get, "_process"), values), (_override.get, None)


def configure(**changes: object) -> None:
    """Change settings for the whole process.

    Each can also be set as `GEMM_ROUTER_<NAME>`, which is read once, at first use.

    - `backends`: the only backends to use, or None for all.
    - `disable`: backends never to use, even when a call names them.
    - `verify`: check each kernel against the reference on its first use.
    - `batch_invariant`: use only kernels whose rows do not depend on the rest of the batch.
    - `frozen`: read the cache, but never write it, tune or start a trial.
    - `cache_dir`: where trial verdicts, compiled kernels and tuned results are kept.
    - `record`: a file in which to note each shape that is routed, for `gemm-router tune`.
    - `log`: log each new plan and each fallback, to the `gemm_router` logger.
    """
    global _process
    values, base = _validate(changes), _process or _from_environment()
    with _lock:
        _process = (_process or base)._replace(**values)


@contextlib.contextmanager
def settings(**changes: object) -> Iterator[Settings]:
    """Change `configure`'s settings inside a `with` block. New threads do not inherit them."""
    with overridden(_validate(changes)) as values:
        yield values


@contextlib.contextmanager
def overridden(changes: dict[str, Any]) -> Iterator[Settings]:
    """`settings`, for values as `Settings` holds them."""
    outer = _override.get()
    try:  # set in here, where no Ctrl-C can leave it in force
        _override.set(_Override((outer.changes if outer else {}) | changes))
        yield current()
    finally:
        _override.set(outer)
