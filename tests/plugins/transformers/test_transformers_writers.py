"""Folders that the real writers saved, against their own code's logits. See data/writers."""

import json
import pickle
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import gemm_router as gr
from gemm_router_transformers import hadamard, load
from paths import DATA
from tests.plugins.transformers.test_transformers_checkpoints import held, rewrite

IDS = torch.arange(3, 15)[None] * 7 % 32
WRITERS, LAYER = DATA / "writers", "model.layers.0"
# Some writers compute in bfloat16, and the rest in float32.
BF16, F32 = 2**-5, 1e-5


@torch.no_grad()
def logits(model):
    return model(IDS).logits.float()


def gap(model, name, kind="weights"):
    theirs = load_file(WRITERS / name / "logits.safetensors")[kind]
    return float((logits(model) - theirs).norm() / theirs.norm())


def copied(name, tmp_path):
    return shutil.copytree(WRITERS / name, tmp_path / name)


@pytest.mark.parametrize(
    ("name", "formats", "limit"),
    [
        ("gptqmodel-act-order", {"int4"}, BF16),
        ("gptqmodel-int8", {"int8"}, BF16),
        ("gptqmodel-rotation", {"int4"}, BF16),
        ("autoround-mixed", {"int4", "int8"}, BF16),
        ("autoround-asymmetric", {"int4", "int8"}, BF16),
        ("autoawq", {"int4"}, F32),
        ("modelopt-fp8", {"fp8"}, F32),
        ("modelopt-int4-awq", {"int4"}, F32),
        ("modelopt-smoothquant", {"int8"}, F32),
        ("bitsandbytes-nf4", {"nf4"}, F32),
        ("bitsandbytes-fp4", {"fp4"}, F32),
        ("bitsandbytes-int8", {"int8"}, F32),
    ],
)
def test_it_computes_what_its_writer_does_and_saves(name, formats, limit, tmp_path):
    model = load(WRITERS / name, dtype=torch.float32)
    assert held(model) == formats and not model.router_report.left
    assert gap(model, name) < limit
    # That one's attention layers have zero points.
    assert len(model.router_report.expanded) == 4 * (name == "gptqmodel-int8")
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_a_rotated_model_is_saved_in_a_version_that_earlier_releases_refuse(tmp_path):
    model = load(WRITERS / "gptqmodel-rotation")
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (saved["version"], saved["rotation"]) == (2, "hadamard")
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    sample = load(DATA / "transformers-v2")  # this model, as version 2 first saved it
    for again in (opened, sample, pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize("order", [1, 12, 20, 28, 36, 40, 52, 60, 108, 140, 156, 172])
def test_each_hadamard_transform_is_gptqmodels(order):
    stored = load_file(WRITERS / "hadamard.safetensors")
    x, theirs = stored["x"][: stored[str(order)].numel()].float(), stored[str(order)].float()
    assert torch.equal(torch.kron(*hadamard.factors(len(x))) @ x, theirs)


def test_a_width_with_no_hadamard_transform_is_refused():
    with pytest.raises(gr.Unsupported, match="of 4864 columns"):
        hadamard.factors(4864)


def test_act_quant_can_be_the_checkpoints(tmp_path):
    model = load(WRITERS / "modelopt-fp8", act_quant="checkpoint", dtype=torch.float32)
    assert gap(model, "modelopt-fp8", "inputs") < F32 < 0.01 < gap(model, "modelopt-fp8")
    model.save_pretrained(tmp_path)
    for act_quant in (None, "checkpoint"):
        assert torch.equal(logits(load(tmp_path, act_quant=act_quant)), logits(model))
    model = load(WRITERS / "autoawq", act_quant="checkpoint", dtype=torch.float32)
    assert gap(model, "autoawq") < F32


def test_act_quant_refuses_a_rounding_that_it_cannot_match(tmp_path):
    with pytest.raises(gr.InvalidRequest, match=r"q_proj: .*W8A8_SQ_PER_CHANNEL\); name an"):
        load(WRITERS / "modelopt-smoothquant", act_quant="checkpoint")
    folder = copied("modelopt-fp8", tmp_path)
    rewrite(folder, lambda state: state.pop(f"{LAYER}.self_attn.o_proj.input_scale"))
    with pytest.raises(gr.InvalidRequest, match=r"o_proj: .* static, and it has none"):
        load(folder, act_quant="checkpoint")


def without_quantization_config(folder):
    config = json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    return settings


def test_a_lone_quantize_config_is_read(tmp_path):
    folder = copied("gptqmodel-act-order", tmp_path)
    without_quantization_config(folder)
    assert gap(load(folder), "gptqmodel-act-order") < BF16

    # AutoGPTQ named no method, named the weights after their scheme, and gave each layer a bias.
    rewrite(folder, lambda state: state.update({f"{LAYER}.mlp.up_proj.bias": torch.zeros(192)}))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    settings = json.loads((folder / "quantize_config.json").read_text())
    del settings["quant_method"]
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    model = load(folder)
    model.save_pretrained(tmp_path / "again")
    assert gap(load(tmp_path / "again"), "gptqmodel-act-order") < BF16


def test_a_dense_folder_with_a_stray_quantize_config_is_dense(tmp_path):
    config = transformers.AutoConfig.from_pretrained(WRITERS / "autoawq")
    del config.quantization_config
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    shutil.copy(WRITERS / "gptqmodel-int8" / "quantize_config.json", tmp_path)
    assert held(load(tmp_path, "fp8", dtype=torch.float32)) == {"fp8"}
    with pytest.raises(gr.InvalidRequest, match="'checkpoint' needs a quantized checkpoint"):
        load(tmp_path, "fp8", act_quant="checkpoint")


def test_bitsandbytes_entries_that_the_config_does_not_declare_are_refused(tmp_path):
    without_quantization_config(folder := copied("bitsandbytes-int8", tmp_path))
    with pytest.raises(gr.InvalidRequest, match="it has a SCB, so it is quantized"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("bitsandbytes-nf4", "weight.nested_absmax"),
        ("bitsandbytes-fp4", "weight"),
        ("bitsandbytes-int8", "SCB"),
        ("modelopt-int4-awq", "pre_quant_scale"),
    ],
)
def test_a_misshapen_entry_is_named(name, entry, tmp_path):
    folder, key = copied(name, tmp_path), f"{LAYER}.mlp.down_proj.{entry}"
    rewrite(folder, lambda state: state.update({key: state[key][:-1]}))
    with pytest.raises(gr.InvalidRequest, match=f"^{LAYER}.mlp.down_proj: .* {entry} (has|is)"):
        load(folder)


def test_a_truncated_file_names_the_tensor(tmp_path):
    file = copied("autoawq", tmp_path) / "model.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole[:-1])
    with pytest.raises(gr.InvalidRequest, match=r"^model\.\S+: .* is truncated"):
        load(file.parent)
    file.write_bytes(whole[:100])
    with pytest.raises(gr.InvalidRequest, match=r"model\.safetensors is damaged"):
        load(file.parent)


@pytest.mark.slow
def test_lora_trains_over_nf4():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "gate_proj", "down_proj"])
    model = peft.get_peft_model(load(WRITERS / "bitsandbytes-nf4", dtype=torch.float32), config)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.02)
    losses = []
    for _ in range(8):
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2 and held(model) == {"nf4"}
