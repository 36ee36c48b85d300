"""The core and the `torch` backend, without the names that Windows lacks."""

import ast
import os
import subprocess
import sys

import pytest

from paths import ROOT

# What files other than system.py may use. Python's manual lists each as available on Windows.
PORTABLE = {
    "os": "PathLike _exit cpu_count devnull environ fspath fstat fsync getpid path pathsep read "
    "replace",
    "signal": "SIGABRT SIGINT default_int_handler signal",
    **dict.fromkeys(("fcntl", "grp", "mmap", "posix", "pwd", "resource", "select", "termios"), ""),
}
# The libraries that it imports first look for these names only because they are on Linux.
REMOVAL = """
import asyncio, concurrent.futures.process, os, platformdirs, signal, subprocess, sys, torch
for name in '''
    fork register_at_fork killpg setsid getpgid setpgid geteuid getuid sysconf uname fchmod
    sched_getaffinity RTLD_NOLOAD O_NOFOLLOW O_CLOEXEC O_NONBLOCK
'''.split():
    vars(os).pop(name, None)
for name in "SIGKILL SIGHUP SIGALRM SIGSTOP SIGUSR1 SIGQUIT alarm pthread_sigmask".split():
    delattr(signal, name)
sys.modules.update(dict.fromkeys(("fcntl", "grp", "pwd", "resource", "termios")))

start = subprocess.Popen.__init__
def start_as_windows(self, *args, pass_fds=(), preexec_fn=None, start_new_session=False, **rest):
    assert not pass_fds and not preexec_fn
    start(self, *args, **rest)
subprocess.Popen.__init__ = start_as_windows
"""
PROGRAM = """
import os, pathlib, sys, warnings, torch
assert not hasattr(os, "killpg")
import gemm_router as gr, gemm_router.cli, doubles
from gemm_router.kit import BuildCache
from gemm_router.tuning import timer
warnings.simplefilter("error", gr.RouterWarning)
folder, x, w = pathlib.Path(sys.argv[1]), torch.ones(2, 32), torch.ones(16, 32)
assert not [status for status in gr.list_backends("cpu") if "Error" in (status.reason or "")]

timer.COLD_BYTES = 1 << 16
with gr.autotune():
    assert gr.route(x, w).eq(32).all()
assert gr.explain(x, w).source == "tuned" and (folder / "cache/tuning.json").exists()
assert gr.route(x, gr.quantize(w, "int8"), backend="torch").round().eq(32).all()

cache = BuildCache("mine", lambda record, at: (at / "kernel").touch(), memory=1 << 20)
assert (cache.get((1,)) / "kernel").is_relative_to(folder / "cache") and cache.has((1,))

(folder / "log").mkdir()
gr.register_backend(tried := doubles.Unproven(folder / "log", "crash"))
with warnings.catch_warnings(record=True, action="always") as caught:
    assert gr.route(x[:1], w).eq(32).all()
assert any("ended its process" in str(one.message) for one in caught), caught
assert len(tried.processes()) == 1 and os.getpid() not in tried.processes()
"""


def names_used(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Attribute(value=ast.Name(id="os" | "signal" as module), attr=name):
                yield module, name
            case ast.ImportFrom(module=module, names=names):
                yield from ((module, one.name) for one in names)
            case ast.Import(names=names):
                yield from ((one.name, "*") for one in names if PORTABLE.get(one.name) == "")


def test_only_one_file_has_posix_names():
    folders = (ROOT / "gemm_router", ROOT / "backends/gemm_router_torch")
    found = {
        (str(path.relative_to(ROOT)), module, name)
        for folder in folders
        for path in folder.rglob("*.py")
        for module, name in names_used(path)
        if module in PORTABLE and name not in PORTABLE[module].split()
    }
    assert {path for path, *_ in found} == {"gemm_router/system.py"}, sorted(found)


@pytest.mark.slow
def test_routing_tuning_building_and_a_trial_with_those_names_removed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(REMOVAL)  # which the trial's process runs too
    variables = {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "GEMM_ROUTER_CACHE_DIR": str(tmp_path / "cache"),
    }
    command = [sys.executable, "-c", PROGRAM, tmp_path]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
