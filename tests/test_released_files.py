"""What release 0.1.0 stored opens whole, and gives the values that it gave there."""

import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gemm_router as gr
from doubles import Plain

FILES = Path(__file__).parent / "data" / "release-0.1.0"
VALUES = load_file(FILES / "values.safetensors")


def assert_gives(y, name, rows=slice(None)):
    """The order of float32 sums varies, and its error follows the largest values.

    After nine layers, the stored values are themselves 2e-6 of the largest away from float64's.
    """
    want = VALUES[name][rows]
    torch.testing.assert_close(y, want, rtol=0, atol=2e-5 * float(want.abs().max()))


def unpickled(name):
    return torch.load(FILES / name, weights_only=False)


def test_a_pickled_model():
    model = unpickled("layers.pt")
    assert_gives(model(VALUES["x"]), "layers")
    assert model[6].activation == gr.SituGLU(4, 25, layout="interleaved")
    assert gr.describe(model.half())[8].format == "nvfp4"


def test_a_state_dict():
    model, saved = unpickled("layers.pt"), load_file(FILES / "layers.safetensors")
    for layer in model:
        for part in getattr(layer.weight, "parts", {"data": layer.weight}).values():
            part.zero_()
    model.load_state_dict(saved)
    assert_gives(model(VALUES["x"]), "layers")
    # Each quantized weight now has one more entry, which stops a stock layer from loading it.
    state = {key: t for key, t in model.state_dict().items() if f"{key}.header" not in saved}
    torch.testing.assert_close(state, saved, rtol=0, atol=0)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote the graph")
def test_an_exported_graph():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        graph = torch.export.load(FILES / "graph.pt2").module()
    assert_gives(graph(VALUES["x"]), "graph")
    assert_gives(graph(VALUES["x"][:2]), "graph", slice(2))


@torch.no_grad()
def test_a_transformers_folder_and_the_adapters_pickled_layers():
    from gemm_router_transformers import load

    model = load(FILES / "transformers")
    assert_gives(model(VALUES["ids"]).logits, "logits")
    shared, experts, report = unpickled("adapter.pt")
    mlp, x = model.model.layers[0].mlp, VALUES["x"][:, :32]
    routing = torch.tensor([[1], [0], [1]]), torch.ones(3, 1)
    assert torch.equal(shared(x), mlp.shared_expert(x))
    assert torch.equal(experts(x, *routing), mlp.experts(x, *routing))
    assert report.experts == model.router_report.experts and str(report)


def test_a_trial_verdict(register):
    register(Plain())
    device = gr.Device("cuda", 0, "NVIDIA H100", "sm_90", 132, "nvidia")
    with gr.settings(cache_dir=FILES, frozen=True):
        found = gr.explain(torch.ones(1, 8), torch.ones(8, 8), device=device, backend="mine")
    assert "failed its trial: it crashed" in found.rejected["mine"]
