"""`make soak`: a million shapes, operands past 2^31 elements, and the sanitizers."""

import os
import shutil
import subprocess
import sys
import sysconfig
import timeit

import psutil
import pytest
import torch
import torch.nn.functional as F

import gemm_router as gr
from paths import ROOT

pytestmark = [pytest.mark.soak, pytest.mark.all_backends]

SHAPES = int(os.environ.get("SOAK_SHAPES", 1_000_000))
SANITIZED = [
    "backends/cpu/test_cpu.py",
    "backends/cpu/test_cpu_blockwise.py",
    "backends/test_conformance.py",
    "ops/test_experts.py",
    "routing/test_fast_path.py",
]
# Every run imports this file, and few run it.
assert all((ROOT / "tests" / name).exists() for name in SANITIZED), "a file of tests has moved"


def hit_times(x, w):
    """`F.linear` is the control, since a machine's pace drifts over a run this long."""
    calls = {"a hit": lambda: gr.route(x, w), "F.linear": lambda: F.linear(x, w)}
    turns = [
        {name: timeit.timeit(call, number=1000) for name, call in calls.items()} for _ in range(200)
    ]
    return ", ".join(f"{name} {min(t[name] for t in turns) * 1e3:.2f} µs" for name in calls)


def test_memory_stays_flat_and_a_hot_plan_survives():
    gr.configure(verify=False)
    memory, hot, sizes = torch.ones(10_000), (torch.ones(1, 128), torch.ones(8, 128)), []
    gr.route(*hot)
    print(f"\nWith {gr.stats().memo_size} in the memo: {hit_times(*hot)}")
    before = gr.stats().plans
    for i in range(SHAPES):
        m, n, k = (1 + digit for digit in (i % 100, i // 100 % 100, i // 10_000))
        gr.route(*(memory[: rows * k].view(rows, k) for rows in (m, n)))
        if i % 100 == 0:
            gr.route(*hot)
        if (i + 1) % (SHAPES // 10) == 0:
            sizes.append(psutil.Process().memory_info().rss >> 20)
    print(f"With {gr.stats().memo_size} in the memo: {hit_times(*hot)}")
    print(f"MiB after each tenth of {SHAPES:,} shapes:", *sizes)
    assert gr.stats().plans == before + SHAPES  # so the hot plan was never made again
    assert max(sizes[4:]) < sizes[3] + 20


@pytest.mark.parametrize("large", ["weight", "packed weight", "x", "out"])
def test_more_than_2_31_elements(large):
    """Only the last rows and columns are not zero, and they lie past that many."""
    m, n, k = {"x": (33_000, 16, 65_536), "out": (33_000, 65_536, 32)}.get(
        large, (2, 33_008, 65_536)
    )
    x, codes = torch.zeros(m, k, dtype=torch.bfloat16), torch.zeros(n, k, dtype=torch.int8)
    x[-1, -2:], codes[-1, -2:] = torch.tensor([3, 5]), torch.tensor([7, -2])
    w = gr.QTensor.from_parts("int8", codes, torch.ones(n, 1))
    gr.configure(verify=False, backends="cpu")
    y = gr.route(x, gr.pack(w) if large == "packed weight" else w)
    assert y[-1, -1] == 11 and y.count_nonzero() == 1


def test_the_native_code_is_clean_under_the_sanitizers(tmp_path):
    for name in ("gemm_router", "backends", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    flags = ["-O1", "-g1", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    routing, cpu = tmp_path / "gemm_router/routing/dispatch", tmp_path / "backends/gemm_router_cpu"
    kernels = ["c++", "-std=c++17", "-fopenmp", *cpu.rglob("*.cpp"), "-o", cpu / "_native.abi3.so"]
    kernels.append(f"-I{cpu / 'csrc'}")
    for command in (
        ["cc", routing / "_fast_path.c", "-o", routing / "_fast_path.abi3.so"],
        kernels,
    ):
        subprocess.run([*command, *flags], check=True)
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    library = subprocess.check_output(["c++", "-print-file-name=libstdc++.so"], text=True).strip()
    variables = {
        "LD_PRELOAD": f"{runtime} {library}",  # the second, so that it can follow torch's throws
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
        "PYTHONPATH": os.pathsep.join(map(str, (tmp_path, tmp_path / "backends"))),
    }
    files = [tmp_path / "tests" / name for name in SANITIZED]
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-knot TestTorch", *files]
    subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True)
