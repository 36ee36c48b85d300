"""What torch's own products can do on a device, for the few that have no form in `route`."""

import torch

from gemm_router.device.model import Device

_CPU_UNITS = {
    torch.bfloat16: {"avx512_bw", "bf16"},
    torch.float16: {"avx512_fp16", "amx_fp16", "fp16_arith"},
}


def is_faster_in_float32(device: Device, dtype: torch.dtype) -> bool:
    """Whether it is a CPU on which torch has only scalar loops for that dtype."""
    return device.type == "cpu" and dtype in _CPU_UNITS and not _CPU_UNITS[dtype] & device.features


def has_grouped_mm(device: Device, dtype: torch.dtype) -> bool:
    """Whether it is an accelerator on which `F.grouped_mm` does not read the offsets back."""
    if device.vendor != "nvidia" or device.type != "cuda" or dtype != torch.bfloat16:
        return False
    return int(device.arch.removeprefix("sm_")) // 10 in (9, 10)
