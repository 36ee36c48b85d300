"""What the plugins for vLLM and SGLang share, as far as it needs neither engine."""

import gc
import sys
import types
import weakref

import pytest
import torch

import gemm_router as gr
import gemm_router_vllm
from gemm_router.device import runtime
from gemm_router_checkpoints.schemes import BLOCK, TENSOR, Scheme
from gemm_router_serving.checkpoint import Checkpoint
from gemm_router_serving.entries import Share, plan_entries, read_weight
from gemm_router_serving.hooks import require_hooks
from gemm_router_serving.packed import Packed
from gemm_router_serving.quantizing import requested
from oracle import close, expected

pytestmark = pytest.mark.all_backends

MERGED = {"qkv": ["q", "k", "v"]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq"}
FP8 = {"quant_method": "fp8"}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}


def compressed(weights=INT4, inputs=None, **rest):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"format": "pack-quantized", "config_groups": {"all": group}}
    return {"quant_method": "compressed-tensors"} | config | rest


def scheme_of(config, name="layers.1.qkv"):
    return Checkpoint(config).scheme(name, MERGED)


@pytest.mark.parametrize("version", ["0.35.0", "0.36.2+cpu", "0.36.1rc1.dev5+g12"])
def test_a_series_that_was_tested_is_not_searched(version, caplog):
    require_hooks("vLLM", version, ["0.35", "0.36"], ["no_such_module"])
    assert not caplog.text


@pytest.mark.parametrize("version", ["0.34.9", "0.37.0", "0.360.0", "dev"])
def test_another_is_tried_unless_it_lacks_a_hook(version, caplog):
    require_hooks("vLLM", version, ["0.35", "0.36"], ["json:loads"])
    assert f"tested with vLLM 0.35 and 0.36; trying {version}" in caplog.text
    for hook, named in ("json:JSONDecoder.gone", "json.JSONDecoder.gone"), ("gone:it", "'gone'"):
        with pytest.raises(RuntimeError, match=f"{version} lacks .*{named}"):
            require_hooks("vLLM", version, ["0.35", "0.36"], ["json:loads", hook])


def test_a_vllm_that_cannot_take_the_option_still_starts(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    gemm_router_vllm.register()
    assert "needs a hook that this vLLM lacks (No module named 'vllm.envs'" in caplog.text


def test_the_setting_to_quantize(monkeypatch):
    assert requested(is_quantized=True) is None
    monkeypatch.setenv("GEMM_ROUTER_QUANTIZE", "int4, group_size=-1,symmetric=false,act_quant=int8")
    assert requested(False) == ("int4", {"group_size": -1, "symmetric": False}, "int8")
    with pytest.raises(gr.InvalidRequest, match="quantized already"):
        requested(is_quantized=True)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("int5", "int5"),
        ("int4,64", "it is not FORMAT,option=value"),
        ("int4,size=64", "size"),
        ("int4,act_quant=int3", "int3"),
    ],
)
def test_a_mistake_in_that_setting_is_named(monkeypatch, text, problem):
    monkeypatch.setenv("GEMM_ROUTER_QUANTIZE", text)
    with pytest.raises(gr.InvalidRequest, match=f"GEMM_ROUTER_QUANTIZE='{text}': .*{problem}"):
        requested(is_quantized=False)


@pytest.mark.parametrize(
    "config",
    [
        {},
        GPTQ | {"dynamic": {r"-:layers\.1\.": {}}},
        GPTQ | {"modules_in_block_to_quantize": [["up", "gate"], ["down"]]},
        AWQ | {"modules_to_not_convert": ["layers.1"]},
        FP8 | {"ignored_layers": ["layers.1.q", "layers.1.k", "layers.1.v"]},
        FP8 | {"ignored_layers": ["layers.1.qkv"]},
        FP8 | {"ignored_layers": "layers.1.qkv"},
        compressed(ignore=["re:.*[qkv]$"]),
        {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["layers.1*"]}},
        {"quant_method": "modelopt_mixed", "quantized_layers": {"up": {"quant_algo": "FP8"}}},
    ],
)
def test_each_way_to_leave_a_layer_dense(config):
    assert scheme_of(config) is None


def test_keywords_are_read_in_any_letter_case():
    assert scheme_of(GPTQ | {"checkpoint_format": "GPTQ_V2"}).reader == "gptq_v2"
    assert scheme_of(FP8 | {"activation_scheme": "STATIC"}).input_scale


def test_e4m3_may_go_by_torchs_name():
    assert scheme_of(FP8 | {"fmt": "float8_e4m3fn"}) == scheme_of(FP8 | {"fmt": "e4m3"})


def test_a_listed_name_fits_whole_parts_only():
    config = AWQ | {"modules_to_not_convert": ["gate", "layers.1"]}
    assert scheme_of(config, "layers.10.gate_proj") and not scheme_of(config, "layers.10.gate")


def test_layers_may_have_schemes_of_their_own():
    assert scheme_of(GPTQ | {"dynamic": {"+:layers": {"group_size": 32}}}).span == (1, 32)
    mixed = {"quant_method": "modelopt", "quantized_layers": {"up": {"quant_algo": "FP8"}}}
    assert scheme_of(mixed, "up").format == "fp8"
    config = compressed()
    config["config_groups"]["some"] = {"targets": ["re:.*down"], "weights": INT8}
    assert [scheme_of(config, name).format for name in ("a.down", "a.up")] == ["int8", "int4"]


def test_the_tensors_names_outrank_the_config_and_follow_a_rename():
    checkpoint = Checkpoint(FP8 | {"ignored_layers": ["old.up"]})
    checkpoint.note(
        {name: {} for name in ("old.up.weight", "old.up.weight_scale", "old.down.weight")}
    )
    checkpoint.rename(lambda names: [name.replace("old.", "new.") for name in names])
    assert checkpoint.scheme("model.new.up", {}) and not checkpoint.scheme("model.new.down", {})


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"quant_method": "hqq"}, "the schemes that it reads are"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "reads are gptq, .*, mxfp4$"),
        (GPTQ | {"quant_method": "auto-round"}, "the schemes that it reads are"),
        (GPTQ | {"rotation": "hadamard"}, "rotation='hadamard'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ is not one of"),
        (GPTQ | {"bits": 8}, "8 bits, not 4"),
        (GPTQ | {"bits": "4"}, "'4' bits, not 4"),
        (GPTQ | {"dynamic": {"-:*.up": {}}}, "no regular expression"),
        (FP8 | {"weight_block_size": 128}, "its blocks are 128,"),
        (GPTQ | {"group_size": 0}, "its group size is 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "stored as 'marlin'"),
        (AWQ | {"version": "GEMV"}, "'gemv' order"),
        (FP8 | {"fmt": "e5m2"}, "e5m2, not e4m3"),
        (FP8 | {"ignored_layers": ["k"]}, "q, k, v have different schemes"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ is not one of"),
        (compressed(INT4 | {"num_bits": 3}), "num_bits=3"),
        (compressed(INT8 | {"symmetric": False}), "int8 has none"),
        (compressed(INT8, INT8 | {"strategy": "tensor"}), "rounds its inputs"),
        (compressed(format="marlin-24"), "stored as 'marlin-24'"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
    ],
)
def test_what_cannot_be_read_is_refused(config, problem):
    with pytest.raises(gr.Unsupported, match=problem):
        scheme_of(config)


@pytest.mark.parametrize(
    ("scheme", "share", "problem"),
    [
        (Scheme("awq", "int4", (1, 64)), Share((64,), 288, False, 576), "cuts a group of 64"),
        (Scheme("gptq", "int4", (1, 64)), Share((12, 12), 64, True, 64), "stored by the 8"),
        (Scheme("fp8", "fp8", BLOCK), Share((192, 128), 128, False, 128), "stored by the 128"),
        (Scheme("fp8", "fp8", BLOCK), Share((192,), 128, True, 128), "stored by the 128"),
    ],
)
def test_a_cut_that_would_misplace_scales_is_refused(scheme, share, problem):
    with pytest.raises(gr.Unsupported, match=problem):
        plan_entries(scheme, share, torch.bfloat16)


@pytest.mark.parametrize(("scales", "count"), [([2.0, 2.0], 1), ([2.0, 3.0], 24)])
def test_merged_projections_keep_their_own_scales(scales, count):
    scheme, share = Scheme("fp8", "fp8", TENSOR, "fp8", True), Share((16, 8), 32, False, 32)
    loaded = {
        "weight": torch.ones(24, 32).to(torch.float8_e4m3fn),
        "weight_scale": torch.tensor(scales),
        "input_scale": torch.tensor([0.5, 4.0]),
    }
    weight = read_weight(plan_entries(scheme, share, torch.bfloat16), loaded, scheme, share)
    assert weight.dequantize()[:, 0].tolist() == [scales[0]] * 16 + [scales[1]] * 8
    assert weight.parts["scales"].numel() == count and weight.input_scale == 4


def test_a_graph_without_guards_serves_any_weight_of_its_shape():
    def product(layer, x):
        return layer(x, None)

    options = {"guard_filter_fn": torch.compiler.skip_all_guards_unsafe}
    graphs = []
    compiled = torch.compile(
        product,
        backend=lambda graph, inputs, **_: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=True,
        options=options,
    )
    for m, format in ((4, "int4"), (1, "nvfp4"), (33, "fp8")):
        x, weight = torch.randn(m, 128), gr.quantize(torch.randn(64, 128), format)
        close(compiled(Packed(weight), x), expected(x, weight.dequantize()))
    assert len(graphs) == 1


def test_a_copied_token_is_refused():
    packed, x = Packed(torch.randn(48, 64)), torch.randn(2, 64)
    with pytest.raises(gr.InvalidRequest, match="inputs were copied"):
        torch.ops.gemm_router_serving.linear(x, packed.token.clone(), None, 48)


def test_a_capture_after_a_warm_up_plans_nothing(monkeypatch):
    """The CPU plays a device that is recording."""
    weight, x = gr.quantize(torch.randn(64, 128), "int4"), torch.randn(8, 128)
    packed = Packed(weight)
    packed(x, None)
    before = gr.stats()
    monkeypatch.setattr(runtime("cpu"), "capturing", lambda: True)
    close(torch.ops.gemm_router_serving.linear(x, packed.token, None, 64), expected(x, weight))
    assert gr.stats() == before


def test_a_dropped_layer_frees_its_weight():
    packed = Packed(torch.randn(64, 64))
    packed(torch.randn(1, 64), None)
    part = weakref.ref(packed.weight.parts["data"])
    del packed
    gc.collect()
    assert part() is None
