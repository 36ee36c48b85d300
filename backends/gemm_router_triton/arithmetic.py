"""Chooses the type that a problem's dot takes, and when each operand's scales multiply."""

import torch

import gemm_router as gr
from gemm_router.kit import FORMATS
from gemm_router_common.names import DENSE
from gemm_router_triton.archs import arch_of
from gemm_router_triton.specs import Coding

FLOATS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
GGML, TABLES = ("q4_k", "q5_k", "q6_k", "q5_0", "q5_1"), ("nf4", "fp4")
_INT32_TERMS = 1 << 17  # a sum of fewer products of bytes cannot overflow


def row_length(of: gr.Operand) -> int:
    """The bytes of codes in a quantized row."""
    return FORMATS[of.format].codes.width(of.shape[-1])


def _can_scale_values(of: gr.Operand, dot: str, problem: gr.Problem) -> bool:
    """Whether code times scale, held as `dot`, is in range and as exact as the result needs."""
    if dot not in FLOATS.values():
        return False
    if dot == "fp32":
        return True
    if (scale := FORMATS[of.format].scales.type) != "float":
        return dot == "bf16" or scale == "e4m3"
    return dot == FLOATS[problem.dtype] and (dot == "bf16" or of.scale_dtype == torch.float16)


def dot_type(problem: gr.Problem) -> str:
    """The narrowest type that the architecture multiplies, and that loses nothing asked for."""
    both = (problem.x, problem.weight)
    dense = [FLOATS[DENSE[of.format]] for of in both if not of.quantized]
    if problem.weight.format in GGML + TABLES:  # no narrower type holds their values
        dense.append(FLOATS[problem.dtype])
    dot = dense[0] if dense else "bf16"
    if indexed := [of for of in both if "g_idx" in of.parts]:  # each value has a scale of its own
        return dot if all(_can_scale_values(of, dot, problem) for of in indexed) else "fp32"
    if dense:
        return dot
    formats = {of.format for of in both}
    if formats <= {"int4", "int8"}:
        return "int8"
    return (formats <= {"fp8", "fp8_block"} and arch_of(problem.device).fp8) or dot


def promotes(problem: gr.Problem, dot: str) -> bool:
    """Whether a whole row's sum would lose bits or overflow in the tensor cores."""
    if dot == "int8":
        return problem.k >= _INT32_TERMS
    return dot.startswith("fp8") and arch_of(problem.device).short_sums


def coding(of: gr.Operand, dot: str, problem: gr.Problem, thin: bool) -> Coding:
    """How to read an operand. Under a `thin` tile there are fewer sums to scale than values."""
    if of.block is None:
        return Coding()
    rows, group = (max(size, 0) for size in of.block)
    if "g_idx" in of.parts or of.format in GGML:
        scaled = "value"
    elif not group:
        scaled = "end"
    elif (thin and group >= 128) or not _can_scale_values(of, dot, problem):
        scaled = "step"
    else:
        scaled = "value"
    code, scale = FORMATS[of.format].codes, FORMATS[of.format].scales.type
    swizzled, native = of.layout == "swizzled", (code.type, dot) == ("e4m3", "fp8e4nv")
    return Coding(
        code.type, scale, scaled, rows or 1, group, swizzled, 8 // code.bits, native=native
    )
