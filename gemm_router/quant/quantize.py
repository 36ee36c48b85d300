"""Quantizes weights, once, and activations, on every call that has `act_quant`."""

import math

import torch

from gemm_router.errors import InvalidRequest
from gemm_router.quant.layouts import swizzle
from gemm_router.quant.parts import describe_parts, find_format
from gemm_router.quant.qtensor import QTensor, row_ranges, wrap_parts
from gemm_router.spec.epilogue import row_groups
from gemm_router.spec.formats import DENSE_NAMES, FORMATS, WHOLE, codecs
from gemm_router.spec.formats.record import Target
from gemm_router.spec.problem import Problem


def _read_options(name: str, options: dict[str, object]) -> Target:
    form = FORMATS[name]
    block, parts = form.blocks[0], []
    for option, value in options.items():
        if option not in form.options:
            takes = ", ".join([*form.options, "input_scale"])
            raise InvalidRequest(f"{name} has no option {option!r}; it takes {takes}")
        values, note = form.options[option]
        if not any(isinstance(value, type(known)) and value == known for known in values):
            *most, last = map(repr, values)
            raise InvalidRequest(f"{option}={value!r} is not {', '.join(most)} or {last}{note}")
        if isinstance(chosen := values[value], str):
            parts.append(chosen)
        else:
            block = chosen or block
    return Target(block, form.scales.dtypes[0], parts, {})


def quantize(
    t: torch.Tensor,
    format: str,
    *,
    input_scale: torch.Tensor | float | None = None,
    **options: object,
) -> QTensor:
    """Quantize `t` along its last dimension, into the plain layout.

    | `format` | Options |
    |---|---|
    | `int4` | `group_size`: 128, 64, 32 or -1 for a whole row. `symmetric`: True or False. |
    | `int8` | `group_size`: -1, 128, 64 or 32. |
    | `fp8` | `per`: `"row"` or `"tensor"`. |
    | `fp8_block` | `per`: `"block"` (128 by 128) or `"row"` (1 by 128). |
    | `nf4`, `fp4` | `group_size`: 64, 128 or 32. |
    | `q4_k` | `group_size`: 32 or 16. |
    | `mxfp8`, `mxfp4`, `nvfp4`, `q5_k`, `q6_k`, `q5_0`, `q5_1` | None. |

    The first value is the default. K need not be a multiple of the group. A scale for a whole
    tensor is taken for each matrix of a stack. `input_scale` is kept for `act_quant` to use.
    """
    form, target = find_format(format), _read_options(format, options)
    if not isinstance(t, torch.Tensor) or t.dtype not in DENSE_NAMES:
        got = t.dtype if isinstance(t, torch.Tensor) else type(t).__name__
        raise InvalidRequest(f"quantize takes a float32, float16 or bfloat16 tensor, got {got}")
    if t.dim() < 2:
        raise InvalidRequest(f"quantize takes [..., N, K], got shape {list(t.shape)}")
    t = t.detach()
    extremes = torch.zeros((*t.shape[:-2], 1, 1), dtype=torch.float32, device=t.device)
    if t.numel():
        extremes = torch.maximum(
            t.amax((-2, -1), keepdim=True), -t.amin((-2, -1), keepdim=True)
        ).float()
    traced = torch.compiler.is_compiling() or t.is_meta
    if not traced and not extremes.isfinite().all():
        where = (~t.isfinite()).nonzero()[0].tolist()
        raise InvalidRequest(f"cannot quantize {t[tuple(where)].item()} at index {where}")

    target = target._replace(scale_dtype=t.dtype) if form.narrow_scales else target
    whole = {}  # the parts that depend on a whole matrix
    if form.global_range:
        whole["global_scale"] = codecs.global_scale(extremes, (WHOLE, WHOLE), form.global_range)
    elif target.block[0] == WHOLE:
        whole["scales"] = form.encode(extremes, target)["scales"]
    target = target._replace(given=whole)
    rows, width = t.shape[-2], math.prod(t.shape[:-2]) * t.shape[-1]
    chunks = [t] if traced or not rows else [t[..., a:b, :] for a, b in row_ranges(rows, width)]
    pieces = [form.encode(chunk.float(), target) for chunk in chunks]
    parts = whole | {
        name: torch.cat([piece[name] for piece in pieces], -2).contiguous()
        for name in pieces[0]
        if name not in whole
    }
    if input_scale is not None:
        parts["input_scale"] = _input_scale(input_scale, t.device)
    spare = form.codes.spare(t.shape[-1])
    return QTensor(*describe_parts(format, parts, spare=spare, block=target.block))


def _input_scale(value: object, device: torch.device) -> torch.Tensor:
    if isinstance(value, torch.Tensor | float | int):
        scale = torch.as_tensor(value, dtype=torch.float32, device=device).detach().clone()
        if scale.is_meta or bool((scale.isfinite() & (scale > 0)).all()):
            return scale
    raise InvalidRequest(f"input_scale={value!r} must be finite and above 0")


def quantize_activations(
    problem: Problem,
    x: torch.Tensor,
    weight: torch.Tensor | QTensor,
    offsets: torch.Tensor | None,
    swizzled: bool = False,
) -> QTensor:
    """`x` as `problem.act_quant` rounds it. This defines the mode for every backend."""
    target = problem.prequantized(swizzled).x
    assert target.block is not None and target.scale_dtype is not None
    form = FORMATS[target.format]

    def per_row(values: torch.Tensor) -> torch.Tensor:
        """A weight's values for each of its matrices, `[groups, any]`, for each row of `x`."""
        if offsets is not None:
            values = values[row_groups(offsets, len(x)).clamp(max=len(values) - 1)]
        elif problem.form == "batched":
            values = values[:, None]
        return values.expand(*x.shape[:-1], -1)

    given = {}
    if problem.static_input_scale:
        assert isinstance(weight, QTensor)
        scale = weight.parts["input_scale"].float()
        given["global_scale" if form.global_range else "scales"] = (
            scale.reshape([1] * x.dim())
            if problem.form == "plain"
            else per_row(scale.reshape(-1, 1)).contiguous()
        )
    elif form.global_range:
        given["global_scale"] = codecs.global_scale(x, (1, WHOLE), form.global_range)
    if "g_idx" in target.parts:
        assert isinstance(weight, QTensor)
        g_idx = weight.parts["g_idx"]
        given["g_idx"] = (
            per_row(g_idx if g_idx.dim() > 1 else g_idx[None])
            if problem.form != "plain"
            else g_idx.expand(x.shape)
        )
    asked = Target(target.block, target.scale_dtype, (), given, target.scale_shape[-1])
    parts = form.encode(x.float(), asked) | given
    if swizzled:
        parts["scales"] = swizzle(parts["scales"])
    return wrap_parts(target, {name: parts[name].contiguous() for name in target.parts})
