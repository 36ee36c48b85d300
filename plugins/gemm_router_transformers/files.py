"""Opens safetensors files so that each tensor is read only when it is asked for."""

import json
import os
from collections.abc import Iterable
from typing import Any

from safetensors import SafetensorError, safe_open

import gemm_router as gr


def _first_cut_off(file: str) -> str | None:
    """The tensor in which a truncated file ends, if its header is whole."""
    size = os.path.getsize(file)
    with open(file, "rb") as stream:
        length = min(size, int.from_bytes(stream.read(8), "little"))
        try:
            header = json.loads(stream.read(length))
            header.pop("__metadata__", None)
            ends: dict[str, int] = {k: v["data_offsets"][1] for k, v in header.items()}
            return min((k for k in ends if 8 + length + ends[k] > size), key=ends.__getitem__)
        except (ValueError, LookupError, TypeError, AttributeError):
            return None


def open_tensors(files: Iterable[str]) -> dict[str, Any]:
    """Each key, with the open file that holds it."""
    holders: dict[str, Any] = {}
    for file in files:
        try:
            # A mapped file's pages would stay resident beside the packed weights.
            opened: Any = safe_open(file, framework="pt", backend="pread")
        except SafetensorError as error:
            if key := _first_cut_off(file):
                raise gr.InvalidRequest(f"{key}: {file} is truncated, and ends within it") from None
            raise gr.InvalidRequest(f"{file} is damaged: {error}") from None
        holders |= dict.fromkeys(opened.keys(), opened)
    return holders
