"""Finds and loads vLLM's compiled extensions, which register their ops with torch.

The package itself is never imported: that takes seconds, sets environment variables and patches
Inductor. If the program imports it too, both get the one copy of each extension.
"""

import importlib.util
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch

import gemm_router as gr
from gemm_router import kit

SERIES = ("0.33", "0.35", "0.36")  # the ops' arguments change from one series to the next
_CURE = f"install 'vllm=={SERIES[-1]}.*' for CUDA"


def _extension(namespace: str) -> Path:
    name, package = f"{namespace}_stable_libtorch.abi3.so", importlib.util.find_spec("vllm")
    for folder in (package and package.submodule_search_locations) or ():
        if (path := Path(folder, name)).exists():
            return path
    raise gr.Unsupported(f"this build of vLLM has no {name}; {_CURE}")


def version() -> str:
    """That of the installed vLLM, which must be one that fits. It loads nothing."""
    try:
        found = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise gr.Unsupported(f"vLLM is not installed; {_CURE}") from None
    gr.require(
        found.startswith(tuple(f"{series}." for series in SERIES)),
        f"vLLM is {found}, not one of {', '.join(SERIES)}; {_CURE}",
    )
    _extension("_C")
    return found


def no_x_scales() -> tuple[None, ...]:
    """What follows the weight's scales among Marlin's arguments. Only 0.33 takes scales for x."""
    return (None,) if metadata.version("vllm").startswith("0.33.") else ()


def op(namespace: str, name: str) -> Callable[..., torch.Tensor]:
    """One of vLLM's ops. A `BuildError` keeps a broken install from counting against the kernel."""
    ops = getattr(torch.ops, namespace)
    if not hasattr(ops, name):
        try:
            torch.ops.load_library(str(_extension(namespace)))
        except (OSError, gr.Unsupported) as error:
            raise kit.BuildError(
                f"vLLM's kernels do not load ({error.__cause__ or error}); install the torch that "
                "vLLM asks for"
            ) from error
    found: Callable[..., torch.Tensor] = getattr(ops, name).default
    return found
