"""The backend protocol."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import pluggy
import torch

from gemm_router.device import Device
from gemm_router.errors import Unsupported
from gemm_router.quant.layouts import Layout
from gemm_router.spec.epilogue import Extras
from gemm_router.spec.problem import Problem

API_VERSION = 1
PROJECT = "gemm_router"

# kernel(out, x, weight, extras). `x` and `weight` are tensors or QTensors, as the problem says.
# `out` is a tensor, or None where the tactic `allocates`.
Kernel: TypeAlias = Callable[[Any, Any, Any, Extras], object]

hookimpl = pluggy.HookimplMarker(PROJECT)
"""Marks a plugin module's `gemm_router_backends()`, which returns its backends."""


@dataclass(frozen=True)
class Tactic:
    """One way for a backend to run a problem. The highest `priority` wins.

    `name` must mean the same kernel for as long as the backend's version stamp stands. `config` is
    the backend's own. `ready=False` says that `build` would be slow, and `proven=False` that the
    kernel has never run on this architecture, so the router tries it in a subprocess first.
    `deterministic` promises the same bits for the same call, and `batch_invariant` the same bits
    for a row whatever else is in the batch. `caveat` is a warning to give, once, if it wins.
    Tactics with the same `tried_as` stand or fall by one trial, as a library's algorithms behind
    one binding may. One that is `only_named` competes only where the user's list has its backend.

    With `allocates`, the kernel may be given None for `out`. It then returns a new contiguous
    tensor, which spares a copy where a library makes its own output. A tactic with a `refusal`
    cannot run the problem, for that reason: `explain` shows it, and a backend that declares
    `passes` is asked for that tactic again, with more left to them.

    With `dynamic`, the kernel for a batched product of dense tensors reads N, K and the strides
    from each call's operands. It may then be given, with no new plan or check, a call whose N and
    K round up to the same powers of two, as they do while attention's cache grows. The same
    dimensions have stride 1, but the other strides need not have `problem.alignment`. The backend
    must declare `strided`.
    """

    name: str
    priority: int = 100
    config: Any = None
    _: KW_ONLY
    ready: bool = True
    proven: bool = True
    deterministic: bool = False
    batch_invariant: bool = False
    caveat: str | None = None
    tried_as: str | None = None
    only_named: bool = False
    allocates: bool = False
    refusal: str | None = None
    dynamic: bool = False


class Backend:
    """A kernel library. Subclass it, set `name` and `features`, and write the first three methods.

    `features` names the options that it understands, and the router refuses the rest on its
    behalf, so a backend never meets an option that is newer than it is. `layouts` are the weight
    layouts that it offers to `gr.pack`; it must serve every M for them. `api_version` is the
    protocol that it was written for, and `pass_priority` ranks what `build_pass` gives.
    """

    api_version: int = API_VERSION
    name: str
    features: frozenset[str] = frozenset()
    layouts: tuple[Layout, ...] = ()
    pass_priority: int = 100

    def probe(self, device: Device) -> str:
        """A version stamp, or raise `Unsupported("why; the cure")`. Called once for each device.

        For a device that is not `present`, this and `tactics` answer from static rules alone, as
        if every library were installed.
        """
        raise NotImplementedError(f"{type(self).__name__} has no probe()")

    def tactics(self, problem: Problem) -> Iterable[Tactic]:
        """Its ways to run `problem`, or raise `Unsupported`. It must compile nothing."""
        raise NotImplementedError(f"{type(self).__name__} has no tactics()")

    def build(self, problem: Problem, tactic: Tactic) -> Kernel:
        """Compile or load `kernel(out, x, weight, extras)`, which must write all of `out`.

        It is called for each new shape, so keep compiled code that a new M can use again.
        """
        raise NotImplementedError(f"{type(self).__name__} has no build()")

    def ceiling(self, problem: Problem) -> int | None:
        """A priority that none of its tactics passes, where `probe` or `tactics` is costly.

        An ordinary call then asks neither while something that ranks higher can run.
        """
        return None

    def best_tactic(self, problem: Problem) -> Tactic:
        """The one of its `tactics` that ranks above the rest, where finding those is costly.

        If this is overridden, an untuned call asks for the rest only when that one cannot serve.
        """
        return max(self.tactics(problem), key=lambda tactic: tactic.priority)

    def build_pass(self, kind: str, problem: Problem) -> Callable[..., Any]:
        """A step around other backends' products. The highest `pass_priority` supplies it.

        - `"quantize"`: `run(x, weight, extras) -> QTensor`, as `problem.prequantized().x` describes
          and with the bits of `kit.quantize_activations`. `x` has the strides in `problem.x`.
        - `"quantize:swizzled"`: the same, for `problem.prequantized(swizzled=True).x`. Padding is
          zero, and `x` is `[M, K]` unless the problem is batched.
        - `"epilogue"`: `run(out, product, extras)`, where `product` is float32, and
          `"epilogue:narrow"`, where it is `problem.dtype`. Either may overwrite `product`.
          They are asked for `relu2`, or any later activation, only if `features` has it.
        - `"sort"`: `run(x, ids, weights) -> (rows, offsets, scales, places)`, for `gr.moe`. `x` is
          `[T, K]`. `ids` (int32 or int64) and `weights` (any of the three floats) are `[T, top_k]`,
          and their dtypes and `top_k` are known only at run time. `problem.m` is `T * top_k`, and
          `problem.groups` is E. It is a stable sort by id, in which ids outside `0..E-1` count as
          E. `rows` is `[M, K]`, `offsets` int32 `[E]`, and `scales` float32 `[M]`. `places` is
          int32 `[T, top_k]`: the row that each slot went to.
        - `"sum"`: `run(out, y, places)` adds each token's rows of the float32 `y`, `[M, N]`, in a
          fixed order, into `out`, which is `[T, N]` in `problem.out_dtype`. Under
          `"sum:narrow"`, `y` is `problem.dtype`, and the sums are still taken in float32.

        Raise `Unsupported` for any other kind, since later releases may add some.
        """
        raise Unsupported(f"it has no {kind} pass")

    def build_moe(
        self,
        products: Sequence[tuple[Problem, Tactic, tuple[str, ...]]],
        top_k: int,
        dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    ) -> Callable[..., None]:
        """A small `gr.moe` on a CPU as one call, where it has just run all four steps itself.

        `products` has each grouped product's problem and tactic, and the names of its weight's
        parts; a dense tensor's is `data`. `dtypes` are those of the ids, their weights and the
        output. In `run(out, x, ids, operands)`, `operands` holds the ids' weights, the two biases
        or None, and then those parts. All are contiguous. It must give the four steps' bits.
        """
        raise Unsupported("it does not join an expert layer's steps")

    def passes_proven(self, device: Device) -> bool:
        """Whether its passes have run on this architecture. If not, they have a trial first."""
        return True

    def precompile(self, problem: Problem, tactic: Tactic) -> None:
        """Put in the build cache whatever `build` would compile. The device may not be present."""

    def precompile_pass(self, kind: str, problem: Problem) -> None:
        """The same for `build_pass`."""
