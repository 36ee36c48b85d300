"""Reads a layer's entries as its scheme says, and checks that they are what it says."""

import math
from collections.abc import Mapping

import torch

import gemm_router as gr
from gemm_router_checkpoints.schemes import TENSOR, UNSTATED, WHOLE, Scheme

Entries = Mapping[str, torch.Tensor]
EXPANDED = "f32"  # the format of a weight that no quantized one can hold
SCALES = ("scales", "weight_scale", "weight_scale_inv", "scale")
# For each format, an int32 of codes that are all 1, and one of codes that are all in the middle.
_WORDS = {
    "int4": (0x11111111, 0x88888888 - (1 << 32)),
    "int8": (0x01010101, 0x80808080 - (1 << 32)),
}


def _with_true_zeros(entries: Entries, scheme: Scheme) -> tuple[Entries, str]:
    """GPTQ v1's entries and their reader, once the writer's habits are allowed for."""
    stored = entries.get("qzeros")
    if stored is None or stored.dtype != torch.int32:
        return entries, "gptq"  # which names the fault
    ones, middle = _WORDS[scheme.format]
    # Some v2 files are labelled v1. Nobody means a zero point just past the middle throughout.
    if scheme.symmetric is not False and bool((stored == middle).all()):
        return entries, "gptq_v2"
    if scheme.borrows:
        return {**entries, "qzeros": stored + ones}, "gptq_v2"
    return entries, "gptq"


def read_weight(entries: Entries, scheme: Scheme) -> gr.QTensor:
    """A layer, or one rank's part of it. Raises `gr.Unsupported` or `gr.InvalidRequest`."""
    reader, size = scheme.reader, None
    if reader == "gptq":
        entries, reader = _with_true_zeros(entries, scheme)
    if scheme.divides and (inverse := entries.get("weight_scale_inv")) is not None:
        entries = {**entries, "weight_scale_inv": inverse.float().reciprocal()}
    if scheme.format.startswith("int") and scheme.span != UNSTATED:
        size = scheme.span[1] or -1
    weight = gr.QTensor.from_checkpoint(entries, reader, group_size=size)
    if scheme.symmetric and (zeros := weight.parts.get("zeros")) is not None:
        found = f"{int(zeros.min())} to {int(zeros.max())}"
        raise gr.Unsupported(f"its config says symmetric, and its zero points span {found}")
    if scheme.symmetric and weight.format == EXPANDED:
        raise gr.Unsupported("its config says symmetric, and its zero points are not all 128")
    return weight


def read_whole_weight(entries: Entries, scheme: Scheme) -> gr.QTensor:
    """A layer, or a stack of experts, with all that its scheme says checked against it."""
    weight = read_weight(entries, scheme)
    held = weight.format.removesuffix("_block")
    if held == EXPANDED:
        held = scheme.format if scheme.reader == "bitsandbytes" else "int8"
    a_byte_each = (scheme.format, held) == ("int4", "int8") and "weight" in entries
    if scheme.format not in ("", held) and not a_byte_each:
        raise gr.Unsupported(f"its config says {scheme.format}, and its tensors hold {held}")
    if scheme.reader == "compressed-tensors" and scheme.symmetric is False:
        stored = "weight_zero_point" in entries
        gr.require(stored, "its config says asymmetric, and it has no weight_zero_point")
    if scheme.span == UNSTATED:
        return weight

    *stack, n, k = weight.shape
    rows, columns = (
        whole if s == WHOLE else s for s, whole in zip(scheme.span, (n, k), strict=True)
    )
    groups = -(-k // columns)
    name = next(name for name in SCALES if name in entries)
    needed, count = math.prod(stack) * -(-n // rows) * groups, entries[name].numel()
    gr.require(
        count == needed or (count == 1 and scheme.span == TENSOR),
        f"its config gives each {rows} by {columns} weights a scale, which makes {needed}, and "
        f"its {name} has {count}",
    )
    if scheme.act_order and groups > 1:
        stored = any(key.endswith("g_idx") for key in entries)
        gr.require(stored, "its config says act-order, and it has no g_idx")
    if (g_idx := weight.parts.get("g_idx")) is not None:
        in_order = torch.arange(k, device=g_idx.device) // columns
        fits = (g_idx.sort().values == in_order).all()
        gr.require(fits, f"its config says groups of {columns}, and its g_idx has others")
    return weight
