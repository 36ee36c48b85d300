"""Trials' verdicts, and the files that keep them."""

import contextlib
import functools
import hashlib
import json
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gemm_router.device import Device
from gemm_router.kit import files
from gemm_router.registry import Entry
from gemm_router.routing.choices import Choice
from gemm_router.settings import PREFIX, Settings, warn_of_no_home

VERSION = 1  # of a verdict's file
MAX_BYTES = 1 << 16
PASSES = "(passes)"  # the name of the trial that all of a backend's passes share
_FOLDER = "trials"


class Verdict(NamedTuple):
    """`passed` is None where no trial could be held."""

    passed: bool | None
    reason: str = ""


class Trial(NamedTuple):
    """What one verdict covers."""

    entry: Entry
    name: str
    device: Device

    @classmethod
    def of(cls, choice: Choice) -> "Trial":
        """A tactic's, or a pass's."""
        tactic = choice.tactic
        return cls(choice.entry, tactic.tried_as or tactic.name, choice.problem.device)

    @property
    def subject(self) -> dict[str, str]:
        """The same in every process that it holds for."""
        return {
            "backend": self.entry.name,
            "stamp": str(self.entry.status(self.device).version),
            "tactic": self.name,
            "device": self.device.model,
        }

    def path(self, settings: Settings) -> Path | None:
        """Where its verdict is stored, if there is a cache."""
        return settings.cache_path and _path(settings.cache_path, *self.subject.items())


@functools.lru_cache(maxsize=1024)  # each cache miss asks, for every tactic
def _path(cache: Path, *subject: tuple[str, str]) -> Path:
    named = dict(subject)
    digest = hashlib.sha256(repr(named).encode()).hexdigest()[:24]
    return cache / _FOLDER / f"{named['backend']}-{digest}.json"


# Passes, and failures that no file holds. A file's failure is read each time, so that clearing it
# reaches a process that is running.
_verdicts: dict[tuple[Path | None, int, str, str], Verdict] = {}


def _key(trial: Trial, path: Path | None) -> tuple[Path | None, int, str, str]:
    return path, trial.entry.serial, trial.name, trial.device.model


def _load(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if it is missing, damaged or too long."""
    with contextlib.suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
        if isinstance(record := json.loads(file.read(MAX_BYTES)), dict):
            return record
    return {}


def _read(path: Path) -> dict[str, Any] | None:
    record = _load(path)
    is_verdict = record.get("version") == VERSION and isinstance(record.get("passed"), bool)
    return record if is_verdict else None


def _failure(record: dict[str, Any], trial: Trial, settings: Settings) -> str:
    """Its reason, and how to clear it."""
    variable, folder = f"{PREFIX}CACHE_DIR", settings.cache_dir
    finds_it = not folder or folder == os.environ.get(variable)
    where = "" if finds_it else f"with {variable}={shlex.quote(str(folder))}, "
    return (
        f"{record.get('reason')} ({where}`gemm-router cache clear --failures` clears this, and "
        f"`gemm-router selftest --backend {trial.entry.name}` tries again)"
    )


def stored_verdict(trial: Trial, settings: Settings) -> Verdict | None:
    """What this process or an earlier one found."""
    path = trial.path(settings)
    key = _key(trial, path)
    if key not in _verdicts and path and (record := _read(path)):
        if not record["passed"]:
            return Verdict(False, _failure(record, trial, settings))
        _verdicts[key] = Verdict(True)
    return _verdicts.get(key)


def store_verdict(trial: Trial, verdict: Verdict, settings: Settings) -> None:
    """Keep a pass or a failure. With no cache to write, it lasts as long as the process."""
    assert verdict.passed is not None
    path = trial.path(settings)
    _verdicts[_key(trial, path)] = verdict
    if settings.frozen:
        return
    if path is None:
        warn_of_no_home()
        return
    if isinstance(found := _load(path).get("version"), int) and found > VERSION:
        return  # a later release's
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        record = {"version": VERSION} | trial.subject | verdict._asdict()
        files.replace(path, json.dumps(record, indent=2).encode())
        if not verdict.passed:
            _verdicts.pop(_key(trial, path), None)


def _failure_files(cache: Path | None) -> Iterator[tuple[Path, dict[str, Any]]]:
    with contextlib.suppress(OSError):
        for path in sorted((cache / _FOLDER).glob("*.json")) if cache else []:
            if (record := _read(path)) and not record["passed"]:
                yield path, record


def stored_failures(entry: Entry, device: Device, settings: Settings) -> dict[str, str]:
    """The reason of each trial that this version of the backend has failed on the device."""
    failures = {}
    for path, record in _failure_files(settings.cache_path):
        trial = Trial(entry, str(record.get("tactic")), device)
        if trial.path(settings) == path:
            failures[trial.name] = _failure(record, trial, settings)
    return failures


def clear_failures(cache: Path) -> int:
    """Delete every failure, so that each has a new trial when it is next wanted, and count them."""
    paths = [path for path, _ in _failure_files(cache)]
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)
