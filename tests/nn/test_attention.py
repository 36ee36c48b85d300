"""`convert` on `nn.MultiheadAttention` and torch's transformer layers."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gemm_router as gr


def converted(module, **options):
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter)
    model = nn.Sequential(copy.deepcopy(module))
    report = gr.convert(model, **options)
    return model[0], report


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "bias": False}, {"kdim": 24, "vdim": 40}], ids=str
)
def test_attention_gives_the_stock_results(frozen, options):
    stock = nn.MultiheadAttention(32, 4, **options).requires_grad_(not frozen)
    ours, report = converted(stock)
    assert report.converted == ("0.in_proj", "0.out_proj") and not report.skipped
    assert_close(dict(ours.state_dict()), dict(stock.state_dict()), rtol=0, atol=0)
    assert_close(ours.in_proj_weight, stock.in_proj_weight)
    for batch, weights in itertools.product([(), (2,)], [False, True]):

        def tokens(length, width, batch=batch):
            return torch.randn(
                *((*batch, length) if stock.batch_first else (length, *batch)), width
            )

        q, k, v = tokens(5, 32), tokens(5, stock.kdim), tokens(5, stock.vdim)
        causal, padding = torch.ones(5, 5).triu(1).bool(), (torch.arange(5) > 3).expand(*batch, 5)
        calls = [
            ((q, q, q) if stock.kdim == 32 else (q, k, v), {"average_attn_weights": False}),
            ((tokens(3, 32), k, v), {"attn_mask": torch.randn(8 if batch else 4, 3, 5)}),
            ((q, k, v), {"attn_mask": causal, "is_causal": True}),
            ((q, k, v), {"attn_mask": causal, "is_causal": True, "key_padding_mask": padding}),
        ]
        for inputs, masks in calls:
            got, want = (one(*inputs, need_weights=weights, **masks) for one in (ours, stock))
            assert_close(got, want)
    if not frozen:
        got[0].sum().backward(), want[0].sum().backward()
        assert_close([p.grad for p in ours.parameters()], [p.grad for p in stock.parameters()])


@pytest.mark.parametrize("mask", ["attn_mask", "key_padding_mask"])
def test_a_mask_that_would_broadcast_is_refused(mask):
    ours, x = converted(nn.MultiheadAttention(32, 4))[0], torch.randn(5, 2, 32)
    with pytest.raises(gr.InvalidRequest, match=mask):
        ours(x, x, x, **{mask: torch.zeros(1, 5)})


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("frozen", [False, True])
def test_every_product_of_a_transformer_is_routed(frozen):
    stock = nn.Transformer(32, 2, 1, 1, 64, batch_first=True).eval().requires_grad_(not frozen)
    ours, report = converted(stock)
    inputs, padding = (
        (torch.randn(2, 5, 32), torch.randn(2, 3, 32)),
        torch.arange(5).repeat(2, 1) > 3,
    )
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    assert_close(ours(*inputs, **masks), stock(*inputs, **masks))
    with gr.settings(backends="cpu"), torch.profiler.profile() as profile:
        ours(*inputs, **masks)
    calls = sum(e.name.startswith("gemm_router::cpu") for e in profile.events())
    assert len(report.converted) == 10 and calls == (16 if frozen else 12)


def test_quantized_attention_saves_and_loads_and_takes_a_dense_state():
    stock, x = nn.MultiheadAttention(32, 4), torch.randn(5, 2, 32)
    first, second = (converted(stock, quantize="int8")[0] for _ in range(2))
    assert first.k_proj.weight.format == first.out_proj.weight.format == "int8"
    second.load_state_dict(first.state_dict())
    for twin in (second, pickle.loads(pickle.dumps(first))):
        assert_close(twin(x, x, x), first(x, x, x), rtol=0, atol=0)
    second.load_state_dict(stock.state_dict())  # as release 0.1.0 saved a quantized model
    assert_close(second(x, x, x), stock(x, x, x))


def test_what_is_left_is_reported_and_converting_again_finds_nothing():
    model = nn.Sequential(
        nn.MultiheadAttention(8, 2, add_zero_attn=True), nn.MultiheadAttention(8, 2)
    )
    report = gr.convert(model, "int8")
    assert list(report.skipped) == ["0", "0.out_proj"] and len(report.converted) == 2
    again = gr.convert(model, "int8")
    assert not again.converted and again.skipped == report.skipped
