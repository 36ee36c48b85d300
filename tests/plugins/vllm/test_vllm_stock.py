"""What the plugin leaves to vLLM on a GPU. The plugin alone is told that the CPU is one."""

import types

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms.interface import DeviceCapability

import gemm_router as gr
from gemm_router_vllm import stock
from marlin_double import play
from tests.plugins.serving.checkpoints import GPTQ, SCHEMES, save, write, write_gpt_oss
from tests.plugins.serving.checks import check, linear_layers
from tests.plugins.vllm.engines import OPTIONS
from tests.plugins.vllm.layers import as_rank, experts_of, load

pytestmark = pytest.mark.vllm

REFUSED = ("gptq-act-order", "gptq-v2", "W4A16-act-order")  # by vLLM alone


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    with as_rank(tmp_path_factory.mktemp("ranks")):
        yield


@pytest.fixture
def gpu(monkeypatch):
    found = types.SimpleNamespace(
        is_cpu=lambda: False,
        is_rocm=lambda: False,
        verify_quantization=lambda _: None,
        get_device_capability=lambda: DeviceCapability(9, 0),
        log=[],
    )
    monkeypatch.setattr(stock, "current_platform", found)
    monkeypatch.setattr(stock.log, "info_once", lambda text, *args: found.log.append(text % args))
    monkeypatch.setattr(stock.log, "info", found.log.append)
    return found


def method(folder, quantization="gemm_router"):
    options = OPTIONS | {"quantization": quantization, "skip_tokenizer_init": True}
    return EngineArgs(str(folder), **options).create_model_config().quantization


def is_routed(layer):
    return type(layer.quant_method).__module__.startswith("gemm_router_vllm.")


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name not in ("dense", *REFUSED)])
def test_vllm_keeps_each_checkpoint_that_it_has_kernels_for(tmp_path, gpu, scheme):
    folder = save(tmp_path / "model", {}, SCHEMES[scheme][0])
    own = method(folder, None)
    assert method(folder) == own != "gemm_router"
    assert f"Leaving this checkpoint's layers to vLLM's {own} kernels" in gpu.log[0]


@pytest.mark.parametrize("scheme", REFUSED)
def test_one_that_vllm_refuses_is_routed(tmp_path, gpu, scheme):
    assert method(save(tmp_path / "model", {}, SCHEMES[scheme][0])) == "gemm_router"
    assert "since vLLM refuses it" in gpu.log[0]


def test_a_key_that_vllm_would_skip_is_refused_or_warned_of(tmp_path, gpu):
    with pytest.raises(gr.InvalidRequest, match="rotation='hadamard'"):
        load(save(tmp_path / "rotated", {}, GPTQ | {"rotation": "hadamard"}))
    with pytest.warns(gr.RouterWarning, match="has 'shuffle'"):
        assert method(save(tmp_path / "odd", {}, GPTQ | {"shuffle": 3})) != "gemm_router"


def test_one_for_which_the_gpu_is_too_old_is_routed(tmp_path, gpu):
    gpu.get_device_capability = lambda: DeviceCapability(7, 0)
    assert method(save(tmp_path / "model", {}, SCHEMES["modelopt-nvfp4"][0])) == "gemm_router"
    assert "needs a compute capability of 7.5" in gpu.log[0]


@pytest.mark.parametrize("setting", [{"backends": ["triton", "torch"]}, {"batch_invariant": True}])
def test_settings_that_ask_for_the_routers_kernels_get_them(tmp_path, gpu, setting):
    gpu.is_rocm = lambda: True
    with gr.settings(**setting):
        assert method(save(tmp_path / "model", {}, GPTQ)) == "gemm_router"
        assert not stock.keeps_dense() and not stock.keeps_dense_experts()


@pytest.mark.parametrize("reason", [None, "rocm", "invariance", "linear_backend"])
def test_dense_layers_stay_where_vllm_has_more_than_torchs_kernel(
    tmp_path, gpu, monkeypatch, reason
):
    gpu.is_rocm = lambda: reason == "rocm"
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(reason == "invariance")))
    options = {"linear_backend": "cutlass"} if reason == "linear_backend" else {}
    model, _ = load(write(tmp_path / "model", "dense")[0], **options)
    layers = [*linear_layers(model).values(), model.lm_head]
    assert {is_routed(layer) for layer in layers} == {reason is None}
    said = "Leaving model.layers.*.mlp.down_proj to vLLM: it has dense kernels"
    assert any(line.startswith(said) for line in gpu.log) == (reason is not None)


def test_dense_experts_stay_with_vllm_and_the_log_says_which_layers_went_where(tmp_path, gpu):
    model, _ = load(write(tmp_path / "model", "dense", experts=True)[0])
    assert not is_routed(experts_of(model))
    said = [line.partition(":")[0] for line in gpu.log]
    assert "Leaving model.layers.*.mlp.experts to vLLM" in said
    assert "Routing model.layers.*.mlp.shared_expert.down_proj" in said


def test_vllm_keeps_gpt_oss(tmp_path, gpu):
    assert method(write_gpt_oss(tmp_path / "model", "mxfp4")[0]) == "gpt_oss_mxfp4"


@pytest.mark.every_series
@pytest.mark.usefixtures("marlin_ops")
@pytest.mark.parametrize(
    ("scheme", "arch", "layout"),
    [("gptq-v2", "sm_80", "marlin-1"), ("W8A16", "sm_90", "machete-1")],
)
def test_routed_layers_reach_the_marlin_backend(tmp_path, gpu, scheme, arch, layout):
    play(arch)
    folder, stored, twin = write(tmp_path / "model", scheme)
    model, _ = load(folder)
    check(model, scheme, stored, twin)
    assert (
        f"Routing model.layers.*.mlp.down_proj: {SCHEMES[scheme][2]} in layout {layout}" in gpu.log
    )
