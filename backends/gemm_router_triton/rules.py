"""Where the backend runs, and what it takes."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import gemm_router as gr
from gemm_router_common import names
from gemm_router_triton import tactics, toolchain
from gemm_router_triton.archs import ARCHS
from gemm_router_triton.arithmetic import GGML, TABLES

if TYPE_CHECKING:
    from gemm_router_triton.program import Program

_X_FORMATS = ("int8", "fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4")
_POINTWISE = ("relu", "relu2", "gelu", "gelu_tanh", "silu")
_GLUS = ("swiglu", "geglu", "clamped_swiglu", "situglu")
_LARGEST = 1 << 30  # offsets are 64-bit, but a size, with a tile or a GLU's half added, is not


def _require_sizes(problem: gr.Problem) -> None:
    sizes = {"M": math.prod(problem.x.shape[:-1]), "N": problem.n, "K": problem.k}
    for name, size in sizes.items():
        gr.require(size < _LARGEST, f"{name}={size} is not under {_LARGEST}")


class TritonBackend(gr.Backend):
    """One product kernel for every form, format and epilogue, and the passes around any other."""

    name = "triton"
    features = (
        names.EVERY_FORM_AND_OPERAND
        | names.features(activation=_POINTWISE)
        | names.glu_features(_GLUS, ("halves", "interleaved", "blocks32"))
        | names.features(format=("int4", *_X_FORMATS, *GGML, *TABLES), x_format=_X_FORMATS)
        | names.features(part=("zeros", "g_idx", "global_scale"), x_part=("g_idx", "global_scale"))
        | {"layout:swizzled", "x_layout:swizzled", "residual:in_place", "strided", "passes"}
    )
    pass_priority = tactics.PRIORITY

    def probe(self, device: gr.Device) -> str:
        if device.type == "cpu" and toolchain.is_interpreting():
            toolchain.require_version(device)
            return f"{toolchain.stamp()} interpreted"
        gr.require(device.type == "cuda", "it runs on NVIDIA and AMD GPUs")
        known = [name for name, arch in ARCHS.items() if arch.vendor == device.vendor]
        gr.require(device.arch in known, f"{device.arch} is not one of {', '.join(known or ARCHS)}")
        if not device.present:
            return "any"
        toolchain.require_version(device)
        gr.require(not toolchain.is_interpreting(), "TRITON_INTERPRET is set; unset it")
        toolchain.require_launcher(device.vendor)
        return toolchain.stamp()

    def tactics(self, problem: gr.Problem) -> list[gr.Tactic]:
        _require_sizes(problem)
        stack, shared = problem.x.shape[:-2], problem.x.global_shape[:-2]
        gr.require(
            math.prod(shared) in (1, math.prod(stack)),
            f"x's global scales vary along only some of its leading dimensions, {list(stack)}",
        )
        return tactics.offer(problem)

    def build(self, problem: gr.Problem, tactic: gr.Tactic) -> gr.Kernel:
        return _product(problem, tactic).load(problem)

    def precompile(self, problem: gr.Problem, tactic: gr.Tactic) -> None:
        _product(problem, tactic).compile(problem.device)

    def build_pass(self, kind: str, problem: gr.Problem) -> Callable[..., Any]:
        return _pass(kind, problem).load(problem)

    def precompile_pass(self, kind: str, problem: gr.Problem) -> None:
        _pass(kind, problem).compile(problem.device)

    def passes_proven(self, device: gr.Device) -> bool:
        return device.type == "cpu"


def _product(problem: gr.Problem, tactic: gr.Tactic) -> "Program":
    from gemm_router_triton import products

    return products.product(problem, tactic.config)


def _pass(kind: str, problem: gr.Problem) -> "Program":
    from gemm_router_triton.passes import PASSES

    gr.require(kind in PASSES, f"it has no {kind} pass")
    if kind.startswith("quantize"):
        gr.require(problem.act_quant in _X_FORMATS, f"it cannot round to {problem.act_quant}")
    _require_sizes(problem)
    return PASSES[kind](problem)
