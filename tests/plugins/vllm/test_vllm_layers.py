"""vLLM's own loader and layers, on one rank. test_vllm_experts.py has every scheme."""

from contextlib import suppress

import pytest
import torch
import vllm

import gemm_router as gr
from gemm_router_serving.hooks import require_hooks
from gemm_router_vllm import versions
from tests.plugins.serving.checkpoints import (
    FP8,
    GPTQ,
    QWEN_MOE,
    SCHEMES,
    gptq,
    save,
    tensors_of,
    write,
)
from tests.plugins.serving.checks import MERGED, check, linear_layers
from tests.plugins.vllm.layers import as_rank, load, reload

pytestmark = pytest.mark.vllm

Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    with as_rank(tmp_path_factory.mktemp("ranks")):
        yield


def addresses(model):
    listed = {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
    held = [layer.quant_method.packed.weight.parts for layer in linear_layers(model).values()]
    assert {part.data_ptr() for parts in held for part in parts.values()} <= set(listed.values())
    return listed


@pytest.mark.parametrize("scheme", ["dense", "gptq-act-order", "W4A16"])
def test_projections_that_are_merged_on_disk(tmp_path, scheme):
    stored, twin = tensors_of(scheme)
    fused, whole = dict(stored), ("g_idx", "weight_shape")
    for merged, parts in list(MERGED.items())[:2]:
        first = f"model.layers.0.{parts[0]}."
        for entry in [name.removeprefix(first) for name in stored if name.startswith(first)]:
            each = [fused.pop(f"model.layers.0.{part}.{entry}") for part in parts]
            along = int(entry in ("qweight", "qzeros", "scales"))
            fused[f"model.layers.0.{merged}.{entry}"] = (
                each[0] if entry in whole else torch.cat(each, along)
            )
    model, _ = load(save(tmp_path / "model", fused, SCHEMES[scheme][0]))
    check(model, scheme, stored, twin)


@pytest.mark.parametrize("scheme", ["gptq", "W4A16", "modelopt-nvfp4a16"])
def test_the_tensors_say_which_layers_are_dense(tmp_path, scheme):
    folder, _, twin = write(tmp_path / "model", scheme, left_dense=("down_proj",), head=True)
    model, _ = load(folder)
    assert linear_layers(model)["mlp.down_proj"].quant_method.packed.weight.format == "bf16"
    head = model.lm_head.quant_method.packed.weight
    assert head.format == SCHEMES[scheme][2]
    torch.testing.assert_close(head.dequantize(), twin["lm_head.weight"])


def test_a_reload_reaches_a_tied_head(tmp_path):
    first, second = (tensors_of("dense", seed)[0] for seed in (0, 1))
    del first["lm_head.weight"], second["lm_head.weight"]
    model, config = load(save(tmp_path / "model", first, tie_word_embeddings=True))
    reload(model, config, second)
    embeddings = second["model.embed_tokens.weight"].bfloat16()
    assert torch.equal(model.compute_logits(torch.eye(256).bfloat16()), embeddings.T)


@pytest.mark.parametrize("scheme", ["fp8-static", "modelopt-fp8", "FP8"])
def test_the_kv_caches_scales_reach_vllms_attention(tmp_path, monkeypatch, scheme):
    # Its FP8 kernels want AVX-512, and no attention runs here.
    module = "vllm.v1.attention.backends.cpu_attn"
    monkeypatch.setattr(f"{module}.CPUAttentionBackend.supports_kv_cache_dtype", lambda _: True)
    monkeypatch.setattr(f"{module}._get_attn_isa", lambda *_, **__: "vec")
    where = {"modelopt-fp8": "self_attn.{0}_proj.{0}_scale"}.get(scheme, "self_attn.{0}_scale")
    stored, config = tensors_of(scheme)[0], SCHEMES[scheme][0]
    for letter, scale in (("k", 0.25), ("v", 0.5)):
        stored[f"model.layers.0.{where.format(letter)}"] = torch.tensor([scale])
    if scheme == "FP8":
        cache = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True}
        config = config | {"kv_cache_scheme": cache}
    model, _ = load(save(tmp_path / "model", stored, config), kv_cache_dtype="fp8")
    attention = model.model.layers[0].self_attn.attn
    assert (attention._k_scale.item(), attention._v_scale.item()) == (0.25, 0.5)


@pytest.mark.parametrize(
    ("scheme", "config", "spoil", "problem"),
    [
        ("gptq", GPTQ | {"bits": 3}, {}, "its weights have 3 bits"),
        ("gptq", {"quant_method": "bitsandbytes"}, {}, "the schemes that it reads are gptq, "),
        ("gptq-act-order", None, {"g_idx": lambda t: t.flip(0)}, "different g_idx"),
        ("fp8-static", None, {"input_scale": None}, "its input_scale is missing"),
        ("awq", None, {"qweight": None}, "its qweight is missing from q_proj"),
        ("gptq", GPTQ | {"rotation": "hadamard"}, {}, "rotation='hadamard'"),
        ("gptq", GPTQ | {"group_size": 128}, {}, r"q_proj.qzeros is I32 \[4, 32\], and its config"),
        ("gptq", None, {"qzeros": lambda t: t - 1}, "says symmetric, and its zero points span 7"),
        ("gptq-act-order", GPTQ, {}, "groups of 64 in order, and its g_idx has others"),
        ("fp8-static", None, {"weight_scale": torch.neg}, "weight_scale holds a scale that is neg"),
        ("fp8-static", None, {"weight": torch.Tensor.float}, "q_proj.weight is F32"),
        ("fp8-static", FP8, {}, "q_proj has the entry input_scale, and its config calls for none"),
        ("fp8-static", FP8 | {"weight_block_size": [64, 64]}, {}, r"its blocks are \[64, 64\]"),
    ],
)
def test_a_refusal_names_the_scheme_and_the_layer(tmp_path, scheme, config, spoil, problem):
    stored, config = tensors_of(scheme)[0], config or SCHEMES[scheme][0]
    for entry, change in spoil.items():
        old = stored.pop(f"{Q}.{entry}")
        stored |= {f"{Q}.{entry}": change(old)} if change else {}
    place = f"'model.layers.0.self_attn.(qkv|o)_proj' of this {config['quant_method']} checkpoint"
    with pytest.raises(gr.InvalidRequest, match=f"{place}: .*{problem}"):
        load(save(tmp_path / "model", stored, config))


def test_quantized_embeddings_are_refused(tmp_path):
    stored = tensors_of("W4A16")[0] | {"model.embed_tokens.weight_scale": torch.ones(128, 1)}
    with pytest.raises(gr.InvalidRequest, match=r"embed_tokens' of this compressed-tensors"):
        load(save(tmp_path / "model", stored, SCHEMES["W4A16"][0]))


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.mlp.down_proj.weight"])
def test_a_missing_dense_tensor_is_named(tmp_path, name):
    stored = tensors_of("awq", left_dense=("down_proj",))[0]
    del stored[name]
    config = SCHEMES["awq"][0] | {"modules_to_not_convert": ["down_proj"]}
    with pytest.raises(ValueError, match=f"not initialized from checkpoint: {{'{name}'}}"):
        load(save(tmp_path / "model", stored, config))


def test_a_reload_may_leave_out_a_g_idx_that_is_only_checked(tmp_path):
    model, config = load(write(tmp_path / "model", "gptq")[0])
    stored, twin = tensors_of("gptq", seed=1)
    reload(model, config, {name: t for name, t in stored.items() if not name.endswith("g_idx")})
    check(model, "gptq", stored, twin)


def test_a_projections_missing_bias_gets_a_warning(tmp_path):
    stored = tensors_of("gptq", experts=True)[0]
    del stored[f"{Q}.bias"]
    with (
        pytest.warns(gr.RouterWarning, match=r"qkv_proj: q_proj\.bias is missing"),
        suppress(ValueError),
    ):
        load(save(tmp_path / "model", stored, GPTQ, **QWEN_MOE))  # a newer vLLM raises too


def test_an_unknown_key_and_an_unused_bias_get_warnings(tmp_path):
    stored, twin = tensors_of("gptq")
    unused = {"model.layers.0.mlp.down_proj.bias": torch.ones(256)}
    with pytest.warns(gr.RouterWarning) as caught:
        model, _ = load(save(tmp_path / "model", stored | unused, GPTQ | {"shuffle": 3}))
    said = " ".join(str(warning.message) for warning in caught)
    assert "has 'shuffle'" in said and "mlp.down_proj: it has no bias" in said
    check(model, "gptq", stored, twin)


def short_groups(w):
    entries, values = gptq(w, group=192)
    del entries["g_idx"]
    return entries, values


def borrowing(w):
    entries, values = gptq(w, symmetric=False, short_by=0, least_zero=0)
    return entries | {"qzeros": entries["qzeros"] - 0x11111111}, values


@pytest.mark.parametrize(
    ("changes", "writer"),
    [
        ({"group_size": 192}, short_groups),
        ({"sym": False, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}, borrowing),
        ({}, lambda w: gptq(w, short_by=0)),
    ],
    ids=["a short last group", "zeros that borrow", "v2 zeros labelled v1"],
)
def test_gptq_is_read_as_its_writer_meant(tmp_path, monkeypatch, changes, writer):
    monkeypatch.setitem(SCHEMES, "case", (GPTQ | changes, writer, "int4", None))
    folder, stored, twin = write(tmp_path / "model", "case")
    check(load(folder)[0], "case", stored, twin)


def test_vllms_batch_invariance_reaches_the_router(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(gr, "configure", lambda **settings: asked.append(settings))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    load(write(tmp_path / "model", "awq")[0])
    assert asked[0] == {"batch_invariant": True}


def test_a_packed_weight_is_not_offloaded(tmp_path):
    with pytest.raises(gr.InvalidRequest, match=r"qkv_proj.* cannot be offloaded"):
        load(write(tmp_path / "model", "awq")[0], cpu_offload_gb=1)


def test_a_reload_that_needs_other_memory_is_refused(tmp_path):
    stored = tensors_of("gptq")[0]
    model, config = load(save(tmp_path / "model", stored, GPTQ | {"sym": False}))
    stored[f"{Q}.qzeros"] += 1
    with pytest.raises(gr.InvalidRequest, match=r"qkv_proj.* does not fit the old one's memory"):
        reload(model, config, stored)


def test_weights_are_quantized_while_they_load_and_reload(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMM_ROUTER_QUANTIZE", "int4,group_size=64,act_quant=int8")
    model, config = load(write(tmp_path / "model", "dense")[0])
    before, stored = addresses(model), tensors_of("dense", seed=1)[0]
    reload(model, config, stored)
    assert addresses(model) == before
    for name, layer in linear_layers(model).items():
        whole = torch.cat([stored[f"model.layers.0.{one}.weight"] for one in MERGED[name]])
        packed, wanted = layer.quant_method.packed, gr.quantize(whole, "int4", group_size=64)
        assert torch.equal(packed.weight.dequantize(), wanted.dequantize())
        assert packed.act_quant == "int8"
    assert torch.equal(model.lm_head.weight, stored["lm_head.weight"])


@pytest.mark.every_series
def test_this_series_is_listed_and_has_every_hook():
    require_hooks("vLLM", vllm.__version__, versions.SERIES, ["no_such_module"])
    require_hooks("vLLM", "0.99.0", versions.SERIES, versions.HOOKS)


def test_another_series_is_tried_and_a_missing_hook_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    folder, stored, twin = write(tmp_path / "model", "dense")
    check(load(folder)[0], "dense", stored, twin)
    monkeypatch.delattr("vllm.transformers_utils.config.get_safetensors_params_metadata")
    with pytest.raises(RuntimeError, match=r"0\.99\.0 lacks the hook vllm\S*params_metadata"):
        load(folder)
    model, _ = load(folder, quantization=None)
    assert type(model.lm_head.quant_method).__module__.startswith("vllm.")
