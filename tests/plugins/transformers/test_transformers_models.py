import copy
import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.quantizers import auto

import gemm_router as gr
from gemm_router_transformers import load
from marks import slow_but
from tests.plugins.transformers.tiny_models import FAMILIES, IDS, assert_alike, logits, tiny

pytestmark = pytest.mark.all_backends

FUSED = {"llama", "qwen2", "gemma2", "gemma3", "phi3", "qwen2_moe", "gemma4", "llama4"}
EXPERT_LAYERS = {"nemotron_h": 1} | dict.fromkeys(
    ["mixtral", "granitemoe", "gpt_oss", "qwen2_moe", "gemma4", "llama4"], 2
)


def generated(model):
    return model.generate(IDS[:1], max_new_tokens=4, min_new_tokens=4, do_sample=False)


@pytest.mark.parametrize("family", slow_but(FAMILIES, "llama", "mixtral"))
def test_a_dense_model_matches_stock_and_saves_as_stock(family, tmp_path):
    stock = tiny(family)
    stock.save_pretrained(tmp_path / "stock")
    model = load(tmp_path / "stock")
    report = model.router_report
    routers = {f"model.layers.{i}.feed_forward.router" for i in (0, 1) if family == "llama4"}
    assert type(model) is type(stock) and report.left.keys() == routers and not report.unfused
    assert not any(type(m) in (nn.Linear, transformers.Conv1D) for m in model.modules())
    assert len(report.fused) == 2 * (family in FUSED)
    assert len(report.experts) == EXPERT_LAYERS.get(family, 0)
    assert_alike(model, stock)
    if stock.can_generate():
        assert torch.equal(generated(model), generated(stock))

    model.save_pretrained(tmp_path / "routed")
    again = type(stock).from_pretrained(tmp_path / "routed")
    torch.testing.assert_close(again.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        ("llama", "int4", {"group_size": 32, "symmetric": False}),
        ("llama", "fp8", {"per": "tensor"}),
        ("llama", "fp8_block", {}),
        ("gemma2", "nvfp4", {}),
        ("phi3", "mxfp8", {}),
        ("gpt2", "int8", {}),
        ("bert", "int8", {}),
        ("mixtral", "int4", {}),
        ("granitemoe", "nvfp4", {}),
        ("gpt_oss", "mxfp4", {}),
    ],
)
def test_a_quantized_model_matches_its_rounded_weights_and_reloads(
    family, format, options, tmp_path
):
    stock = tiny(family)
    model = copy.deepcopy(stock)
    assert load(model, format, **options) is model
    saved = model.state_dict()
    rounded = [name for name, _ in stock.named_parameters() if f"{name}.header" in saved]
    report = model.router_report
    assert len(rounded) == len(report.linear) - len(report.plain) + 2 * len(report.experts)
    for name in rounded:
        weight = stock.get_parameter(name).data
        weight = (
            weight.mT if family == "gpt2" or (family, weight.dim()) == ("gpt_oss", 3) else weight
        )
        weight.copy_(gr.quantize(weight, format, **options).dequantize())
    assert_alike(model, stock)

    model.save_pretrained(tmp_path, max_shard_size="100KB")
    again, info = type(stock).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(logits(again), logits(model))
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_the_saved_format_is_versioned(tmp_path):
    model = load(tiny("llama"), "int4", act_quant="int8")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    saved = {"quant_method": "gemm_router", "version": 1, "act_quant": "int8"}
    assert config["quantization_config"] == saved
    assert torch.equal(logits(load(tmp_path)), logits(model))
    for version, text in ((3, "version 3.*upgrade"), ("1", "damaged")):
        config["quantization_config"]["version"] = version
        (tmp_path / "config.json").write_text(json.dumps(config))
        for read in (load, transformers.AutoModelForCausalLM.from_pretrained):
            with pytest.raises(gr.InvalidRequest, match=text):
                read(tmp_path)


def test_transformers_alone_refuses_a_quantized_folder(tmp_path, monkeypatch):
    load(tiny("llama"), "int8").save_pretrained(tmp_path)
    for table in (auto.AUTO_QUANTIZER_MAPPING, auto.AUTO_QUANTIZATION_CONFIG_MAPPING):
        monkeypatch.delitem(table, "gemm_router")
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_version_1_as_its_page_describes_it_still_opens(tmp_path):
    stock = tiny("qwen2_moe")
    stock.config.quantization_config = {"quant_method": "gemm_router", "version": 1}
    stock.config.save_pretrained(tmp_path)
    state = {}
    for name, weight in stock.state_dict().items():
        if "_proj" in name and weight.dim() > 1:
            quantized = gr.quantize(weight, "int4")
            weight.copy_(quantized.dequantize())
            state |= quantized.state_dict(f"{name}.") | {name: torch.tensor([torch.nan])}
        else:
            state[name] = weight
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    model = load(tmp_path)
    assert_alike(model, stock)
    model.save_pretrained(tmp_path / "again")
    written = load_file(tmp_path / "again" / "model.safetensors")
    torch.testing.assert_close(written, state, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("format", [None, "int8"])
def test_copies_and_state_dicts(family, format):
    stock = tiny(family)
    model, other = load(copy.deepcopy(stock), format), load(tiny(family), format)
    other.load_state_dict((model if format else stock).state_dict())
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), logits(model))
        assert twin.state_dict().keys() == model.state_dict().keys()


def test_a_tied_output_layer_is_routed_and_stays_tied():
    model = load(tiny("qwen2"), "int4")
    model.tie_weights()
    assert isinstance(model.lm_head, gr.Linear)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "plain weight: lm_head: its weight is tied" in str(model.router_report)


def test_an_output_layer_that_was_untied_is_quantized(tmp_path):
    model = tiny("qwen2")
    model.config.tie_word_embeddings = False
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    load(model, "int4").save_pretrained(tmp_path)
    assert model.lm_head.weight.format == "int4"
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_a_weight_that_its_parent_reads_stays_a_tensor():
    plain = load(tiny("mamba"), "int8").router_report.plain
    assert plain["backbone.layers.0.mixer.dt_proj"] == "MambaMixer reads its weight"


def test_an_encoder_decoder():
    config = transformers.T5Config(
        vocab_size=96, d_model=64, d_ff=64, num_layers=1, feed_forward_proj="gated-gelu"
    )
    stock = transformers.T5ForConditionalGeneration(config).eval()
    model = load(copy.deepcopy(stock))
    assert len(model.router_report.unfused) == 2
    got, want = (m(IDS, decoder_input_ids=IDS).logits for m in (model, stock))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


class Scaled(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x) * 2)


class Moody(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, x):
        y = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return y.relu() if self.training else y


class Swapped(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.gate_proj(x) * self.act_fn(self.up_proj(x)))


@pytest.mark.parametrize(("kind", "fused"), [(Scaled, False), (Moody, False), (Swapped, True)])
def test_an_mlp_is_known_by_what_it_computes_and_not_by_its_names(kind, fused):
    stock = tiny("llama")
    stock.model.layers[0].mlp.__class__ = kind
    model = load(copy.deepcopy(stock))
    assert ("model.layers.0.mlp" in model.router_report.fused) == fused
    assert ("model.layers.0.mlp" in model.router_report.unfused) != fused
    assert isinstance(model.model.layers[0].mlp.down_proj, gr.Linear)
    assert_alike(model, stock)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


class Nosy(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **kwargs):
        y = super().forward(x, **kwargs)
        return y + self.mlp.up_proj(x).mean() + self.mlp(x=x)


def test_an_mlp_whose_parts_are_used_from_outside_is_not_fused():
    stock = tiny("llama")
    stock.model.layers[0].__class__ = Nosy
    model = load(copy.deepcopy(stock))
    assert model.router_report.unfused == {"model.layers.0.mlp": "Nosy uses its up_proj"}
    assert_alike(model, stock)


@pytest.mark.slow
def test_it_compiles_as_one_graph():
    model = load(tiny("qwen2_moe", num_hidden_layers=1), "int4")
    assert_alike(torch.compile(model, fullgraph=True, backend="eager"), model)


def test_what_is_left_is_reported():
    stock = tiny("qwen2_moe", hidden_act="relu")
    stock.model.layers[0].self_attn.q_proj.register_forward_hook(lambda _, __, y: y * 2)
    model = load(copy.deepcopy(stock), skip="lm_head")
    reason = "its activation is ReLU, which no epilogue has"
    assert model.router_report.left == {
        "model.layers.0.self_attn.q_proj": "it has hooks, or a forward of its own",
        "model.layers.0.mlp.experts": reason,
        "model.layers.1.mlp.experts": reason,
        "lm_head": "skip names it",
    }
    assert f"not fused: model.layers.0.mlp.shared_expert and 1 more: {reason}" in str(
        model.router_report
    )
    assert_alike(model, stock)


def test_a_failed_conversion_leaves_the_model_as_it_was():
    model = tiny("llama")
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = torch.inf
    modules, state = dict(model.named_modules()), copy.deepcopy(model.state_dict())
    config, attributes = model.config.to_dict(), set(vars(model))
    with pytest.raises(gr.InvalidRequest, match=r"^model\.layers\.1\.mlp\.up_proj: .*inf"):
        load(model, "int4")
    assert dict(model.named_modules()) == modules
    assert (model.config.to_dict(), set(vars(model))) == (config, attributes)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_arguments_reach_from_pretrained(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    model = load(
        tmp_path,
        "int8",
        model_class=transformers.AutoModel,
        dtype=torch.bfloat16,
        attn_implementation="eager",
        rms_norm_eps=0.5,
        local_files_only=True,
    )
    assert type(model) is transformers.LlamaModel and model.dtype == torch.bfloat16
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"quantize": "int3"}, "unknown format 'int3'"),
        ({"group_size": 32}, "group_size needs quantize="),
        ({"act_quant": "int8"}, "act_quant needs quantize="),
        ({"quantize": "int4", "act_quant": "int2"}, "int2"),
        ({"skip": 3}, "not a list of names"),
        ({"dtype": torch.half}, "dtype has no use"),
    ],
)
def test_bad_arguments(arguments, text):
    with pytest.raises(gr.InvalidRequest, match=text):
        load(tiny("llama"), **arguments)


def test_only_an_unconverted_transformers_model_is_taken():
    with pytest.raises(gr.InvalidRequest, match="got Linear"):
        load(nn.Linear(2, 2))
    with pytest.raises(gr.InvalidRequest, match="already converted"):
        load(load(tiny("llama")), "int4")


@pytest.mark.network
def test_a_real_model_is_as_near_to_float32_as_stock_is():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        "The capital of France is", return_tensors="pt"
    ).input_ids
    stock, model = transformers.AutoModelForCausalLM.from_pretrained(name), load(name)
    assert len(model.router_report.fused) == 30 and not model.router_report.left
    with torch.no_grad():
        ours, theirs = model(ids).logits, stock(ids).logits
        exact = stock.float()(ids).logits
    assert (ours - exact).norm() < 1.25 * (theirs - exact).norm()
