"""A quantized model is filled from its files or refused, and what is left over gets a warning."""

import shutil

import pytest
import torch
import transformers

import gemm_router as gr
from gemm_router_transformers import load
from tests.plugins.transformers.test_transformers_checkpoints import (
    GPTQ,
    LAYER,
    gptq,
    rewrite,
    write,
)
from tests.plugins.transformers.tiny_models import assert_alike, tiny


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    return folder, write("llama", folder, gptq, **GPTQ)


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "model")


def dropping(prefix):
    def drop(state):
        for key in [key for key in state if key.startswith(prefix)]:
            del state[key]

    return drop


@pytest.mark.parametrize("name", ["model.norm.weight", f"{LAYER}.bias", LAYER, "lm_head"])
def test_a_missing_parameter_is_named(folder, name):
    rewrite(folder, dropping(name))
    with pytest.raises(gr.InvalidRequest, match=f"^{name}.*gptq checkpoint: missing from its"):
        load(folder)


def test_so_is_one_of_another_shape_whatever_transformers_is_told(folder):
    rewrite(folder, lambda state: state.update({"model.norm.weight": torch.ones(1)}))
    for ignore in (False, True):
        with pytest.raises(gr.InvalidRequest, match=r"^model.norm.weight: .* holds \[1\], and"):
            load(folder, ignore_mismatched_sizes=ignore)


def test_our_own_folder_is_checked_by_from_pretrained_too(tmp_path):
    load(tiny("qwen2", num_hidden_layers=1), "int8").save_pretrained(tmp_path)
    rewrite(tmp_path, dropping("model.norm"))
    with pytest.raises(gr.InvalidRequest, match=r"^model\.norm\.weight: gemm_router checkpoint"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_an_unused_tensor_and_an_unknown_key_get_warnings(folder, written):
    extra = {"draft.weight": torch.ones(2), "model.layers.0.self_attn.k_scale": torch.ones(1)}
    rewrite(folder, lambda state: state.update(extra), **GPTQ, shuffle=3)
    with pytest.warns(gr.RouterWarning) as caught:
        model = load(folder)
    key, tensor = (str(w.message) for w in caught if w.category is gr.RouterWarning)
    assert "has 'shuffle'" in key and tensor.endswith("LlamaForCausalLM uses draft.weight")
    assert_alike(model, written[1])


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"rotation": "learned"}, "rotation='learned'"),
        ({"sym": True}, "says symmetric, and its zero points span 6 to 9"),
        ({"group_size": 64}, "each 1 by 64 weights a scale"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_with_a_layer(folder, changes, text):
    rewrite(folder, **GPTQ | changes)
    with pytest.raises(gr.InvalidRequest, match=rf"^model\.layers\.0\..*_proj: gptq .*{text}"):
        load(folder)


def test_modelopts_own_file_is_read(folder):
    rewrite(folder, quant_method=None)
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    for text, fault in (('{"quantization": {"lora_rank": 8}}', "lora_rank=8"), ("{", "is damaged")):
        (folder / "hf_quant_config.json").write_text(text)
        with pytest.raises(gr.InvalidRequest, match=fault):
            load(folder, config=config)
