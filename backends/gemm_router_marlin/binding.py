"""Calls vLLM's ops. They launch on the current stream, and take their scratch from torch."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F

import gemm_router as gr
from gemm_router import kit
from gemm_router_marlin import library
from gemm_router_marlin.layouts import BY_COLUMN, MACHETE, MARLIN, SHARED_ROWS, block

Parts = Mapping[str, torch.Tensor]

_VECTOR = 16  # bytes, to which the kernels need every address aligned
_BLOCKS_PER_UNIT = 4  # at most, and each has a lock
_EXPERT_ROWS = (8, 16, 32, 48, 64)  # that a tile of the expert kernel may have
_EXPONENT_BIAS = {torch.float16: 15, torch.bfloat16: 127}


def _type_id(weight: gr.Operand) -> int:
    """vLLM's number for the type of the codes."""
    bits = kit.FORMATS[weight.format].codes.bits
    if weight.format.startswith("int"):
        offset, ieee_nans = 0 if "zeros" in weight.parts else 1 << bits - 1, 1
        return bits << 8 | offset << 17 | ieee_nans << 50
    exponent, mantissa, nans = (2, 1, 0) if bits == 4 else (4, 3, 2)
    signed_and_finite = 1 << 16 | 1 << 49
    return exponent | mantissa << 8 | signed_and_finite | nans << 50


def _scales(problem: gr.Problem) -> Callable[[torch.Tensor], torch.Tensor]:
    """Makes the layout's scales into the kernel's, which takes a launch unless they are so already.

    Marlin moves an FP8 code's bits into a 16-bit float, and the scale must mend the exponent.
    """
    weight, dtype = problem.weight, problem.dtype
    if kind := kit.FORMATS[weight.format].scales.alias:
        return lambda held: held.view(kind)
    factor = 1.0 if weight.format.startswith("int") else 2.0 ** (_EXPONENT_BIAS[dtype] - 7)
    repeats = 1 if block(weight)[0] == 1 else SHARED_ROWS
    if factor == repeats == 1:
        return lambda held: held.to(dtype)

    def convert(held: torch.Tensor) -> torch.Tensor:
        if held.dtype == torch.float16:  # which has no room for bfloat16's factor
            held = held.to(dtype)
        scales = held.new_empty((*held.shape, repeats), dtype=dtype)
        return torch.mul(held[..., None].expand_as(scales), factor, out=scales).flatten(-2)

    return convert


def _global_scale(problem: gr.Problem) -> Callable[[Parts], torch.Tensor | None]:
    """NVFP4's, one for each matrix. It makes up for E2M1's exponent bias and the scales' 2^7."""
    factor, count = 2.0 ** (_EXPONENT_BIAS[problem.dtype] - 1 - 7), problem.groups
    if problem.weight.format != "nvfp4":
        return lambda _: None
    if "global_scale" not in problem.weight.parts:
        return lambda parts: parts["codes"].new_full((count,), factor, dtype=torch.float32)
    return lambda parts: parts["global_scale"].view(-1).expand(count) * factor


def _aligned(t: torch.Tensor) -> torch.Tensor:
    return t.clone() if t.data_ptr() % _VECTOR else t


def _inputs(problem: gr.Problem, k: int) -> Callable[..., tuple[torch.Tensor, Parts]]:
    """Gives `x` as `[M, k]`, and the weight's parts, all aligned."""
    m, padding = problem.m, k - problem.k
    if not padding and problem.alignment >= _VECTOR:
        return lambda x, weight: (x.view(m, k), weight.parts)

    def fit(x: torch.Tensor, weight: gr.QTensor) -> tuple[torch.Tensor, Parts]:
        rows = F.pad(x.view(m, -1), (0, padding)) if padding else _aligned(x.view(m, k))
        return rows, {name: _aligned(part) for name, part in weight.parts.items()}

    return fit


def _writes_in_place(out: torch.Tensor, n: int) -> bool:
    return out.shape[-1] == n and not out.data_ptr() % _VECTOR


def marlin(problem: gr.Problem) -> gr.Kernel:
    """A plain product, with any bias."""
    gemm, type_id = library.op("_C", "marlin_gemm"), _type_id(problem.weight)
    m, (n, k), units = problem.m, MARLIN.sizes(problem.weight), problem.device.units
    inputs, scales, global_scale = _inputs(problem, k), _scales(problem), _global_scale(problem)
    x_scales = library.no_x_scales()

    def kernel(out: torch.Tensor, x: torch.Tensor, weight: gr.QTensor, extras: gr.Extras) -> None:
        (x, parts), bias, in_place = inputs(x, weight), extras.bias, _writes_in_place(out, n)
        if bias is not None:
            bias = F.pad(bias, (0, n - problem.n)) if n > problem.n else bias
            bias = BY_COLUMN.apply(bias).reshape(n)
        product = gemm(
            x,
            out.view(m, n) if in_place else None,
            parts["codes"],
            bias,
            scales(parts["scales"]),
            *x_scales,
            global_scale(parts),
            parts.get("zeros"),
            x.new_zeros(units * _BLOCKS_PER_UNIT, dtype=torch.int32),
            type_id,
            m,
            n,
            k,
            use_atomic_add=False,
            use_fp32_reduce=True,
            is_zp_float=False,
        )
        if not in_place:
            out.view(m, -1).copy_(product[:, : problem.n])

    return kernel


def machete(problem: gr.Problem) -> gr.Kernel:
    """A plain product, with any bias. The op allocates its result, so `out` costs a copy."""
    gemm, type_id = library.op("_C", "machete_mm"), _type_id(problem.weight)
    (n, k), span, shape = MACHETE.sizes(problem.weight), block(problem.weight)[1], problem.out_shape
    inputs, scales = _inputs(problem, k), _scales(problem)

    def kernel(
        out: torch.Tensor | None, x: torch.Tensor, weight: gr.QTensor, extras: gr.Extras
    ) -> torch.Tensor:
        x, parts = inputs(x, weight)
        codes, by_group = parts["codes"].view(-1, n), scales(parts["scales"])
        product = gemm(x, codes, type_id, None, by_group, None, span, None, None, None).view(shape)
        if extras.bias is not None:
            return torch.add(product, extras.bias, out=product if out is None else out)
        return product if out is None else out.copy_(product)

    return kernel


def _tiler(problem: gr.Problem, rows: int) -> Callable[[torch.Tensor], tuple[torch.Tensor, ...]]:
    """From offsets to each tile's rows, each tile's expert, and how many rows those tiles hold."""
    align, m, experts = library.op("_moe_C", "moe_align_block_size"), problem.m, problem.groups
    most = (m + min(m, experts) * (rows - 1)) // rows

    def tile(offsets: torch.Tensor) -> tuple[torch.Tensor, ...]:
        places = torch.arange(m, dtype=torch.int32, device=offsets.device)
        # Spare rows get the id E, which the op skips.
        ids = torch.searchsorted(offsets, places, right=True, out_int32=True)
        tables = tuple(offsets.new_empty(size) for size in (most * rows, most, 1))
        align(ids.view(m, 1), experts, rows, *tables, None)
        return tables

    return tile


def moe(problem: gr.Problem) -> gr.Kernel:
    """A grouped product, with any `row_scale`. Each row is a token that has one expert."""
    gemm, type_id = library.op("_moe_C", "moe_wna16_marlin_gemm"), _type_id(problem.weight)
    m, (n, k), units = problem.m, MARLIN.sizes(problem.weight), problem.device.units
    inputs, scales, global_scale = _inputs(problem, k), _scales(problem), _global_scale(problem)
    x_scales = library.no_x_scales()
    # As in vLLM, the smallest tile that an average expert fills to under nine tenths.
    rows = next((r for r in _EXPERT_ROWS if m < 0.9 * r * problem.groups), _EXPERT_ROWS[-1])
    tile = _tiler(problem, rows)

    def kernel(out: torch.Tensor, x: torch.Tensor, weight: gr.QTensor, extras: gr.Extras) -> None:
        assert extras.offsets is not None
        (x, parts), in_place = inputs(x, weight), _writes_in_place(out, n)
        product = out.zero_() if in_place else x.new_zeros(m, n)  # it writes no spare row
        gemm(
            x,
            product,
            parts["codes"],
            None,  # the bias
            scales(parts["scales"]),
            *x_scales,
            global_scale(parts),
            parts.get("zeros"),
            x.new_zeros(units * _BLOCKS_PER_UNIT, dtype=torch.int32),
            *tile(extras.offsets),
            extras.row_scale if problem.row_scale else x.new_empty(0, dtype=torch.float32),
            moe_block_size=rows,
            top_k=1,
            mul_topk_weights=problem.row_scale,
            b_type_id=type_id,
            size_m=m,
            size_n=n,
            size_k=k,
            use_atomic_add=False,
            use_fp32_reduce=True,
            is_zp_float=False,
            thread_k=-1,
            thread_n=-1,
            blocks_per_sm=-1,
        )
        if not in_place:
            out.copy_(product[:, : problem.n])

    return kernel
