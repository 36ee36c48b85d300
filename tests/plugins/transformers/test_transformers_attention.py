import copy

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import gemm_router as gr
from gemm_router_transformers import GemmRouterConfig, attention, load
from marks import slow_but
from tests.plugins.transformers.tiny_models import assert_generates_alike, tiny


@pytest.fixture(scope="module")
def module():
    return load(tiny("llama", num_hidden_layers=1)).model.layers[0].self_attn


@pytest.fixture
def calls(monkeypatch):
    calls, one_token = [], attention._one_token
    monkeypatch.setattr(attention, "_one_token", lambda *a: calls.append(1) or one_token(*a))
    return calls


@pytest.fixture
def routed(calls, monkeypatch):
    """Tiny float32 calls are routed too."""
    monkeypatch.setattr(attention, "_pays", lambda *_: True)
    return calls


def operands(dtype=torch.float32):
    keys = torch.randn(3, 2, 50, 16)[:, :, :37]  # as a sliding cache gives them
    return [t.to(dtype) for t in (torch.randn(3, 4, 1, 16), keys, torch.randn(3, 2, 37, 24))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [None, (3, 1, 1, 37), (1, 4, 1, 37)])
def test_one_token_matches_the_stock_kernel(module, routed, dtype, shape):
    mask, given = None if shape is None else torch.rand(shape) < 0.5, operands(dtype)
    if mask is not None:
        mask[0, 0] = False  # a row that sees nothing
    got, _ = attention.attend(module, *given, mask, scaling=0.3)
    want, _ = sdpa_attention_forward(module, *(t.double() for t in given), mask, scaling=0.3)
    assert routed and got.dtype == dtype
    torch.testing.assert_close(got.double(), want, rtol=0, atol=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "length", "masked", "wanted"),
    [
        (torch.bfloat16, 1024, False, 1),
        (torch.bfloat16, 1024, True, 0),
        (torch.bfloat16, 64, False, 0),
        (torch.float32, 1024, False, 0),
    ],
)
def test_an_eager_call_is_routed_only_where_that_wins(module, calls, dtype, length, masked, wanted):
    query, key = torch.ones(1, 4, 1, 64, dtype=dtype), torch.ones(1, 2, length, 64, dtype=dtype)
    mask = torch.ones(1, 1, 1, length, dtype=torch.bool) if masked else None
    attention.attend(module, query, key, key, mask)
    assert len(calls) == wanted


@pytest.mark.parametrize(
    ("flipped", "dropped"), [(None, True), ((1, 0, 4, 0), False), ((2, 0, 4, 5), False)]
)
def test_a_prompts_mask_is_dropped_only_if_it_is_causal(module, monkeypatch, flipped, dropped):
    (_, key, value), query, masks = operands(), torch.randn(3, 4, 5, 16), []
    mask = torch.ones(3, 1, 5, 37, dtype=torch.bool).tril()
    if flipped:
        mask[flipped] ^= True
    monkeypatch.setattr(
        attention, "_stock", lambda *a, **k: masks.append(a[4]) or sdpa_attention_forward(*a, **k)
    )
    got, _ = attention.attend(module, query, key, value, mask, is_causal=False)
    torch.testing.assert_close(got, sdpa_attention_forward(module, query, key, value, mask)[0])
    assert (masks[0] is None) == dropped


def test_what_it_does_not_know_goes_to_the_stock_kernel(module, routed):
    query, key, value = operands()
    bias = torch.randn(3, 4, 1, 37)
    for first, mask, others in (
        (query, bias, {}),
        (query, None, {"position_bias": bias}),
        (query, None, {"something_new": 1}),
        (query.clone().requires_grad_(), None, {}),
    ):
        arguments = (module, first, key, value, mask)
        want, _ = sdpa_attention_forward(*arguments, **others)
        assert torch.equal(attention.attend(*arguments, **others)[0], want)
    attention.attend(module, query, key, value, None, dropout=0.5)
    for block in (gr.settings(backends=["torch"]), gr.settings(disable=["cpu"]), gr.autotune()):
        with block:
            attention.attend(module, query, key, value, None)
    assert not routed


@pytest.mark.parametrize("family", slow_but(["gemma3", "gpt2"], "gemma3"))
def test_a_padded_batch_decodes_as_stock_does(family, routed):
    stock = tiny(family)
    assert_generates_alike(load(copy.deepcopy(stock)), stock, length=9, batch=2)
    assert len(routed) == 2 * 3  # the model's, and none of the stock one's


def test_a_named_implementation_is_kept(tmp_path, routed):
    stock = tiny("llama", num_hidden_layers=1)
    stock.save_pretrained(tmp_path)
    for model in (
        load(tmp_path, attn_implementation="sdpa"),
        transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, attn_implementation="sdpa", quantization_config=GemmRouterConfig()
        ),
    ):
        assert_generates_alike(model, stock, length=3)
    assert not routed
