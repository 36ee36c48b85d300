"""marlin's static rules, on GPUs that are not here, and its layouts. None of it needs vLLM."""

import itertools
import types
from dataclasses import replace
from importlib import metadata

import pytest
import torch

import asking
import gemm_router as gr
from gemm_router.testing import Case
from gemm_router_marlin import library
from gemm_router_marlin.layouts import MACHETE, MARLIN
from gemm_router_marlin.rules import MarlinBackend
from oracle import FORMATS

pytestmark = pytest.mark.all_backends

RULES = asking.Rules(MarlinBackend)
INT4 = Case(16, 256, 512, format="int4")
ZEROS, ROWS = (("symmetric", False),), (("group_size", -1),)
EXPERTS = replace(INT4, form="grouped", groups=4)
WEIGHTS = [
    *((name, {}) for name in FORMATS),
    *(("int4", {"group_size": size, "symmetric": False}) for size in (32, -1)),
    ("int8", {"group_size": 64}),
    ("fp8", {"per": "tensor"}),
    ("fp8_block", {"per": "row"}),
]


def explain(arch, m=1, name="int4", dtype=torch.bfloat16, **options):
    weight = gr.quantize(torch.randn(256, 512, dtype=dtype), name, **options)
    return gr.explain(torch.empty(m, 512, dtype=dtype), weight, device=arch)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_it_wins_every_weight_only_format_untuned(arch, name):
    kernel = "machete" if arch == "sm_90" and name.startswith("int") else "marlin"
    for m in (1, 16, 512):
        found = explain(arch, m, name)
        assert (found.backend, found.tactic) == ("marlin", kernel)
        assert found.problem.weight.layout == f"{kernel}-1"


@pytest.mark.parametrize("options", [{"symmetric": False}, {"group_size": 32}])
def test_marlin_takes_on_sm_90_what_machete_does_not(options):
    assert explain("sm_90", **options).tactic == "marlin"


@pytest.mark.parametrize(
    ("arch", "layout", "above_torch"),
    [("sm_80", MARLIN, True), ("sm_90", MARLIN, False), ("sm_90", MACHETE, True)],
)
def test_each_layout_serves_every_m_above_the_unmeasured_kernels(arch, layout, above_torch):
    few, many = (RULES.by_layout(replace(INT4, m=m), arch)[layout.name].tactic for m in (1, 4096))
    assert few.priority > 50 and (many.priority > 50) == above_torch
    with gr.settings(disable=["marlin", "torch"]):
        assert many.priority > explain(arch, 4096).ranking[0].priority


@pytest.mark.parametrize(
    ("case", "arch", "layout", "reason"),
    [
        (INT4, "gfx942", "plain", "it runs on NVIDIA GPUs"),
        (INT4, "sm_70", "plain", ", not sm_70"),
        (INT4, "sm_80", "plain", "it reads only its own layouts; call gr.pack"),
        (replace(INT4, format=None), "sm_80", "plain", "quantized weights, and this is bf16"),
        (replace(INT4, dtype="f32"), "sm_80", "marlin-1", "x in f16 or bf16, not f32"),
        (replace(INT4, dtype="f16", format="mxfp4"), "sm_80", "plain", "mxfp4 by bf16, not f16"),
        (replace(INT4, options=ROWS), "sm_75", "marlin-1", "on sm_75 it takes x in f16, not bf16"),
        (replace(INT4, dtype="f16"), "sm_75", "marlin-1", "on sm_75 it sums in float16"),
        (replace(INT4, parts=("g_idx",)), "sm_80", "plain", "it lacks part:g_idx"),
        (replace(INT4, out_dtype="f32"), "sm_80", "marlin-1", "it lacks out_dtype"),
        (replace(INT4, act_quant="int8"), "sm_80", "marlin-1", "it lacks x_format:int8"),
        (replace(EXPERTS, form="batched"), "sm_80", "marlin-1", "it lacks batched"),
        (replace(EXPERTS, n=8, k=8, groups=993), "sm_80", "marlin-1", "992 experts, not 993"),
        (replace(INT4, format="nvfp4", parts=("global_scale",)), "sm_80", "plain", "global_scale"),
        (INT4, "sm_89", "machete-1", "Machete runs on sm_90, not sm_89"),
        (EXPERTS, "sm_90", "machete-1", "Machete has no kernel for experts"),
        (replace(INT4, format="fp8"), "sm_90", "machete-1", "int4 and int8, not fp8"),
        (replace(INT4, options=ZEROS), "sm_90", "machete-1", "would round the zero points"),
        (replace(INT4, n=192), "sm_90", "machete-1", "N=192 is not a multiple of 128"),
        (replace(INT4, k=576), "sm_90", "machete-1", "K=576 is not a multiple of 128"),
    ],
    ids=str,
)
def test_each_refusal_has_its_reason(case, arch, layout, reason):
    assert reason in RULES.reason(case, arch, layout)


def test_a_stack_under_one_scale_is_refused():
    q = gr.QTensor.from_parts("int8", torch.zeros(2, 64, 128, dtype=torch.int8), torch.ones(1))
    x, offsets = torch.empty(4, 128, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.int32)
    found = gr.explain(x, q, offsets=offsets, device="sm_80")
    assert found.rejected["marlin"] == "it needs scales for each expert, not one"


@pytest.mark.parametrize(("name", "options"), [("nvfp4", {}), ("int4", {"group_size": -1})])
def test_on_sm_75_it_has_the_kernels_that_sum_in_float32(name, options):
    case = replace(INT4, dtype="f16", format=name, options=tuple(options.items()))
    assert RULES.by_layout(case, "sm_75").keys() == {"marlin-1"}


@pytest.mark.parametrize(
    ("case", "fused"),
    [
        (replace(INT4, operands=("bias",)), True),
        (replace(INT4, operands=("bias:f32",)), False),
        (replace(INT4, operands=("row_scale",)), False),
        (replace(INT4, activation=gr.SwiGLU()), False),
        (replace(EXPERTS, operands=("row_scale",)), True),
        (replace(EXPERTS, operands=("row_scale",), format="nvfp4"), False),
        (replace(EXPERTS, operands=("bias:groups",)), False),
    ],
    ids=str,
)
def test_what_it_does_not_fuse_goes_to_a_pass(case, fused):
    assert RULES.by_layout(case, "sm_80")["marlin-1"].epilogue_pass != fused


def test_each_kernel_has_a_trial_for_each_format():
    cases = (INT4, EXPERTS, replace(INT4, format="fp8"))
    problems = [choice.inner for case in cases for choice in RULES.choices(case, "sm_90")]
    tactics = [tactic for problem in problems for tactic in MarlinBackend().tactics(problem)]
    assert not any(tactic.proven for tactic in tactics)
    assert {(tactic.tried_as, tactic.deterministic) for tactic in tactics} == {
        ("marlin-int4", True),
        ("machete-int4", True),
        ("moe-int4", False),
        ("marlin-fp8", True),
    }


@pytest.mark.parametrize(("version", "scales"), [("0.33.1", (None,)), ("0.35.0", ())])
def test_only_the_oldest_series_takes_scales_for_x(monkeypatch, version, scales):
    monkeypatch.setattr(library.metadata, "version", lambda _: version)
    assert library.no_x_scales() == scales


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        (None, "vLLM is not installed; install 'vllm==0.36.*' for CUDA"),
        ("0.34.0", "vLLM is 0.34.0, not one of 0.33, 0.35, 0.36;"),
        ("0.330.0", "vLLM is 0.330.0, not one of"),
        ("0.33.0+cpu", "this build of vLLM has no _C_stable_libtorch.abi3.so;"),
    ],
)
def test_a_vllm_that_does_not_fit_is_named(monkeypatch, tmp_path, version, reason):
    def installed(name):
        if version is None:
            raise metadata.PackageNotFoundError(name)
        return version

    package = types.SimpleNamespace(submodule_search_locations=[tmp_path])
    monkeypatch.setattr(library.metadata, "version", installed)
    monkeypatch.setattr(library.importlib.util, "find_spec", lambda _: package)
    with pytest.raises(gr.Unsupported) as refusal:
        MarlinBackend().probe(replace(gr.probe("sm_80"), present=True))
    assert reason in str(refusal.value)


def same(one, other):
    return one.parts.keys() == other.parts.keys() and all(
        part.dtype == other.parts[name].dtype and torch.equal(part, other.parts[name])
        for name, part in one.parts.items()
    )


@pytest.mark.parametrize(("name", "options"), WEIGHTS, ids=str)
@pytest.mark.parametrize(("n", "k"), [(1, 1), (64, 128), (384, 256), (320, 192), (300, 343)])
def test_any_rows_unpack_to_the_same_bits(name, options, n, k):
    q = gr.quantize(torch.randn(n, k), name, **options)
    takes = name.startswith("int") and "symmetric" not in options and (n, k) == (384, 256)
    for layout in (MARLIN, MACHETE) if takes else (MARLIN,):
        packed = q._in_layout(layout)
        for start, rows in itertools.product(range(0, n, 128), (1, 70, 128, n)):
            stop = min(n, start + rows)
            assert same(packed._rows(start, stop), q._rows(start, stop))


def test_every_nvfp4_scale_is_kept_or_declined():
    codes = torch.zeros(1, 8, dtype=torch.uint8)
    for byte in range(256):
        q = gr.QTensor.from_parts("nvfp4", codes, torch.tensor([[byte]], dtype=torch.uint8))
        if byte == 0 or 2**-6 <= float(q.parts["scales"].view(torch.float8_e4m3fn)) <= 448:
            assert same(q._in_layout(MARLIN)._rows(0, 1), q)
        else:
            with pytest.raises(gr.Unsupported, match="negative, subnormal or NaN"):
                q._in_layout(MARLIN)


def test_an_fp8_scale_that_would_overflow_is_declined():
    q = gr.quantize(torch.full((1, 8), 448.0 * 256), "fp8")
    with pytest.raises(gr.Unsupported, match="would overflow"):
        q._in_layout(MARLIN)
