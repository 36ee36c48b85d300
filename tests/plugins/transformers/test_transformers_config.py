import copy
import json
import weakref

import pytest
import tokenizers
import torch
import transformers
from transformers import AutoModelForCausalLM

import gemm_router as gr
from gemm_router_transformers import GemmRouterConfig, load, streaming
from marks import slow_but
from tests.plugins.transformers.tiny_models import assert_alike, logits, tiny

OPTIONS = {"group_size": 32, "act_quant": "int8", "skip": "layers.0.self_attn.o_proj"}


def save_with_tokenizer(model, folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


@pytest.mark.parametrize("family", slow_but(["llama", "mixtral", "gpt2", "gpt_oss"], "llama"))
def test_it_reads_one_layer_at_a_time_and_gives_what_load_gives(family, tmp_path, monkeypatch):
    stock = tiny(family)
    stock.save_pretrained(tmp_path, max_shard_size="200KB")
    restore, read, held = streaming.DenseWeights._restore, [], []

    def watched(self, target):
        restore(self, target)
        read.append(weakref.ref(self._model.get_parameter(target)))
        held.append(sum(weight() is not None for weight in read))

    monkeypatch.setattr(streaming.DenseWeights, "_restore", watched)
    config = GemmRouterConfig("int4", **OPTIONS)
    before = config.to_dict()
    model, info = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, output_loading_info=True
    )
    report, want = model.router_report, load(stock, "int4", **OPTIONS)
    assert not any(info.values()) and report == want.router_report and config.to_dict() == before
    assert len(read) >= len(report.linear) - len(report.plain) + 2 * len(report.experts)
    assert max(held) <= 3 + len(report.left) + len(report.plain)  # an MLP has three
    assert torch.equal(logits(model), logits(want))

    model.save_pretrained(tmp_path / "saved")
    saved = json.loads((tmp_path / "saved" / "config.json").read_text())["quantization_config"]
    assert saved == {"quant_method": "gemm_router", "version": 1, "act_quant": "int8"}
    assert torch.equal(logits(load(tmp_path / "saved", skip=OPTIONS["skip"])), logits(model))


def test_without_a_format_it_routes_and_saves_as_stock(tmp_path, capsys):
    stock = tiny("mixtral")
    stock.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=GemmRouterConfig(), device_map="auto"
    )
    assert "Converting layers: 100%" in capsys.readouterr().err
    assert len(model.router_report.experts) == 2
    assert_alike(model, stock)
    model.save_pretrained(tmp_path / "again")
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "again" / file).read_bytes() == (tmp_path / file).read_bytes()


def test_a_new_task_head_and_a_cast_are_left_to_transformers(tmp_path):
    stock = tiny("llama")
    stock.model.save_pretrained(tmp_path)
    model, info = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path,
        quantization_config=GemmRouterConfig("int8"),
        dtype=torch.bfloat16,
        output_loading_info=True,
    )
    assert set(info["missing_keys"]) == {"score.weight"} and not info["unexpected_keys"]
    want = gr.quantize(stock.model.layers[1].mlp.down_proj.weight.bfloat16(), "int8")
    assert torch.equal(model.model.layers[1].mlp.down_proj.weight.dequantize(), want.dequantize())


@pytest.mark.slow
def test_it_works_through_a_pipeline(tmp_path):
    stock = tiny("llama", tie_word_embeddings=True)
    save_with_tokenizer(stock, tmp_path)
    options = {"quantization_config": GemmRouterConfig("int4", head="int8")}
    ours = transformers.pipeline("text-generation", str(tmp_path), model_kwargs=options)
    assert ours.model.lm_head.weight.format == "int8"
    model = load(stock, "int4", head="int8")
    theirs = transformers.pipeline("text-generation", model, tokenizer=ours.tokenizer)
    settings = {"max_new_tokens": 4, "do_sample": False}
    assert ours("w5 w9", **settings) == theirs("w5 w9", **settings)


def test_a_dict_is_obeyed_or_refused(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    asked = GemmRouterConfig("int8").to_dict()
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=asked)
    assert model.lm_head.weight.format == "int8"
    with pytest.raises(gr.InvalidRequest, match="no option bits"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=asked | {"bits": 4})


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"quantise": "int4"}, "no option quantise"),
        ({"quantize": "int4", "per": "row"}, "int4 has no option 'per'"),
        ({"compile": "yes"}, "not True or False"),
    ],
)
def test_unknown_options_raise(arguments, text):
    with pytest.raises(gr.InvalidRequest, match=text):
        GemmRouterConfig(**arguments)


@pytest.mark.slow
def test_a_sentence_transformer_is_converted_in_place(tmp_path):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    save_with_tokenizer(tiny("bert").bert, tmp_path)
    stock = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu")
    model = copy.deepcopy(stock)
    assert load(model) is model and len(model.router_report.linear) >= 12
    assert not any(type(module) is torch.nn.Linear for module in model.modules())
    got, want = (one.encode(["w3 w4", "w7"], convert_to_tensor=True) for one in (model, stock))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
