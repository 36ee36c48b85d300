"""A double of vLLM's Marlin and Machete ops, on the CPU.

Its schemas and its list of kernels are read out of the wheel's own extensions. It finds Marlin's
values by inverting the wheel's Python packers, and decodes their bits and rounds where the kernels
do. Machete has no such packer, so its order is that of the CuTe layouts in `MACHETE_BLOCK`.
"""

import functools
import re
from dataclasses import replace
from pathlib import Path

import torch
import vllm
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_test
from vllm.model_executor.layers.quantization.utils.marlin_utils_fp8 import (
    mxfp8_marlin_process_scales,
)
from vllm.scalar_type import ScalarType, scalar_types

import gemm_router as gr
from gemm_router_marlin.rules import MarlinBackend

UNITS = 4
TYPES = {
    torch.float16: scalar_types.float16,
    torch.bfloat16: scalar_types.bfloat16,
    torch.float8_e4m3fn: scalar_types.float8_e4m3fn,
    torch.float8_e8m0fnu: scalar_types.float8_e8m0fnu,
}
# By the codes' bits, the shapes and strides that take a row and a column of a 128 by 64 block to an
# offset. CuTe printed them for the tiled MMA that Machete declares.
MACHETE_BLOCK = {
    4: (((8, 2, 8), (128, 1, 1024)), ((2, 4, 2, 4), (4, 32, 2, 8))),
    8: (((8, 2, 8), (128, 2, 1024)), ((2, 4, 8), (1, 32, 4))),
}


def extension(namespace):
    return Path(vllm.__file__).with_name(f"{namespace}_stable_libtorch.abi3.so")


@functools.cache
def contents(namespace):
    """The extension's schemas by name, and the types of x, codes and scales, and groups, built."""
    data = extension(namespace).read_bytes()
    starts = {name: data.find(f"\0{name}(Tensor".encode()) for name in OPS[namespace]}
    starts |= {name: data.find(b"\0machete_mm(   Tensor") for name in starts if "machete" in name}
    schemas = {name: data[at + 1 : data.index(0, at + 1)].decode() for name, at in starts.items()}
    pattern = rb"6MarlinILl(\d+)ELl(\d+)ELl\d+ELl(\d+)E(?:L[ib]\d+E){6}Li(n?\d+)E"
    built = {tuple(int(n.replace(b"n", b"-")) for n in one) for one in re.findall(pattern, data)}
    return schemas, built


def fields(words, bits):
    """The low field of each word first."""
    assert words.dtype == torch.int32
    return (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)) & (1 << bits) - 1


def unshuffled(values, places, *shape):
    """`places` is what the shuffle made of a count."""
    plain = values.new_empty(values.numel())
    plain[places.flatten().long()] = values.flatten()
    return plain.view(shape)


def count(*shape):
    return torch.arange(torch.Size(shape).numel()).view(shape)


def floats(bits, dtype):
    return bits.to(torch.int16).view(dtype)


@functools.lru_cache(maxsize=4)
def code_places(n, k, bits):
    order = marlin_utils_test.get_weight_perm(bits)
    return marlin_utils_test.marlin_permute_weights(count(k, n), k, n, order)


def marlin_codes(words, kind, dtype, unbiased, n, k):
    """`[K, N]`. A float's fields are moved as they are, and only under MX scales made right."""
    codes = unshuffled(fields(words, kind.size_bits), code_places(n, k, kind.size_bits), k, n)
    if kind.is_integer():
        return (codes - kind.bias).to(dtype)
    sign, rest, wide = codes >> kind.size_bits - 1, codes % (1 << kind.size_bits - 1), TYPES[dtype]
    values = floats(sign << 15 | rest << wide.mantissa - kind.mantissa, dtype)
    return (
        values * 2.0 ** (2 ** (wide.exponent - 1) - 2 ** (kind.exponent - 1))
        if unbiased
        else values
    )


def marlin_scales(held, dtype, n, k):
    groups = len(held)
    places = marlin_utils.marlin_permute_scales(count(groups, n), k, n, k // groups)
    if held.itemsize == 2:
        return unshuffled(held, places, groups, n)
    # Powers of two pass through the packer of one-byte scales unharmed.
    last = mxfp8_marlin_process_scales(2.0 ** count(1, 4)).float().log2().long()
    raw = unshuffled(held.view(torch.uint8), places.view(-1, 4)[:, last[0]], groups, n).int()
    if held.dtype == torch.float8_e4m3fn and dtype == torch.bfloat16:
        return floats((raw & 0x80) << 7 | (raw & 0x7F) << 4, dtype)
    return floats(raw << 7, dtype)


def marlin_zeros(words, n):
    """The packer takes four bits at a time, so a place in a run of 64 goes through it in two."""
    digits = (count(1, 64) % 8, count(1, 64) // 8)
    low, high = (fields(marlin_utils.marlin_zero_points(d, 1, 64, 4), 4) for d in digits)
    places = 64 * count(len(words) * n // 64, 1) + (low + 8 * high).flatten()
    return unshuffled(fields(words, 4), places, len(words), n)


def is_aligned(*tensors):
    return all(t is None or (t.is_contiguous() and t.data_ptr() % 16 == 0) for t in tensors)


def multiply(namespace, x, words, scales, outer, zeros, type_id, n, k):
    """One matrix's product, before any bias."""
    kind, dtype, groups = ScalarType.from_id(type_id), x.dtype, len(scales)
    tiles = -1 if groups == 1 else k // groups // 16
    assert (TYPES[dtype].id, type_id, TYPES[scales.dtype].id, tiles) in contents(namespace)[1]
    assert k % groups == 0 and (n % 64 == k % 128 == 0 or n % 128 == k % 64 == 0)
    assert words.shape == (k // 16, n * kind.size_bits // 2) and scales.shape[1] == n
    assert is_aligned(words, scales, zeros) and (zeros is None) == (kind != scalar_types.uint4)
    assert (outer is not None) == (scales.dtype == torch.float8_e4m3fn)
    codes = marlin_codes(words, kind, dtype, scales.dtype == torch.float8_e8m0fnu, n, k)
    if zeros is not None:
        assert zeros.shape == (groups, n // 8)
        codes = codes - marlin_zeros(zeros, n).repeat_interleave(k // groups, 0)
    scales = marlin_scales(scales, dtype, n, k)
    if groups > 1:
        codes = codes * scales.repeat_interleave(k // groups, 0)
    sums = x.double() @ codes.double()  # not float32, whose subnormals a CPU is slow at
    if outer is not None:
        assert outer.dtype == torch.float32 and outer.numel() == 1
        sums = sums * outer.reshape(())
    if groups == 1:
        sums = (sums.to(dtype) if kind.size_bits == 4 else sums) * scales
    return sums.to(dtype)


def output(c, a, locks, m, n, k, *modes):
    assert a.shape == (m, k) and a.stride(0) % 8 == 0 and is_aligned(a, c)
    assert modes == (False, True, False), "atomic or 16-bit reduction, or float zero points"
    assert locks.dtype == torch.int32 and len(locks) >= 4 * UNITS and not locks.any()
    assert c is None or (c.shape, c.dtype) == ((m, n), a.dtype)
    return a.new_empty(m, n) if c is None else c


def marlin_gemm(a, c, words, bias, scales, outer, zeros, locks, type_id, m, n, k, *modes):
    c = output(c, a, locks, m, n, k, *modes)
    c.copy_(multiply("_C", a, words, scales, outer, zeros, type_id, n, k))
    if bias is not None:
        assert (bias.shape, bias.dtype) == ((n,), a.dtype) and is_aligned(bias)
        c += unshuffled(bias, marlin_utils.marlin_permute_bias(count(n)), n)
    return c


def gptq_marlin_repack(words, k, n, bits):
    codes = fields(words.T, bits).flatten(1).T
    return marlin_utils_test.marlin_weights(
        codes, k, n, bits, marlin_utils_test.get_weight_perm(bits)
    )


def machete_codes(words, bits, n, k):
    """`[N, K]`. The blocks go along N first."""

    def offsets(size, shape, strides, step):
        places, total = count(size), 0
        for extent, stride in zip(shape, strides, strict=True):
            places, total = places // extent, total + places % extent * stride
        return total + places * step

    rows, columns = MACHETE_BLOCK[bits]
    places = offsets(n, *rows, 128 * 64)[:, None] + offsets(k, *columns, n * 64)
    return fields(words, bits).flatten()[places]


def machete_mm(a, words, type_id, out_type, scales, zeros, group, *unused):
    kind, n, k = ScalarType.from_id(type_id), words.shape[1], a.shape[1]
    group = k if group == -1 else group
    assert kind in (scalar_types.uint4b8, scalar_types.uint8b128)
    assert all(value is None for value in (out_type, zeros, *unused))
    assert n % 128 == k % 64 == group % 64 == 0 and len(words) == k * kind.size_bits // 32
    assert (scales.shape, scales.dtype) == ((k // group, n), a.dtype) and a.itemsize == 2
    assert is_aligned(a, words, scales) and a.stride(0) % 8 == 0
    codes = (machete_codes(words, kind.size_bits, n, k) - kind.bias).to(a.dtype)
    return (a.double() @ (codes.T * scales.repeat_interleave(group, 0)).double()).to(a.dtype)


def moe_align_block_size(ids, experts, rows, places, owners, total, expert_map, scatter=None):
    assert {t.dtype for t in (ids, places, owners, total)} == {torch.int32} and ids.dim() == 2
    assert -(-experts // 32) * 32 < 1024 and len(owners) * rows >= len(places)
    assert expert_map is scatter is None
    places.fill_(ids.numel())
    owners.fill_(-1)
    used = 0
    for expert in range(experts):
        for tile in (ids.flatten() == expert).nonzero().flatten().split(rows):
            if len(tile):
                places[used : used + len(tile)], owners[used // rows] = tile, expert
                used += rows
    assert used <= len(places)
    total.fill_(used)


def moe_wna16_marlin_gemm(a, c, words, bias, scales, outer, zeros, locks, *rest):
    places, owners, total, factors, rows, top_k, scaled, type_id, m, n, k, *modes = rest
    assert bias is None and top_k == 1 and modes[3:] == [-1, -1, -1]
    assert rows in (8, 16, 32, 48, 64) and is_aligned(places, scales, outer)
    assert len(words) == len(scales) and (outer is None or outer.shape == (len(words),))
    c = output(c, a, locks, m, n, k, *modes[:3])
    owner = owners.repeat_interleave(rows)[: int(total)]
    for expert in owner.unique().tolist():
        mine = places[: int(total)][owner == expert]
        mine = mine[mine < m].long()
        own = [None if part is None else part[expert] for part in (words, scales, outer, zeros)]
        c[mine] = multiply("_moe_C", a[mine], *own, type_id, n, k)
        if scaled:
            assert (factors.shape, factors.dtype) == ((m,), torch.float32) and outer is None
            c[mine] *= factors[mine, None].to(c.dtype)
    return c


OPS = {
    "_C": {op.__name__: op for op in (marlin_gemm, gptq_marlin_repack, machete_mm)},
    "_moe_C": {op.__name__: op for op in (moe_align_block_size, moe_wna16_marlin_gemm)},
}


def define(namespace):
    """Register the double's ops as loading that extension would, while the result lives."""
    library = torch.library.Library(namespace, "FRAGMENT")
    for name, op in OPS[namespace].items():
        library.define(contents(namespace)[0][name])
        library.impl(name, op, "CPU")
    return library


class OnCpu(MarlinBackend):
    """The backend, with the CPU in the part of a GPU. No other process could hold its trials."""

    def __init__(self, arch):
        self.gpu = replace(gr.probe(arch), present=True, units=UNITS)

    def probe(self, device):
        return super().probe(self.gpu)

    def tactics(self, problem):
        offered = super().tactics(replace(problem, device=self.gpu))
        return [replace(tactic, proven=True) for tactic in offered]

    def build(self, problem, tactic):
        return super().build(replace(problem, device=self.gpu), tactic)


def play(arch):
    """For the rest of the test, the router has that backend and `torch`."""
    gr.unregister_backend("marlin")
    gr.register_backend(OnCpu(arch))
    gr.configure(backends=["marlin", "torch"])
