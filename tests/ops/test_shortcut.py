"""A graph's calls of the op, which skip torch's dispatcher where nothing is watching."""

import gc
import weakref

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import gemm_router as gr
from gemm_router.ops import shortcut
from oracle import close, expected, operands

WEIGHTS = {
    "dense": lambda w: w,
    "packed": gr.pack,
    "plain int4": lambda w: gr.quantize(w, "int4"),
    "packed int4": lambda w: gr.pack(gr.quantize(w, "int4")),
}


def graph_of(weight, x, bias=None, **options):
    """A function of x, a bias and the weight's parts."""
    parts = getattr(weight, "parts", None)

    def call(x, bias, *tensors):
        held = weight.with_parts(dict(zip(parts, tensors, strict=True))) if parts else tensors[0]
        return gr.route(x, held, bias, **options)

    graph = make_fx(call)(x, bias, *(parts.values() if parts else [weight]))
    return lambda x, bias, w: graph(x, bias, *(w.parts.values() if parts else [w]))


@pytest.mark.parametrize("make", WEIGHTS.values(), ids=WEIGHTS)
def test_a_repeated_call_stays_in_c_and_reads_its_own_operands(make, monkeypatch):
    (x, w), bias, options = operands(), torch.randn(64), {"alpha": 0.5, "activation": gr.SwiGLU()}
    graph = graph_of(first := make(w), x, bias, **options)
    graph(x, bias, first)
    monkeypatch.setattr(shortcut, "_miss", None)
    other = make(torch.randn_like(w))
    close(graph(-x, 2 * bias, other), expected(-x, other, 2 * bias, **options))


def test_plain_weights_that_share_a_record_are_told_apart():
    x, w = operands()
    weights = [gr.quantize(one, "int4") for one in (w, w[:32], w.half())]
    graph = graph_of(weights[0], x)
    for weight in weights * 2:
        close(graph(x, None, weight), expected(x, weight))


def test_gradients_and_modes_still_reach_the_dispatcher():
    x, w = operands()
    graph = graph_of(q := gr.pack(w), x)
    graph(x, None, q), graph(x, None, q)
    graph(rows := x.clone().requires_grad_(), None, q).sum().backward()
    close(rows.grad, w.sum(0).expand_as(x))
    formula = {torch.ops.gemm_router.route: lambda *_, **__: 7}
    with FlopCounterMode(display=False, custom_mapping=formula) as counter:
        graph(x, None, q)
    assert counter.get_total_flops() == 7


def test_it_holds_no_tensor():
    x, w = operands()
    q = gr.pack(gr.quantize(w, "int4"))
    graph_of(q, x)(x, None, q)
    codes = weakref.ref(q.parts["codes"])
    del q
    gc.collect()
    assert codes() is None


@pytest.mark.parametrize("make", WEIGHTS.values(), ids=WEIGHTS)
def test_autocast_needs_no_op_either(make, monkeypatch):
    (x, w), bias = operands(), torch.randn(64)
    weight = make(w)
    plain = gr.route(x, weight, bias)
    monkeypatch.setattr("gemm_router.ops.route.call_op", None)
    with torch.autocast("cpu"):
        results = [gr.route(x, weight, bias) for _ in range(3)]
    for y in results:
        torch.testing.assert_close(y, plain.bfloat16(), rtol=0.02, atol=0.02 * plain.abs().max())
    assert torch.equal(gr.route(x, weight, bias), plain)
