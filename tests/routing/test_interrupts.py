"""Ctrl-C or a lack of memory, at any point of slow work, leaves nothing behind."""

import contextlib
import errno
import glob
import inspect
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import filelock
import psutil
import pytest
import torch

import gemm_router as gr
from doubles import Passes, Plain
from gemm_router.kit import BuildCache
from gemm_router.registry import Registry
from gemm_router.routing.trust import runner
from gemm_router.settings import current
from gemm_router.tuning import entries
from oracle import close, expected, operands
from racing import Racer, chosen, path, product, restart, tune  # noqa: F401

PACKAGE = str(Path(gr.__file__).parent)
either = pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])


class Striker:
    """Raises once a run, at the next line of ours that has not had its turn.

    Python delivers a signal on entering a function or after a call into C, so those are the points.
    """

    def __init__(self, error, within):
        self.error, self.within = error, tuple(f"{PACKAGE}/{name}" for name in within)
        self.struck, self.place = set(), None
        assert all(glob.glob(f"{name}*") for name in self.within), "a module has moved"

    def __call__(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(self.within):
            resumes = frame.f_code.co_flags & inspect.CO_GENERATOR  # closing one is no such point
            place = (frame.f_code.co_filename, frame.f_lineno, event)
            if place not in self.struck and not (resumes and event == "call"):
                self.struck.add(place)
                self.place = place
                raise self.error

    def strikes(self, work):
        """Whether there was still such a line."""
        self.place, outer = None, sys.getprofile()
        with warnings.catch_warnings(), contextlib.suppress(self.error):
            warnings.filterwarnings("ignore", ".*memory ran out")
            sys.setprofile(self)
            try:
                work()
            finally:
                sys.setprofile(outer)
            assert self.error is MemoryError or not self.place, f"swallowed at {self.place}"
        return self.place is not None


@pytest.fixture
def at_every_point(tmp_path, monkeypatch):
    """Runs `work` on an empty cache, and yields each time that it was struck and left nothing."""
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "tmp"))
    scratch.mkdir()

    def each(error, work, within=("",), prepare=restart):
        striker, children = Striker(error, within), psutil.Process().children()
        for number in itertools.count():
            gr.configure(cache_dir=(cache := tmp_path / str(number)))
            prepare()
            before = current(), torch.is_grad_enabled()
            if not striker.strikes(work):
                assert number > 10 and psutil.Process().children() == children
                return
            assert (current(), torch.is_grad_enabled()) == before, striker.place
            assert not list(scratch.iterdir()), striker.place
            for left in cache.rglob("*"):
                assert left.suffix != ".draft" and not left.name.startswith("tmp"), striker.place
                if left.suffix == ".lock":
                    with filelock.FileLock(left, timeout=0):
                        pass
            yield cache, striker.place

    return each


@pytest.mark.slow
@either
def test_in_a_check(at_every_point, register, error):
    """The wrong kernel must not slip through, nor the right one or its pass be blamed."""
    register(Plain("wrong", {"passes"}, lambda out, *_: out.zero_(), priority=200))
    right, passes = register(Plain("right", {"passes"})), register(Passes())
    x, w = operands(2, 8, 8)
    want, call = expected(x, w, activation="silu"), lambda: gr.route(x, w, activation="silu")
    warnings.filterwarnings("ignore", "wrong/only failed its check")
    for _, place in at_every_point(error, call):
        close(call(), want)
        right.calls, passes.calls = [], []
        call()
        assert len(right.calls) == len(passes.calls) == 1, place


@either
def test_in_a_build(at_every_point, error):
    def compile(record, folder):
        for name in "ab":
            (folder / name).write_text(gr.kit.bucket(9) * name)

    builds = BuildCache("mine", compile, memory=1)
    for _, place in at_every_point(error, lambda: builds.get((1,))):
        assert [len((builds.get((1,)) / name).read_text()) for name in "ab"] == [12, 12], place
    for thread in threading.enumerate():
        if thread.name.endswith("(report)"):
            thread.join(10)
            assert not thread.is_alive()


@pytest.mark.slow
@either
def test_in_a_tuning_run(at_every_point, register, error):
    register(Racer(default=100, slow=300))
    gr.configure(backends="racer")
    x, w = product(1, 8, 8)
    within = (
        "tuning",
        "kit",
        "settings",
        "ops/autotune",
        "routing/autotune",
        "routing/ranking/tuned",
    )
    for cache, place in at_every_point(error, lambda: tune(x, w), within):
        if (stored := cache / "tuning.json").exists():
            assert len(entries.loads(stored.read_bytes())) == 1, place
        assert gr.explain(x, w).tactic == "default", place
        tune(x, w)
        (race,) = entries.loads(stored.read_bytes())
        assert [timing.tactic for timing in race.timings] == ["default", "slow"], place


def test_a_block_that_goes_on_after_ctrl_c_still_tunes(register):
    def interrupted(*_):
        raise KeyboardInterrupt

    racer = register(Racer(slow=300, fast=100))
    racer.spoil["fast"] = interrupted
    with gr.autotune():
        with pytest.raises(KeyboardInterrupt):
            gr.route(*product())
        racer.spoil.clear()
        gr.route(*product())
    assert chosen(*product()) == "racer/fast tuned"


@either
def test_while_plugins_load(at_every_point, monkeypatch, error):
    module, fresh = sys.modules["gemm_router.registry"], []
    points = [p for p in module.entry_points(group="gemm_router") if p.name in ("cpu", "torch")]
    monkeypatch.setattr(module, "entry_points", lambda group: points)
    work, prepare = lambda: fresh[-1].entries(), lambda: fresh.append(Registry())
    for _, place in at_every_point(error, work, prepare=prepare):
        assert {name: e.error for name, e in work().items()} == {"cpu": "", "torch": ""}, place


@pytest.mark.slow
@either
def test_in_a_trial(at_every_point, register, monkeypatch, tmp_path, error):
    """In place of Python, the child is a script that passes at once."""
    shell = tmp_path / "python"
    shell.write_text("""#!/bin/sh\necho '["finished", "", "", 1]' >> "$4/events"\n""")
    shell.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(shell))
    monkeypatch.setattr(runner, "_POLL_SECONDS", 0.005)
    mine, (x, w) = register(Plain(proven=False)), operands(1, 8, 8)
    within, children = ("routing/trust", "kit"), psutil.Process().children()
    for _, place in at_every_point(error, lambda: gr.route(x, w), within):
        assert psutil.Process().children() == children, place
        mine.calls = []
        close(gr.route(x, w), expected(x, w))
        assert mine.calls, place


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL], ids=lambda sent: sent.name)
def test_a_trial_that_is_compiling_ends_with_its_parent(tmp_path, sent):
    script = """
import signal, sys, pathlib, torch, gemm_router as gr, doubles
signal.signal(signal.SIGINT, signal.default_int_handler)
gr.register_backend(doubles.Compiling(pathlib.Path(sys.argv[1])))
gr.route(torch.ones(1, 8), torch.ones(8, 8))
"""
    log, scratch, cache = (tmp_path / name for name in ("log", "tmp", "cache"))
    log.mkdir(), scratch.mkdir()
    own = {
        "TMPDIR": scratch,
        "GEMM_ROUTER_CACHE_DIR": cache,
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with subprocess.Popen([sys.executable, "-c", script, log], env=os.environ | own) as parent:
        try:
            wait_for(lambda: len(list(log.iterdir())) == 2)
        finally:
            parent.send_signal(sent)
    assert parent.returncode == -sent
    wait_for(lambda: all(has_ended(int(file.name)) for file in log.iterdir()))
    assert not list(scratch.iterdir())
    assert {left.suffix for left in cache.glob("*/*")} == {".lock"}


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)),
        RuntimeError("std::bad_alloc"),
        RuntimeError("CUDA error: out of memory"),
    ],
    ids=str,
)
def test_a_lack_of_memory_is_known_by_its_other_names(register, error):
    def fail(*_):
        raise error

    mine, (x, w) = register(Plain(spoil=fail)), operands()
    with pytest.raises(type(error)):
        gr.route(x, w)
    assert gr.explain(x, w).backend == mine.name
