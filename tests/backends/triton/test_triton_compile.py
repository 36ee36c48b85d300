"""Each kernel family compiles for each kind of GPU, to machine code of the expected sort."""

import json
import os
import re
import subprocess

import pytest
import triton

import gemm_router as gr
from gemm_router import kit
from gemm_router.testing import Case
from gemm_router_triton import compiler, passes, products, tactics
from gemm_router_triton.archs import ARCHS
from gemm_router_triton.rules import TritonBackend

pytestmark = pytest.mark.vendors

# Those that come with Triton 3.6 cannot read all that it writes.
TOOLS = kit.package_file("nvidia-cuda-cuobjdump", "cuobjdump").parent
MAIN = ("sm_80", "sm_90", "sm_100", "gfx942")
EVERYTHING = ("bias", "alpha", "row_scale", "residual")
ASYMMETRIC = (("symmetric", False),)
# The instructions that multiply 16-bit floats, bytes and 8-bit floats. sm_80 widens the last.
TENSOR_CORES = {
    "sm_80": {"half": "HMMA", "int8": "IMMA", "fp8": "HMMA"},
    "sm_90": {"half": "HGMMA", "int8": "IGMMA", "fp8": "QGMMA"},
    "sm_100": {"half": "UTCHMMA", "int8": "IMMA", "fp8": "UTCQMMA"},
    "gfx942": {"half": r"v_mfma_f32\w+f16", "int8": "v_mfma_i32", "fp8": r"v_mfma\w+fp8"},
}


def case(**options):
    return Case(256, 256, 1024, **options)


FAMILIES = {
    "dense": (case(), "m128", "half"),
    "grouped GLU": (
        case(form="grouped", groups=32, activation=gr.SituGLU(), operands=EVERYTHING),
        "m16",
        "half",
    ),
    "batched DGLU": (
        case(dtype="f16", form="batched", groups=2, activation=gr.DGLU(gr.GeGLU())),
        "m64",
        "half",
    ),
    "int4": (case(format="int4", options=ASYMMETRIC, operands=("bias",)), "m16_split", "half"),
    "nvfp4": (case(format="nvfp4", activation="gelu_tanh"), "m64", "half"),
    "mxfp4": (case(format="mxfp4", form="grouped", groups=8), "m128", "half"),
    "fp8_block": (case(format="fp8_block"), "m16", "half"),
    "int8 x": (case(format="int8", act_quant="int8"), "m128", "int8"),
    "int8 x, int4": (case(format="int4", act_quant="int8"), "m16", "int8"),
    "fp8 x": (case(format="fp8", act_quant="fp8"), "m64", "fp8"),
}


@pytest.fixture(autouse=True)
def own_triton_cache(monkeypatch, shared_cache):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(shared_cache / "triton"))


def problem_of(case, arch):
    problem = case.problem(arch)
    return problem.prequantized() if problem.act_quant else problem


def builds_of(case, name, arch):
    return products.product(problem_of(case, arch), tactics.SHAPES[name]).builds


def inspect(build):
    """The machine code, and the bytes that a thread spills. Shared memory is held to its limit."""
    folder = compiler.cache.get(build)
    metadata = json.loads((folder / "kernel.json").read_text())
    assert metadata["shared"] <= ARCHS[build.arch].shared
    assert (metadata.get("tmem_size") or 0) <= 512
    assert not metadata.get("global_scratch_size"), "a launch supplies none"
    if ARCHS[build.arch].vendor == "amd":
        code = compiler.compile_kernel(build).asm["amdgcn"]
        return code, int(re.search(r"\.private_segment_fixed_size: (\d+)", code)[1])
    command = [TOOLS / "cuobjdump", "-sass", "-res-usage", folder / "kernel.cubin"]
    code = subprocess.check_output(command, text=True, env={**os.environ, "PATH": str(TOOLS)})
    return code, int(re.search(r"STACK:(\d+)", code)[1])


def main_loop(sass):
    """The instructions of the loop that multiplies."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,5})\*/\s+(.*?) ?;", sass)]
    for end, text in lines:
        if jump := re.search(r"BRA.*0x(\w+)", text):
            body = [line for at, line in lines if int(jump[1], 16) <= at <= end]
            if any("MMA" in line for line in body):
                return body
    raise AssertionError("no loop multiplies")


@pytest.mark.parametrize("arch", MAIN)
@pytest.mark.parametrize("family", FAMILIES)
def test_products_use_tensor_cores_and_do_not_spill(family, arch):
    case, name, kind = FAMILIES[family]
    (code, spilled), *rest = map(inspect, builds_of(case, name, arch))
    assert re.search(TENSOR_CORES[arch][kind], code)
    assert spilled <= (16 if name == "m128" else 0)  # that tile fills the registers as it decodes
    assert not any(more for _, more in rest)


@pytest.mark.parametrize(
    ("case", "name", "arch"),
    [
        (case(activation=gr.SwiGLU()), "m256", "sm_90"),
        (case(format="fp8", act_quant="fp8"), "m256", "sm_100"),
        (case(form="grouped", groups=8, activation=gr.SwiGLU()), "m256", "sm_90"),
        (case(dtype="f32"), "m64", "sm_90"),
        (case(activation="relu2"), "m16", "sm_80"),
        (case(activation="relu2"), "m16", "gfx942"),
        (case(memory="transposed"), "m128", "sm_90"),
        (case(memory="misaligned"), "m128", "sm_80"),
        (case(format="int4", parts=("g_idx",)), "m16", "sm_90"),
        (case(format="int4", parts=("g_idx",), act_quant="int8"), "m16", "gfx942"),
        (case(format="mxfp8", act_quant="mxfp4"), "m64", "sm_100"),
        (case(format="int4"), "m64_split", "sm_86"),
        (case(format="q5_k"), "m16", "sm_90"),
        (case(format="q6_k", act_quant="int8"), "m64", "sm_80"),
        (case(format="nf4"), "m16", "gfx942"),
        (case(format="fp8_block", act_quant="fp8_block"), "m64", "sm_89"),
        (case(format="fp8", act_quant="fp8"), "m64", "sm_120"),
        (case(format="fp8", act_quant="fp8"), "m64", "gfx950"),
        (case(format="fp8", act_quant="fp8"), "m64", "gfx1201"),
    ],
    ids=str,
)
def test_rarer_products_and_architectures(case, name, arch):
    assert inspect(builds_of(case, name, arch)[0])[1] == 0


@pytest.mark.parametrize("arch", sorted(ARCHS.keys() - MAIN))
def test_every_other_architecture_multiplies_on_tensor_cores(arch):
    if tuple(map(int, triton.__version__.split(".")[:2])) < ARCHS[arch].since:
        pytest.skip("this Triton is too old for it")
    code, spilled = inspect(builds_of(case(format="int4"), "m16", arch)[0])
    assert re.search("MMA|v_mfma|v_wmma", code) and not spilled


@pytest.mark.parametrize("name", [None, "int4"])
def test_amd_has_buffer_loads_but_not_from_an_input_that_may_pass_2_gib(name):
    build = builds_of(case(format=name), "m64", "gfx942")[0]

    def loads(small):
        code = compiler.compile_kernel(build._replace(small=small)).asm["amdgcn"]
        return set(re.findall(r"\b(buffer|global)_load", code))

    assert loads(build.small) == {"buffer"}
    assert loads((0,)) == loads((1,)) == {"buffer", "global"}
    assert loads(()) == {"global"}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_int4_is_decoded_in_registers_in_few_instructions(arch):
    # To keep up with its memory, an H100 can spend 4.7 of a lane's instructions on each weight.
    build = builds_of(FAMILIES["int4"][0], "m16_split", arch)[0]
    loop, tile = main_loop(inspect(build)[0]), build.constants[-1]
    assert len(loop) * 32 * build.warps / (tile.n * tile.k) < 3.2
    copies = [line for line in loop if "LDGSTS" in line]
    assert copies and all(".128" in line for line in copies)
    assert not any(re.search(r"\b(I2F|STS\.128)", line) for line in loop)


@pytest.mark.parametrize("name", [None, "int4"])
def test_an_odd_output_pitch_leaves_the_loads_wide(name):
    code, spilled = inspect(builds_of(Case(16, 257, 1024, format=name), "m16", "sm_90")[0])
    copies = [line for line in main_loop(code) if "LDGSTS" in line]
    assert copies and all(".128" in line for line in copies) and not spilled


def test_narrow_stores_spill_nothing_in_the_main_loop():
    odd = Case(256, 257, 1024, format="int4", operands=("bias",))
    loop = main_loop(inspect(builds_of(odd, "m128", "sm_80")[0])[0])
    assert not any(re.search(r"\b(STL|LDL)", line) for line in loop)
    assert not tactics.design(Case(256, 257, 1024).problem("sm_90"), tactics.SHAPES["m256"])


def test_the_invariant_tactic_states_each_rounding():
    # ptxas may fuse a `mul` and an `add` that name no rounding, unless it is told not to.
    build = builds_of(case(activation="silu", operands=EVERYTHING), "m64", "sm_90")[0]
    compiled = compiler.compile_kernel(build)
    assert not compiled.metadata.enable_fp_fusion
    assert not re.search(r"\bfma\.rn\.f32", compiled.asm["ptx"])


@pytest.mark.parametrize("arch", MAIN)
@pytest.mark.parametrize(
    ("kind", "case"),
    [
        ("quantize", case(act_quant="int8")),
        ("quantize", case(format="int4", parts=("g_idx",), act_quant="int8")),
        (
            "quantize:swizzled",
            case(format="nvfp4", act_quant="nvfp4", parts=("input_scale",), form="grouped"),
        ),
        ("epilogue:narrow", case(activation=gr.ClampedSwiGLU(), operands=EVERYTHING)),
        ("sort", case(form="grouped", groups=8)),
        ("sum", case(form="grouped", groups=8)),
        ("sum:narrow", case(form="grouped", groups=8)),
    ],
    ids=str,
)
def test_passes(kind, case, arch):
    problem = case.problem(arch)
    TritonBackend().precompile_pass(kind, problem)
    builds = passes.PASSES[kind](problem).builds
    assert all(map(compiler.cache.has, builds))
    assert inspect(builds[0])[1] == 0
    if kind.startswith("quantize") and arch.startswith("sm"):
        ptx = compiler.compile_kernel(builds[0]).asm["ptx"]
        assert set(re.findall(r"\bdiv\.\S*f32", ptx)) == {"div.rn.f32"}
        assert ".ftz" not in ptx


def test_stages_give_way_to_shared_memory(monkeypatch):
    build = builds_of(case(), "m128", "sm_80")[0]
    monkeypatch.setitem(ARCHS, "sm_80", ARCHS["sm_80"]._replace(shared=40 << 10))
    assert compiler.compile_kernel(build).metadata.num_stages < build.stages
    monkeypatch.setitem(ARCHS, "sm_80", ARCHS["sm_80"]._replace(shared=1 << 10))
    with pytest.raises(kit.BuildError, match="shared memory"):
        compiler.compile_kernel(build._replace(stages=1))
