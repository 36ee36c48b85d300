"""Builds the `Problem` from the key, and from nothing else."""

import itertools
import math
from typing import Literal

from gemm_router.device import Device, probe, runtime
from gemm_router.errors import InvalidRequest
from gemm_router.routing.call.overlap import overlaps_itself
from gemm_router.routing.call.validate import validate
from gemm_router.routing.key import Call, QTensorInfo, TensorInfo
from gemm_router.spec.formats import DENSE, DENSE_NAMES, FORMATS, PLAIN, Operand
from gemm_router.spec.problem import MAX_ALIGNMENT, Problem, dense_strides

# An accelerator's best kernels want this alignment, which a slice such as `starts[1:]` lacks. The
# plan copies these operands then, since they are small.
_VECTOR, _SMALL = 16, ("bias", "alpha", "offsets", "row_scale")
_PRECISIONS: dict[str | None, Literal["ieee", "tf32", "bf16"]] = {"tf32": "tf32", "bf16": "bf16"}


def matrix_strides(info: TensorInfo, dimensions: int) -> tuple[int, ...] | None:
    """A tensor's strides as `[rows, K]` or `[B, rows, K]`, or None if it has to be copied.

    A dimension of one element gets the stride that a contiguous tensor would have.
    """
    if info.negated:
        return None
    shape, strides = info.shape, info.strides
    if dimensions == 2:
        leading = [
            (size, step) for size, step in zip(shape[:-1], strides, strict=False) if size != 1
        ]
        pairs = itertools.pairwise(leading)
        if any(outer != size * inner for (_, outer), (size, inner) in pairs):
            return None
        shape = (math.prod(shape[:-1]), shape[-1])
        strides = (leading[-1][1] if leading else 0, strides[-1])
    every = zip(shape, strides, dense_strides(shape), strict=True)
    return tuple(step if size > 1 else dense for size, step, dense in every)


def is_contiguous(info: TensorInfo) -> bool:
    """Whether a raw pointer to it reads its values in order."""
    every = zip(info.shape, info.strides, dense_strides(info.shape), strict=True)
    return not info.negated and all(size <= 1 or step == dense for size, step, dense in every)


def as_tensor(info: TensorInfo | QTensorInfo) -> TensorInfo | QTensorInfo:
    """Kernels get a dense `QTensor` in the plain layout as the tensor that it wraps."""
    if (
        isinstance(info, QTensorInfo)
        and not info.operand.quantized
        and info.operand.layout == PLAIN
    ):
        return info.parts[0]
    return info


def _operand(info: TensorInfo | QTensorInfo, dimensions: int) -> tuple[Operand, list[int]]:
    """The operand, and the row pitches in bytes that a kernel may meet."""
    info = as_tensor(info)
    if isinstance(info, QTensorInfo):
        of, k = info.operand, info.operand.shape[-1]
        if of.quantized:
            return of, [FORMATS[of.format].codes.width(k)]
        return of, [k * DENSE[of.format].itemsize]
    shape = info.shape if dimensions == 3 else (math.prod(info.shape[:-1]), info.shape[-1])
    strides = matrix_strides(info, dimensions) or dense_strides(shape)
    pitches = [
        step * info.dtype.itemsize for step in (*strides, shape[-1]) if step != 1 or shape[-1] == 1
    ]
    return Operand(DENSE_NAMES[info.dtype], info.shape, strides=strides), pitches


def _as_copied(info: TensorInfo | QTensorInfo) -> TensorInfo | QTensorInfo:
    """Batch invariance must hold wherever rows lie, so the plan copies all that lie unusually."""
    info = as_tensor(info)
    if isinstance(info, QTensorInfo):
        return info
    return info._replace(strides=dense_strides(info.shape), negated=False)


def derive(call: Call, device: Device | None = None) -> Problem:
    """The problem that a call poses. `device` stands in for the tensors' own."""
    form, dtype, out_dtype, out_shape = validate(call)
    if call.out and overlaps_itself(call.out):
        raise InvalidRequest(f"out has strides {list(call.out.strides)}, so its elements overlap")
    steady = call.settings.batch_invariant
    x, x_pitches = _operand(_as_copied(call.x) if steady else call.x, 3 if form == "batched" else 2)
    weight, weight_pitches = _operand(call.weight, 2 if form == "plain" else 3)
    bits = MAX_ALIGNMENT | out_shape[-1] * out_dtype.itemsize
    for value in (*x_pitches, *weight_pitches):
        bits |= value
    realigns = not runtime(call.device.type).on_host
    for name, info in call.tensors():
        small = realigns and name in _SMALL and info.alignment < _VECTOR
        if not (small or (steady and name != "weight")):
            bits |= info.alignment

    alpha: Literal["one", "float", "tensor", "per_group"] = "float" if call.alpha else "one"
    if isinstance(call.alpha, TensorInfo):
        alpha = "per_group" if math.prod(call.alpha.shape) > 1 else "tensor"
    return Problem(
        x,
        weight,
        dtype,
        out_dtype,
        device or probe(call.device),
        form,
        call.options.activation,
        act_quant=None if x.quantized else call.options.act_quant,
        alpha=alpha,
        bias_dtype=call.bias.dtype if call.bias else None,
        bias_per_group=call.bias is not None and len(call.bias.shape) == 2,
        row_scale=call.row_scale is not None,
        residual_dtype=call.residual.dtype if call.residual else None,
        saved_dtype=call.saved.dtype if call.saved else None,
        alignment=bits & -bits,
        precision=_PRECISIONS.get(call.precision, "ieee"),
    )
