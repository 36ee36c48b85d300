"""Whole engines: their tokens, their compilation, and the option left off."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from vllm.compilation.counter import compilation_counter
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.argparse_utils import FlexibleArgumentParser

import gemm_router as gr
from manual import Page
from tests.plugins.serving.checkpoints import QWEN_MOE, save, tensors_of, write
from tests.plugins.serving.checks import MERGED, linear_layers
from tests.plugins.vllm.engines import engine, generate

pytestmark = pytest.mark.vllm

PROMPTS = [{"prompt_token_ids": [5, 17, 99, 3, 64]}, {"prompt_token_ids": [120, 8]}]
SMALL = {"skip_tokenizer_init": True, "dtype": "float32"}  # random weights have near ties


def model_of(llm):
    return llm.apply_model(lambda model: model)[0]


def test_a_real_model_says_what_it_says_without_us():
    """The model and the option are the manual's, as vLLM's own parser reads them."""
    page, parser = Page("docs/vllm.md"), EngineArgs.add_cli_args(FlexibleArgumentParser())
    ((_, _, name, *options),) = page.commands()
    option = parser.parse_args(options).quantization
    flags = {span.split()[0] for span in page.spans if span.startswith("--")}
    assert flags <= parser._option_string_actions.keys()
    # Stock bfloat16 rounds in other places. In float32, each of these tokens leads by over 1.
    prompts = ["January, February, March, April, May,", "one, two, three, four, five, six,"]
    before = gr.stats()
    with engine(name) as llm:
        stock = generate(llm, prompts)
    assert gr.stats() == before

    with engine(name, quantization=option) as llm:
        assert generate(llm, prompts) == stock
        layers = [layer for layer in model_of(llm).modules() if isinstance(layer, LinearBase)]
        assert len(layers) == 120 and all(layer.quant_method.packed for layer in layers)
    after = gr.stats()
    # Four kinds of layer at the prompts' M and at decoding's, and the head.
    assert after.plans_by_backend["cpu"] - before.plans_by_backend.get("cpu", 0) >= 9
    assert after.fallbacks == before.fallbacks


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """vLLM compiles piecewise, and a dense row-parallel layer keeps its weight as it is."""
    adjust = CpuPlatform.check_and_update_config

    def keeping_the_mode(config):
        mode = config.compilation_config.mode
        adjust(config)
        config.compilation_config.mode = mode
        config.compilation_config.compile_sizes = []

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keeping_the_mode))
    # This pass rewrites only vLLM's native ops, and fails where they are absent.
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)
    monkeypatch.setattr(RowParallelLinear, "_cpu_skip_gemm_dispatch", True, raising=False)


def test_a_compiled_graph_outlives_a_reload_and_another_layout(tmp_path, as_on_a_gpu):
    folder, _, twin = write(tmp_path / "model", "W4A16", left_dense=("o_proj",), experts=True)
    newer, newer_twin = tensors_of("W4A16", seed=1, left_dense=("o_proj",), experts=True)
    with engine(save(tmp_path / "twin", twin, **QWEN_MOE), **SMALL) as llm:
        stock = generate(llm, PROMPTS)
    with engine(save(tmp_path / "newer", newer_twin, **QWEN_MOE), **SMALL) as llm:
        newer_stock = generate(llm, PROMPTS)
    assert stock != newer_stock

    def start():
        return engine(folder, quantization="gemm_router", enforce_eager=False, **SMALL)

    def layout(llm):
        return linear_layers(model_of(llm))["mlp.down_proj"].quant_method.packed.weight.layout

    with start() as llm:
        first = layout(llm)
        with torch.profiler.profile() as profile:
            assert generate(llm, PROMPTS) == stock
        calls = {event.key: event.count for event in profile.key_averages()}
        # Only a compiled graph calls these ops.
        assert calls["gemm_router_serving::experts"] == 8
        assert calls["gemm_router_serving::linear"] >= 3 * 8 and calls["gemm_router::route"] >= 8
        assert compilation_counter.num_piecewise_graphs_seen == 3
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(newer.items())})
        assert generate(llm, PROMPTS) == newer_stock

    torch.compiler.reset()
    with gr.settings(backends="torch"), start() as llm:
        assert model_of(llm).model.was_aot_compile_fn_loaded_from_disk
        assert layout(llm) != first
        assert generate(llm, PROMPTS) == stock


@pytest.mark.parametrize("scheme", ["dense", pytest.param("gptq", marks=pytest.mark.every_series)])
def test_a_lora_adapter_says_what_merged_weights_do(tmp_path, scheme):
    folder, _, twin = write(tmp_path / "model", scheme)
    targets, adapter = [name for names in MERGED.values() for name in names], {}
    merged = {name: tensor.float() for name, tensor in twin.items()}
    for name in (f"model.layers.0.{target}" for target in targets):
        n, k = twin[f"{name}.weight"].shape
        a, b = torch.randn(8, k) / k**0.5, torch.randn(n, 8) / 4
        adapter[f"base_model.model.{name}.lora_A.weight"] = a
        adapter[f"base_model.model.{name}.lora_B.weight"] = b
        merged[f"{name}.weight"] = merged[f"{name}.weight"] + b @ a
    (lora := tmp_path / "lora").mkdir()
    save_file(adapter, lora / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": [t.partition(".")[2] for t in targets]}
    (lora / "adapter_config.json").write_text(json.dumps(config))

    with engine(save(tmp_path / "merged", merged), **SMALL) as llm:
        wanted = generate(llm, PROMPTS)
    with engine(folder, quantization="gemm_router", enable_lora=True, **SMALL) as llm:
        assert generate(llm, PROMPTS, lora_request=LoRARequest("a", 1, str(lora))) == wanted
        assert generate(llm, PROMPTS) != wanted


@pytest.mark.soak
def test_a_real_mixture_of_experts_says_what_it_says_without_us():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    prompts = ["January, February, March, April, May,", "one, two, three, four, five, six,"]
    with engine(name) as llm:
        stock = generate(llm, prompts)
    with engine(name, quantization="gemm_router") as llm:
        blocks = [layer.block_sparse_moe.experts for layer in model_of(llm).model.layers]
        assert all(block.routed_experts.quant_method.experts.packed for block in blocks)
        assert generate(llm, prompts) == stock


def test_with_the_option_off_it_imports_none_of_the_router():
    code = """
import sys
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.plugins import load_general_plugins
load_general_plugins()
assert "gemm_router" in QUANTIZATION_METHODS
print(*sorted(name for name in sys.modules if name.startswith("gemm_router")))
"""
    environment = os.environ | {"VLLM_LOGGING_LEVEL": "ERROR"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == [
        *(f"gemm_router_serving{name}" for name in ("", ".hooks")),
        *(f"gemm_router_vllm{name}" for name in ("", ".config", ".versions")),
    ]
