import copy
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file

import gemm_router as gr
from gemm_router_transformers import load
from marks import slow_but
from tests.plugins.transformers.tiny_models import IDS, assert_alike, logits, tiny


def is_shared(model):
    weight = model.get_output_embeddings().weight
    return isinstance(weight, gr.QTensor) and weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("family", slow_but(["qwen2", "gemma2", "gpt2", "bert"], "qwen2"))
def test_a_tied_head_is_held_and_saved_once(family, tmp_path):
    stock = tiny(family)
    model = load(copy.deepcopy(stock), head="int8")
    assert is_shared(model) and model.get_output_embeddings().weight.format == "int8"
    assert not model.router_report.plain and len(model.router_report.embeddings) == 1
    table = stock.get_input_embeddings().weight.data
    table.copy_(gr.quantize(table, "int8").dequantize())
    assert_alike(model, stock)

    model.save_pretrained(tmp_path)
    assert sum(key.endswith(".codes") for key in load_file(tmp_path / "model.safetensors")) == 1
    other = load(tiny(family), head="int8")
    other.load_state_dict(model.state_dict())
    twins = [load(tmp_path), type(stock).from_pretrained(tmp_path), other, copy.deepcopy(model)]
    for twin in (*twins, pickle.loads(pickle.dumps(model))):
        assert is_shared(twin) and torch.equal(logits(twin), logits(model))


def test_a_dense_head_is_only_packed_and_saves_as_stock(tmp_path):
    stock = tiny("qwen2")
    model = load(copy.deepcopy(stock), head="f32")
    assert is_shared(model)
    assert_alike(model, stock)
    model.save_pretrained(tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    again = type(stock).from_pretrained(tmp_path)
    torch.testing.assert_close(again.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("head", ["f32", "int8"])
def test_a_cast_keeps_the_tie(head):
    model = load(tiny("qwen2"), head=head).to(torch.bfloat16)
    assert is_shared(model) and logits(model).dtype == torch.bfloat16


def test_parameters_and_bytes_are_counted_once():
    stock = tiny("qwen2")
    dense, small = load(copy.deepcopy(stock), head="f32"), load(tiny("qwen2"), "int8", head="int8")
    for options in ({}, {"exclude_embeddings": True}):
        assert len({model.num_parameters(**options) for model in (stock, dense, small)}) == 1
    assert dense.get_memory_footprint() == stock.get_memory_footprint()
    rows = sum(len(weight) for weight in stock.parameters() if weight.dim() == 2)
    matrices = sum(weight.numel() for weight in stock.parameters() if weight.dim() == 2)
    assert small.get_memory_footprint() == stock.get_memory_footprint() - 3 * matrices + 4 * rows
    small.tie_weights()
    assert is_shared(small)


@pytest.mark.slow
def test_an_exported_embedding_reads_only_its_rows():
    table = load(tiny("qwen2"), head="int8").get_input_embeddings()
    program = torch.export.export(table, (IDS,))
    assert "take_rows" in str(program.graph)
    assert torch.equal(program.module()(IDS + 1), table.weight.dequantize()[IDS + 1])


def test_an_untied_head_has_its_own_format_and_leaves_the_embedding(tmp_path):
    model = load(tiny("llama"), "int4", head="int8")
    assert model.lm_head.weight.format == "int8"
    assert type(model.get_input_embeddings()) is torch.nn.Embedding
    model.save_pretrained(tmp_path)
    with pytest.raises(gr.InvalidRequest, match="already stored as int8"):
        load(tmp_path, head="int4")


def test_a_quantized_folder_can_be_given_a_head(tmp_path):
    stock = tiny("qwen2")
    load(copy.deepcopy(stock), "int4").save_pretrained(tmp_path)
    model = load(tmp_path, head="int8")
    assert is_shared(model)
    assert torch.equal(logits(model), logits(load(stock, "int4", head="int8")))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"head": "int3"}, "head='int3' is not one of"),
        ({"head": "bf16"}, "the model is torch.float32"),
        ({"head": "int8", "skip": "lm_head"}, "skip names it"),
    ],
)
def test_a_head_that_cannot_be_had_is_refused(arguments, text):
    with pytest.raises(gr.InvalidRequest, match=text):
        load(tiny("qwen2"), **arguments)
    with pytest.raises(gr.InvalidRequest, match="no linear output layer"):
        load(tiny("qwen2").model, head="int8")


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_an_output_layer_is_tied_only_if_its_values_are(tied, tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=64, d_ff=64, num_layers=1)
    model = transformers.T5ForConditionalGeneration(config).eval()
    if not tied:  # as in Flan-T5, whose config still declares the tie
        model.lm_head.weight = torch.nn.Parameter(torch.randn(96, 64))
    load(model, "int8", head="int8" if tied else None).save_pretrained(tmp_path)
    again = load(tmp_path)
    for one in (model, again):
        assert "lm_head" not in one.router_report.plain and one.lm_head.weight.format == "int8"
        assert (one.lm_head.weight is one.decoder.embed_tokens.weight) == tied
        assert one.encoder.embed_tokens.weight is one.decoder.embed_tokens.weight
    assert torch.equal(*(one(IDS, decoder_input_ids=IDS).logits for one in (model, again)))
