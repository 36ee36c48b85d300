"""What is never asked of oneDNN, and how its answers rank. The library decides the rest."""

import math
from typing import TYPE_CHECKING

import torch

import gemm_router as gr
from gemm_router import kit
from gemm_router_common import ragged_k
from gemm_router_common.sycl import runtime, scale_layout
from gemm_router_onednn import layout

if TYPE_CHECKING:  # every process imports this module, so the binding waits until it is needed
    from gemm_router_onednn.engines import Engine

VERSION = "1"  # of the binding; raise it with any change that should void a stored verdict
_KERNEL, _DETERMINISTIC, _REFERENCE = 45, 43, -1
_RUN_ON_CPU = ("f32", "bf16", "int8")  # the formats of x that have run on hardware
_GROUP_STEP = 16
_NO_FAST_FP8 = ("dg2", "mtl", "arl")


def _check_operands(problem: gr.Problem) -> None:
    x, weight, k, device = problem.x, problem.weight, problem.k, problem.device
    simple = not (x.quantized or weight.quantized) and weight.layout == "plain"
    gr.require(problem.form == "plain" or simple, "it batches only dense, unpacked operands")
    ragged_k.require_no_nan(problem)
    if x.quantized:
        pair = (x.format, weight.format)
        known = pair in (("int8", "int8"), ("int8", "int4"), ("fp8", "fp8"))
        gr.require(known, f"it does not multiply {x.format} by {weight.format}")
        assert x.block is not None
        rows, groups = math.prod(x.scale_shape[:-1]), x.scale_shape[-1]
        gr.require(rows in (1, problem.m), "it takes no scale for each matrix of x")
        gr.require(groups == 1 or k % x.block[1] == 0, f"x's groups do not divide K={k}")
    if weight.quantized:
        gr.require(weight.format != "int4" or k % 2 == 0, f"K={k} is odd")
        group = scale_layout.group_size(weight)
        gr.require(
            not group or group >= _GROUP_STEP,
            f"K={k} has several scales, and is not a multiple of {_GROUP_STEP}",
        )
    if weight.layout != "plain" and device.type != "cpu":
        grouped = weight.quantized and scale_layout.group_size(weight) is not None
        gr.require(grouped, "on a GPU it packs only weights with grouped scales")


class OnednnBackend(gr.Backend):
    """Dense, INT8, FP8 and INT4 weights, with the epilogue as post-ops."""

    name = "onednn"
    features = frozenset(
        {"bias", "bias:batched", "alpha", "alpha:tensor", "row_scale", "residual", "out_dtype"}
        | {"batched", "strided", "passes", "part:zeros", "x_format:int8", "x_format:fp8"}
        | {"format:int8", "format:fp8", "format:int4"}
        # Its ReLU turns NaN into 0, and with AVX-512 its exact GELU turns infinity into NaN.
        | {"activation:gelu_tanh", "activation:silu"}
    )
    layouts = (layout.PACKED,)

    def engine(self, device: gr.Device) -> "Engine":
        """What runs the device's tensors. The first call loads the library."""
        from gemm_router_onednn import engines

        with kit.activated(device):
            return engines.for_device(device)

    def ceiling(self, problem: gr.Problem) -> int | None:
        return _KERNEL

    def probe(self, device: gr.Device) -> str:
        gr.require(
            device.type == "xpu" or (device.type, device.arch) == ("cpu", "x86_64"),
            f"it runs on Intel GPUs and x86-64 CPUs, and this is {device}",
        )
        if not device.present:
            return VERSION
        version = runtime.installed("onednn", self.name)
        runtime.installed("dpctl", self.name)
        if device.type != "cpu":
            self.engine(device)
        return f"{VERSION}+{version}"

    def _is_reference(self, problem: gr.Problem) -> bool:
        """Whether oneDNN has only a reference loop. Raises `Unsupported` if it has nothing.

        To ask about a GPU would compile a kernel, so there `build` has the last word.
        """
        device = problem.device
        if device.type != "cpu" or not device.present:
            return problem.weight.format == "fp8" and device.arch in _NO_FAST_FP8
        from gemm_router_onednn.matmul import Matmul

        return Matmul(problem, self.engine(device), deterministic=True).is_reference

    def _has_kernel(self, problem: gr.Problem) -> bool:
        try:
            return not self._is_reference(problem)
        except gr.Unsupported:
            return False

    def tactics(self, problem: gr.Problem) -> list[gr.Tactic]:
        _check_operands(problem)
        on_cpu = problem.device.type == "cpu"

        def tactic(name: str, priority: int, steady: bool) -> gr.Tactic:
            return gr.Tactic(
                name,
                priority,
                steady,
                proven=on_cpu and problem.x.format in _RUN_ON_CPU,
                deterministic=steady,
                tried_as=f"{problem.x.format}-{problem.weight.format}",
                only_named=priority == _REFERENCE,  # timing one could take a tuner minutes
            )

        if self._is_reference(problem):
            bare = problem.bare(torch.float32)
            gr.require(
                bare.features == problem.features or not self._has_kernel(bare),
                "it has a fast kernel only for the bare product",
            )
            return [tactic("reference", _REFERENCE, on_cpu)]
        tactics = [tactic("matmul", _KERNEL, on_cpu)]
        if not on_cpu:
            tactics.append(tactic("matmul-deterministic", _DETERMINISTIC, True))
        return tactics

    def build(self, problem: gr.Problem, tactic: gr.Tactic) -> gr.Kernel:
        from gemm_router_onednn.binding import bind
        from gemm_router_onednn.matmul import Matmul

        engine = self.engine(problem.device)
        matmul = Matmul(problem, engine, tactic.config)
        gr.require(
            tactic.only_named or not matmul.is_reference,
            "oneDNN has only its reference loop for this product",
        )
        return bind(matmul, engine)
