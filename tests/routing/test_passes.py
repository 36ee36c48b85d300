"""The steps around a product: who supplies them, and that none is trusted unchecked."""

import os

import pytest
import torch

import gemm_router as gr
from doubles import Passes, Plain
from gemm_router.device import runtime
from gemm_router.testing import Case, all_cases, run_case
from oracle import close, expected, operands

BLOCK_SCALED = {
    *(f"{use}:{name}" for use in ("format", "x_format") for name in ("nvfp4", "mxfp8", "mxfp4")),
    *("passes", "x_layout:swizzled", "x_part:global_scale", "batched"),
}


class SwizzledOnly(Plain):
    def tactics(self, problem):
        gr.require(problem.x.layout == "swizzled", "it reads only swizzled scales")
        assert len(problem.x.shape) == 2 + (problem.form == "batched")
        return super().tactics(problem)

    def build(self, problem, tactic):
        def kernel(out, x, weight, extras):
            assert x.layout == "swizzled" and tuple(out.shape) == problem.out_shape
            out.copy_(x.dequantize() @ weight.dequantize().mT)

        return kernel


@pytest.mark.parametrize("how", ["act_quant", "x_format"])
@pytest.mark.parametrize("name", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"memory": "stacked"},
        {"memory": "stacked", "operands": ("row_scale", "residual"), "activation": "relu"},
        {"form": "batched", "groups": 2},
    ],
)
def test_a_backend_that_reads_only_swizzled_scales_gets_them(how, name, more):
    case = Case(5, 32, 96, format=name, **{how: name}, **more)
    assert run_case(SwizzledOnly(features=BLOCK_SCALED), case)


@pytest.mark.slow
def test_right_passes_pass_every_case():
    ran = {label for case in all_cases() for label in run_case(Passes(), case)}
    assert len(ran) == 7


def glu_call():
    x, w = operands()
    close(gr.route(x, w, activation=gr.SwiGLU()), expected(x, w, activation=gr.SwiGLU()))


def quantizing_call():
    x, w = operands()
    q = gr.quantize(w, "int8")
    scale = x.abs().amax(-1, keepdim=True) / 127
    close(gr.route(x, q, act_quant="int8"), expected((x / scale).round() * scale, q))


def moe_call():
    x, up, down = torch.randn(3, 16), torch.randn(4, 32, 16), torch.randn(4, 16, 16)
    layer = (up, down, torch.tensor([[0, 3], [2, -1], [3, 1]]), torch.rand(3, 2))
    y = gr.moe(x, *layer, activation=gr.SwiGLU())
    want = gr.moe(x.requires_grad_(), *layer, activation=gr.SwiGLU())  # takes no passes
    torch.testing.assert_close(y, want)


CALLS = {"epilogue": glu_call, "quantize": quantizing_call, "sort": moe_call, "sum": moe_call}


@pytest.fixture
def bare_product(register, tmp_path):
    gr.configure(disable="cpu", cache_dir=tmp_path / "cache")
    return register(Plain(features={"passes", "format:int8", "x_format:int8"}))


@pytest.mark.parametrize("kind", CALLS)
def test_a_backend_supplies_it(register, bare_product, tmp_path, kind):
    mine = register(Passes())
    CALLS[kind]()
    mine.calls.clear()
    CALLS[kind]()
    assert mine.calls.count(kind) == 1


@pytest.mark.parametrize("kind", CALLS)
def test_a_wrong_pass_is_blamed_and_the_product_is_not(register, bare_product, kind):
    register(Passes(wrong=kind))
    with pytest.warns(gr.RouterWarning, match=f"passes's {kind} pass failed its check") as said:
        CALLS[kind]()
    assert len(said) == 1


def test_a_pass_that_ran_with_verify_off_is_checked_when_it_is_on(register, bare_product):
    register(Passes(wrong="epilogue"))
    with gr.settings(verify=False):
        gr.route(*operands(), activation=gr.SwiGLU())
    with pytest.warns(gr.RouterWarning, match="epilogue pass failed its check"):
        glu_call()


@pytest.mark.slow
def test_an_unproven_pass_that_crashes_never_runs_here(register, bare_product):
    mine = register(Passes(crash_outside=os.getpid()))
    with pytest.warns(gr.RouterWarning, match="failed its trial.*Segmentation fault"):
        glu_call()
    assert not mine.calls and bare_product.calls


def test_a_disabled_backend_supplies_none(register, bare_product):
    mine = register(Passes())
    with gr.settings(disable=["cpu", "passes"]):
        glu_call(), moe_call()
    assert not mine.calls


def test_small_operands_are_realigned_on_an_accelerator(register, monkeypatch):
    monkeypatch.setattr(runtime("cpu"), "on_host", False)
    seen = []

    class Watching(Plain):
        def build(self, problem, tactic):
            right = super().build(problem, tactic)

            def kernel(out, x, weight, extras):
                seen.append((problem.alignment, (x.data_ptr() | extras.bias.data_ptr()) % 16))
                right(out, x, weight, extras)

            return kernel

    register(Watching(features={"bias"}))
    w, memory = torch.randn(16, 16), torch.randn(33)
    for x, bias in [(memory[:16], memory[17:]), (memory[1:17], memory[16:32])] * 2:
        close(gr.route(x[None], w, bias), expected(x[None], w, bias))
    assert set(seen) == {(64, 0), (4, 4)}


def moe_operands(dtype=torch.float32):
    x, up, down = (torch.randn(s).mul(0.5).to(dtype) for s in ((3, 16), (4, 32, 16), (4, 16, 16)))
    return x, up, down, torch.tensor([[0, 3], [2, -1], [3, 1]]), torch.rand(3, 2)


def experts(*layer):
    return gr.moe(*layer, activation=gr.SwiGLU())


class Experts(torch.nn.Module):
    forward = staticmethod(experts)


@pytest.mark.parametrize(
    ("device", "how", "ops"),
    [("meta", "compile", 2), ("meta", "train", 0), ("meta", "export", 0), ("cpu", "compile", 0)],
)
def test_compiled_code_off_the_cpu_gets_the_passes_unless_it_may_need_gradients(device, how, ops):
    layer, graphs = [t.to(device) for t in moe_operands()], []
    layer[0].requires_grad_(how == "train")
    if how == "export":
        graphs.append(torch.export.export(Experts(), tuple(layer), strict=True).module())
    else:
        torch.compiler.reset()
        torch.compile(experts, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)(*layer)
    assert sum(f"gemm_router.{op}_slots" in graphs[0].code for op in ("sort", "sum")) == ops


def test_the_ops_run_the_backends_passes_and_match_their_fakes(register):
    mine, (x, _, _, ids, weights) = register(Passes()), moe_operands()
    sort, add = torch.ops.gemm_router.sort_slots, torch.ops.gemm_router.sum_slots
    rows, *_, places = sort(x, ids, weights, 4)
    assert mine.calls[-1] == "sort"
    assert torch.equal(add(rows, places, 4, torch.float32), 2 * x) and mine.calls[-1] == "sum"
    torch.library.opcheck(sort, (x, ids, weights, 4))
    torch.library.opcheck(add, (rows, places, 4, torch.bfloat16))


@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_on_an_accelerator_expert_results_stay_in_16_bits(register, monkeypatch, out_dtype):
    layer = moe_operands(torch.bfloat16)
    want = gr.moe(*layer, activation=gr.SwiGLU(), out_dtype=torch.float32)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    mine = register(Passes())
    y = gr.moe(*layer, activation=gr.SwiGLU(), out_dtype=out_dtype)
    assert mine.calls[-1] == ("sum" if out_dtype else "sum:narrow")
    torch.testing.assert_close(y.float(), want, rtol=2**-6, atol=2**-6)
