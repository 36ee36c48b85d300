"""`Linear` and `convert`."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import gemm_router as gr
from doubles import Plain
from oracle import FORMATS, close, expected, operands


def warmed(layer, x):
    for _ in range(3):
        layer(x)
    return layer


def test_what_is_packed_and_what_stays_a_parameter():
    x, w = operands()
    parameter = nn.Parameter(w)
    assert gr.Linear(parameter).weight is parameter
    assert isinstance(gr.Linear(w, pack=False).weight, nn.Parameter)
    layer = gr.Linear(w, torch.ones(64), activation=gr.SwiGLU(), backend="cpu")
    assert layer.weight.layout != "plain" and (layer.in_features, layer.out_features) == (96, 32)
    assert "SwiGLU" in repr(layer)
    residual = torch.randn(5, 32)
    close(
        warmed(layer, x)(x, residual=residual),
        expected(x, w, layer.bias, activation=gr.SwiGLU(), residual=residual),
    )


@torch.no_grad()
@pytest.mark.parametrize("kind", ["parameter", "packed", "int4"])
def test_every_kind_of_update_takes_effect(kind):
    def make():
        w = operands()[1]
        return gr.Linear(
            {"parameter": nn.Parameter(w), "packed": w, "int4": gr.quantize(w, "int4")}[kind],
            torch.randn(64),
        )

    x, layer = operands()[0], make()
    for update in (
        lambda other: (layer.weight.copy_(other.weight), layer.bias.copy_(other.bias)),
        lambda other: layer.load_state_dict(other.state_dict()),
        lambda other: layer.load_state_dict(other.state_dict(), assign=True),
        lambda other: (
            setattr(layer, "weight", other.weight),
            setattr(layer.bias, "data", other.bias.data),
        ),
    ):
        warmed(layer, x)
        update(other := make())
        close(layer(x), expected(x, other.weight, other.bias))


def test_a_dense_layers_state_is_nn_linears():
    stock, (x, w) = nn.Linear(96, 64), operands()
    layer = gr.Linear(w, torch.zeros(64))
    layer.load_state_dict(stock.state_dict())
    close(layer(x), stock(x))
    torch.testing.assert_close(dict(layer.state_dict()), dict(stock.state_dict()), rtol=0, atol=0)


def test_a_wrong_state_is_refused_and_changes_nothing():
    layer = gr.Linear(gr.quantize(operands()[1], "int4"))
    before, own = layer.weight.dequantize(), layer.state_dict()
    for state, text in (
        ({}, "weight.header"),
        ({"weight": before}, "the entry is dense"),
        (gr.quantize(before[:32], "int4").state_dict("weight."), r"\[32, 96\]"),
        ({key: t for key, t in own.items() if "scales" not in key}, "weight.scales"),
    ):
        with pytest.raises(RuntimeError, match=text):
            layer.load_state_dict(state)
    assert torch.equal(layer.weight.dequantize(), before)


def test_state_saved_with_other_options_replaces_the_weight():
    x, w = operands()
    layer, saved = warmed(gr.Linear(gr.quantize(w, "int4")), x), gr.quantize(w, "nvfp4")
    layer.load_state_dict(saved.state_dict("weight."))
    close(layer(x), expected(x, saved))


@pytest.mark.parametrize("format", [None, "int4"])
def test_casts_moves_and_copies(format):
    x, w = operands()
    layer = warmed(
        gr.Linear(
            gr.quantize(w, format) if format else w, torch.randn(64), activation=gr.SituGLU(1, 2)
        ),
        x,
    )
    want, state = layer(x), layer.state_dict()
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert twin.weight.layout == layer.weight.layout and torch.equal(twin(x), want)
    empty = copy.deepcopy(layer).to("meta")
    assert empty(x.to("meta")).shape == (5, 32)
    empty.to_empty(device="cpu").load_state_dict(state)
    assert torch.equal(empty(x), want)
    close(layer.half()(x.half()), want)
    assert layer.weight.format == (format or "f16")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(48, 64)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(2))
        self.again, self.head = self.blocks[0][0], nn.Linear(64, 48, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.again(x))


IDS = torch.arange(6).view(2, 3)


@pytest.mark.parametrize("frozen", [False, True])
def test_convert_keeps_the_function_the_ties_and_the_gradients(frozen):
    model = Model().requires_grad_(not frozen)
    stock, report = copy.deepcopy(model), gr.convert(model)
    assert (set(report.converted), report.tied) == (
        {"blocks.0.0", "blocks.1.0", "again", "head"},
        ("head",),
    )
    assert model.head.weight is model.embed.weight and model.again is model.blocks[0][0]
    assert isinstance(model.again.weight, gr.QTensor) == frozen
    close(model(IDS), stock(IDS))
    if not frozen:
        model(IDS).sum().backward(), stock(IDS).sum().backward()
        close(model.again.weight.grad, stock.again.weight.grad)


@pytest.mark.parametrize("format", FORMATS)
def test_a_quantized_model_saves_and_loads(format):
    first, second = Model(), Model()
    for model in (first, second):
        gr.convert(model, quantize=format)
        assert model.again.weight.format == format and model.head.weight is model.embed.weight
    second.load_state_dict(load(save({name: t.clone() for name, t in first.state_dict().items()})))
    assert torch.equal(first(IDS), second(IDS))


@pytest.mark.parametrize(
    ("skip", "left"),
    [("head", ["head"]), (["blocks.1"], ["blocks.1.0"]), (["h*", "ead"], ["head"])],
)
def test_skip(skip, left):
    assert list(gr.convert(Model(), skip=skip).skipped) == left


def test_only_exact_layers_with_no_hooks_are_swapped():
    model = nn.ModuleDict(
        {name: nn.Linear(8, 8) for name in ("plain", "hooked", "patched", "normed", "wide")}
    )
    model["subclass"] = type("Mine", (nn.Linear,), {})(8, 8)
    model.hooked.register_forward_hook(lambda *_: None)
    model.patched.forward = lambda x: x
    nn.utils.parametrizations.weight_norm(model.normed)
    model.wide.double()
    report = gr.convert(model, "int8")
    assert report.converted == ("plain",) and len(report.skipped) == 5 and "hooks" in str(report)
    assert "" in gr.convert(nn.Linear(8, 8)).skipped


def test_weights_that_only_share_memory_are_tied_too():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    buffer = torch.randn(20, 8)
    for layer, start in zip(model, (0, 4, 12), strict=True):
        layer.weight.data = buffer[start : start + 8]
    assert gr.convert(model, "int4").tied == ("0", "1")


def test_a_failed_conversion_changes_nothing():
    model = Model()
    model.blocks[1][0].weight.data[0, 0] = torch.nan
    with pytest.raises(gr.InvalidRequest, match=r"blocks\.1\.0: cannot quantize nan"):
        gr.convert(model, "int4")
    assert not any(isinstance(module, gr.Linear) for module in model.modules())


class Reversed(gr.Layout):
    name = "reversed-1"

    def pack(self, weight, parts):
        return {name: part.flip(1) for name, part in parts.items()}

    def unpack(self, weight, parts, start, stop):
        return {name: part[start:stop].flip(1) for name, part in parts.items()}


class OnlyBf16(Plain):
    layouts = (Reversed(),)

    def tactics(self, problem):
        gr.require(problem.dtype == torch.bfloat16 and problem.weight.layout != "plain", "no")
        return super().tactics(problem)


def test_a_layer_is_not_packed_for_a_kernel_that_its_x_would_miss(register):
    register(OnlyBf16(features={"format:int8"}))
    model = torch.nn.Sequential(torch.nn.Linear(32, 32, bias=False))
    q = gr.quantize(model[0].weight, "int8")
    assert gr.pack(q).layout == "reversed-1" != gr.pack(q, x_dtype=torch.float32).layout
    gr.convert(model, quantize="int8")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        x = torch.randn(2, 32).to(dtype)
        close(model.to(dtype)(x), expected(x, q))
        supposed = gr.explain(x, q, device="cpu").problem.weight.layout
        assert model[0].weight.layout == supposed
        assert (supposed == "reversed-1") == (dtype == torch.bfloat16)


@pytest.mark.parametrize("dtype", ["bf16", torch.int8, []])
def test_a_hint_at_x_must_be_a_float_dtype(dtype):
    for make in (gr.pack, gr.Linear):
        with pytest.raises(gr.InvalidRequest, match="x_dtype"):
            make(torch.ones(4, 4), x_dtype=dtype)
