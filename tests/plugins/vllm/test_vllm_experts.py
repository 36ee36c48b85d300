"""vLLM's own loader and blocks of experts, with every scheme, on one rank."""

import types

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import activation as stock
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

import gemm_router as gr
from gemm_router.routing.plan.checking import Check
from gemm_router_vllm.experts import activation_of
from tests.plugins.serving.checkpoints import (
    GPTQ,
    QWEN_MOE,
    SCHEMES,
    gpt_oss_tensors,
    save,
    tensors_of,
    write,
    write_gpt_oss,
)
from tests.plugins.serving.checks import MLP, check, check_experts, check_gpt_oss, linear_layers
from tests.plugins.vllm.layers import as_rank, block_of, experts_of, load, reload

pytestmark = [pytest.mark.vllm, pytest.mark.every_series]


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    with as_rank(tmp_path_factory.mktemp("ranks")):
        yield


def addresses(model):
    return {name: parameter.data_ptr() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_loads_and_then_reloads_at_the_same_addresses(tmp_path, scheme):
    folder, stored, twin = write(tmp_path / "model", scheme, experts=True)
    model, config = load(folder)
    check(model, scheme, stored, twin)
    check_experts(block_of(model, config), scheme, stored, twin)

    before, (stored, twin) = addresses(model), tensors_of(scheme, seed=1, experts=True)
    reload(model, config, stored)
    check(model, scheme, stored, twin)
    check_experts(block := block_of(model, config), scheme, stored, twin)
    held = [layer.quant_method.packed.weight for layer in linear_layers(model).values()]
    parts = [
        part for one in (*held, block[1].gate_up, block[1].down) for part in one.parts.values()
    ]
    assert addresses(model) == before and {p.data_ptr() for p in parts} <= set(before.values())


@pytest.mark.parametrize(
    "scheme",
    ["dense", "gptq", "gptq-act-order", "awq", "fp8-static", "fp8-block", "MXFP4", "NVFP4"],
)
def test_real_weights_replace_dummy_ones(tmp_path, scheme):
    folder, stored, twin = write(tmp_path / "model", scheme, experts=True)
    model, config = load(folder, load_format="dummy")
    reload(model, config, stored)
    check(model, scheme, stored, twin)
    check_experts(block_of(model, config), scheme, stored, twin)


@pytest.mark.parametrize("format", ["mxfp4", "bf16"])
def test_gpt_oss(tmp_path, format):
    folder, twin = write_gpt_oss(tmp_path / "model", format)
    model, config = load(folder)
    check_gpt_oss(block_of(model, config), format, twin)
    if format == "mxfp4":  # vLLM cannot reload its dense experts, which bypass their loader
        stored, twin = gpt_oss_tensors(seed=1)
        reload(model, config, stored)
        check_gpt_oss(block_of(model, config), format, twin)


@pytest.mark.parametrize("scheme", ["dense", "awq"])
def test_a_model_that_vllm_takes_from_transformers(tmp_path, scheme):
    folder, stored, twin = write(tmp_path / "model", scheme, experts="older")
    model, config = load(folder)
    run, packed = block_of(model, config)
    check_experts((lambda x: run(x[None])[0], packed), scheme, stored, twin)


def test_the_tensors_say_that_experts_are_dense(tmp_path):
    routed = tuple(f"experts.{e}.{p}_proj" for e in range(4) for p in ("gate", "up", "down"))
    model, config = load(write(tmp_path / "model", "awq", experts=True, left_dense=routed)[0])
    assert block_of(model, config)[1].down.format == "bf16"


def test_experts_are_quantized_while_they_load(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMM_ROUTER_QUANTIZE", "int8")
    monkeypatch.setitem(SCHEMES, "case", (None, None, "int8", None))
    folder, stored, twin = write(tmp_path / "model", "dense", experts=True)
    twin |= {n: gr.quantize(stored[n], "int8").dequantize() for n in twin if "_proj.weight" in n}
    check_experts(block_of(*load(folder)), "case", stored, twin)


@pytest.mark.parametrize(
    ("scheme", "entry", "change", "problem"),
    [
        ("dense", "weight", None, "a weight is missing from expert 2"),
        ("awq", "qweight", None, "its qweight is missing from expert 2"),
        (
            "fp8-static",
            "input_scale",
            None,
            "its input_scale is missing from expert 2",
        ),
        ("gptq", "scales", lambda t: t[:2], r"scales has shape \[2, 256\], and its config calls"),
        ("fp8-static", "weight", torch.Tensor.float, "weight is torch.float32, and its config"),
        ("gptq-act-order", "g_idx", lambda t: t.flip(0), "different g_idx"),
    ],
)
def test_a_refusal_names_the_layer(tmp_path, scheme, entry, change, problem):
    stored, name = tensors_of(scheme, experts=True)[0], f"{MLP}.experts.2.up_proj.{entry}"
    old = stored.pop(name)
    stored |= {name: change(old)} if change else {}
    with pytest.raises(gr.InvalidRequest, match=f"'{MLP}.experts' of this .*({problem})"):
        load(save(tmp_path / "model", stored, SCHEMES[scheme][0], **QWEN_MOE))


def test_experts_of_two_schemes_are_refused(tmp_path):
    config = GPTQ | {"dynamic": {r"+:.*experts\.1\.": {"group_size": 128}}}
    with pytest.raises(gr.InvalidRequest, match=r"experts' of this gptq .* different schemes"):
        load(save(tmp_path / "model", tensors_of("gptq", experts=True)[0], config, **QWEN_MOE))


def test_lora_must_leave_quantized_experts_out(tmp_path):
    folder = write(tmp_path / "model", "awq", experts=True)[0]
    with pytest.raises(gr.InvalidRequest, match=r"experts' of this awq .*--lora-target-modules"):
        load(folder, enable_lora=True)
    model, _ = load(folder, enable_lora=True, lora_target_modules=["qkv_proj"])
    assert experts_of(model).quant_method.experts.packed


def test_no_size_of_batch_is_checked_after_loading(tmp_path, monkeypatch):
    folder = write(tmp_path / "model", "W4A16", experts=True)[0]
    model, config = load(folder, max_num_batched_tokens=40, max_num_seqs=10)
    checks, (run, _) = [], block_of(model, config)
    monkeypatch.setattr(Check, "run", lambda check, *_: checks.append(check.problem))
    for count in range(1, 41):
        run(x := torch.randn(count, 256).bfloat16())
        for layer in linear_layers(model).values():
            layer(x)
        model.compute_logits(x[:10])
    assert not checks
    run(torch.randn(100, 256).bfloat16())
    assert checks


@pytest.mark.parametrize(
    ("name", "settings", "layer"),
    [
        ("gelu", {}, stock.GeluAndMul),
        ("gelu_tanh", {}, lambda: stock.GeluAndMul("tanh")),
        ("silu", {"swiglu_limit": 2.0}, lambda: stock.SiluAndMulWithClamp(2.0)),
        (
            "swigluoai_uninterleave",
            {"swiglu_limit": 2.0, "swiglu_alpha": 1.5, "swiglu_beta": 1.0},
            lambda: stock.SiluAndMulWithClamp(2.0, alpha=1.5, beta=1.0),
        ),
        (
            "situ",
            {"activation_situ_beta": 3.0, "activation_situ_linear_beta": 5.0},
            lambda: stock.SituAndMul(3.0, 5.0),
        ),
    ],
)
def test_an_activation_is_vllms(name, settings, layer):
    unset = dict.fromkeys(("swiglu_limit", "swiglu_alpha", "swiglu_beta"))
    moe = types.SimpleNamespace(activation=MoEActivation(name), **unset | settings)
    with set_current_vllm_config(VllmConfig(compilation_config={"custom_ops": ["none"]})):
        x = 3 * torch.randn(5, 64)
        torch.testing.assert_close(activation_of(moe)(x), layer().forward_native(x))
