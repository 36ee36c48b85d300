"""Finds the worker's own device: lazily, and once for each process and device."""

import functools
import re

import torch

from gemm_router.device.absent import ABSENT
from gemm_router.device.model import Device
from gemm_router.device.runtimes import runtime
from gemm_router.errors import InvalidRequest, summary
from gemm_router.system import already_loaded, at_fork

_OMP_PAUSE_SOFT = 1
_ARCHITECTURE = "|".join([r"sm_?\d.*", "gfx.*", *ABSENT])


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
        known = ", ".join(f"{arch} ({part.name})" for arch, part in ABSENT.items())
        raise InvalidRequest(
            f"cannot use device {name!r}: give a torch device, such as cpu or cuda:1, or an "
            f"architecture: {known}"
        ) from None


def probe(device: Device | torch.device | str | int | None = None) -> Device:
    """Describe `device`. The default is this worker's current accelerator, or else the CPU.

    A device with no index means the current one of its type, never the first. An architecture,
    such as `sm_90`, `gfx942` or `pvc`, means a typical part that is not `present`.
    """
    if isinstance(device, Device):
        return device
    if isinstance(device, str) and re.fullmatch(_ARCHITECTURE, device.lower()):
        if found := ABSENT.get(re.sub(r"^sm_?(\d+)[af]?$", r"sm_\1", device.lower())):
            return found
        raise InvalidRequest(f"unknown architecture {device!r}; known: {', '.join(ABSENT)}")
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
