"""Experts that a quantizer stored one by one, in models whose stock checkpoints stack them."""

import pytest
import torch

import gemm_router as gr
from gemm_router_transformers import load
from tests.plugins.transformers.test_transformers_checkpoints import (
    GPTQ,
    fp8,
    gptq,
    modelopt,
    rewrite,
)
from tests.plugins.transformers.tiny_models import assert_alike, logits, tiny
from tests.quant.test_bitsandbytes import four_bit

FP8 = {"quant_method": "fp8"}


def dense(n, k):
    weight = torch.randn(n, k) / 10
    return {"weight": weight}, weight


def one_scale(n, k):
    return fp8(n, k, blocks=False)


def split(family, folder, layer, settings, **sizes):
    """Store each expert as three linear layers. Returns the stock model of the same values."""
    stock, single = tiny(family, num_hidden_layers=1, intermediate_size=128, **sizes), {}
    stock.save_pretrained(folder)
    stacks = {k: t for k, t in stock.state_dict().items() if ".experts." in k}
    for key, stack in stacks.items():
        experts, _, part = key.rpartition(".")
        is_bias, turned = part.endswith("bias"), family in ("llama4", "gpt_oss")
        for index, whole in enumerate(stack.mT if turned and not is_bias else stack):
            gate, up = (whole[::2], whole[1::2]) if family == "gpt_oss" else whole.chunk(2)
            views = {"gate": gate, "up": up} if part.startswith("gate") else {"down": whole}
            for name, view in views.items():
                entries, values = ({"bias": view.clone()}, view) if is_bias else layer(*view.shape)
                view.copy_(values)
                single |= {f"{experts}.{index}.{name}_proj.{e}": t for e, t in entries.items()}

    def change(state):
        for key in [k for k in state if ".experts." in k or "put_linear" in k]:
            del state[key]
        state |= single

    rewrite(folder, change, **settings)
    return stock


@pytest.mark.parametrize(
    ("family", "layer", "settings", "format"),
    [
        ("gemma4", one_scale, FP8, "fp8"),
        ("granitemoe", gptq, GPTQ, "int4"),
        ("llama4", modelopt, {"quant_method": "modelopt"}, "nvfp4"),
        ("llama4", dense, FP8, "f32"),
        # gpt-oss has biases, and takes gate's and up's rows in turn.
        ("gpt_oss", gptq, GPTQ, "int4"),
        ("gpt_oss", fp8, FP8 | {"weight_block_size": [128, 128]}, "fp8"),
        ("gpt_oss", modelopt, {"quant_method": "modelopt"}, "nvfp4"),
        ("gpt_oss", dense, FP8, "f32"),
    ],
)
def test_they_are_stacked_unexpanded_and_saved(family, layer, settings, format, tmp_path):
    reference = split(family, tmp_path, layer, settings)
    model = load(tmp_path)
    (name,) = model.router_report.experts
    assert model.get_submodule(name).gate_up_proj.weight.format == format
    assert_alike(model, reference)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again")), logits(model))


def test_gpt_oss_blocks_become_a_scale_for_each_row(tmp_path):
    reference = split("gpt_oss", tmp_path, fp8, FP8, hidden_size=256)
    model = load(tmp_path)
    assert model.model.layers[0].mlp.experts.gate_up_proj.weight.format == "fp8_block"
    assert_alike(model, reference)


@pytest.mark.parametrize(
    ("dropped", "text"),
    [
        (".3.", "expert 3 is missing"),
        (".1.up_proj.bias", "expert 1 is missing"),
        (".up_proj.q", "'qweight' is missing"),
        (".gate_proj.", r"holds \[4, 128\], and the layer is \[4, 256\]"),
        (".down_proj.", "down_proj, .*down_proj_bias: .*missing from its files"),
    ],
)
def test_a_missing_part_is_refused(dropped, text, tmp_path):
    def drop(state):
        for key in [key for key in state if dropped in key]:
            del state[key]

    split("gpt_oss", tmp_path, gptq, GPTQ)
    rewrite(tmp_path, drop)
    with pytest.raises(gr.InvalidRequest, match=rf"^model\.layers\.0\.mlp\.experts.*{text}"):
        load(tmp_path)


def test_bitsandbytes_experts_are_stacked(tmp_path):
    def nf4(n, k):
        return four_bit(n, k, compress_statistics=True)

    reference = split("granitemoe", tmp_path, nf4, {"quant_method": "bitsandbytes"})
    model = load(tmp_path)
    assert model.model.layers[0].block_sparse_moe.experts.down_proj.weight.format == "nf4"
    assert_alike(model, reference)
