import copy

import pytest
import torch

import gemm_router as gr


@pytest.mark.slow
def test_a_diffusion_transformer_matches_its_rounded_weights():
    diffusers = pytest.importorskip("diffusers")
    stock = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    ).eval()
    model = copy.deepcopy(stock)
    report = gr.convert(model, "int8")
    assert not report.skipped and not any(type(m) is torch.nn.Linear for m in model.modules())
    assert (model.dtype, model.device) == (stock.dtype, stock.device)
    for name in report.converted:
        weight = stock.get_submodule(name).weight.data
        weight.copy_(gr.quantize(weight, "int8").dequantize())
    inputs = {
        "hidden_states": torch.randn(2, 9, 16),
        "encoder_hidden_states": torch.randn(2, 5, 32),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.tensor([0.3, 0.7]),
        "img_ids": torch.rand(9, 3),
        "txt_ids": torch.rand(5, 3),
    }
    with torch.no_grad():
        got, want = model(**inputs).sample, stock(**inputs).sample
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
