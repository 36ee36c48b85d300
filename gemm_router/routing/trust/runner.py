"""Runs conformance work in a subprocess, where a crash or a hang is only a finding.

The child is `gemm_router.testing`. It writes a line before and after each step, and stops at the
first fault, since a GPU's context may not survive one.
"""

import collections
import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gemm_router import system
from gemm_router.backend import Backend
from gemm_router.device import Device
from gemm_router.errors import raise_if_out_of_memory, summary
from gemm_router.kit.builds import private_cache
from gemm_router.quant.layouts import Layout
from gemm_router.routing.trust.obstacles import names_an_obstacle
from gemm_router.settings import PREFIX, Settings, environment
from gemm_router.spec.problem import Problem

TIME_LIMIT = 90.0  # seconds for one step
BUILD_LIMIT = 1800.0  # for a build that a tactic has said is slow, with its wait for memory
JOB, EVENTS, _LOG = "job", "events", "log"  # files in the child's folder
CHILD = f"_{PREFIX}TRIAL"
_POLL_SECONDS = 0.1
NO_DEVICE = "a subprocess cannot use the device"  # begins the text of an event that says so

Advance = Callable[[int], object]  # is told of the steps that have ended, at each poll


class Job(NamedTuple):
    """What the child does. A trial's name is a tactic's `tried_as`, or else its own."""

    backend: str | Backend  # a name, where an entry point gives it
    version: str
    device: Device
    settings: Settings
    only: str | None = None  # a trial's name
    first: tuple[Problem, Layout, str] | None = None  # and the tactic or the kind of pass
    skip: frozenset[str] = frozenset()  # trials' names
    steps: slice = slice(None)
    seconds: float = float("inf")  # after which no further step starts
    build: bool = False  # whether to wait for tactics that are not ready


class Event(NamedTuple):
    """One line of the child's. `kind` is one of the names below."""

    kind: str
    trial: str = ""
    text: str = ""
    step: int = 0


# Steps begin, and then pass, fail, or prove nothing for want of a device, memory or a compiler.
BUILDING, RUNNING, PASSED, FAILED, BLOCKED = "building", "running", "passed", "failed", "blocked"
UNBUILT, STEP, FINISHED, TIMED_OUT = "unbuilt", "step", "finished", "timed out"


@dataclass
class Outcome:
    """`stop` is the event that ended the child. Without a trial's name, it blames no kernel."""

    stop: Event = field(default_factory=lambda: Event(BLOCKED))
    passed: collections.Counter[str] = field(default_factory=collections.Counter)
    unbuilt: set[str] = field(default_factory=set)


def _watch(
    child: subprocess.Popen[bytes], events: Path, outcome: Outcome, advance: Advance
) -> int | None:
    """The exit status, or None if a step met its time limit."""
    pending, since = b"", time.monotonic()
    with events.open("rb") as lines:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
            status = child.returncode
            *whole, pending = (pending + lines.read()).split(b"\n")
            new = [Event(*json.loads(line)) for line in whole]
            advance(sum(event.kind == STEP for event in new))
            for event in new:
                outcome.stop, since = event, time.monotonic()
                if event.kind == PASSED:
                    outcome.passed[event.trial] += 1
                elif event.kind == UNBUILT:
                    outcome.unbuilt.add(event.trial)
            limit = BUILD_LIMIT if outcome.stop.kind == BUILDING else TIME_LIMIT
            if status is not None or time.monotonic() - since > limit:
                return status


def _ending(last: Event, status: int | None, log: Path) -> Event:
    """What it means that the child stopped after this event."""
    if last.kind in (FAILED, FINISHED, TIMED_OUT) or (last.kind == BLOCKED and last.text):
        return last
    said = log.read_text(errors="replace").strip().rpartition("\n")[2][-300:]
    # Some libraries print why they cannot start, and then exit or abort, as hipBLASLt does.
    gave_up = status is not None and (status > 0 or status == -signal.SIGABRT)
    if (
        last.kind != RUNNING
        or status in system.STOPPED_FROM_OUTSIDE
        or (gave_up and names_an_obstacle(said))
    ):
        why = "it stalled" if status is None else said or f"status {status}"
        trial = last.trial if last.kind in (BUILDING, RUNNING) else ""
        return Event(BLOCKED, trial, f"the subprocess could not run it: {why}", last.step)
    if status is None:
        fault = f"it did not finish in {TIME_LIMIT:g} s"
    else:
        fault = f"it ended its process ({system.describe_status(status)})"
    return Event(FAILED, last.trial, f"{last.text}: {fault}", last.step)


def _run_child(folder: Path, outcome: Outcome, advance: Advance) -> int | None:
    """As `_watch`. The child ends itself if this process dies."""
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    with (folder / _LOG).open("wb") as log:
        child = system.start_child(
            [sys.executable, "-P", "-m", "gemm_router.testing", folder],
            environment() | {"PYTHONPATH": paths, CHILD: "1"},
            log,
        )
        try:
            return _watch(child, folder / EVENTS, outcome, advance)
        finally:
            system.stop_child(child)


def supervise(job: Job, advance: Advance = lambda _: None) -> Outcome:
    """Run the job until it ends or meets a fault. Nothing that the child started outlives it."""
    try:
        if job.settings.cache_path is None:  # so that this process need not compile it all again
            job = job._replace(settings=job.settings._replace(cache_dir=str(private_cache())))
        request = pickle.dumps(job)
    except Exception as error:
        raise_if_out_of_memory(error)
        return Outcome(Event(BLOCKED, text=f"it cannot be sent to a subprocess: {summary(error)}"))
    outcome = Outcome()
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / JOB).write_bytes(request)
            (folder / EVENTS).touch()
            status = _run_child(folder, outcome, advance)
            outcome.stop = _ending(outcome.stop, status, folder / _LOG)
    except OSError as error:
        outcome.stop = Event(BLOCKED, text=f"no subprocess could be started: {summary(error)}")
    return outcome
