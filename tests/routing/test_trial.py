"""An unproven tactic must first survive a subprocess."""

import itertools
import json
import os
import time
from types import SimpleNamespace

import pytest

import gemm_router as gr
from doubles import Plain, Unproven
from gemm_router.routing.trust import runner, trials
from oracle import close, expected, operands


@pytest.fixture
def unproven(tmp_path):
    """Each call registers the backend anew, as another process would."""
    gr.configure(cache_dir=tmp_path / "cache", disable="cpu")
    (tmp_path / "log").mkdir()

    def register(*args, **kwargs):
        if "unproven" in [status.name for status in gr.list_backends("cpu")]:
            gr.unregister_backend("unproven")
        gr.register_backend(backend := Unproven(tmp_path / "log", *args, **kwargs))
        return backend

    return register


def assert_right():
    x, w = operands()
    close(gr.route(x, w), expected(x, w))
    return gr.explain(x, w)


def test_a_pass_is_stored_by_version(unproven, tmp_path, fresh_processes):
    backend = unproven()
    assert assert_right().backend == "unproven"
    assert len(backend.processes()) == 2 and os.getpid() in backend.processes()
    (path,) = (tmp_path / "cache/trials").glob("*.json")
    assert (
        json.loads(path.read_text()).items() >= {"version": 1, "passed": True, "stamp": "1"}.items()
    )

    with gr.settings(frozen=True):
        unproven()
        assert assert_right().backend == "unproven"
        unproven(version="2")
        with pytest.warns(gr.RouterWarning, match="frozen.*selftest --backend unproven"):
            assert assert_right().backend == "torch"
    assert len(backend.processes()) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("fate", "text"), [("crash", "Segmentation fault"), ("ragged", "column")])
def test_a_failure_never_runs_here_and_is_remembered(unproven, fate, text):
    backend = unproven(fate)
    with pytest.warns(gr.RouterWarning, match=text):
        assert_right()
    unproven(fate)
    assert text in assert_right().rejected["unproven"]
    assert len(backend.processes()) == 1 and os.getpid() not in backend.processes()


@pytest.mark.slow
def test_a_hang_meets_the_time_limit(unproven, monkeypatch):
    backend, real = unproven("hang"), time.monotonic
    # The limit falls as soon as the kernel has hung.
    monkeypatch.setattr(runner, "TIME_LIMIT", 1000.0)
    clock = itertools.count(step=2000)
    late = SimpleNamespace(monotonic=lambda: real() + (next(clock) if backend.processes() else 0))
    monkeypatch.setattr(runner, "time", late)
    with pytest.warns(gr.RouterWarning, match="did not finish"):
        assert_right()
    with pytest.raises(ProcessLookupError):
        os.kill(*backend.processes(), 0)


def test_naming_the_backend_skips_it(unproven):
    backend = unproven()
    gr.route(*operands(), backend="unproven")
    assert backend.processes() == {os.getpid()}


def test_a_backend_that_no_subprocess_can_load_is_passed_over(register, tmp_path):
    gr.configure(cache_dir=tmp_path, disable="cpu")
    mine = register(Plain(proven=False, spoil=lambda *_: None))
    with pytest.warns(gr.RouterWarning, match="backend='mine'"):
        assert assert_right().backend == "torch"
    assert not mine.built and not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize(
    ("text", "kept"), [('{"version": 1, "pas', False), ('{"version": 2}', True)]
)
def test_a_damaged_verdict_is_replaced_and_a_newer_one_is_left(
    unproven, tmp_path, monkeypatch, text, kept
):
    held = []
    monkeypatch.setattr(trials, "_run", lambda *asked: held.append(asked) or trials.Verdict(True))
    unproven(), assert_right()
    (path,) = (tmp_path / "cache/trials").glob("*.json")
    path.write_text(text)
    unproven()
    assert assert_right().backend == "unproven" and len(held) == 2
    assert (path.read_text() == text) == kept


def test_a_cache_that_cannot_be_written(unproven, tmp_path, monkeypatch):
    held = []
    monkeypatch.setattr(trials, "_run", lambda *asked: held.append(asked) or trials.Verdict(True))
    (tmp_path / "cache").touch()
    unproven()
    gr.route(*operands(1))
    assert assert_right().backend == "unproven" and len(held) == 1
