"""SGLang's own loader, layers and blocks of experts, with every scheme, on one rank."""

import argparse
import json
import logging

import pytest
import torch

import gemm_router as gr
from manual import Page
from tests.plugins.serving.checkpoints import (
    GPTQ,
    SCHEMES,
    gpt_oss_tensors,
    save,
    tensors_of,
    write,
    write_gpt_oss,
)
from tests.plugins.serving.checks import MLP, check, check_experts, check_gpt_oss, linear_layers
from tests.plugins.sglang.layers import (
    ServerArgs,
    as_rank,
    block_of,
    configure,
    load,
    reload,
    stock,
)

pytestmark = pytest.mark.sglang

MIXTURE = {"experts": "older"}


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    with as_rank(write(tmp_path_factory.mktemp("ranks") / "model", "dense")[0]):
        yield


def addresses(model):
    return {name: one.data_ptr() for name, one in model.named_parameters()}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_loads_and_then_reloads_at_the_same_addresses(tmp_path, scheme):
    folder, stored, twin = write(tmp_path / "model", scheme, **MIXTURE)
    model = load(folder)
    check(model, scheme, stored, twin)
    check_experts(block_of(model), scheme, stored, twin)

    before, (stored, twin) = addresses(model), tensors_of(scheme, seed=1, **MIXTURE)
    reload(model, stored)
    check(model, scheme, stored, twin)
    check_experts(block_of(model), scheme, stored, twin)
    assert addresses(model) == before


@pytest.mark.parametrize("scheme", ["gptq-act-order", "fp8-block", "MXFP4", "NVFP4"])
def test_real_weights_replace_a_llamas_dummy_ones(tmp_path, scheme):
    folder, stored, twin = write(tmp_path / "model", scheme)
    reload(model := load(folder, load_format="dummy"), stored)
    check(model, scheme, stored, twin)


@pytest.mark.parametrize("format", ["mxfp4", "bf16"])
def test_gpt_oss(tmp_path, format):
    folder, twin = write_gpt_oss(tmp_path / "model", format)
    check_gpt_oss(block_of(model := load(folder)), format, twin)
    stored, twin = gpt_oss_tensors(seed=1)
    reload(model, stored if format == "mxfp4" else twin)
    check_gpt_oss(block_of(model), format, twin)


def test_the_tensors_say_which_layers_are_dense(tmp_path):
    folder, _, twin = write(tmp_path / "model", "gptq", left_dense=("down_proj",), head=True)
    model = load(folder)
    assert linear_layers(model)["mlp.down_proj"].quant_method.packed.weight.format == "bf16"
    logits = model.logits_processor._compute_lm_head(torch.eye(256).bfloat16(), model.lm_head)
    torch.testing.assert_close(logits, twin["lm_head.weight"].T.bfloat16())


@pytest.mark.parametrize("float32", [False, True])
def test_a_head_that_must_work_in_float32_stays_with_sglang(tmp_path, float32):
    model = load(save(tmp_path / "model", tensors_of("dense")[0], enable_lm_head_fp32=float32))
    logits = model.logits_processor._compute_lm_head(torch.eye(256).bfloat16(), model.lm_head)
    assert logits.dtype == (torch.float32 if float32 else torch.bfloat16)
    assert type(model.lm_head.quant_method).__module__.startswith("sglang.") == float32


def test_modelopts_own_file_is_read(tmp_path):
    stored, twin = tensors_of("modelopt-nvfp4")
    folder, inner = save(tmp_path / "model", stored), SCHEMES["modelopt-nvfp4"][0]["quantization"]
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": inner}))
    check(load(folder), "modelopt-nvfp4", stored, twin)


def test_the_kv_caches_scales_reach_sglangs_attention(tmp_path):
    scales = {f"model.layers.0.self_attn.{x}_scale": torch.tensor(0.25) for x in "kv"}
    stored = tensors_of("fp8-static")[0] | scales
    model = load(save(tmp_path / "model", stored, SCHEMES["fp8-static"][0]))
    assert model.model.layers[0].self_attn.attn.k_scale_float == 0.25


def test_weights_are_quantized_while_they_load(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMM_ROUTER_QUANTIZE", "int8")
    monkeypatch.setitem(SCHEMES, "case", (None, None, "int8", None))
    folder, stored, twin = write(tmp_path / "model", "dense", **MIXTURE)
    twin |= {n: gr.quantize(stored[n], "int8").dequantize() for n in twin if "_proj.weight" in n}
    check(model := load(folder), "case", stored, twin)
    check_experts(block_of(model), "case", stored, twin)


def test_an_update_may_leave_dense_layers_out_and_must_unpack_first(tmp_path):
    folder, stored, twin = write(tmp_path / "model", "dense", **MIXTURE)
    reload(model := load(folder), {})
    check(model, "dense", stored, twin)
    check_experts(block_of(model), "dense", stored, twin)
    with pytest.raises(gr.InvalidRequest, match="only by a reload of the whole layer"):
        model.load_weights(stored.items())


@pytest.mark.parametrize(
    ("config", "gone", "problem"),
    [
        (GPTQ | {"bits": 3}, "", "qkv_proj' .* 3 bits"),
        (GPTQ, "model.layers.0.self_attn.k_proj.scales", "qkv_proj' .* missing from k_proj"),
        (GPTQ, f"{MLP}.experts.3.down_proj.qzeros", "experts' .* qzeros is missing from expert 3"),
    ],
)
def test_a_refusal_names_the_layer(tmp_path, config, gone, problem):
    folder, stored, _ = write(tmp_path / "whole", "gptq", **MIXTURE)
    stored.pop(gone, None)
    model = json.loads((folder / "config.json").read_text())
    with pytest.raises(gr.InvalidRequest, match=problem):
        load(save(tmp_path / "model", stored, config, **model))


def test_sglang_takes_the_manuals_command_and_flags():
    page, parser = Page("docs/sglang.md"), argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    ((_, _, *options),) = page.commands()
    assert parser.parse_args(options).quantization == "gemm_router"
    flags = {span.split()[0] for span in page.spans if span.startswith("--")}
    assert flags <= parser._option_string_actions.keys()


def test_without_the_option_nothing_is_routed(tmp_path):
    model = load(write(tmp_path / "model", "dense", **MIXTURE)[0], quantization=None)
    methods = [layer.quant_method for layer in model.modules() if hasattr(layer, "quant_method")]
    assert {type(one).__module__.partition(".")[0] for one in filter(None, methods)} == {"sglang"}


def test_another_series_is_tried_and_a_missing_hook_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("sglang.__version__", "9.9.0")
    folder, stored, twin = write(tmp_path / "model", "awq")
    check(load(folder), "awq", stored, twin)
    bases = "sglang.srt.layers.quantization.base_config"
    monkeypatch.delattr(f"{bases}.FusedMoEMethodBase.create_moe_runner")
    with pytest.raises(RuntimeError, match=r"9\.9\.0 lacks the hook sglang\S*create_moe_runner"):
        load(folder)


@pytest.fixture
def gpu(monkeypatch, caplog):
    """The plugin alone is told that the CPU is one."""
    monkeypatch.setattr(stock, "is_cpu", lambda: False)
    monkeypatch.setattr(stock, "get_device_capability", lambda: (9, 0))
    with caplog.at_level(logging.INFO):
        yield


@pytest.mark.parametrize("scheme", ["dense", "fp8-block", "W4A16"])
def test_on_a_gpu_sglang_keeps_what_it_has_kernels_for(tmp_path, gpu, caplog, scheme):
    folder = save(tmp_path / "model", {}, SCHEMES[scheme][0])
    assert configure(folder).quantization == configure(folder, None).quantization
    assert "Leaving this checkpoint's layers to SGLang's" in caplog.text
    with gr.settings(backends="torch"):
        assert configure(folder).quantization == "gemm_router"


def test_on_a_gpu_that_is_too_old_only_quantized_layers_are_routed(
    tmp_path, gpu, caplog, monkeypatch
):
    monkeypatch.setattr(stock, "get_device_capability", lambda: (6, 0))
    load(write(tmp_path / "model", "fp8-block", left_dense=("down_proj",))[0])
    assert "since SGLang refuses it: fp8 needs a compute capability" in caplog.text
    assert "Routing model.layers.*.mlp.gate_up_proj: fp8_block" in caplog.text
    assert "Leaving model.layers.*.mlp.down_proj to SGLang" in caplog.text
