"""Compares a layer's tensors on disk with those that its config calls for.

The engines would cut a larger tensor down to size, and cast one of another type, in silence.
"""

import math
import re
from collections.abc import Mapping

import torch

import gemm_router as gr
from gemm_router_checkpoints.schemes import Scheme
from gemm_router_serving.checkpoint import Stored
from gemm_router_serving.entries import Share, plan_entries

_FLOATS, _INDICES = ("F32", "F16", "BF16"), ("I32", "I64")
# The types on disk that a parameter of each type takes. The other parameters are floats.
_TAKES = {
    torch.int8: ("I8",),
    torch.uint8: ("U8",),
    torch.int32: ("I32",),
    torch.int64: _INDICES,
    torch.float8_e4m3fn: ("F8_E4M3",),
}
# Those that are not the weight's, that the loader checks, or that only repeat what the rest say.
_OPTIONAL = re.compile(r"bias|.*g_idx|weight_shape|(k|v|kv|q|prob|output)_(scale|zero_point|bias)")


def check_headers(projections: Mapping[str, Stored], scheme: Scheme, share: Share) -> None:
    """Refuse a missing, unknown or misshapen entry, in each projection whose headers were read."""
    for projection, stored in projections.items():
        if stored:
            _check_projection(projection, stored, scheme, share)


def partly_stored(projections: Mapping[str, Stored]) -> list[str]:
    """The dense tensors that some of a merged layer's projections have, and others lack.

    An engine counts such a parameter as loaded. It cannot be refused, since some models supply the
    rest themselves, as Whisper does with its keys' bias.
    """
    return [
        f"{projection}.{name}"
        for name in ("weight", "bias")
        if any(name in stored for stored in projections.values())
        for projection, stored in projections.items()
        if name not in stored
    ]


def _check_projection(projection: str, stored: Stored, scheme: Scheme, share: Share) -> None:
    planned = plan_entries(scheme, share, torch.float32)
    missing = sorted(planned.keys() - stored.keys() - {"weight_shape"})
    unknown = sorted(
        name for name in stored.keys() - planned.keys() if not _OPTIONAL.fullmatch(name)
    )
    # With both, the model may rename one to the other as it loads. If not, loading fails.
    if missing and not unknown:
        raise gr.Unsupported(f"its {missing[0]} is missing from {projection}")
    if unknown and not missing:
        raise gr.Unsupported(
            f"{projection} has the entry {unknown[0]}, and its config calls for none"
        )

    name, codes = next(iter(planned.items()))
    if name not in stored:
        return
    shape = stored[name]["shape"]
    gr.require(len(shape) == 2, f"{projection}.{name} has shape {shape}, which is no matrix")
    whole = Share((shape[codes.n_dim or 0] * codes.step,), share.whole_k, False, share.whole_k)
    for name, entry in plan_entries(scheme, whole, torch.float32).items():
        if name not in stored:
            continue
        shape, dtype = stored[name]["shape"], stored[name]["dtype"]
        types = (
            _INDICES if name.endswith("g_idx") else _TAKES.get(entry.dtype, (*_FLOATS, "F8_E8M0"))
        )
        # Projections that are merged on disk may have a scalar each.
        counts = {math.prod(entry.shape), *([] if entry.shape else [len(share.rows)])}
        gr.require(
            dtype in types and math.prod(shape) in counts,
            f"{projection}.{name} is {dtype} {shape}, and its config calls for "
            f"{types[0]} {list(entry.shape)}",
        )
