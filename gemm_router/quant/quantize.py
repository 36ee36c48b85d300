"""Quantizes weights, once, and activations, on every call that has `act_quant`."""

import itertools
from collections.abc import Iterator

import torch

from gemm_router.errors import InvalidRequest
from gemm_router.quant.layouts import swizzle
from gemm_router.quant.parts import describe_parts, find_format
from gemm_router.quant.qtensor import CHUNK_VALUES, QTensor, wrap_parts
from gemm_router.spec.epilogue import row_groups
from gemm_router.spec.formats import DENSE_NAMES, FORMATS, WHOLE, Parts, codecs, count_blocks
from gemm_router.spec.formats.record import Format, Target
from gemm_router.spec.problem import Problem

_ACCELERATOR_CHUNK_VALUES = 1 << 21  # more than a CPU's, since each launch costs more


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


def _whole_parts(form: Format, target: Target, t: torch.Tensor) -> Parts:
    """The parts that depend on a whole matrix."""
    if not form.global_range and target.block[0] != WHOLE:
        return {}
    extremes = torch.zeros((*t.shape[:-2], 1, 1), dtype=torch.float32, device=t.device)
    if t.numel():
        most, least = t.amax((-2, -1), keepdim=True), t.amin((-2, -1), keepdim=True)
        extremes = torch.maximum(most, -least).float()
    if form.global_range:
        return {"global_scale": codecs.global_scale(extremes, (WHOLE, WHOLE), form.global_range)}
    return {"scales": form.encode(extremes, target)["scales"]}


def _chunks(t: torch.Tensor, height: int) -> Iterator[tuple[tuple[slice, ...], slice]]:
    """Some of the matrices, and some of their rows: a multiple of `height`, but for the last."""
    *stack, n, k = t.shape
    values = CHUNK_VALUES if t.is_cpu else _ACCELERATOR_CHUNK_VALUES
    steps = [*[1] * len(stack), height * max(1, values // (height * k))]
    if stack:
        steps[-2] = max(1, values // (n * k))
    runs = (
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip(t.shape, steps, strict=False)
    )
    return ((run[:-1], run[-1]) for run in itertools.product(*runs))


def _require_finite(t: torch.Tensor) -> None:
    for matrices, rows in _chunks(t, 1):
        chunk = t[*matrices, rows]
        for found in chunk.isfinite().logical_not_().nonzero()[:1].tolist():
            starts = [run.start for run in (*matrices, rows)]
            where = [a + b for a, b in zip([*starts, 0], found, strict=True)]
            raise InvalidRequest(f"cannot quantize {t[*where].item()} at index {where}")


def _encode_in_chunks(form: Format, target: Target, t: torch.Tensor) -> Parts:
    """Each chunk goes straight to its place, so that no temporary grows with the tensor."""
    whole, height = _whole_parts(form, target, t), max(1, target.block[0])
    parts, total = dict(whole), torch.zeros((), dtype=torch.float32, device=t.device)
    for matrices, rows in _chunks(t, height):
        chunk = t[*matrices, rows].contiguous().float()
        total += chunk.sum()  # the cheapest pass that cannot miss a NaN or an infinity
        given = {name: part[matrices] for name, part in whole.items()}
        for name, piece in form.encode(chunk, target._replace(given=given)).items():
            if name not in whole:
                each = 1 if form.parts[name].span else height
                if name not in parts:
                    shape = (*t.shape[:-2], count_blocks(t.shape[-2], each), piece.shape[-1])
                    parts[name] = piece.new_empty(shape)
                parts[name][*matrices, rows.start // each : rows.stop // each] = piece
    if not total.isfinite():  # or else the sum has overflowed
        _require_finite(t)
    return parts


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

    A scale is the group's largest magnitude divided by the largest code, and the MX formats round
    it up to a power of two. NVFP4's global scale is the matrix's largest magnitude divided by 2688.
    Asymmetric INT4 spreads 15 steps over a range that includes zero. Codes round to nearest even,
    and saturate. INT4's scales have `t`'s dtype, and those of `int8` and the FP8 formats float32.
    """
    form, target = find_format(format), _read_options(format, options)
    if not isinstance(t, torch.Tensor) or t.dtype not in DENSE_NAMES:
        got = t.dtype if isinstance(t, torch.Tensor) else type(t).__name__
        raise InvalidRequest(f"quantize takes a float32, float16 or bfloat16 tensor, got {got}")
    if t.dim() < 2:
        raise InvalidRequest(f"quantize takes [..., N, K], got shape {list(t.shape)}")
    t = t.dequantize(t.dtype) if isinstance(t, QTensor) else t.detach()  # a layer's weight is both
    target = target._replace(scale_dtype=t.dtype) if form.narrow_scales else target
    if torch.compiler.is_compiling() or t.is_meta or not t.numel():
        whole = _whole_parts(form, target, t)
        encoded = form.encode(t.float(), target._replace(given=whole))
        parts = {name: part.contiguous() for name, part in (encoded | whole).items()}
    else:
        parts = _encode_in_chunks(form, target, t)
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
