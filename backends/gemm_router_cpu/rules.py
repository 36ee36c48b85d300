"""Which kernels serve a problem, and how highly they rank."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType

import torch

import gemm_router as gr
from gemm_router_common import ragged_k
from gemm_router_cpu import binding, library, moe
from gemm_router_cpu.binding import Config
from gemm_router_cpu.formats import ACT_QUANTS, QUANTIZED
from gemm_router_cpu.layout import PANELS, require_little_padding
from gemm_router_cpu.passes import PASSES

VERSION = "6"  # of the kernels; raise it with any change that should void a stored verdict
# torch's flags for what each instruction set needs. A CPU that is present is asked by the kernels.
NEEDS = {
    "amx": "avx512_bf16 avx512_vbmi avx512_vnni amx_tile amx_bf16 amx_int8",
    "avx512": "avx512_bf16 avx512_vbmi avx512_vnni",
    "avx512bw": "avx512_bw avx512_dq avx512_vl",
    "avx2": "avx2 fma3",
    "neonbf16": "neon dot bf16",
    "neondot": "neon dot",
    "neon": "neon",
    "portable": "",
}
# The architectures on which each instruction set has run the conformance suite.
PROVEN = dict.fromkeys(("amx", "avx512", "avx512bw", "avx2", "portable"), ("x86_64",))
_EMULATED = ("neonbf16", "neondot", "neon")  # which says nothing of speed, and proves nothing
_FASTER, _UNMEASURED, _PORTABLE, _INVARIANT = 80, 40, 20, 10
# The most rows at which we beat Intel's own f32 and f16, or else are bound by memory as they are.
_INTEL_ROWS, _MEMORY_BOUND_ROWS = {"amx": 64, "avx512bw": 64}, 16
# On Zen 3 we beat torch with a transposed weight up to so many rows, given so many columns.
_ZEN_ROWS, _ZEN_COLUMNS = 64, 128


def _torch_may_be_faster(problem: gr.Problem, isa: str) -> bool:
    """Whether torch has something here that these kernels lack, or were never measured against."""
    weight, device = problem.weight, problem.device
    if weight.quantized or problem.x.quantized or problem.act_quant or problem.form == "grouped":
        return False  # torch emulates these
    units = {"bf16": "avx512_bf16", "f16": "avx512_fp16", "f32": "avx2"}
    native = units[weight.format] in device.features
    if weight.strides and weight.strides[-1] != 1:
        if weight.strides[-2] != 1:
            return True  # it is gathered one element at a time
        # A transposed one is packed slowly, which with many rows pays only if torch would widen it.
        runs = native and problem.out_dtype == problem.dtype and not ragged_k.makes_nan(problem)
        zen = device.vendor == "amd" and "avx512_bw" not in device.features
        most = _ZEN_ROWS if zen and problem.n >= _ZEN_COLUMNS else _MEMORY_BOUND_ROWS
        if runs and problem.m > most:
            return True
    if isa == "amx" and weight.format == "bf16":
        return False
    matrix_units = {"bf16": "amx_bf16", "f16": "amx_fp16"}.get(weight.format)
    if matrix_units in device.features:
        return True
    # Intel's libraries are tuned for Intel's parts wherever the arithmetic is native.
    many_rows = problem.m > _INTEL_ROWS.get(isa, _MEMORY_BOUND_ROWS)
    return device.vendor == "intel" and native and many_rows


class CpuBackend(gr.Backend):
    """Dense and quantized weights, plain or packed, with the whole epilogue fused."""

    name = "cpu"
    features = frozenset(
        {"bias", "bias:batched", "alpha", "alpha:tensor", "row_scale", "residual", "out_dtype"}
        | {"batched", "offsets", "strided", "residual:in_place"}
        | {"passes"}  # for DGLU, and for int8 activations under an act-order weight
        | {f"activation:{name}" for name in (*binding.POINTWISE, *binding.GLUS)}
        | {f"glu_layout:{name}" for name in binding.GLU_LAYOUTS}
        | {f"{use}:{name}" for use in ("format", "x_format") for name in QUANTIZED}
        | {f"act_quant:{name}" for name in ACT_QUANTS}
        | {f"part:{name}" for name in ("zeros", "g_idx", "global_scale", "input_scale")}
        | {"layout:swizzled", "x_layout:swizzled", "x_part:g_idx", "x_part:global_scale"}
    )
    layouts = (PANELS,)
    pass_priority = _FASTER

    def native(self) -> ModuleType:
        """The compiled kernels."""
        return library.load()

    def _instruction_sets(self, device: gr.Device) -> list[str]:
        """The widest first."""
        if device.present:
            return list(self.native().instruction_sets())
        return [isa for isa, flags in NEEDS.items() if set(flags.split()) <= device.features]

    def probe(self, device: gr.Device) -> str:
        gr.require(device.type == "cpu", f"it runs on CPUs, and this is {device}")
        return f"{VERSION}+{self._instruction_sets(device)[0]}"

    def tactics(self, problem: gr.Problem) -> list[gr.Tactic]:
        gr.require(
            not problem.act_quant or "g_idx" not in problem.prequantized().x.parts,
            "it does not round x by the groups of an act-order weight",
        )
        if problem.weight.layout == PANELS.name:
            require_little_padding(problem.weight)
        # It reads swizzled scales and gains nothing by them, so `gr.pack` must not choose them.
        less = 5 * (problem.weight.layout == "swizzled")
        tactics, dynamic = [], binding.is_dynamic(problem)
        for place, isa in enumerate(self._instruction_sets(problem.device)):
            top = _UNMEASURED if isa in _EMULATED or _torch_may_be_faster(problem, isa) else _FASTER
            priority = _PORTABLE if isa == "portable" else top - 2 * place
            offer = functools.partial(
                gr.Tactic, proven=problem.device.arch in PROVEN.get(isa, ()), deterministic=True
            )
            tactics.append(offer(isa, priority - less, Config(isa), dynamic=dynamic))
            # Its priority ignores M, so that one tactic serves every M.
            invariant = Config(isa, invariant=True)
            tactics.append(
                offer(
                    f"{isa}-invariant", _INVARIANT - place - less, invariant, batch_invariant=True
                )
            )
        return tactics

    def build(self, problem: gr.Problem, tactic: gr.Tactic) -> gr.Kernel:
        return binding.bind(self.native(), problem, tactic.config)

    def build_pass(self, kind: str, problem: gr.Problem) -> Callable[..., object]:
        gr.require(kind in PASSES, f"it has no {kind} pass")
        gr.require(problem.m < 2**31, f"M={problem.m} is past what int32 places hold")
        return PASSES[kind](self.native(), problem)

    def build_moe(
        self,
        products: Sequence[tuple[gr.Problem, gr.Tactic, tuple[str, ...]]],
        top_k: int,
        dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    ) -> Callable[..., None]:
        return moe.bind(self.native(), products, top_k, dtypes)

    def passes_proven(self, device: gr.Device) -> bool:
        return device.arch in PROVEN["portable"]
