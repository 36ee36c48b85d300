"""ggml's and bitsandbytes' types, against their own libraries."""

import gguf
import pytest
import torch
from safetensors.torch import load_file

import gemm_router as gr
from gemm_router import kit
from oracle import close, expected
from paths import DATA

# The format, its most bytes over the file's, and where a block has its float16 numbers.
TYPES = {
    "Q4_0": ("int4", 1, [0]),
    "Q4_1": ("q5_1", 1.2, [0, 2]),
    "Q5_0": ("q5_0", 1, [0]),
    "Q5_1": ("q5_1", 1, [0, 2]),
    "Q8_0": ("int8", 1, [0]),
    "Q2_K": ("q4_k", 1.96, [80, 82]),
    "Q3_K": ("q6_k", 1.91, [108]),
    "Q4_K": ("q4_k", 1.03, [0, 2]),
    "Q5_K": ("q5_k", 1.03, [0, 2]),
    "Q6_K": ("q6_k", 1, [208]),
    "IQ4_NL": ("int8", 1.9, [0]),
    "IQ4_XS": ("int8", 2.12, [0]),
    "MXFP4": ("mxfp4", 1, []),
}
# The most error of `gr.quantize` on normal values, relative to their norm.
ERRORS = {"nf4": 0.1, "fp4": 0.13, "q4_k": 0.085, "q5_k": 0.042, "q6_k": 0.02}
ERRORS |= {"q5_0": 0.046, "q5_1": 0.041}


def blocks(name, *shape):
    """Random bytes, so every field takes every value, but with finite scales."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    data = torch.randint(256, (*shape[:-1], shape[-1] // values, size), dtype=torch.uint8)
    for at in TYPES[name][2]:
        data[..., at + 1] &= 0xAF
    if name == "MXFP4":
        data[..., 0] %= 140
    return data.flatten(-2)


def values(data, name):
    return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[name]))


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("shape", [(1, 256), (48, 768), (3, 5, 512)])
def test_values_equal_the_gguf_packages(name, shape):
    data = blocks(name, *shape)
    q, want = gr.QTensor.from_gguf(data, name), values(data, name)
    assert q.format == TYPES[name][0] and q.nbytes <= TYPES[name][1] * data.nbytes
    data.zero_()  # it keeps none of the file's memory
    assert torch.equal(q.dequantize(), want)


def test_a_large_tensor_is_read_in_pieces_and_a_view_is_read_too():
    data = blocks("Q6_K", 2200, 768)[:, 210:]
    assert torch.equal(
        gr.QTensor.from_gguf(data, "Q6_K").dequantize(), values(data.contiguous(), "Q6_K")
    )
    assert gr.QTensor.from_gguf(data.to("meta"), "Q6_K").shape == (2200, 512)


@pytest.mark.parametrize("name", TYPES)
def test_it_joins_packs_gives_rows_and_multiplies(name):
    data = blocks(name, 32, 512)
    q = gr.QTensor.cat([gr.QTensor.from_gguf(rows, name) for rows in data.split([5, 27])])
    packed, x = gr.pack(q), torch.randn(3, 512)
    assert packed.nbytes <= 1.01 * q.nbytes and packed.layout != "plain"
    assert torch.equal(packed.dequantize(), values(data, name))
    rows = torch.tensor([31, 0, 17, 0])
    assert torch.equal(kit.take_rows(packed, rows, torch.float32), values(data, name)[rows])
    if name != "MXFP4":  # whose random exponents leave some columns nothing but rounding
        close(gr.route(x, packed), expected(x, values(data, name)))


@pytest.mark.parametrize(
    ("data", "name", "text"),
    [
        (torch.zeros(2, 66, dtype=torch.uint8), "IQ2_XXS", "cannot read the GGUF type 'IQ2_XXS'"),
        (torch.zeros(2, 144, dtype=torch.uint8), 12, "type 12; known: Q4_0"),
        (torch.zeros(2, 144), "Q4_K", "uint8 tensor, got torch.float32"),
        (b"", "Q4_K", "uint8 tensor, got bytes"),
        (torch.zeros(2, 143, dtype=torch.uint8), "Q4_K", r"blocks of 144 bytes .* \[2, 143\]"),
        (torch.zeros(144, dtype=torch.uint8), "Q4_K", r"got shape \[144\]"),
        (torch.zeros(0, 144, dtype=torch.uint8), "Q4_K", r"got shape \[0, 144\]"),
    ],
)
def test_refusals(data, name, text):
    with pytest.raises(gr.InvalidRequest, match=text):
        gr.QTensor.from_gguf(data, name)


@pytest.mark.parametrize("name", TYPES)
def test_a_scale_that_is_not_finite_is_refused(name):
    data = blocks(name, 2, 256)
    data[1, TYPES[name][2][-1] + 1 if TYPES[name][2] else 0] = 255
    with pytest.raises(gr.InvalidRequest, match=rf"block [18] of the {name} data has no finite"):
        gr.QTensor.from_gguf(data, name)


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("shape", [(64, 512), (2, 30, 297), (999, 1), (333, 3)])
def test_quantize_rounds_closely(name, shape):
    w = torch.randn(shape) * 0.02
    w[..., 0, :] = 0
    got = gr.quantize(w, name).dequantize()
    assert (got - w).norm() < ERRORS[name] * w.norm() and not got[..., 0, :].any()


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("shape", [(0, 256), (4, 0)])
def test_an_empty_weight_quantizes(name, shape):
    assert gr.quantize(torch.empty(shape), name).dequantize().shape == shape


@pytest.mark.parametrize("name", ERRORS)
def test_saved_files_keep_opening(name):
    saved = load_file(DATA / "qtensors-v1-ggml-and-tables.safetensors")
    q = gr.QTensor.from_state_dict(saved, f"{name}.")
    assert torch.equal(q.dequantize(), saved[f"values.{name}"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nf4", "fp4"])
@pytest.mark.parametrize("size", [64, 128])
def test_the_tables_are_bitsandbytes_own(name, size):
    from bitsandbytes import functional

    w = torch.randn(8, 256)
    packed, state = functional.quantize_4bit(w, blocksize=size, quant_type=name)
    codes = (packed >> 4 | packed << 4).view(8, -1)  # its first value is in the high nibble
    q = gr.QTensor.from_parts(name, codes, state.absmax.view(8, -1))
    assert torch.equal(q.dequantize(), functional.dequantize_4bit(packed, state))
    assert torch.equal(gr.quantize(w, name, group_size=size).dequantize(), q.dequantize())
