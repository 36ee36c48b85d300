"""The kernels' own pool of threads. tests/packaging runs a whole build that uses it."""

import subprocess
from pathlib import Path

import pytest

from paths import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("threads") / "parallel"
    source, headers = Path(__file__).with_name("parallel.cpp"), "backends/gemm_router_cpu/csrc"
    command = ["c++", "-std=c++17", "-pthread", f"-I{ROOT / headers}", source, "-o", path]
    subprocess.run(command, check=True)
    return path


@pytest.mark.parametrize("test", ["sizes", "sleeping", "callers", "forking"])
def test_parallel_without_openmp(program, test):
    result = subprocess.run([program, test], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
