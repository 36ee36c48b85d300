"""Whole checkpoints in other tools' schemes. compressed-tensors writes its own."""

import copy
import json
import re

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import gemm_router as gr
from gemm_router_transformers import load
from tests.plugins.transformers.tiny_models import assert_alike, logits, tiny
from tests.quant.test_checkpoints import compressed, words

pytestmark = pytest.mark.all_backends

LAYER = "model.layers.0.mlp.down_proj"


def held(model):
    weights = [m.weight for m in model.modules() if isinstance(m, gr.Linear)]
    return {w.format for w in weights if isinstance(w, gr.QTensor)} - {"f32"}


def compress(model, preset, folder, **others):
    """Calibrate by the weights' ranges, save, and return what compressed-tensors reads back."""
    config = QuantizationConfig(config_groups={preset: ["Linear"]} | others, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            w, args, outer = layer.weight.data, scheme.weights, None
            blocks = w.view(len(w), -1, args.group_size or w.shape[1])
            if args.strategy == "block":
                blocks = w.view(len(w) // 128, 128, -1, 128).transpose(1, 2).flatten(2)
            if args.strategy == "tensor_group":
                outer = layer.weight_global_scale.data = generate_gparam(w.min(), w.max())
            scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), args, outer)
            layer.weight_scale.data, layer.weight_zero_point.data = scale, zero
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "format"),
    [
        ("W4A16", "int4"),
        ("W4A16_ASYM", "int4"),
        ("W8A8", "int8"),
        ("FP8_DYNAMIC", "fp8"),
        ("FP8_BLOCK", "fp8_block"),
        ("MXFP4A16", "mxfp4"),
        ("NVFP4A16", "nvfp4"),
    ],
)
def test_what_compressed_tensors_writes(preset, format, tmp_path):
    reference = tiny("llama")
    state = compress(copy.deepcopy(reference), preset, tmp_path)
    reference.load_state_dict({key: state[key] for key in reference.state_dict()})
    model = load(tmp_path)
    one_block = {"fp8"} if format == "fp8_block" else set()  # k_proj is 128 by 128
    assert held(model) == {format} | one_block and len(model.router_report.fused) == 2
    if format == "nvfp4":  # its own reader rounds the weights to bf16
        want = logits(reference)
        assert (logits(model) - want).norm() < 2**-6 * want.norm()
    else:
        assert_alike(model, reference)


@pytest.mark.slow
def test_each_layer_rounds_its_input_as_compressed_tensors_says(tmp_path):
    reference = tiny("llama", num_hidden_layers=1)
    targets = {"W4A16": ["Embedding", "re:.*up_proj"], "W8A16": ["re:.*o_proj"]}
    state = compress(copy.deepcopy(reference), "W8A8", tmp_path, **targets)
    reference.load_state_dict({key: state[key] for key in reference.state_dict()})
    for name, layer in reference.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj", "gate_proj", "down_proj")):
            layer.register_forward_pre_hook(lambda _, x: gr.quantize(*x, "int8").dequantize())
    model = load(tmp_path, act_quant="checkpoint")
    assert model.router_report.embeddings == ["model.embed_tokens"]
    want = logits(reference)
    # A value that falls on the other side of a rounding moves its whole row.
    assert (logits(model) - want).norm() < (logits(load(tmp_path)) - want).norm() / 4
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again")), logits(model))


def gptq(n, k, short_by=1, act_order=False):
    g_idx = (torch.randperm(k) if act_order else torch.arange(k)) // 32
    codes, zeros = torch.randint(16, (k, n)), torch.randint(6, 10, (k // 32, n))
    scales = (torch.rand(k // 32, n) / 30).half()
    entries = {
        "qweight": words(codes.T).T,
        "qzeros": words(zeros - short_by),
        "scales": scales,
        "g_idx": g_idx.int(),
    }
    return entries, ((codes - zeros[g_idx]) * scales[g_idx].float()).T


def awq(n, k):
    codes, zeros = torch.randint(16, (k, n)), torch.randint(6, 10, (k // 64, n))
    scales, order = (torch.rand(k // 64, n) / 30).half(), [0, 2, 4, 6, 1, 3, 5, 7]
    entries = {"qweight": words(codes, order), "qzeros": words(zeros, order), "scales": scales}
    group = torch.arange(k) // 64
    return entries, ((codes - zeros[group]) * scales[group].float()).T


def fp8(n, k, blocks=True):
    codes = (torch.randn(n, k) * 50).to(torch.float8_e4m3fn)
    if not blocks:
        scale = (1 + torch.rand(())) / 1000
        entries = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
        return entries, codes.float() * scale
    scales = (1 + torch.rand(n // 128, k // 128)) / 1000
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def modelopt(n, k):
    outer = (1 + torch.rand(())) / 1000
    theirs = NVFP4Tensor.to_nvfp4(torch.randn(n, k) / 10, per_tensor_scale=outer)
    entries = {
        "weight": theirs.qdata.view(torch.uint8),
        "weight_scale": theirs.scale,
        "weight_scale_2": outer,
    }
    return entries, theirs.dequantize(torch.float32)


def packed(n, k):
    entries, values = compressed("W4A16_ASYM", n, k)
    return entries | {"weight_scale": entries["weight_scale"] / 32}, values / 32


def rewrite(folder, change=None, **settings):
    state = load_file(folder / "model.safetensors")
    state = {key: t.clone() for key, t in state.items()}
    if change:
        change(state)
    state = {key: t.contiguous() for key, t in state.items()}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    if settings:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def write(family, folder, layer, **settings):
    """A checkpoint whose projections `layer` made. Returns the stock model of the same values."""
    stock, values = tiny(family), {}
    stock.save_pretrained(folder / "dense")
    stock.save_pretrained(folder)

    def quantize(state):
        for key in [k for k in state if re.search(r"(_proj|\.w\d|c_fc|c_attn)\.weight$", k)]:
            shape = state.pop(key).shape
            entries, dense = layer(*(reversed(shape) if family == "gpt2" else shape))
            values[key] = dense.T if family == "gpt2" else dense
            state |= {key.removesuffix("weight") + name: t for name, t in entries.items()}

    rewrite(folder, quantize, **settings)
    rewrite(folder / "dense", lambda state: state.update(values))
    return type(stock).from_pretrained(folder / "dense")


GPTQ = {"quant_method": "gptq", "bits": 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layer", "settings", "format"),
    [
        ("llama", gptq, GPTQ, "int4"),
        ("llama", lambda n, k: gptq(n, k, 0), GPTQ | {"checkpoint_format": "gptq_v2"}, "int4"),
        ("gpt2", gptq, GPTQ, "int4"),
        ("mixtral", gptq, GPTQ, "int4"),
        ("phi3", awq, {"quant_method": "awq", "version": "GEMM"}, "int4"),
        ("qwen2_moe", packed, {"quant_method": "compressed-tensors"}, "int4"),
        ("mixtral", lambda n, k: fp8(n, k, False), {"quant_method": "fp8"}, "fp8"),
        ("mixtral", modelopt, {"quant_method": "modelopt"}, "nvfp4"),
        ("nemotron_h", modelopt, {"quant_method": "modelopt"}, "nvfp4"),  # its experts have no gate
    ],
)
def test_a_scheme_loads_unexpanded_and_saves(family, layer, settings, format, tmp_path):
    reference = write(family, tmp_path, layer, **settings)
    model = load(tmp_path)
    assert held(model) == {format} and not model.router_report.left
    assert not model.router_report.unfused
    assert_alike(model, reference)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again")), logits(model))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_fp8_blocks(family, tmp_path):
    reference = write(family, tmp_path, fp8, quant_method="fp8", weight_block_size=[128, 128])
    model = load(tmp_path)
    assert "fp8_block" in held(model)
    assert_alike(model, reference)


def test_act_order_is_routed_but_not_fused(tmp_path):
    reference = write("llama", tmp_path, lambda n, k: gptq(n, k, act_order=True), **GPTQ)
    model = load(tmp_path)
    assert "g_idx" in model.router_report.unfused["model.layers.0.mlp"]
    assert_alike(model, reference)


def test_modelopt_with_its_config_in_a_file_of_its_own(tmp_path):
    reference = write("llama", tmp_path, modelopt)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert_alike(load(tmp_path), reference)


def replace_weight(folder, key, entries):
    def change(state):
        del state[f"{key}.weight"]
        state |= {f"{key}.{name}": t for name, t in entries.items()}

    rewrite(folder, change)


@pytest.mark.parametrize(
    ("family", "key", "target"),
    [
        ("mixtral", "model.layers.0.block_sparse_moe.gate", "model.layers.0.mlp.gate.weight"),
        ("llama", "model.embed_tokens", "model.embed_tokens.weight"),
    ],
)
def test_a_router_and_gptqs_embedding_are_expanded(family, key, target, tmp_path):
    reference = write(family, tmp_path, gptq, **GPTQ)
    weight = reference.get_parameter(target)
    if family == "llama":  # GPTQModel stores it as a layer whose input is the token
        entries, values = gptq(*weight.T.shape)
        weight.data = values.T
    else:
        entries, values = gptq(8, 128)
        entries |= {name: entries[name][:, :4] for name in ("qweight", "scales")}
        weight.data = values[:4]
    replace_weight(tmp_path, key, entries)
    model = load(tmp_path)
    assert list(model.router_report.expanded) == [target]
    assert_alike(model, reference)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_pre_quant_scale_on_every_layer(family, tmp_path):
    def scaled(n, k):
        (entries, values), scale = modelopt(n, k), torch.rand(k) + 0.5
        return entries | {"pre_quant_scale": scale}, values * scale

    reference = write(family, tmp_path, scaled, quant_method="modelopt")
    model = load(tmp_path)
    assert len(model.router_report.expanded) == 4 * (family == "mixtral")
    assert_alike(model, reference)


def test_gpt_oss_in_mxfp4(tmp_path):
    reference = tiny("gpt_oss")
    reference.save_pretrained(tmp_path)

    def quantize(state):
        for key in [key for key in state if key.endswith("_proj")]:
            w = state.pop(key).mT.contiguous()
            theirs = MXTensor.to_mx(w.flatten(0, 1), torch.float4_e2m1fn_x2, 32)
            state[f"{key}_blocks"] = theirs.qdata.view(torch.uint8).view(*w.shape[:2], -1, 16)
            state[f"{key}_scales"] = theirs.scale.view(torch.uint8).view(*w.shape[:2], -1)
            reference.get_parameter(key).data = theirs.dequantize(torch.float32).view(w.shape).mT

    rewrite(tmp_path, quantize, quant_method="mxfp4")
    model = load(tmp_path)
    assert held(model) == {"mxfp4"}
    assert_alike(model, reference)


@pytest.fixture
def folder(tmp_path):
    write("llama", tmp_path, modelopt, quant_method="modelopt")
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"quant_method": "hqq"}, "hqq checkpoint: the schemes that it reads"),
        (GPTQ | {"bits": 3}, "gptq checkpoint: its weights have 3 bits"),
        (GPTQ | {"bits": "4"}, "gptq checkpoint: its weights have '4' bits"),
        ({"bits": 4}, "unnamed checkpoint: the schemes that it reads"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "fp8 checkpoint: its blocks"),
        (GPTQ | {"checkpoint_format": "marlin"}, "gptq checkpoint: it is stored as 'marlin'"),
        (
            {"quant_method": "awq", "version": "gemv"},
            "awq checkpoint: it is stored in 'gemv' order",
        ),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "fp8 checkpoint: its blocks"),
        (
            {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}},
            "compressed-tensors checkpoint: its config has a transform_config",
        ),
    ],
)
def test_an_unsupported_scheme_is_refused_with_a_layer(folder, settings, text):
    rewrite(folder, **settings)
    with pytest.raises(gr.InvalidRequest, match=rf"^model\.layers\.\d\.\w+\.\w+_proj: {text}"):
        load(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entries", "name", "text"),
    [
        ({f"{LAYER}.smooth_scale": torch.ones(256)}, LAYER, "'smooth_scale' is unknown"),
        ({f"{LAYER}.weight_scale": None}, LAYER, "'weight_scale' is missing"),
        ({f"{LAYER}.{k}": t for k, t in modelopt(64, 256)[0].items()}, LAYER, r"holds \[64, 256\]"),
        (
            {"model.layers.0.mlp.act_fn.scales": torch.ones(256)},
            "model.layers.0.mlp.act_fn",
            "'scales' is unknown",
        ),
    ],
)
def test_an_unsupported_layer_is_refused_by_name(folder, entries, name, text):
    def change(state):
        state |= entries
        for key in [key for key, t in entries.items() if t is None]:
            del state[key]

    rewrite(folder, change)
    with pytest.raises(gr.InvalidRequest, match=f"^{name}: modelopt checkpoint: .*{text}"):
        load(folder)


@pytest.mark.parametrize("layer", [gptq, fp8, packed])
def test_quantized_weights_that_the_config_does_not_declare_are_refused(layer, tmp_path):
    write("llama", tmp_path, layer)
    with pytest.raises(gr.InvalidRequest, match=f"^{LAYER}: .* has no quantization_config"):
        load(tmp_path)


def test_a_missing_expert_is_refused(tmp_path):
    def drop(state):
        for key in [key for key in state if "layers.1.block_sparse_moe.experts.2.w3" in key]:
            del state[key]

    write("mixtral", tmp_path, modelopt, quant_method="modelopt")
    rewrite(tmp_path, drop)
    with pytest.raises(gr.InvalidRequest, match=r"layers\.1\.mlp\.experts: modelopt.*missing"):
        load(tmp_path)


def test_nothing_is_quantized_twice(folder):
    with pytest.raises(gr.InvalidRequest, match="already a modelopt checkpoint"):
        load(folder, "int4")
    model = tiny("llama")
    model.config.quantization_config = GPTQ
    model.get_submodule(LAYER).register_buffer("qweight", torch.ones(1))
    with pytest.raises(gr.InvalidRequest, match=f"^{LAYER}: it is already quantized by gptq"):
        load(model)
