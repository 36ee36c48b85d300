"""Translates a problem into the kernels' `Params`, which csrc/common/params.h explains."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

import gemm_router as gr
from gemm_router_cpu.formats import BLOCKWISE, FLOATS, FORMATS, PANEL, Format
from gemm_router_cpu.layout import PANELS

# The activations that the kernels have, by the names of csrc/common/types.h. Each GLU gives the
# function of its gate, and that function's arguments.
POINTWISE = ("relu", "relu2", "gelu", "gelu_tanh", "silu")
GLUS: dict[str, Callable[[Any], tuple[str, float, float, float]]] = {
    "swiglu": lambda glu: ("silu", 0, 0, 0),
    "geglu": lambda glu: ("gelu_tanh" if glu.approximate == "tanh" else "gelu", 0, 0, 0),
    "clamped_swiglu": lambda glu: ("clamped_silu", glu.alpha, glu.limit, glu.offset),
    "situglu": lambda glu: ("situ", glu.beta1, glu.beta2, 0),
}
GLU_LAYOUTS = ("halves", "interleaved", "blocks32")
_OPTIONAL_PARTS = (  # as in `Operands`
    *("scales", "zeros", "global_scale", "input_scale", "g_idx"),
    *("mins", "high", "super_scales", "super_mins"),
)
_ANY_TENSOR = torch.empty(0, device="cpu")


class Config(NamedTuple):
    """A tactic. `splits` cuts K into that many slices, or is 0 to leave that to the schedule."""

    isa: str
    invariant: bool = False
    splits: int = 0


def _activation(activation: Any) -> tuple[str, str, float, float, float]:
    """Where the gates are, the function, and its three arguments."""
    if activation is None or isinstance(activation, str):
        return "none", activation or "none", 0, 0, 0
    return activation.layout, *GLUS[activation.name](activation)


def _byte_strides(
    form: Format, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int, ...]:
    """Batch, row and element strides. With no `strides`, those of contiguous rows."""
    size = max(1, form.bits // 8)
    if strides:
        return tuple(size * step for step in (0, *strides)[-3:])
    pitch = -(-shape[-1] * form.bits // 8)
    return (shape[1] * pitch if len(shape) == 3 else 0), pitch, size


def _per_matrix(shape: tuple[int, ...]) -> int:
    """The elements from one matrix's values to the next, or 0 if they share them."""
    return math.prod(shape[1:]) if len(shape) == 3 and shape[0] > 1 else 0


def _scale_stride(weight: gr.Operand) -> int:
    # Packing gives each matrix its own copy of scales that the plain layout shares.
    if len(weight.scale_shape) < 3 or (weight.layout == "plain" and weight.scale_shape[0] == 1):
        return 0
    _, rows, groups = weight.scale_shape
    if weight.layout == "swizzled":
        return (rows + -rows % 128) * (groups + -groups % 4)
    in_panels = weight.layout == PANELS.name and weight.block is not None and weight.block[0] == 1
    return (rows + (-rows % PANEL if in_panels else 0)) * groups


def _act_quant(problem: gr.Problem) -> tuple[str, str, int]:
    """The type of x's codes, the type of its scales, and the values that share a scale."""
    if problem.act_quant is None:
        return "none", "f32", 0
    block = problem.prequantized().x.block
    assert block is not None
    form = FORMATS[problem.act_quant]
    return form.code, form.scale or "f32", max(0, block[1])


def is_dynamic(problem: gr.Problem) -> bool:
    """Whether the kernel takes N, K and the strides from each call's operands."""
    dense = problem.x.strides[-1:] == (1,) and bool(problem.weight.strides)
    return problem.form == "batched" and dense and not problem.act_quant


def make_plan(native: ModuleType, problem: gr.Problem, config: Config) -> bytes:
    """The record of everything that is the same in each call."""
    x, weight, form = problem.x, problem.weight, FORMATS[problem.weight.format]
    x_form = FORMATS["f32" if x.quantized else x.format]
    x_shape = x.shape if problem.form == "batched" else (problem.m, problem.k)
    x_strides = _byte_strides(x_form, x_shape, x.strides if x.strides[-1:] == (1,) else ())
    w_strides = _byte_strides(form, weight.shape, weight.strides)
    height, width = weight.block or (1, 0)
    bias_size = problem.bias_dtype.itemsize if problem.bias_dtype and problem.bias_per_group else 0
    act_quant_code, act_quant_scale, act_quant_block = _act_quant(problem)
    gating, activation, arg0, arg1, arg2 = _activation(problem.activation)
    plan: bytes = native.plan(
        isa=config.isa,
        batch=problem.groups,
        m=problem.m,
        n=problem.n,
        k=problem.k,
        x_batch_stride=x_strides[0],
        x_row_stride=x_strides[1],
        w_batch_stride=w_strides[0],
        w_row_stride=w_strides[1],
        w_k_stride=w_strides[2],
        bias_batch_stride=problem.n * bias_size,
        group_size=max(0, width),
        groups=(1, *weight.scale_shape)[-1],
        scale_rows=height if height > 0 else problem.n + 1,
        scale_batch_stride=_scale_stride(weight),
        global_batch_stride=_per_matrix(weight.global_shape),
        global_row_stride=math.prod(weight.global_shape[-2:]) > 1,
        alpha_stride=problem.alpha == "per_group",
        input_scale_stride="input_scale" in weight.per_matrix,
        g_idx_stride=problem.k * ("g_idx" in weight.per_matrix),
        splits=config.splits,
        x=x_form.code,
        bias=FLOATS[problem.bias_dtype],
        residual=FLOATS[problem.residual_dtype],
        out=FLOATS[problem.out_dtype],
        weight=form.code,
        blockwise=weight.format if weight.format in BLOCKWISE else "none",
        scale=form.scale or FLOATS[weight.scale_dtype],
        layout=weight.layout,
        act_quant_code=act_quant_code,
        act_quant_scale=act_quant_scale,
        act_quant_block=act_quant_block,
        activation=activation,
        gating=gating,
        activation_arg0=arg0,
        activation_arg1=arg1,
        activation_arg2=arg2,
        grouped=problem.form == "grouped",
        act_order="g_idx" in weight.parts,
        dynamic=is_dynamic(problem),
        invariant=config.invariant,
    )
    return plan


def _allocate(size: int) -> tuple[int, object]:
    scratch = torch.empty(size, dtype=torch.uint8, device="cpu")
    return scratch.data_ptr(), scratch


def part_names(problem: gr.Problem) -> tuple[str | None, ...]:
    """The weight's parts in the order of `Operands`, with None for each that is not read."""
    of = problem.weight
    used = set(of.parts) - (set() if problem.static_input_scale else {"input_scale"})
    if of.format in BLOCKWISE and of.layout == PANELS.name:
        used &= {"codes", "input_scale"}  # the records hold the rest
    optional = (name if name in used else None for name in _OPTIONAL_PARTS)
    return "codes" if of.quantized else "data", *optional


def bind(native: ModuleType, problem: gr.Problem, config: Config) -> gr.Kernel:
    """The kernel for a problem."""
    x, names = problem.x, () if problem.weight.strides else part_names(problem)
    helpers = (torch.Tensor.data_ptr, _ANY_TENSOR.data_ptr, torch.get_num_threads, _allocate)
    kernel: gr.Kernel = native.bind(make_plan(native, problem, config), names, *helpers)
    if x.strides[-1:] == (1,):
        return kernel

    def on_rows(out: torch.Tensor, given: Any, weight: Any, extras: gr.Extras) -> None:
        kernel(out, (given.dequantize() if x.quantized else given).contiguous(), weight, extras)

    return on_rows
