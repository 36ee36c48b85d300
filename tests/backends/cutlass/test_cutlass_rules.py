"""The cutlass backend with no toolkit: its rules, its layout, and its faults."""

import functools
import os
import sys
from dataclasses import replace

import pytest
import torch

import gemm_router as gr
import installs
from gemm_router.registry import Entry
from gemm_router.routing.ranking.rank import Ranking
from gemm_router.testing import Case
from gemm_router.testing.suite import choices, in_each_layout
from gemm_router_cutlass import builds, toolkit
from gemm_router_cutlass.families import ARCHS
from gemm_router_cutlass.layout import FRAGMENTS
from gemm_router_cutlass.rules import CutlassBackend

pytestmark = pytest.mark.all_backends

ENTRY = Entry("cutlass", CutlassBackend())
NVFP4 = {"format": "nvfp4", "act_quant": "nvfp4"}
SIZES = (64, 256, 512)


def in_layout(problem, layout):
    every = {one.weight.layout: one for one in in_each_layout(ENTRY, problem)}
    return every[layout.name] if layout else problem


def ask(arch, case, layout=None):
    return Ranking(in_layout(case.problem(arch), layout), [ENTRY])


def sources(arch, case):
    return {choice.tactic.config.build.source for choice in choices(ENTRY, case, arch)}


@pytest.mark.parametrize(
    ("options", "archs"),
    [
        ({"dtype": "f16"}, ARCHS),
        ({"dtype": "bf16"}, ARCHS[1:]),
        ({"dtype": "f32"}, ()),
        ({"format": "fp8", "act_quant": "fp8"}, ("sm_89", "sm_90")),
        ({"format": "fp8_block", "act_quant": "fp8_block"}, ("sm_90",)),
        ({"format": "int4"}, ("sm_90",)),
        ({"format": "int4", "dtype": "f16"}, ARCHS),
        ({"format": "nvfp4", "dtype": "f16"}, ARCHS),
        (NVFP4, ("sm_100", "sm_120")),
        ({"form": "grouped", "groups": 4}, ("sm_90",)),
        ({"form": "batched", "groups": 4}, ()),
    ],
    ids=str,
)
def test_each_family_has_its_architectures(options, archs):
    every = ("sm_70", *ARCHS, "sm_103", "sm_121", "gfx942", "pvc")
    assert tuple(arch for arch in every if sources(arch, Case(*SIZES, **options))) == archs


@pytest.mark.parametrize("parts", [(), ("input_scale",), ("global_scale",)])
@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_nvfp4_is_best_over_swizzled_scales(arch, parts):
    case = Case(*SIZES, **NVFP4, parts=parts, operands=("bias",), memory="stacked")
    best = max(choices(ENTRY, case, arch), key=lambda choice: choice.tactic.priority)
    assert (best.inner.x.layout, best.inner.weight.layout) == ("swizzled", "swizzled")
    assert (best.tactic.priority, best.quantize_pass, best.epilogue_pass) == (40, True, False)
    assert ("x_part:global_scale" in best.inner.features) == ("input_scale" not in parts)


@pytest.mark.parametrize(
    ("arch", "case", "layout", "reason"),
    [
        ("sm_70", Case(*SIZES, "f16"), None, "not sm_70"),
        ("gfx942", Case(*SIZES), None, "it runs on NVIDIA GPUs"),
        ("sm_90", Case(*SIZES, **NVFP4), None, "need sm_100 or sm_120, not sm_90"),
        ("sm_75", Case(*SIZES, "f16", **NVFP4), None, "need sm_100 or sm_120, not sm_75"),
        ("sm_100", Case(64, 256, 528, **NVFP4), None, "K=528 is not a multiple of 32"),
        ("sm_90", Case(64, 252, 512), None, "N=252 is not a multiple of 8"),
        ("sm_90", Case(*SIZES, memory="misaligned"), None, "aligned to 2 bytes"),
        ("sm_90", Case(*SIZES, format="int4"), None, "gr.pack gives INT4 a layout"),
        ("sm_80", Case(*SIZES, format="int4"), FRAGMENTS, "need sm_90, not sm_80"),
        ("sm_90", Case(*SIZES, format="fp8"), None, "bf16 activations and fp8 weights"),
        (
            "sm_90",
            Case(*SIZES, format="int4", options=(("group_size", 32),)),
            FRAGMENTS,
            "64 or more, not 32",
        ),
    ],
)
def test_a_refusal_says_why(arch, case, layout, reason):
    assert reason in ask(arch, case, layout).rejected["cutlass"]


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({"activation": "gelu", "operands": ("bias", "alpha:tensor")}, True),
        ({"activation": gr.SwiGLU()}, False),
        ({"operands": ("bias:f32",)}, False),
        ({"operands": ("residual", "row_scale")}, False),
    ],
)
def test_every_epilogue_and_size_shares_the_plain_products_builds(options, fused):
    def builds_of(ranking):
        return {choice.tactic.config.build for choice in ranking}

    ranking = ask("sm_90", Case(3, 64, 72, **options)).choices
    assert builds_of(ranking) == builds_of(ask("sm_90", Case(*SIZES)).choices)
    assert {choice.epilogue_pass for choice in ranking} == {not fused}


@pytest.mark.parametrize(
    ("arch", "options", "layout", "best"),
    [
        ("sm_90", {}, None, {1: "32x128-streamk", 512: "128x128", 4096: "128x256"}),
        ("sm_80", {}, None, {1: "64x64", 4096: "128x256"}),
        ("sm_100", NVFP4, None, {1: "128x128", 4096: "256x256"}),
        (
            "sm_90",
            {"format": "int4"},
            FRAGMENTS,
            {1: "16x128-streamk", 64: "64x128-streamk", 4096: "256x128"},
        ),
        (
            "sm_75",
            {"format": "int4", "dtype": "f16"},
            None,
            {1: "8x32", 24: "32x64", 512: "64x128"},
        ),
    ],
)
def test_the_default_tile_follows_m(arch, options, layout, best):
    problem = Case(1, 16, 64, **options).problem(arch)
    problem = replace(problem, weight=problem.weight._replace(shape=(4096, 64)))
    problem = in_layout(problem, layout)
    for m, tile in best.items():
        ranking = Ranking(problem.with_rows(m), [ENTRY]).choices
        assert str(ranking[0].tactic.config.tile) == tile


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("size", "symmetric"), [(64, False), (128, True), (-1, False)])
def test_the_int4_layout_is_lossless(size, symmetric, dtype):
    q = gr.quantize(torch.randn(272, 352).to(dtype), "int4", group_size=size, symmetric=symmetric)
    packed = q._in_layout(FRAGMENTS)
    for start, stop in ((0, 272), (128, 200), (256, 272)):
        for name, part in packed._rows(start, stop).parts.items():
            assert part.dtype == q.parts[name].dtype
            assert torch.equal(part, q.parts[name][start:stop])


def test_a_build_depends_on_the_headers_that_it_includes():
    names = {path.name for path in builds.sources_of("weight_only.cu")}
    assert names == {
        "weight_only.cu",
        "weight_only.cuh",
        "activation.cuh",
        "decode.cuh",
        "ptx.cuh",
        "arguments.h",
    }
    used = set().union(*(builds.sources_of(path.name) for path in builds.KERNELS.glob("*.cu")))
    assert used == set(builds.KERNELS.iterdir())


class Machine:
    """A folder that is the whole toolkit. Its nvcc writes half an object, and fails."""

    def __init__(self, root, monkeypatch):
        self.root, self.driver = root, functools.partial(installs.install_driver, monkeypatch)
        self.driver(13000)
        self.program("g++", "")
        self.nvcc("13.0.88")
        self.headers(4, 2)

    def write(self, name, text):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def program(self, name, text):
        self.write(f"bin/{name}", f"#!/bin/sh\n{text}\n").chmod(0o755)

    def nvcc(self, version):
        self.program(
            "nvcc",
            f'[ "$1" = --version ] && echo "release 0, V{version}" && exit 0\n'
            'echo >> "$0.calls"; echo half > kernel.o\n'
            'echo "a.cu(1): error: out of luck"; echo "the last word"; exit 2',
        )

    def headers(self, major, minor):
        self.write("cutlass_library/__init__.py", "")
        numbers = {"MAJOR": major, "MINOR": minor, "PATCH": 0}
        text = "".join(f"#define CUTLASS_{name} {number}\n" for name, number in numbers.items())
        self.write("cutlass_library/source/include/cutlass/version.h", text)

    def remove(self, pattern):
        next(self.root.rglob(pattern)).unlink()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    made = Machine(tmp_path / "toolkit", monkeypatch)
    for name in ("CUDA_HOME", "CUDA_PATH", "NVCC_CCBIN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(made.root / "bin"))
    monkeypatch.syspath_prepend(made.root)
    monkeypatch.delitem(sys.modules, "cutlass_library", raising=False)
    monkeypatch.setattr(toolkit, "_USUAL_HOME", os.devnull)
    monkeypatch.setattr(toolkit, "find", toolkit.find.__wrapped__)
    monkeypatch.setattr(builds, "cache", functools.cache(builds.cache.__wrapped__))
    with gr.settings(cache_dir=tmp_path / "cache"):
        yield made


def hopper(device):
    return replace(device, vendor="nvidia", arch="sm_90", units=132, present=True)


class Posing(CutlassBackend):
    """The backend, told that the CPU is a Hopper."""

    name = "posing"

    def probe(self, device):
        return super().probe(hopper(device))

    def tactics(self, problem):
        return super().tactics(replace(problem, device=hopper(problem.device)))


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (lambda m: m.remove("nvcc"), "nvcc is not found; install the CUDA Toolkit"),
        (lambda m: m.nvcc("12.4.131"), "is version 12.4.131; install the CUDA Toolkit, 12.8"),
        (lambda m: m.program("nvcc", "exit 1"), "does not run"),
        (lambda m: m.program("nvcc", "echo hello"), "does not state its version"),
        (lambda m: m.remove("g++"), "install g++"),
        (lambda m: m.remove("version.h"), "not found; install gemm-router's cutlass extra"),
        (lambda m: m.headers(3, 9), "3.9.0, not 4.2; install gemm-router's cutlass extra"),
        (lambda m: m.driver(12040), "for CUDA 12.4; update the driver, or set CUDA_HOME"),
    ],
)
def test_what_is_missing_is_a_reason_with_its_cure(machine, register, harm, reason):
    assert Posing().probe(gr.probe("cpu")) == "1+cutlass4.2.0+nvcc13.0.88"
    harm(machine)
    register(Posing())
    listed = next(one for one in gr.list_backends() if one.name == "posing")
    assert not listed.available and reason in listed.reason


def test_cuda_home_comes_before_the_path(machine, monkeypatch, tmp_path):
    Machine(tmp_path / "home", monkeypatch).nvcc("12.9.1")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    assert toolkit.find().release == (12, 9, 1)


def test_absent_hardware_needs_a_toolkit_only_to_compile(machine):
    machine.remove("nvcc")
    choice = ask("sm_90", Case(*SIZES)).choices[0]
    with pytest.raises(gr.Unsupported, match="nvcc is not found"):
        ENTRY.backend.precompile(choice.inner, choice.tactic)


class Next(gr.Backend):
    """A worse candidate that also waits for a build."""

    name = "next"

    def probe(self, device):
        return "1"

    def tactics(self, problem):
        return [gr.Tactic("mm", priority=1, ready=False)]

    def build(self, problem, tactic):
        return lambda out, x, weight, extras: torch.mm(x, weight.T, out=out)


def test_an_ordinary_call_never_waits_for_a_build(machine, register):
    register(Posing())
    x = torch.ones(8, 8, dtype=torch.bfloat16)
    tactics = Posing().tactics(Case(8, 8, 8).problem())
    assert tactics and not any(tactic.ready or tactic.proven for tactic in tactics)
    with gr.settings(
        disable=[b.name for b in gr.list_backends() if b.name not in ("posing", "torch")]
    ):
        assert torch.equal(gr.route(x, x), 8 * x)
    assert not (machine.root / "bin/nvcc.calls").exists()


def test_a_failed_build_is_reported_once_and_the_next_candidate_runs(machine, register, tmp_path):
    register(Posing())
    register(Next())
    x, names = torch.ones(8, 8, dtype=torch.bfloat16), ["posing", "next"]
    with pytest.warns(gr.RouterWarning, match="error: out of luck; the log is") as warned:
        assert torch.equal(gr.route(x, x, backend=names), 8 * x)
    left = [path for path in (tmp_path / "cache").rglob("cutlass-*") if path.suffix != ".lock"]
    assert (len(left), len(warned)) == (3, 1)  # a log for each tile, and a warning for the backend
    assert all(path.suffix == ".log" and "the last word" in path.read_text() for path in left)

    # Another shape compiles nothing again, and warns of nothing.
    assert torch.equal(gr.route(x[:2], x, backend=names), 8 * x[:2])
    assert (machine.root / "bin/nvcc.calls").read_text() == "\n" * 3
