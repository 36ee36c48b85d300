"""Finds the worker's own device: lazily, and once for each process and device."""

import functools
import re

import torch

from gemm_router.device import absent
from gemm_router.device.model import Device
from gemm_router.device.runtimes import runtime
from gemm_router.errors import InvalidRequest, summary
from gemm_router.system import already_loaded, at_fork

_OMP_PAUSE_SOFT = 1


@functools.cache
def _describe(kind: str, index: int | None) -> Device:
    return runtime(kind).describe(index)


def _release_threads() -> None:
    """A child that inherits OpenMP's record of threads that it lacks would wait for them for ever.

    The check starts those threads whichever backend runs, so this cannot be left to one of them.
    """
    if pause := getattr(already_loaded("libgomp.so.1"), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


at_fork(before=_release_threads, after_in_child=_describe.cache_clear)


def _check_name(name: str) -> None:
    try:
        torch.device(name)
    except RuntimeError:
        near, families = ", ".join(absent.nearest(name)), ", ".join([*absent.ABSENT, *absent.CPUS])
        if re.match(r"sm_?\d|gfx", name.lower()):
            raise InvalidRequest(
                f"unknown architecture {name!r}; known: {families}; the nearest are {near}"
            ) from None
        hint = (
            f"the nearest names are {near}"
            if near
            else (
                "give a torch device, such as cpu or cuda:1, a product, such as h100, or an "
                f"architecture: {families}"
            )
        )
        raise InvalidRequest(f"cannot use device {name!r}: {hint}") from None


def probe(device: Device | torch.device | str | int | None = None) -> Device:
    """Describe `device`. The default is this worker's current accelerator, or else the CPU.

    A device with no index means the current one of its type, never the first. An architecture,
    such as `sm_90`, `gfx942`, `avx2` or `aarch64`, means a typical part that is not `present`. So
    does a product's name in any case, such as `h100` or `RTX 4090`.
    """
    if isinstance(device, Device):
        return device
    if isinstance(device, str) and (found := absent.find(device)):
        return found
    if device is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        device = accelerator.type if accelerator else "cpu"
    if isinstance(device, str):
        _check_name(device)
    try:
        place = torch.device(device)
        index = runtime(place.type).current_index() if place.index is None else place.index
        return _describe(place.type, index)
    except (RuntimeError, AssertionError, TypeError) as error:  # torch asserts on a missing build
        raise InvalidRequest(f"cannot use device {device!r}: {summary(error)}") from error
