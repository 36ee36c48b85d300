"""peft's adapters, attached before and after a conversion, against the stock model's."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn

import gemm_router as gr
from gemm_router_transformers import GemmRouterConfig, load
from marks import slow_but
from tests.plugins.transformers.tiny_models import IDS, assert_alike, logits, tiny

MLP = ["gate_proj", "up_proj", "down_proj"]
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def small(family="llama", **changes):
    return tiny(family, num_hidden_layers=1, **changes)


def converted(model, format, **options):
    gr.convert(model, format, skip=["lm_head"], **options)
    return model


def loaded(model, format, **options):
    return load(model, format, skip=["lm_head"], **options)


def expanded(stock, model):
    """`stock`, with the values of `model`'s quantized weights."""
    state = {key.replace(".base_layer", ""): t for key, t in model.state_dict().items()}
    for key, parameter in stock.named_parameters():
        if f"{key}.header" in state:
            values = gr.QTensor.from_state_dict(state, f"{key}.").dequantize()
            turned = isinstance(stock.get_submodule(key.rpartition(".")[0]), transformers.Conv1D)
            parameter.data = values.T if turned else values
    return stock


def adapted(model, targets, **options):
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def pair(family, targets, format, when="after", convert=loaded, **options):
    """A converted model and a stock one with the same values, under the same adapter."""
    stock = small(family)
    ours = copy.deepcopy(stock)
    if when == "before":
        ours = convert(adapted(ours, targets, **options), format)
        stock = expanded(stock, ours.get_base_model())
    else:
        stock = expanded(stock, convert(ours, format))
        ours = adapted(ours, targets, **options)
    stock = adapted(stock, targets, **options)
    state = peft.get_peft_model_state_dict(stock)
    assert peft.get_peft_model_state_dict(ours).keys() == state.keys()
    peft.set_peft_model_state_dict(ours, state)
    return ours, stock


def gradients(model):
    model(IDS, labels=IDS).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_trains_alike(ours, stock):
    assert_alike(ours, stock)
    torch.testing.assert_close(gradients(ours), gradients(stock), rtol=1e-3, atol=1e-5)


def mlp_of(model):
    return model.get_submodule(next(n for n, _ in model.named_modules() if n.endswith(".mlp")))


@pytest.mark.parametrize("convert", [converted, loaded])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("format", [None, "int4"])
def test_every_linear_layer(convert, when, format):
    ours, stock = pair("llama", "all-linear", format, when, convert)
    bases = [m.base_layer for m in ours.modules() if hasattr(type(m), "get_base_layer")]
    assert len(bases) == 7 and all(isinstance(layer, gr.Linear) for layer in bases)
    assert not format or {layer.weight.format for layer in bases} == {format}
    assert_trains_alike(ours, stock)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", ["up_proj"]),
        ("llama", ["down_proj"]),
        ("llama", r".*(gate|v)_proj"),
        ("gemma2", MLP),
        ("phi3", ["gate_up_proj"]),
        ("gpt2", ["c_attn", "c_proj"]),
        ("qwen2", ["q_proj", "lm_head"]),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_some_layers_train_and_merge(family, targets, when):
    ours, stock = pair(family, targets, None, when)
    assert_trains_alike(ours, stock)
    assert_alike(ours.merge_and_unload(), stock.merge_and_unload())


def test_an_adapter_on_attention_leaves_the_mlp_fused():
    ours, stock = pair("llama", ["q_proj", "v_proj"], "int8")
    assert mlp_of(ours).gate_up_proj.activation == gr.SwiGLU()
    assert_trains_alike(ours, stock)
    with ours.disable_adapter(), stock.disable_adapter():
        assert_alike(ours, stock)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("safe", [False, True])
def test_merging_into_dense_weights_and_unmerging(when, safe):
    ours, stock = pair("llama", "all-linear", None, when)
    ours.merge_adapter(safe_merge=safe)
    assert_alike(ours, stock)
    ours.unmerge_adapter()
    assert_alike(ours, stock)
    with stock.disable_adapter():
        assert_alike(ours.unload(), stock)


def test_merging_into_quantized_weights_rounds_again_and_fuses_again(tmp_path):
    ours, stock = pair("llama", "all-linear", "int8")
    with pytest.warns(gr.RouterWarning, match="rounded to int8 again"):
        merged = ours.merge_and_unload()
    assert mlp_of(merged).gate_up_proj.weight.format == "int8"
    assert_alike(merged, loaded(stock.merge_and_unload(), "int8"))
    merged.save_pretrained(tmp_path)
    assert_alike(load(tmp_path), merged)


def test_unloading_gives_back_the_very_weights():
    model = loaded(small(), "int4")
    before = model.state_dict()
    torch.testing.assert_close(adapted(model, MLP).unload().state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["peft", "peft with little memory", "transformers", "config"])
def test_an_adapter_from_a_stock_model_loads(tmp_path, how):
    (base := small()).save_pretrained(tmp_path / "base")
    ours = loaded(copy.deepcopy(base), "int8")
    stock = adapted(expanded(base, ours), "all-linear")
    stock.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    stock.save_pretrained(folder := str(tmp_path / "adapter"))
    if how == "transformers":
        ours.load_adapter(folder)
    elif how == "config":
        config = GemmRouterConfig("int8", skip=["lm_head"])
        ours = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    else:
        ours = peft.PeftModel.from_pretrained(ours, folder, low_cpu_mem_usage="memory" in how)
    assert_alike(ours, stock)


def test_an_adapter_from_a_converted_model_loads_into_a_stock_one(tmp_path):
    stock = small()
    ours = adapted(loaded(copy.deepcopy(stock), None), "all-linear")
    ours.save_pretrained(tmp_path)
    assert_alike(peft.PeftModel.from_pretrained(stock, tmp_path), ours)


def test_the_joined_layer_takes_an_adapter_of_its_own():
    ours = adapted(loaded(small(), None), ["gate_up_proj"])
    want = logits(ours)
    with pytest.raises(gr.InvalidRequest, match="gate_up_proj has an adapter"):
        copy.deepcopy(ours).add_adapter("other", peft.LoraConfig(target_modules=["up_proj"]))
    merged = ours.merge_and_unload()
    assert mlp_of(merged).gate_up_proj.activation == gr.SwiGLU()
    torch.testing.assert_close(logits(merged), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("when", ["before", "after"])
def test_dora(when):
    assert_trains_alike(*pair("llama", MLP, "int8", when, use_dora=True))


def test_an_initialiser_that_rewrites_the_base_weight():
    stock = small()
    config = peft.LoraConfig(r=4, target_modules=MLP, init_lora_weights="pissa")
    assert_alike(peft.get_peft_model(loaded(copy.deepcopy(stock), None), config), stock)


@pytest.mark.parametrize("convert", [converted, loaded])
def test_a_module_that_is_trained_whole_is_left(convert):
    ours, stock = pair("llama", ["q_proj"], "int8", "before", convert, modules_to_save=["o_proj"])
    assert_trains_alike(ours, stock)


def test_a_fused_layer_refuses_to_be_trained_whole():
    with pytest.raises(gr.InvalidRequest, match="skip the layer"):
        adapted(loaded(small(), "int8"), ["q_proj"], modules_to_save=["up_proj"])


def test_a_fused_layers_halves_are_not_described_as_unconverted():
    assert "not converted" not in str(gr.describe(load(small(), "int8")))


def test_experts_with_an_adapter_are_left_and_routed_ones_say_that_they_take_none():
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    ours, stock = pair("mixtral", ["q_proj"], "int8", "before", target_parameters=stacks)
    assert "its adapter rewrites its weights in every call" in ours.router_report.left.values()
    assert_trains_alike(ours, stock)
    with pytest.warns(gr.RouterWarning, match="routed experts take no adapter"):
        ours, stock = pair("gpt_oss", "all-linear", None)
    assert ours.router_report.experts
    assert_trains_alike(ours, stock)


def test_an_adapter_on_torchs_attention():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.attention = nn.Linear(32, 32), nn.MultiheadAttention(32, 2)

        def forward(self, x):
            return self.attention(*[self.first(x)] * 3)[0]

    ours, x = adapted(Model(), ["attention"]), torch.randn(5, 32)
    want = ours(x)
    assert gr.convert(ours).converted == ("base_model.model.first",)
    torch.testing.assert_close(ours(x), want)
    gr.convert(model := Model(), "int8")
    with pytest.raises(gr.InvalidRequest, match="attach the adapter before"):
        adapted(model, ["attention"])(x)


@pytest.mark.parametrize("targets", [["q_proj"], MLP])
def test_copies_and_casts(targets):
    ours, stock = pair("llama", targets, "int8")
    assert_alike(copy.deepcopy(ours).to(torch.float32), stock)
    assert_alike(pickle.loads(pickle.dumps(ours)), stock)


def test_a_hook_on_a_fused_gate_sees_its_output():
    stock, seen = small(), []
    for model in (loaded(copy.deepcopy(stock), None), stock):
        mlp_of(model).gate_proj.register_forward_hook(lambda *call: seen.append(call[-1]))
        logits(model)
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("format", slow_but(["int4", "nf4"], "nf4"))
def test_the_usual_recipe_trains(format, tmp_path):
    base = peft.prepare_model_for_kbit_training(loaded(small().bfloat16(), format))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    options = {"max_steps": 4, "learning_rate": 1e-2, "bf16": True, "gradient_checkpointing": True}
    settings = transformers.TrainingArguments(
        tmp_path, use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True, **options
    )
    rows = [{"input_ids": row, "labels": row} for row in IDS]
    before = model(IDS, labels=IDS).loss
    transformers.Trainer(model, settings, train_dataset=rows).train()
    assert model(IDS, labels=IDS).loss < 0.8 * before
    assert mlp_of(model).up_proj.base_layer.weight.format == format
