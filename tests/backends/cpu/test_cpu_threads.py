"""The kernels' threads. tests/packaging runs a whole build that has its own pool."""

import subprocess
from pathlib import Path

import pytest
import torch

from gemm_router_cpu import library
from paths import ROOT


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("threads") / "parallel"
    source, headers = Path(__file__).with_name("parallel.cpp"), "backends/gemm_router_cpu/csrc"
    command = ["c++", "-std=c++17", "-pthread", f"-I{ROOT / headers}", source, "-o", path]
    subprocess.run(command, check=True)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("test", ["sizes", "sleeping", "callers", "forking"])
def test_parallel_without_openmp(program, test):
    result = subprocess.run([program, test], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


def test_torch_brings_the_openmp_runtime_that_the_wheel_leaves_out():
    bundled = set(Path(torch.__file__).resolve().parent.glob("lib/libgomp*"))
    if not bundled:
        pytest.skip("this torch is not one of PyTorch's own wheels for Linux")
    library.load()
    maps = Path("/proc/self/maps").read_text().splitlines()
    assert {Path(line.split()[-1]) for line in maps if "/libgomp.so" in line} == bundled
