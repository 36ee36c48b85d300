"""The activation of an MLP with no gate runs in its first layer's epilogue."""

import copy
import pickle

import pytest
import torch
from torch import nn

import gemm_router as gr
from gemm_router_transformers import load
from tests.plugins.transformers.tiny_models import IDS, assert_alike, tiny


def pair(family="bert"):
    stock = tiny(family)
    return load(copy.deepcopy(stock)), stock


def first_mlp(model):
    return model.bert.encoder.layer[0].intermediate


@pytest.fixture
def fused(monkeypatch):
    """The activations that `route` is asked for."""
    asked, route = [], gr.route

    def noting(*operands, **options):
        asked.extend(filter(None, [options.get("activation")]))
        return route(*operands, **options)

    monkeypatch.setattr(gr, "route", noting)
    return asked


@pytest.mark.parametrize(("family", "wanted"), [("bert", ["gelu"] * 3), ("nemotron_h", ["relu2"])])
def test_it_is_fused_in_copies_too(family, wanted, fused):
    model, stock = pair(family)
    for one in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        fused.clear()
        assert_alike(one, stock)
        assert fused == wanted


def test_the_module_is_still_of_its_class():
    model, stock = pair()
    assert isinstance(first_mlp(model), type(first_mlp(stock)))
    x = torch.randn(3, 128)
    torch.testing.assert_close(first_mlp(model)(hidden_states=x), first_mlp(stock)(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp.dense.register_forward_hook(lambda _, x, y: -y),
        lambda mlp: mlp.dense.register_forward_pre_hook(lambda _, x: -x[0]),
        lambda mlp: mlp.intermediate_act_fn.register_forward_hook(lambda _, x, y: -y),
        lambda mlp: setattr(mlp, "intermediate_act_fn", nn.Tanh()),
        lambda mlp: setattr(mlp, "dense", nn.Sequential(mlp.dense, nn.Tanh())),
    ],
)
def test_a_later_change_of_either_child_takes_effect(change, fused):
    model, stock = pair()
    for one in (model, stock):
        change(first_mlp(one))
    assert_alike(model, stock)
    assert fused == ["gelu"] * 2  # the other layer's, and the head's


def test_gradients_pass_through_it():
    gradients = []
    for model in pair():
        model(IDS, labels=IDS).loss.backward()
        gradients.append(model.bert.embeddings.position_embeddings.weight.grad)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_it_compiles_as_one_graph():
    mlp, x = first_mlp(pair()[0]), torch.randn(3, 128)
    with torch.no_grad():
        assert torch.equal(torch.compile(mlp, backend="eager", fullgraph=True)(x), mlp(x))
