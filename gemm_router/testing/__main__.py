"""The subprocess of a trial or a self-test, which `routing.trust.runner` starts and reads."""

import contextlib
import functools
import json
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

import torch

from gemm_router import system
from gemm_router.check.passes import check_pass
from gemm_router.check.verify import Mismatch, verify
from gemm_router.device import runtime
from gemm_router.errors import Unsupported, summary
from gemm_router.kit import BuildError
from gemm_router.quant.layouts import known_layouts
from gemm_router.registry import entry_of
from gemm_router.routing.choices import Choice, offers
from gemm_router.routing.plan.products import assemble
from gemm_router.routing.trust import runner
from gemm_router.routing.trust.obstacles import device_error, is_obstacle
from gemm_router.routing.trust.verdicts import PASSES, Trial
from gemm_router.settings import configure
from gemm_router.spec.problem import Problem
from gemm_router.testing.cases import Case
from gemm_router.testing.coverage import steps
from gemm_router.testing.smaller import stand_ins
from gemm_router.testing.streams import check_streams
from gemm_router.testing.suite import run_choice, shared_samples

_THREADS = 2  # enough to divide a product, and several of these processes may run together


class Child:
    """Does one job, and says what it is doing."""

    def __init__(self, job: runner.Job, events: TextIO) -> None:
        self.job, self.events, self.step = job, events, 0
        self.entry = entry_of(job.backend)
        self.streamed: set[tuple[str, str, str]] = set()
        self.built: set[str] = set()  # trials for which a build has succeeded
        self.samples = shared_samples()

    def say(self, kind: str, trial: str = "", text: str = "") -> None:
        print(json.dumps([kind, trial, text[:1000], self.step]), file=self.events, flush=True)

    def is_blameless(self, error: Exception, trial: str) -> bool:
        if isinstance(error, Mismatch):
            return False
        if trial not in self.built or is_obstacle(error):
            return True
        # A fault of the kernel's may break torch too, but not for want of memory or a device.
        after = device_error(self.job.device)
        return after is not None and is_obstacle(after)

    def attempt(self, kind: str, trial: str, label: str, work: Callable[[], object]) -> bool:
        """Do some work, and end the process if it fails. Returns False if it was refused."""
        self.say(kind, trial, label)
        try:
            ran = False
            with contextlib.suppress(Unsupported):  # a library may refuse only when it builds
                ran = work() is not False
            runtime(self.job.device.type).synchronize(self.job.device.index)
        except Exception as error:
            blameless = self.is_blameless(error, trial)
            detail = str(error) if isinstance(error, Mismatch | BuildError) else summary(error)
            self.say(runner.BLOCKED if blameless else runner.FAILED, trial, f"{label}: {detail}")
            os._exit(1)  # a broken driver may hang in its exit handlers
        self.say(runner.PASSED if ran and kind == runner.RUNNING else "", trial)
        return ran

    def test(
        self, trial: str, label: str, build: Callable[[], object], work: Callable[[], object]
    ) -> bool:
        """`attempt` to run a kernel.

        A trial's first build is a step of its own. Until one succeeds, nothing shows that this
        machine has the compiler and libraries, so whatever it raises is not the kernel's fault.
        """

        def first_build() -> bool:
            build()
            self.built.add(trial)
            return False  # no kernel has run

        if trial not in self.built:
            self.attempt(runner.RUNNING, trial, label, first_build)
        return trial in self.built and self.attempt(runner.RUNNING, trial, label, work)

    def wants(self, trial: str) -> bool:
        return self.job.only in (None, trial) and trial not in self.job.skip

    def try_pass(self, kind: str, problem: Problem, label: str) -> None:
        assert self.entry.backend is not None
        work = functools.partial(check_pass, self.entry.backend, kind, problem, non_finite=True)
        build = functools.partial(self.entry.backend.build_pass, kind, problem)
        self.test(PASSES, f"{kind} pass, {label}", build, work)

    def try_choice(self, choice: Choice, case: Case) -> None:
        trial, label = Trial.of(choice).name, f"{choice.tactic.name}, {case}"
        if not choice.tactic.ready:
            if not self.job.build:
                self.say(runner.UNBUILT, trial)
                return
            self.attempt(runner.BUILDING, trial, label, lambda: assemble(choice))
        self.test(trial, label, lambda: assemble(choice), lambda: self.work_on(choice, case))

    def work_on(self, choice: Choice, case: Case) -> bool:
        if not run_choice(choice, self.samples):
            return False
        kind = (choice.tactic.name, case.form, choice.problem.weight.layout)
        if kind not in self.streamed and case.memory == "contiguous":
            self.streamed.add(kind)
            check_streams(assemble(choice), choice.problem)
        return True

    def try_first(self, problem: Problem, what: str) -> None:
        """The problem that called for the trial."""
        if self.job.only == PASSES:
            self.try_pass(what, problem, str(problem))
            return
        found = [choice for choice in offers(self.entry, problem) if choice.tactic.name == what]
        if not found:
            sys.exit(f"a new process is not offered {what}")
        any(map(self.try_stand_in, stand_ins(found[0])))  # until one is not refused

    def try_stand_in(self, choice: Choice) -> bool:
        label = f"{choice.tactic.name}, {choice.problem}"
        build = functools.partial(assemble, choice)
        return self.test(str(self.job.only), label, build, lambda: verify(build(), choice.problem))

    def run(self) -> None:
        job = self.job
        if (status := self.entry.status(job.device)).version != job.version:
            sys.exit(f"a new process finds {status.reason or f'version {status.version}'}")
        if job.first:
            problem, layout, what = job.first
            known_layouts[layout.name] = layout
            self.try_first(problem, what)
        deadline = time.monotonic() + job.seconds
        for number, case, choices, passes in steps(self.entry, job.device, job.steps):
            self.step, self.samples = number, shared_samples()
            if time.monotonic() > deadline:
                self.say(runner.TIMED_OUT)
                return
            for choice in choices:
                if self.wants(Trial.of(choice).name):
                    self.try_choice(choice, case)
            for kind, problem in passes if self.wants(PASSES) else ():
                self.try_pass(kind, problem, str(case))
            self.say(runner.STEP)
        self.say(runner.FINISHED)


def _end_with_parent(folder: Path, pipe: int) -> None:
    """The pipe closes on a living child only where the parent had no chance to stop it."""
    os.read(pipe, 1)
    shutil.rmtree(folder, ignore_errors=True)
    system.stop_self()


def main(folder: Path, pipe: int) -> None:
    """Do the job in the folder."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # although the parent may ignore it
    threading.Thread(target=_end_with_parent, args=(folder, pipe), daemon=True).start()
    job = pickle.loads((folder / runner.JOB).read_bytes())
    configure(cache_dir=job.settings.cache_dir, frozen=job.settings.frozen)
    torch.set_num_threads(min(torch.get_num_threads(), _THREADS))
    with (folder / runner.EVENTS).open("a") as events:
        child = Child(job, events)
        if error := device_error(job.device):
            child.say(runner.BLOCKED, text=f"{runner.NO_DEVICE} ({summary(error)})")
            os._exit(1)
        with runtime(job.device.type).activate(job.device.index):
            child.run()


if __name__ == "__main__":
    main(Path(sys.argv[1]), system.take_parent_pipe())
