"""`from_checkpoint`.

compressed-tensors writes its own bytes here. The other schemes are written by this file, one
nibble at a time in Python integers, following their writers' layouts.
"""

import re

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import gemm_router as gr
from oracle import close, expected

read = gr.QTensor.from_checkpoint
E4M3 = torch.float8_e4m3fn


def assert_holds(q, values, format, rtol=0.0):
    assert q.format == format and q.nbytes < 1.3 * values.numel()
    torch.testing.assert_close(q.dequantize(), values.float(), rtol=rtol, atol=0)
    for m in (2, 30):
        x = torch.randn(*values.shape[:-2], m, values.shape[-1])
        for weight, name in ((q, "torch"), (q, "cpu"), (gr.pack(q), "cpu")):
            close(gr.route(x, weight, backend=name), expected(x, values))


def words(nibbles, order=range(8)):
    """Each run of eight along a row as an int32, whose nibble i holds element `order[i]`."""
    rows = [
        [
            sum(row[start + element] << 4 * i for i, element in enumerate(order))
            for start in range(0, len(row), 8)
        ]
        for row in nibbles.tolist()
    ]
    return torch.tensor(rows).to(torch.int32)


def integer_layer(g_idx, n=32):
    """Codes `[K, N]`, zero points and scales `[groups, N]`, and their weight `[N, K]`."""
    groups = int(g_idx.max()) + 1
    codes, zeros = torch.randint(16, (len(g_idx), n)), torch.randint(16, (groups, n))
    zeros[0, :2] = torch.tensor([0, 15])
    scales = (torch.rand(groups, n) * torch.logspace(-3, 2, n)).half()
    return codes, zeros, scales, ((codes - zeros[g_idx]) * scales[g_idx].float()).T


def gptq(g_idx, short_by=1):
    codes, zeros, scales, values = integer_layer(g_idx)
    entries = {
        "qweight": words(codes.T).T,
        "qzeros": words((zeros - short_by) & 15),
        "scales": scales,
    }
    return entries | {"g_idx": g_idx.int(), "bias": torch.ones(32)}, values


@pytest.mark.parametrize(("scheme", "short_by"), [("gptq", 1), ("gptq_v2", 0)])
@pytest.mark.parametrize("group", [32, 128, 288, 576])
@pytest.mark.parametrize("act_order", [False, True])
def test_gptq(scheme, short_by, group, act_order):
    entries, values = gptq(
        (torch.randperm(576) if act_order else torch.arange(576)) // group, short_by
    )
    q = read(entries, scheme)
    assert ("g_idx" in q.parts) == (group == 288 or (act_order and group < 576))
    assert_holds(q, values, "int4")


@pytest.mark.parametrize("rows", [slice(0, 16), slice(64, 256)])
@pytest.mark.parametrize("act_order", [False, True])
def test_a_row_parallel_slice_has_unequal_or_empty_groups(rows, act_order):
    entries, values = gptq((torch.randperm(256) if act_order else torch.arange(256)) // 32)
    entries |= {
        "qweight": entries["qweight"][rows.start // 8 : rows.stop // 8],
        "g_idx": entries["g_idx"][rows],
    }
    q, x = read(entries, "gptq"), torch.randn(3, rows.stop - rows.start)
    assert torch.equal(q.dequantize(), values[:, rows])
    for name in ("cpu", "torch"):
        close(gr.route(x, gr.pack(q, backend=name), backend=name), expected(x, values[:, rows]))
    joined = gr.QTensor.from_state_dict(gr.QTensor.cat([q, q]).state_dict())
    assert torch.equal(joined.dequantize(), values[:, rows].repeat(2, 1))


@pytest.mark.parametrize(("k", "size"), [(768, 512), (896, 256), (448, 112), (704, 128), (96, -1)])
def test_a_given_group_size_places_a_short_last_group(k, size):
    g_idx = torch.arange(k) // (k if size == -1 else size)
    entries, values = gptq(g_idx)
    del entries["g_idx"]
    assert torch.equal(read(entries, "gptq", group_size=size).dequantize(), values)
    codes, scales = torch.randint(-128, 128, (32, k)).to(torch.int8), entries["scales"].T
    q = read({"weight": codes, "weight_scale": scales}, "compressed-tensors", group_size=size)
    assert torch.equal(q.dequantize(), codes * scales[:, g_idx].float())


def test_a_guessed_group_size_warns_only_where_it_is_in_doubt():
    def guessed(size):
        entries, values = gptq(torch.arange(768) // size)
        del entries["g_idx"]
        assert torch.equal(read(entries, "gptq").dequantize(), values)

    guessed(256)
    with pytest.warns(gr.RouterWarning, match="groups of 384, which is wrong if they are of 512"):
        guessed(384)


@pytest.mark.parametrize(("scheme", "short_by"), [("gptq", 1), ("gptq_v2", 0)])
@pytest.mark.parametrize("symmetric", [True, False])
def test_gptq_at_8_bits(scheme, short_by, symmetric):
    def bytes_as_words(rows):
        return words(torch.stack([rows & 15, rows >> 4], -1).flatten(1))

    g_idx, codes, scales = torch.randperm(96) // 32, torch.randint(256, (96, 16)), torch.rand(3, 16)
    zeros = torch.full((3, 16), 128) if symmetric else torch.randint(1, 256, (3, 16))
    entries = {"qweight": bytes_as_words(codes.T).T, "qzeros": bytes_as_words(zeros - short_by)}
    q = read(entries | {"scales": scales, "g_idx": g_idx}, scheme)
    assert q.format == ("int8" if symmetric else "f32")
    assert torch.equal(q.dequantize(), ((codes - zeros[g_idx]) * scales[g_idx]).T)


def test_transformers_calls_fp8s_input_scale_activation_scale():
    q = read(LAYERS["fp8"]() | {"activation_scale": torch.tensor(0.25)}, "fp8")
    assert q.input_scale == 0.25


def test_awq():
    codes, zeros, scales, values = integer_layer(torch.arange(256) // 64)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    entries = {"qweight": words(codes, order), "qzeros": words(zeros, order), "scales": scales}
    assert_holds(read(entries, "awq"), values, "int4")
    stacked = {name: torch.stack([t, t]) for name, t in entries.items()}
    assert_holds(read(stacked, "awq"), torch.stack([values, values]), "int4")


def compressed(preset, n=256, k=384):
    """The entries that compressed-tensors writes for a layer, and what it reads back from them."""
    scheme, w = (
        preset_name_to_scheme(preset, ["Linear"]),
        torch.randn(n, k) * torch.logspace(-1, 1, n)[:, None],
    )
    args, state = scheme.weights, {"weight": w}
    blocks = {
        "tensor": w.view(1, -1),
        "channel": w.view(n, 1, k),
        "block": w.view(n // 128, 128, k // 128, 128).transpose(1, 2).flatten(2),
    }.get(args.strategy, w.view(n, -1, args.group_size if (args.group_size or 0) > 0 else k))
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(w.min(), w.max())
    scale, zero = calculate_qparams(
        blocks.amin(-1), blocks.amax(-1), args, state.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(
        infer_module_format(torch.nn.Linear, scheme).value
    )
    entries = compressor.compress(
        state | {"weight_scale": scale, "weight_zero_point": zero}, scheme
    )
    return entries, compressor.decompress(entries, scheme)["weight"]


@pytest.mark.parametrize(
    ("preset", "format"),
    [
        ("W4A16", "int4"),
        ("W4A16_ASYM", "int4"),
        ("W8A16", "int8"),
        ("W8A8", "int8"),
        ("FP8", "fp8"),
        ("FP8_DYNAMIC", "fp8"),
        ("FP8_BLOCK", "fp8_block"),
        ("NVFP4A16", "nvfp4"),
        ("MXFP4A16", "mxfp4"),
        ("MXFP8A16", "mxfp8"),
    ],
)
def test_compressed_tensors(preset, format):
    entries, values = compressed(preset)
    rounds = values.dtype == torch.bfloat16 and format == "nvfp4"  # its own reader gives bf16
    q = read(entries | {"k_scale": torch.ones(1)}, "compressed-tensors")
    torch.testing.assert_close(q.dequantize(), values.float(), rtol=2**-7 if rounds else 0, atol=0)
    assert_holds(q, q.dequantize(), format)


def test_compressed_tensors_global_scales_divide_and_shards_join_exactly():
    layers = [
        compressed("NVFP4A16")[0] | {"input_global_scale": torch.tensor([scale])}
        for scale in (8.0, 2.0)
    ]
    layers[1]["weight_global_scale"] = layers[1]["weight_global_scale"] * 1e6
    shards = [read(entries, "compressed-tensors") for entries in layers]
    joined = gr.QTensor.cat(shards)
    assert joined.input_scale == 0.5
    assert_holds(joined, torch.cat([shard.dequantize() for shard in shards]), "nvfp4")


def test_compressed_tensors_act_order():
    entries, values = compressed("W4A16")
    g_idx, scales = torch.randperm(384) // 128, entries["weight_scale"]
    codes = (values / scales.repeat_interleave(128, 1)).round()
    assert_holds(
        read(entries | {"weight_g_idx": g_idx.int()}, "compressed-tensors"),
        codes * scales[:, g_idx],
        "int4",
    )
    assert_holds(
        read(entries | {"weight_g_idx": torch.full((384,), -1)}, "compressed-tensors"),
        values,
        "int4",
    )


def modelopt_nvfp4():
    theirs = NVFP4Tensor.to_nvfp4(torch.randn(32, 64), per_tensor_scale=torch.tensor(0.002))
    entries = {"weight": theirs.qdata.view(torch.uint8), "weight_scale": theirs.scale}
    return entries | {
        "weight_scale_2": torch.tensor(0.002),
        "input_scale": torch.tensor(0.25),
    }, theirs.dequantize(torch.float32)


def test_modelopt():
    entries, values = modelopt_nvfp4()
    assert read(entries, "modelopt").input_scale == 0.25
    assert_holds(read(entries, "modelopt"), values, "nvfp4", rtol=3e-7)

    signed, scales = torch.randint(-8, 8, (32, 256)), torch.rand(32, 2)
    pairs = ((signed[0::2] & 15) | (signed[1::2] & 15) << 4).to(torch.uint8)
    assert_holds(
        read({"weight": pairs, "weight_scale": scales}, "modelopt"),
        signed * scales.repeat_interleave(128, 1),
        "int4",
    )


@pytest.mark.parametrize(
    ("scheme", "name", "shape", "format"),
    [
        ("fp8", "weight_scale", (), "fp8"),
        ("fp8", "weight_scale", (160,), "fp8"),
        ("fp8", "weight_scale", (160, 1), "fp8"),
        ("fp8", "weight_scale_inv", (2, 3), "fp8_block"),
        ("fp8", "scale", (2, 3), "fp8_block"),
        ("modelopt", "weight_scale", (), "fp8"),
        ("modelopt", "weight_scale", (2, 1, 3, 1), "fp8_block"),
    ],
)
def test_fp8(scheme, name, shape, format):
    codes, scales = (torch.randn(160, 300) * 50).to(E4M3), 2.0 ** torch.randint(-40, 40, shape)
    spread = scales.reshape(-1, 1)
    if format == "fp8_block":
        spread = scales.view(2, 3).repeat_interleave(128, 0).repeat_interleave(128, 1)[:160, :300]
    stored = scales.to(torch.float8_e8m0fnu) if name == "scale" else scales
    assert_holds(read({"weight": codes, name: stored}, scheme), codes.float() * spread, format)


def test_mxfp4_experts():
    theirs = MXTensor.to_mx(torch.randn(3 * 32, 96), torch.float4_e2m1fn_x2, 32)
    entries = {
        "blocks": theirs.qdata.view(torch.uint8).view(3, 32, 3, 16),
        "scales": theirs.scale.view(torch.uint8).view(3, 32, 3),
    }
    assert_holds(read(entries, "mxfp4"), theirs.dequantize(torch.float32).view(3, 32, 96), "mxfp4")


LAYERS = {
    "gptq": lambda: gptq(torch.arange(64) // 32)[0],
    "compressed-tensors": lambda: compressed("W4A16_ASYM")[0],
    "modelopt": lambda: modelopt_nvfp4()[0],
    "fp8": lambda: {"weight": torch.ones(4, 8).to(E4M3), "weight_scale": torch.ones(4, 1)},
    "mxfp4": lambda: {"blocks": torch.ones(4, 2, 16).byte(), "scales": torch.ones(4, 2).byte()},
}
OPTIONAL = ("bias", "g_idx", "input_scale", "weight_zero_point")


@pytest.mark.parametrize("scheme", LAYERS)
def test_a_missing_misshapen_or_unknown_entry_is_named(scheme):
    entries = LAYERS[scheme]()
    faults = [("lora_a", entries | {"lora_a": torch.ones(1)})]
    for name, t in entries.items():
        if name not in OPTIONAL:
            faults.append((name, {key: value for key, value in entries.items() if key != name}))
        if name != "bias":
            faults += [
                (name, entries | {name: bad})
                for bad in (t.new_ones(3, 5, 1, 1, 7), t.new_ones(7, 5), t.double(), None)
            ]
    for name, faulty in faults:
        with pytest.raises(gr.InvalidRequest, match=name):
            read(faulty, scheme)


def with_first(entries, name, value):
    """A copy in which an entry starts with `value`, which for a byte is its bits."""
    t = entries[name].clone()
    (t.view(torch.uint8) if t.itemsize == 1 else t).view(-1)[0] = value
    return entries | {name: t}


NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("scheme", "name", "values"),
    [
        ("gptq", "scales", [NAN, INF, -INF]),
        ("compressed-tensors", "weight_scale", [NAN, INF]),
        ("modelopt", "weight_scale", [0x7F, 0xFF, 0xB8]),
        ("modelopt", "weight_scale_2", [NAN, INF, -1, 0]),
        ("modelopt", "input_scale", [NAN, INF, -1, 0]),
        ("fp8", "weight_scale", [NAN, INF, -1, 0]),
        ("mxfp4", "scales", [0xFF]),
    ],
)
def test_a_scale_that_the_format_does_not_allow_is_refused(scheme, name, values):
    entries = LAYERS[scheme]()
    for value in values:
        with pytest.raises(gr.InvalidRequest, match=f"{name} holds|is zero, and its codes are not"):
            read(with_first(entries, name, value), scheme)


def test_integers_may_have_negative_scales_and_a_block_of_zeros_a_zero_scale():
    entries, values = gptq(torch.arange(64) // 32)
    assert torch.equal(read(entries | {"scales": -entries["scales"]}, "gptq").dequantize(), -values)

    codes = torch.ones(130, 256)
    codes[:128, :128] = 0
    blocks = {"weight": codes.to(E4M3), "weight_scale": torch.tensor([[0.0, 1], [1, 1]])}
    assert torch.equal(read(blocks, "fp8").dequantize(), codes)

    entries, values = modelopt_nvfp4()
    values[0, :16] = 0
    q = read(with_first(entries, "weight_scale", 0), "modelopt")
    torch.testing.assert_close(q.dequantize(), values)
    blank = entries | {"weight": entries["weight"] * 0, "weight_scale_2": torch.zeros(())}
    assert not read(blank, "modelopt").dequantize().any()


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: read(LAYERS["gptq"](), "gptq", group_size=0), "group_size=0 is not"),
        (lambda: read(LAYERS["fp8"](), "fp8", group_size=8), "for integer codes"),
        (
            lambda: read(LAYERS["compressed-tensors"](), "compressed-tensors", group_size=64),
            "makes 6 groups of 384 columns, and the scales are for 3",
        ),
        (lambda: read({}, "gguf"), "'gguf'; known: gptq"),
        (lambda: read(LAYERS["gptq"]() | {"g_idx": torch.arange(64)}, "gptq"), "g_idx spans"),
        (
            lambda: read(LAYERS["modelopt"]() | {"pre_quant_scale": torch.ones(64)}, "modelopt"),
            "multiply x by it",
        ),
        (lambda: read(compressed("W3A16")[0], "compressed-tensors"), "neither 4 bits nor 8"),
        (
            lambda: read(
                compressed("NVFP4A16")[0] | {"weight_global_scale": torch.zeros(1)},
                "compressed-tensors",
            ),
            "cannot scale",
        ),
    ],
)
def test_what_cannot_be_held_is_refused(call, text):
    with pytest.raises(gr.InvalidRequest, match=re.escape(text)):
        call()
