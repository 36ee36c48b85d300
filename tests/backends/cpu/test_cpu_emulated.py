"""The AVX-512 and AMX kernels' logic, through SIMDe and a mock, where they cannot run."""

import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import filelock
import pytest
import torch

import gemm_router as gr
from gemm_router.registry import entry_of
from gemm_router.testing import Case, all_cases, random_cases, suite
from gemm_router_cpu import binding, library
from gemm_router_cpu.rules import CpuBackend
from oracle import operands
from paths import ROOT

pytestmark = pytest.mark.slow

EMULATION = Path(__file__).parent / "emulation"
SOURCE = ROOT / "backends/gemm_router_cpu/csrc"
KEPT = ROOT / "build/emulation"
COMPILE = [
    *("c++", "-std=c++17", "-O1", "-march=native", "-fopenmp", "-Wno-psabi"),
    *("-shared", "-fPIC", "-fvisibility=hidden"),
    *(f"-I{folder}" for folder in (EMULATION, SOURCE, sysconfig.get_path("include"))),
    *(EMULATION / "entry.cpp", SOURCE / "python/module.cpp", SOURCE / "threads/schedule.cpp"),
]
CASES = [*all_cases(), *random_cases(2, 40), Case(2, 2100, 531, memory="transposed")]


def build():
    """The module's file. It is kept between runs, until anything that it is made from changes."""
    # The macros include the versions of SIMDe and of the compiler, and this CPU's features.
    macros = subprocess.run(
        ["c++", "-march=native", "-dM", "-E", "-xc++", "-"],
        input=b"#include <simde/simde-common.h>",
        capture_output=True,
    )
    if macros.returncode and not os.environ.get("CI"):
        pytest.skip("needs SIMDe's headers (Debian's libsimde-dev)")
    files = sorted(path for top in (EMULATION, SOURCE) for path in top.rglob("*") if path.is_file())
    inputs = (COMPILE, sorted(macros.stdout.splitlines()), [(f, f.read_bytes()) for f in files])
    target = KEPT / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"
    KEPT.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(KEPT / "lock"):
        if not target.exists():
            for stale in KEPT.glob("*.so"):
                stale.unlink()
            subprocess.run([*COMPILE, "-o", KEPT / "partial.so"], check=True)
            (KEPT / "partial.so").rename(target)
    return target


@pytest.fixture(scope="module")
def emulated():
    target = build()
    spec = importlib.util.spec_from_file_location("_native", target)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    backend = CpuBackend()
    backend.native = lambda: module
    return backend


@pytest.fixture(autouse=True)
def two_threads(threaded_kernels):
    """For the kernels alone, in place of this folder's fixture."""


@pytest.mark.parametrize("case", CASES, ids=str)
def test_avx512_and_amx(emulated, case):
    """They run together, and so share the case's operands and references."""
    has_tiles = case.m > 1 and (case.dtype == "bf16" or case.act_quant == "int8")
    wanted = {"avx512", *["amx"] * has_tiles} - set(library.load().instruction_sets())
    if not wanted:
        pytest.skip("they run on this machine, in the conformance suite")
    offered = suite.choices(entry_of(emulated), case, "cpu")
    ran = suite.run_choices(case, [choice for choice in offered if choice.tactic.name in wanted])
    assert {f"cpu/{isa} on plain" for isa in wanted} <= set(ran)


@pytest.mark.parametrize("isa", ["avx512", "amx"])
@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize("group", [32, 128, -1])
def test_int8_arithmetic_gives_the_portable_kernels_sums(emulated, isa, format, group):
    x, w = operands(67, 46, 1056)
    w = gr.pack(gr.quantize(w, format, group_size=group), backend="cpu")
    for m in (1, 2, 11, 67):
        problem, outs = gr.explain(x[:m], w, act_quant="int8").problem, torch.empty(2, m, 46)
        for out, native, name in zip(
            outs, (emulated.native(), library.load()), (isa, "portable"), strict=True
        ):
            binding.bind(native, problem, binding.Config(name))(out, x[:m], w, gr.Extras())
        torch.testing.assert_close(*outs, rtol=1e-5, atol=1e-5)
