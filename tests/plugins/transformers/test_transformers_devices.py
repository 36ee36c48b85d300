"""`device_map`. With one real device, `meta` and `cpu:1` stand for a second."""

import pytest
import torch

import gemm_router as gr
from gemm_router_transformers import load
from tests.plugins.transformers.test_transformers_checkpoints import awq, write
from tests.plugins.transformers.tiny_models import assert_alike, logits

FIRST = dict.fromkeys(("model.embed_tokens", "model.layers.0"), "cpu")


def rest_on(device):
    return FIRST | dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), device)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awq")
    return folder, write("phi3", folder, awq, quant_method="awq")


@pytest.mark.parametrize("device_map", ["auto", "sequential", {"": "cpu"}, rest_on("cpu:1")])
def test_a_map_changes_no_result(written, device_map):
    model = load(written[0], device_map=device_map)
    assert len(model.router_report.fused) == 2 and not model.router_report.left
    assert not any("router_bytes" in key for key in model.state_dict())
    assert_alike(model, written[1])


def test_a_dense_checkpoint_is_quantized_on_every_device(written):
    model = load(written[0] / "dense", "int8", device_map=rest_on("cpu:1"))
    assert torch.equal(logits(model), logits(load(written[0] / "dense", "int8")))


def test_each_layer_is_packed_for_its_own_device_and_fetches_its_input(written):
    model = load(written[0], device_map=rest_on("meta"))
    for layer, device in zip(model.model.layers, ("cpu", "meta"), strict=True):
        assert {p.device.type for p in layer.parameters()} == {device}
        weight = layer.mlp.gate_up_proj.weight
        assert weight.format == "int4" and (weight.layout == "plain") == (device == "meta")
    assert model.hf_device_map == rest_on("meta") and logits(model).is_meta


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_strategy_weighs_the_weights_at_their_quantized_size(written, quantize):
    folder = written[0] / "dense" if quantize else written[0]
    dense = sum(p.nbytes for p in written[1].parameters())
    load(folder, quantize, device_map="auto", max_memory={"cpu": dense // 3})
    with pytest.raises(gr.InvalidRequest, match="cannot be offloaded to disk"):
        load(folder, quantize, device_map="auto", max_memory={"cpu": dense // 10})


def test_a_map_must_place_every_weight_in_memory(written):
    with pytest.raises(gr.InvalidRequest, match="cannot be offloaded to disk"):
        load(written[0], device_map=rest_on("disk"))
    with pytest.raises(gr.InvalidRequest, match=r"gives model\.layers\.1\.\S+ no device"):
        load(written[0], device_map=FIRST | {"lm_head": "cpu:1"})
