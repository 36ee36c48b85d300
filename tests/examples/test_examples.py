"""The examples that need only one process."""

import copy
import runpy
import sys

import pytest
import torch
import transformers

import gemm_router as gr
from paths import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.filterwarnings("always::gemm_router.RouterWarning")
def test_custom_backend(example):
    out = example("custom_backend.py")
    assert "runs on outer/broadcast" in out and "K=32 is not 1" in out and "column 63 is nan" in out


@pytest.mark.network
def test_generate(example):
    before = gr.stats().plans_by_backend.get("cpu", 0)
    out = example(
        "generate.py", "--prompt", "What is the capital of France?", "--tokens", 8, "--rounds", 1
    )
    assert out.count("tokens/s") == out.count("Paris") == 3
    assert gr.stats().plans_by_backend["cpu"] > before


@pytest.mark.network
@torch.inference_mode()
def test_a_real_model_is_as_near_to_float32_as_stock_bf16_is():
    stock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(
        "The sky is blue because sunlight is scattered", return_tensors="pt"
    )
    exact, theirs = copy.deepcopy(stock).float()(**ids).logits, stock(**ids).logits
    assert len(gr.convert(stock).converted) == 211
    assert (stock(**ids).logits - exact).norm() < 1.5 * (theirs - exact).norm()


@pytest.mark.network
def test_moe_on_a_small_random_granite(example, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = transformers.GraniteMoeConfig(vocab_size=len(tokenizer), num_local_experts=6, **sizes)
    transformers.GraniteMoeForCausalLM(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert example("moe.py", "--model", tmp_path, "--rounds", 1).count("gr.moe") == 9


@pytest.mark.network
def test_lora_over_int4_learns_as_it_does_over_the_expanded_weights(example, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    lines = example("lora.py", "--model", tmp_path, "--steps", 3).splitlines()
    ours, stock = ([*map(float, line.split()[1:])] for line in lines if "  loss" in line)
    assert ours == pytest.approx(stock, abs=2e-4) and ours[-1] < ours[0] - 2e-3
