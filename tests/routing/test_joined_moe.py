"""A small expert layer that is repeated runs as one call of the backend."""

import pytest
import torch

import gemm_router as gr
from gemm_router.routing.plan import moe_passes
from gemm_router_cpu.rules import CpuBackend


def layer(format=None, dtype=torch.bfloat16, tokens=(2,), ids_dtype=torch.int64):
    x, up, down = (torch.randn(s).to(dtype) for s in ((*tokens, 64), (4, 64, 64), (4, 31 * 9, 32)))
    if format:
        up, down = (gr.pack(gr.quantize(w, format, group_size=32)) for w in (up, down))
    ids = torch.randint(-1, 5, (*tokens, 3), dtype=ids_dtype)
    return [x, up, down, ids, torch.rand(*tokens, 3).to(dtype)]


def experts(*operands, **options):
    return gr.moe(*operands, activation=gr.SwiGLU(), **options)


def in_steps(*operands, **options):
    like = experts(*operands, **options)
    return experts(*operands, **options, out=torch.empty_like(like))


@pytest.fixture
def sorts(monkeypatch):
    """Grows with each call that runs in steps."""
    calls, sort = [], moe_passes.sort
    monkeypatch.setattr(moe_passes, "sort", lambda *given: calls.append(1) or sort(*given))
    return calls


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ({"dtype": torch.float32, "tokens": ()}, {"out_dtype": torch.float16}),
        ({"dtype": torch.float16, "ids_dtype": torch.int32}, {}),
        ({"format": "int4", "tokens": (2, 1)}, {"act_quant": "int8"}),
        ({"format": "int8", "tokens": (80,)}, {"down_bias": torch.randn(4, 279)}),
        ({}, {"gate_up_bias": torch.randn(64)}),
    ],
)
def test_other_values_get_the_bits_of_the_steps(sorts, kind, options):
    experts(*layer(**kind), **options)
    other = layer(**kind)
    sorts.clear()
    got = experts(*other, **options)
    assert not sorts
    assert torch.equal(got, in_steps(*other, **options))


def test_a_call_that_differs_is_not_mistaken_for_it():
    x, up, down, ids, scores = layer()
    experts(x, up, down, ids, scores)
    for changed in (
        (x.T.contiguous().T, up, down, ids, scores),
        (x, up, down.mT.contiguous().mT, ids, scores),
        (x, up, down, ids.int(), scores),
        (x, up, down, ids, scores.float()),
    ):
        assert torch.equal(experts(*changed), in_steps(*changed))
    assert experts(x.requires_grad_(), up, down, ids, scores).requires_grad
    with pytest.raises(gr.InvalidRequest, match="do not chain"):
        experts(x.detach(), up, down[:3], ids, scores)


def test_a_backend_whose_one_call_is_wrong_runs_in_steps(monkeypatch):
    monkeypatch.setattr(CpuBackend, "build_moe", lambda *_: lambda out, *_: out.zero_())
    operands = layer(tokens=(7,))
    with pytest.warns(match="differs from its steps"):
        first = experts(*operands)
    assert first.any() and torch.equal(experts(*operands), first)


@pytest.mark.slow
def test_a_compiled_layer_is_one_op(sorts):
    operands, other = layer("int4"), layer("int4")
    torch.compiler.reset()
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    for _ in range(2):  # the first run of a graph is watched
        compiled(*operands, act_quant="int8")
    sorts.clear()
    got = compiled(*other, act_quant="int8")
    assert not sorts
    assert torch.equal(got, in_steps(*other, act_quant="int8"))
