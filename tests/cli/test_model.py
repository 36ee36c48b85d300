"""`--model`, on folders that hold only a config."""

import collections
import json
import sys

import pytest
import torch
import transformers

import gemm_router as gr
from doubles import Compiled
from gemm_router.cli import bench_model
from gemm_router.tuning import contest, timer
from gemm_router_cpu.rules import CpuBackend
from gemm_router_transformers import load
from paths import DATA
from racing import stop_the_clock

SMALL = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "dtype": "bfloat16"}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
WRITERS = json.loads((DATA / "writers/configs.json").read_text())


@pytest.fixture
def folder(tmp_path):
    def write(kind="llama", quantization=None, **changes):
        config = transformers.AutoConfig.for_model(kind, **SMALL | changes).to_dict()
        config |= {"quantization_config": quantization} if quantization else {}
        (path := tmp_path / kind).mkdir(exist_ok=True)
        (path / "config.json").write_text(json.dumps(config))
        return path

    return write


@pytest.fixture
def explain(command):
    def run(path, rest="1"):
        status, out, error = command(f"explain --model {path} --json {rest}")
        assert status == 0, error
        return {row["name"]: row for row in json.loads(out)["sizes"][0]["layers"]}

    return run


def shapes(rows):
    return {name: (row["count"], row["n"], row["k"]) for name, row in rows.items()}


def test_a_row_for_each_distinct_layer_at_a_decode_and_a_prefill_size(command, folder):
    status, out, _ = command(f"explain --model {folder()} --format int4 --group-size 32")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0 and [line.rpartition(" ")[2] for line in lines if " on " in line] == [
        "M=1",
        "M=512",
    ]
    assert [line.rpartition(" ")[0] for line in lines[3:8]] == [
        "q_proj, o_proj 128×128 4 int4 cpu",
        "k_proj, v_proj 64×128 4 int4 cpu",
        "gate_up_proj 512×128 2 int4 cpu",
        "down_proj 128×256 2 int4 cpu",
        "lm_head 96×128 1 int4 cpu",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen2", {"tie_word_embeddings": True}),
        ("gpt_oss", EXPERTS | {"head_dim": 32}),
        ("gpt_neox", {}),
    ],
)
def test_tuning_it_leaves_nothing_for_the_loaded_model_to_tune(
    command, folder, explain, kind, changes, tmp_path, monkeypatch
):
    stop_the_clock(monkeypatch.setattr)
    monkeypatch.setattr(contest, "_MOST_ROUNDS", 1)  # who wins does not matter here
    gr.configure(cache_dir=tmp_path / "cache", backends="cpu")
    path = folder(kind, **changes)
    assert command(f"tune 3 --model {path} --format int8")[0] == 0
    config = transformers.AutoConfig.from_pretrained(path)
    stock, before = transformers.AutoModelForCausalLM.from_config(config), gr.stats().tuned
    with gr.autotune(), torch.no_grad():
        model = load(stock, "int8")
        model(torch.tensor([[3, 4, 5]]))
    assert gr.stats().tuned == before
    held = collections.Counter(
        (*layer.weight.shape[-2:], getattr(layer.weight, "format", "bf16"))
        for layer in model.modules()
        if isinstance(layer, gr.Linear)
    )
    for row in explain(path, "1 --format int8").values():
        held[row["n"], row["k"], row["format"]] -= row["count"]
    assert not any(held.values())


def test_tensor_parallel_shapes(folder, explain):
    assert shapes(explain(folder(vocab_size=97), "1 --tp 4")) == {
        "q_proj, k_proj, v_proj": (6, 32, 128),  # each key-value head is on two ranks
        "o_proj": (2, 128, 32),
        "gate_up_proj": (2, 128, 128),
        "down_proj": (2, 128, 64),
        "lm_head": (1, 25, 128),
    }
    assert shapes(explain(folder("phi3"), "1 --tp 4"))["qkv_proj"] == (2, 96, 128)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [("", (16, 8, 512, 256)), ("--tp 2", (16, 8, 256, 128)), ("--tp 2 --ep 4", (4, 2, 512, 256))],
)
def test_experts_shapes(folder, explain, ranks, expected):
    rows = explain(folder("mixtral", **EXPERTS), f"8 {ranks}")
    first, down = rows["experts.gate_up_proj"], rows["experts.down_proj"]
    assert (first["m"], first["experts"], first["n"], down["k"]) == expected


@pytest.mark.parametrize(
    ("writer", "format"),
    [
        ("gptqmodel 7.7.0, asymmetric", "int4"),
        ("gptqmodel 7.7.0, FP8", "fp8"),
        ("autoawq 0.2.7", "int4"),
        ("auto-round 0.16.1, GPTQ", "int4"),
        ("auto-round 0.16.1, FP8", "fp8_block"),
        ("llmcompressor 0.15.0", "int4"),
        ("nvidia-modelopt 0.49.0, NVFP4", "nvfp4"),
    ],
)
def test_the_quantization_that_real_writers_declare(folder, explain, writer, format):
    rows = explain(folder(quantization=WRITERS[writer]))
    assert rows.pop("lm_head")["format"] == "bf16"
    assert {row["format"] for row in rows.values()} == {format} and "gate_up_proj" in rows


def test_act_order_and_settings_for_single_layers(folder, explain):
    rows = explain(folder(quantization=WRITERS["gptqmodel 7.7.0, act-order and dynamic"]))
    assert (rows["k_proj"]["format"], rows["v_proj"]["format"]) == ("int4", "bf16")
    assert rows["gate_proj, up_proj"]["count"] == 4  # reordered columns cannot be joined


def test_mxfp4_is_only_for_experts(folder, explain):
    rows = explain(folder("gpt_oss", {"quant_method": "mxfp4"}, **EXPERTS))
    quantized = [name for name, row in rows.items() if row["format"] == "mxfp4"]
    assert quantized == ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.all_backends
def test_a_slow_fallback_on_another_card_has_its_remedy(command, folder, explain):
    assert not any(row["fallback"] for row in explain(folder(), "1 --device h100").values())
    row = explain(folder(), "1 --device v100 --format nvfp4 --dtype f16")["down_proj"]
    assert row["backend"] == "torch" and "slow stand-in" in row["fallback"]
    out = command(f"explain 1 --model {folder()} --device T4 --format int4")[1]
    assert "Slow: " in out and "with --dtype f16, cutlass/" in out


def test_missing_kernels_are_a_slow_fallback(folder, explain, register):
    gr.unregister_backend("cpu")
    register(CpuBackend()).native = lambda: gr.require(False, "it was not compiled")
    row = explain(folder(), "1 --format nvfp4")["down_proj"]
    assert row["fallback"].endswith("cpu has one, but it was not compiled")


@pytest.mark.slow
@pytest.mark.usefixtures("matplotlib")
def test_bench_adds_up_a_token(command, folder, tmp_path, monkeypatch):
    def race(calls, device):
        ours, stock = (calls[name]() for name in ("ours", "stock"))
        assert ours.shape == stock.shape
        return timer.race(calls, device, 1, 0)

    monkeypatch.setattr(bench_model, "race", race)
    path = folder("gpt_oss", **EXPERTS, head_dim=32)
    status, out, error = command(f"bench 4 --model {path} --json --plot {tmp_path}/model.svg")
    assert status == 0, error
    (size,) = json.loads(out)["sizes"]
    for key in ("microseconds", "stock_microseconds"):
        total = sum(row["count"] * row[key] for row in size["layers"])
        assert size["per_token"][key] == pytest.approx(total / 4) and total > 0
    assert "experts.down_proj" in (tmp_path / "model.svg").read_text()
    assert "Total for a token" in command(f"bench 1 --model {folder()} --format int8")[1]


def test_compile_builds_the_models_own_weights(command, folder, register, tmp_path):
    gr.configure(cache_dir=tmp_path / "cache")
    (log := tmp_path / "log").mkdir()
    register(Compiled(log))
    path = folder(quantization=WRITERS["autoawq 0.2.7"])
    assert command(f"compile --model {path} --device h100 --jobs 1")[0] == 0
    assert {file.name for file in log.iterdir()} == {"small-int4-True", "small-bf16-False"}


@pytest.mark.parametrize(
    ("rest", "text"),
    [
        ("--tp 3", "--tp 3 does not divide the number of heads, 4"),
        ("--tp 0", "--tp"),
        ("--ep 2", "no experts"),
        ("--bias", "--bias has no use"),
        ("--format int3", "unknown format 'int3'"),
        ("--group-size 32", "needs a quantized --format"),
        ("--act-quant fp8", "needs a quantized --format"),
        ("--format f16 --dtype f32", "cannot be f16"),
        ("two", "'two'"),
    ],
)
def test_bad_options(command, folder, rest, text):
    status, out, error = command(f"explain --model {folder()} {rest}")
    assert (status, out) == (2, "") and error.count("\n") == 1 and text in error


def test_bad_models(command, folder, tmp_path):
    def refusal(rest):
        status, _, error = command(f"explain {rest}")
        assert status == 2 and error.count("\n") == 1
        return error

    assert "--tp needs --model" in refusal("1 8 8 --tp 2")
    assert f"cannot read the config of {tmp_path}" in refusal(f"--model {tmp_path}")
    three_bits = folder(quantization={"quant_method": "gptq", "bits": 3})
    assert "3 bits" in refusal(f"--model {three_bits}")
    assert "already a gptq checkpoint" in refusal(f"--model {three_bits} --format int4")


def test_without_transformers(command, folder, monkeypatch):
    path = folder()
    monkeypatch.setitem(sys.modules, "gemm_router_transformers.outline", None)
    status, _, error = command(f"explain --model {path}")
    assert status == 1 and "install gemm-router's transformers extra" in error
