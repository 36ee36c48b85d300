"""What the adapters make of a `quantization_config`, and of tensors that disagree with it.

The files in data/writers come from the named releases, which quantized a small random Llama or
gpt-oss on a CPU. gptqmodel.safetensors has the top left corner of one layer in two schemes, and
under `values` what GPTQModel's own `dequantize_weight` gave for it.
"""

import json

import pytest
import torch
import transformers
from compressed_tensors import quantization
from safetensors.torch import load_file

import gemm_router as gr
from gemm_router_checkpoints.config import QuantizationConfig
from gemm_router_checkpoints.schemes import BLOCK, TENSOR, UNSTATED
from gemm_router_checkpoints.weights import read_whole_weight
from paths import DATA
from tests.quant.test_checkpoints import compressed, gptq, words

WRITERS = DATA / "writers"
REAL = json.loads((WRITERS / "configs.json").read_text())
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}


def grouped(weights, **rest):
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | rest


def read(config, entries):
    scheme = QuantizationConfig(config).candidates("layer")[0]
    return read_whole_weight(entries, scheme).dequantize()


@pytest.mark.parametrize(
    ("writer", "format", "span"),
    [
        ("gptqmodel 7.7.0, asymmetric", "int4", (1, 32)),
        ("gptqmodel 7.7.0, act-order and dynamic", "int4", (1, 32)),
        ("gptqmodel 7.7.0, AWQ", "int4", (1, 64)),
        ("gptqmodel 7.7.0, FP8", "", UNSTATED),
        ("autoawq 0.2.7", "int4", (1, 64)),
        ("auto-round 0.16.1, GPTQ", "int4", (1, 256)),
        ("auto-round 0.16.1, AWQ", "int4", (1, 64)),
        ("auto-round 0.16.1, compressed-tensors", "int4", (1, 128)),
        ("auto-round 0.16.1, FP8", "fp8", BLOCK),
        ("llmcompressor 0.15.0", "int4", (1, 128)),
        ("nvidia-modelopt 0.49.0, NVFP4", "nvfp4", (1, 16)),
        ("nvidia-modelopt 0.49.0, INT4", "int4", (1, 128)),
        ("nvidia-modelopt 0.49.0, hf_quant_config.json", "fp8", TENSOR),
    ],
)
def test_a_real_writers_config_is_understood_whole(writer, format, span):
    config = QuantizationConfig(REAL[writer])
    (scheme,) = config.candidates("model.layers.0.mlp.down_proj")
    assert (config.unknown, config.obstacle, scheme.format, scheme.span) == ([], None, format, span)


def test_the_installed_writers_have_no_key_that_is_unknown():
    theirs = quantization.QuantizationConfig(config_groups={"NVFP4": ["Linear"]})
    for config in (
        theirs.model_dump(mode="json"),
        transformers.GPTQConfig(4).to_dict(),
        transformers.AwqConfig().to_dict(),
        transformers.FineGrainedFP8Config().to_dict(),
        transformers.Mxfp4Config().to_dict(),
        transformers.BitsAndBytesConfig(load_in_4bit=True).to_dict(),
    ):
        ours = QuantizationConfig(json.loads(json.dumps(config)))
        assert (ours.unknown, ours.obstacle) == ([], None) and ours.candidates("layer")


@pytest.mark.parametrize("scheme", ["asymmetric", "FP8"])
def test_gptqmodels_own_bytes_mean_what_it_says(scheme):
    """Its zero points borrow from their neighbours, and its FP8 scales divide."""
    stored = load_file(WRITERS / "gptqmodel.safetensors")
    entries = {k.partition(".")[2]: t for k, t in stored.items() if k.startswith(scheme)}
    values = entries.pop("values").float()
    got = read(REAL[f"gptqmodel 7.7.0, {scheme}"], entries)
    torch.testing.assert_close(got, values, rtol=2**-7, atol=0)  # it rounds twice to bfloat16


def test_an_unknown_key_is_found_at_any_depth():
    assert QuantizationConfig(GPTQ | {"a": 0, "dynamic": {"x": {"b": 1}}}).unknown == [
        "a",
        "dynamic.b",
    ]
    assert QuantizationConfig(grouped(INT4 | {"c": 1})).unknown == ["config_groups.weights.c"]


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (GPTQ | {"rotation": "learned"}, "rotation='learned'"),
        (GPTQ | {"dynamic": {"+:x": {"adapter": {"rank": 8}}}}, "a dynamic.adapter"),
        (GPTQ | {"pack_dtype": "int16"}, "not packed in int32"),
        (GPTQ | {"dynamic": ["x"]}, "dynamic is ['x'], not a mapping"),
        ({"quant_method": "awq", "spinquant_config": {"r1": True}}, "rotated"),
        (grouped(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
        (grouped(INT4, moe_sparsity_config={"method": "prune"}), "experts removed"),
        ({"quantization": {"quant_algo": "W4A16_AWQ", "has_zero_point": True}}, "zero points"),
    ],
)
def test_a_key_that_is_not_applied_is_an_obstacle(config, text):
    assert text in QuantizationConfig(config).obstacle


def test_such_a_key_may_be_present_and_ask_for_nothing():
    idle = grouped(INT4, transform_config={}, sparsity_config={"format": "dense"})
    for config in (GPTQ | {"rotation": None, "pack_dtype": "int32"}, idle):
        assert QuantizationConfig(config).obstacle is None


def test_a_rule_for_a_layer_binds_and_otherwise_any_scheme_may_fit():
    config = QuantizationConfig(
        GPTQ | {"dynamic": {"+:up": {"group_size": 64}, "+:x": {"bits": 3}}}
    )
    assert [scheme.span[1] for scheme in config.candidates("w3", "up")] == [64]
    assert [scheme.span[1] for scheme in config.candidates("w3")] == [32, 64]


def test_zero_points_are_read_as_their_writer_stored_them():
    in_order = torch.arange(64) // 32
    entries, values = gptq(in_order)  # a zero point of 0 wraps round within its own nibble
    assert torch.equal(read(GPTQ, entries), values)
    entries, values = gptq(in_order, short_by=0)
    entries["qzeros"] -= 0x11111111
    for writer in (
        {"meta": {"quantizer": ["optimum:2", "gptqmodel:7"]}},
        {"provider": "auto-round"},
    ):
        assert torch.equal(read(GPTQ | writer, entries), values)


def test_a_symmetric_layers_zero_point_is_8_under_either_label():
    codes, scales = torch.randint(16, (32, 8)), torch.rand(1, 8)

    def with_zeros(stored, **config):
        zeros = words(torch.full((1, 8), stored))
        return read(GPTQ | config, {"qweight": words(codes.T).T, "qzeros": zeros, "scales": scales})

    for stored, label in ((7, "gptq"), (8, "gptq"), (8, "gptq_v2")):
        assert torch.equal(with_zeros(stored, sym=True, format=label), ((codes - 8) * scales).T)
    assert torch.equal(with_zeros(8, sym=False), ((codes - 9) * scales).T)
    midpoint = {"fallback": {"strategy": "midpoint"}}
    assert torch.equal(with_zeros(3, sym=True, meta=midpoint), ((codes - 4) * scales).T)
    with pytest.raises(gr.Unsupported, match="says symmetric, and its zero points span 7 to 7"):
        with_zeros(7, sym=True, format="gptq_v2")


def without(entries, name):
    return {key: t for key, t in entries.items() if key != name}


def test_the_configs_group_size_places_a_short_last_group():
    entries, values = gptq(torch.arange(768) // 512)
    assert torch.equal(read(GPTQ | {"group_size": 512}, without(entries, "g_idx")), values)
    with pytest.raises(gr.Unsupported, match="groups of 384, and its g_idx has others"):
        read(GPTQ | {"group_size": 384}, entries)


@pytest.mark.parametrize(
    ("config", "preset", "dropped", "text"),
    [
        (grouped(INT4 | {"num_bits": 8}), "W4A16", None, "says int8, and its tensors hold int4"),
        (grouped(INT4), "W8A16", None, "says int4, and its tensors hold int8"),
        (grouped(INT4), "W4A16_ASYM", None, "says symmetric"),
        (grouped(INT4 | {"symmetric": False}), "W4A16_ASYM", "weight_zero_point", "asymmetric"),
        (grouped(INT4 | {"actorder": "group"}), "W4A16", None, "act-order, and it has no g_idx"),
        (grouped({"type": "float"}), "FP8_DYNAMIC", None, "makes 1, and its weight_scale has 128"),
        (GPTQ | {"format": "gptq", "checkpoint_format": "gptq_v2"}, "W4A16", None, "two formats"),
    ],
)
def test_tensors_that_are_not_what_the_config_says_are_refused(config, preset, dropped, text):
    with pytest.raises(gr.Unsupported, match=text):
        read(config, without(compressed(preset, 128, 256)[0], dropped))
