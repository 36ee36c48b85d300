"""The package, built and installed away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from paths import ROOT

pytestmark = pytest.mark.install
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT = """
import sys, torch, gemm_router as gr
assert gr.__file__.startswith(sys.prefix)
# Small integers, which INT4 holds and float32 sums exactly in any order.
x, w = torch.arange(192.0).view(3, 64) % 11 - 5, torch.arange(2048.0).view(32, 64) % 15 - 7
assert torch.equal(gr.route(x, gr.pack(gr.quantize(w, "int4"))), x @ w.T)
print(*gr.stats().plans_by_backend)
"""
ONE_RUNTIME = """
import torch, gemm_router as gr, gemm_router.routing.dispatch._fast_path
gr.route(torch.ones(64, 512), torch.ones(512, 512), backend="cpu")
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line})
"""
OWN_THREADS = """
import os, signal, torch, gemm_router as gr
torch.set_num_threads(3)
gr.configure(backends="cpu", verify=False)
x, w = torch.arange(64 * 4096.0).view(64, -1) % 11 - 5, torch.arange(64 * 4096.0).view(64, -1) % 15
want = x @ w.T

def route():
    before = len(os.listdir("/proc/self/task"))
    found = [gr.route(x[:m], w[:n]) for m, n in ((64, 64), (1, 32))]  # the second splits K
    started = len(os.listdir("/proc/self/task")) - before
    assert torch.equal(found[0], want) and torch.equal(found[1], want[:1, :32])
    return started

assert (route(), route()) == (2, 0)
if not os.fork():
    signal.alarm(60)
    os._exit(route() != 2)  # at a normal exit, torch would join the parent's threads
assert os.wait()[1] == 0
route()
"""


def run(*command, cwd, **variables):
    return subprocess.run(
        command, cwd=cwd, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.fixture
def source(tmp_path):
    """A repository of the tracked files as they are now, with nothing built."""
    folder = tmp_path / "source"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "test"],
    ):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture
def home(tmp_path):
    return tmp_path / "environment"


@pytest.fixture
def install(tmp_path, home):
    """Installs into a new environment that borrows this one's dependencies, but not the package."""
    borrowed = tmp_path / "borrowed"
    venv.create(home)
    borrowed.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "gemm_router" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    next(home.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(str(borrowed))

    def install(requirement, **variables):
        python = home / "bin/python"
        run(
            python,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--no-cache-dir",
            requirement,
            cwd=home,
            **variables,
        )
        statuses = json.loads(run(home / "bin/gemm-router", "list-backends", "--json", cwd=home))
        return run(python, "-c", SCRIPT, cwd=home).strip(), {
            status["name"]: status for status in statuses
        }

    return install


@pytest.fixture
def wheel():
    found = list(ROOT.glob("dist/*.whl"))
    assert len(found) == 1, "run `make wheel` first"
    return found[0]


def test_the_wheel_has_both_modules_and_no_library(wheel):
    assert "-cp311-abi3-manylinux_2_28_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        binaries = sorted(Path(name).name for name in archive.namelist() if ".so" in name)
    assert binaries == ["_fast_path.abi3.so", "_native.abi3.so"]


@pytest.mark.network
def test_the_wheel_runs_a_model_with_no_compiler(wheel, install, home):
    bare = {"PATH": str(home / "bin"), "CC": "/nonexistent/cc", "CXX": "/nonexistent/c++"}
    assert install(wheel, **bare)[0] == "cpu"

    def python(*arguments):
        return run(home / "bin/python", *arguments, cwd=home, **bare)

    (runtime,) = python("-c", ONE_RUNTIME).split()
    assert Path(runtime).parent == Path(torch.__file__).resolve().parent / "lib"
    prompt = ("--prompt", "What is the capital of France?", "--tokens", "8", "--rounds", "1")
    out = python(ROOT / "examples/generate.py", *prompt)
    assert out.count("Paris") == out.count("tokens/s") > 0 and "'cpu'" in out
    assert "down_proj" in python("-m", "gemm_router.cli", "explain", "--model", MODEL)


def test_a_git_url(source, install):
    assert install(f"git+{source.as_uri()}")[0] == "cpu"


def test_with_a_compiler_that_lacks_openmp(source, install, home, tmp_path):
    """To save minutes, it builds only the portable kernels, and does not optimise them."""
    for entry in source.glob("backends/gemm_router_cpu/csrc/isa/*/entry.cpp"):
        entry.write_text(re.sub("#ifdef __(x86_64|aarch64)__", "#if 0", entry.read_text()))
    compiler = tmp_path / "c++"
    compiler.write_text('#!/bin/sh\ncase " $* " in *" -fopenmp "*) exit 1; esac; exec c++ "$@" -O0')
    compiler.chmod(0o755)
    assert install(source, CXX=str(compiler))[1]["cpu"]["available"]
    assert b"libgomp" not in next(home.rglob("_native.abi3.so")).read_bytes()
    run(home / "bin/python", "-c", OWN_THREADS, cwd=home)


def test_without_a_compiler(source, install):
    winner, statuses = install(source, CC="/nonexistent/cc", CXX="/nonexistent/c++")
    assert winner == "torch" and "install a C++17 compiler" in statuses["cpu"]["reason"]
