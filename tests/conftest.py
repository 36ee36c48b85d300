import importlib
import os
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import fork_server
import gemm_router as gr
from gemm_router import cli, errors
from gemm_router.registry import registry
from gemm_router.tuning import timer
from paths import SUPPORT

settings_module = importlib.import_module("gemm_router.settings")
CORE = ("cpu", "torch")
pytest_plugins = ["logs", "overheads", "selection", "vllm_fixtures"]
HAS_GPU = torch.accelerator.is_available()

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(SUPPORT)]))
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # its pool would import torch again
os.environ["TORCH_DYNAMO_RUN_GC_AFTER_COMPILE"] = "0"
# Most operands here are too small to repay waking a thread. Tests of threads ask for them.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
runpy.run_path(str(SUPPORT / "sitecustomize.py"))


def pytest_collection_finish():
    fork_server.install()  # not sooner, or xdist's workers would be forks too


def pytest_addoption(parser):
    parser.addoption("--kernel-cache", type=Path, help="keep compiled kernels here between runs")


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory, pytestconfig):
    """One cache for the run. Built-in tactics that are unproven here have their trials first."""
    folder = pytestconfig.getoption("kernel_cache") or tmp_path_factory.mktemp("cache")
    optional = registry.entries().keys() - CORE
    for invariant in (False, True):
        with gr.settings(cache_dir=folder, batch_invariant=invariant, disable=optional):
            gr.route(torch.ones(1, 32), gr.quantize(torch.ones(16, 32), "int4"))
    return folder.absolute()


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, shared_cache):
    """Each test has default settings, no plans, no past warnings and its own registrations.

    It sees the optional backends only if a marker says so.
    """
    for name in [name for name in os.environ if name.startswith("GEMM_ROUTER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GEMM_ROUTER_CACHE_DIR", str(shared_cache))
    monkeypatch.setattr(
        settings_module, "_process", settings_module.Settings(cache_dir=str(shared_cache))
    )
    entries = registry.entries()
    if not any(map(request.node.get_closest_marker, ("all_backends", "vendors", "vllm", "sglang"))):
        entries = {name: entries[name] for name in CORE}
    monkeypatch.setattr(registry, "_entries", entries)
    monkeypatch.setattr(errors, "_warned", {})
    registry.generation += 1
    # Seeding a GPU that is not in use records a whole traceback, which is slower than most tests.
    (torch if HAS_GPU else torch.default_generator).manual_seed(0)


@pytest.fixture(params=["cpu", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def register():
    def add(backend):
        gr.register_backend(backend)
        return backend

    return add


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def threaded_kernels(monkeypatch):
    """The `cpu` backend gets two threads, while torch, and so the reference, stays on one."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


@pytest.fixture
def fresh_processes(monkeypatch):
    """Python's subprocesses start from nothing, and not from the fork server."""
    monkeypatch.setattr(subprocess, "Popen", fork_server.RealPopen)


@pytest.fixture
def command(monkeypatch, capsys):
    monkeypatch.setattr(timer, "COLD_BYTES", 1 << 16)
    monkeypatch.setattr(timer, "_SETTLE_SECONDS", 0)
    sample = timer.sample  # no test judges real times, so a call or two will do
    monkeypatch.setattr(timer, "sample", lambda call, device, seconds: sample(call, device, 1e-4))
    monkeypatch.setenv("COLUMNS", "200")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["gemm-router", *line.split()])
        with pytest.raises(SystemExit) as ended, warnings.catch_warnings():
            cli.main()
        return ended.value.code or 0, *capsys.readouterr()

    return run
