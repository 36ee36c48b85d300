"""A plan, which is what the cache holds."""

import math
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch

from gemm_router.backend import Kernel
from gemm_router.device import Device, runtime
from gemm_router.routing.choices import LAST_RESORT, Choice
from gemm_router.routing.key import Call
from gemm_router.routing.plan.adapt import adapt
from gemm_router.spec.epilogue import Extras, apply_epilogue
from gemm_router.spec.problem import Problem

# A captured graph replays kernels that Python no longer calls, so those are never freed.
_captured: set[Kernel] = set()


class Plan:
    """What a cache hit runs. It holds no tensor.

    `allocate` gives the output, or None where `run` makes that itself and returns it.
    """

    __slots__ = ("alignment", "allocate", "call", "choice", "in_place", "run")

    def __init__(self, call: Call, problem: Problem, choice: Choice | None, kernel: Kernel) -> None:
        self.call, self.choice, self.alignment = call, choice, problem.alignment
        self.allocate: Callable[[], torch.Tensor | None] = NoneType
        if not (choice and choice.allocates):
            host = runtime(problem.device.type)
            self.allocate = host.allocator(problem.out_shape, problem.out_dtype, call.device)
        self.run = adapt(kernel, call, problem)
        # torch's own operations find their device, and own nothing that a graph would need.
        if not choice or choice.entry.name != LAST_RESORT or choice.passes:
            self.run = _on_device(self.run, problem.device)
        # Whether `out` may reach the kernel as `residual` itself.
        self.in_place = (
            choice is not None
            and "residual:in_place" in choice.backend.features
            and not choice.epilogue_pass
        )

    def resized(self, call: Call, out_shape: tuple[int, ...]) -> "Plan":
        """The same kernel for a call of another size, which its tactic must allow."""
        assert self.choice is not None
        plan, problem = Plan.__new__(Plan), self.choice.problem
        for name in self.__slots__:
            setattr(plan, name, getattr(self, name))
        plan.call = call
        if not self.choice.allocates:
            host = runtime(problem.device.type)
            plan.allocate = host.allocator(out_shape, problem.out_dtype, call.device)
        return plan


def empty_kernel(problem: Problem) -> Kernel:
    """The kernel where M, N or K is zero, so that no backend has to think of it."""

    def kernel(out: torch.Tensor, x: Any, weight: Any, extras: Extras) -> None:
        if out.numel():
            zeros = out.new_zeros((*out.shape[:-1], problem.n), dtype=torch.float32)
            out.copy_(apply_epilogue(zeros, problem.activation, extras))

    return kernel


def is_empty(problem: Problem) -> bool:
    """Whether there is nothing to multiply."""
    return not math.prod(problem.x.shape) * problem.n


def _on_device(kernel: Kernel, device: Device) -> Kernel:
    host = runtime(device.type)
    if host.on_host:
        return kernel

    def launch(out: torch.Tensor | None, x: Any, weight: Any, extras: Extras) -> object:
        if host.capturing():
            _captured.add(kernel)
        return kernel(out, x, weight, extras)

    return host.guarded(launch, device.index)
