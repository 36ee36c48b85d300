"""Lets CPU tensors run the code that `torch` has for a GPU.

Where torch has a CPU kernel for an op, that runs. The others get a few lines of arithmetic here,
which read their operands as torch's sources say that the real ones do. None of this is hardware.
"""

import contextlib
import functools
import itertools

import torch
import torch.nn.functional as F
from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, unpack_uint4
from torchao.prototype.mx_formats.utils import from_blocked

import gemm_router as gr
from gemm_router.device import runtime
from gemm_router_torch import devices

Scaling, Swizzle = F.ScalingType, F.SwizzleType


@functools.cache
def lane_places(rocm, n, k, tiles):
    """For each nibble of CUDA's or ROCm's packed weight, in order: its row and its column."""
    height, lanes = (16, 64) if rocm else (8, 32)
    sizes = (n // height, k // (16 * tiles), lanes, tiles // 2, 8)
    tile, load, lane, word, nibble = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    odd, i = nibble // 4, nibble % 4
    if rocm:
        row, byte = lane % 16, lane // 16 * 2 + i % 2 + i // 2 * 8
    else:
        row, byte = lane // 4, lane % 4 + 4 * i
    return (tile * height + row).flatten(), (
        (load * tiles + 2 * word) * 16 + 2 * byte + odd
    ).flatten()


def nibbles(packed):
    data = packed.view(torch.uint8)
    return torch.stack([data & 15, data >> 4], -1).flatten()


def int4_doubles(family):
    rocm = family == "rocm"

    def convert(high_first, tiles):
        n, k = len(high_first), 2 * high_first.shape[1]
        assert high_first.is_contiguous() and tiles in (2, 4, 8) and k % (16 * tiles) == 0
        codes = torch.stack([high_first >> 4, high_first & 15], -1).view(n, k)
        low, high = codes[lane_places(rocm, n, k, tiles)].view(-1, 2).unbind(1)
        return (low | high << 4).view(torch.int32).view(n // 8, -1, 32, tiles // 2)

    def grouped(x, codes, group, scales, zeros, shifts):
        assert x.is_contiguous() and scales.dtype == x.dtype and group in (32, 64, 128, 256)
        units = codes.view(len(codes), -1, group).float() - zeros
        values = units * scales.T[..., None].float() + shifts
        return (x.float() @ values.flatten(1).T).to(x.dtype)

    def multiply(x, packed, group, table):
        assert table.is_contiguous() and (family == "mps" or x.dtype == torch.bfloat16)
        n, k = 8 * len(packed), x.shape[1]
        codes = nibbles(packed).view(n, k)
        if family != "mps":
            places = lane_places(rocm, n, k, 2 * packed.shape[3])
            codes = torch.empty_like(codes).index_put_(places, codes.flatten())
        return grouped(x, codes, group, table[..., 0], 8, table[..., 1].T[..., None])

    def with_zero_points(x, packed, group, scales, zeros):
        assert zeros.dtype == torch.int8 and scales.is_contiguous() and zeros.is_contiguous()
        codes = nibbles(packed).view(len(packed), -1)
        return grouped(x, codes, group, scales, zeros.T[..., None], 0)

    return {
        "_convert_weight_to_int4pack": convert,
        "_weight_int4pack_mm": multiply,
        "_weight_int4pack_mm_with_scales_and_zeros": with_zero_points,
    }


def scaled_values(codes, scales, recipes, swizzles):
    """`codes` is `[rows, K]`."""
    scales, recipes = ([v] if not isinstance(v, list) else v for v in (scales, recipes))
    if codes.dtype == torch.float4_e2m1fn_x2:
        values = f4_unpacked_to_f32(unpack_uint4(codes.view(torch.uint8)))
    else:
        values = codes.float()
    (rows, k), blocks = values.shape, scales[0]
    width = {Scaling.BlockWise1x16: 16, Scaling.BlockWise1x32: 32}.get(recipes[0], 128)
    if recipes[0] == Scaling.BlockWise128x128:
        blocks = blocks[: k // 128].T.repeat_interleave(128, 0)
    elif Swizzle.SWIZZLE_32_4_4 in (swizzles if isinstance(swizzles, list) else [swizzles]):
        blocks = from_blocked(blocks.view(torch.uint8), rows, k // width).view(blocks.dtype)
    values = values * blocks.float().repeat_interleave(width, 1)
    return values.double() * (scales[1] if len(scales) > 1 else 1)


def scaled_mm(a, b, scale_a, recipe_a, scale_b, recipe_b, *rest, output_dtype=None):
    swizzle_a, swizzle_b, bias, dtype = rest or (None, None, None, output_dtype)
    y = scaled_values(a, scale_a, recipe_a, swizzle_a)
    y = y @ scaled_values(b.T, scale_b, recipe_b, swizzle_b).T
    return (y if bias is None else y + bias).to(dtype)


def scaled_grouped_mm(a, b, scale_a, scale_b, offs, bias=None, result=None, out_dtype=None):
    y = torch.full((len(a), b.shape[2]), torch.nan, dtype=out_dtype)  # as if never written
    for group, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        rows = a[start:end].float() * scale_a[start:end, None]
        y[start:end] = rows @ (b[group].float() * scale_b[group])
    return y


def widening(a, b, dtype, out=None):
    y = a.to(dtype) @ b.to(dtype)
    return y if out is None else out.copy_(y)


def tanh_gelu(bias, a, b, use_gelu, out):
    """The CPU's kernel has the exact GELU."""
    y = F.gelu(torch.addmm(bias.float(), a.float(), b.float()), approximate="tanh").to(a.dtype)
    return y if out is None else out.copy_(y)


@contextlib.contextmanager
def playing(name, monkeypatch):
    """The CPU gets the kernels of that device, and the router treats it as an accelerator."""
    kernels = devices.kernels_of(gr.probe(name))
    monkeypatch.setattr(devices, "kernels_of", lambda device: kernels)
    monkeypatch.setattr(runtime("cpu"), "on_host", False)
    monkeypatch.setattr(F, "scaled_mm", scaled_mm)
    monkeypatch.setattr(torch, "_addmm_activation", tanh_gelu)
    ops = int4_doubles(kernels.int4) | {"_scaled_grouped_mm": scaled_grouped_mm}
    ops |= {f"{op}.dtype{out}": widening for op in ("mm", "bmm") for out in ("", "_out")}
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op, double in ops.items():
            library.impl(op, double, "CPU")
        yield kernels
