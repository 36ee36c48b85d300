"""The tensors that one rank holds of a quantized layer, and the weight that they make."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch

import gemm_router as gr
from gemm_router_checkpoints import weights
from gemm_router_checkpoints.schemes import BLOCK, ROW, TENSOR, WHOLE, Scheme

_E4M3, _NAN = torch.float8_e4m3fn, float("nan")


class Share(NamedTuple):
    """One rank's part of a layer. `rows` has the N of each projection that is merged into it."""

    rows: tuple[int, ...]
    k: int
    splits_n: bool
    whole_k: int

    @property
    def n(self) -> int:
        """The rows of all the projections."""
        return sum(self.rows)


class Entry(NamedTuple):
    """A tensor to load.

    It is cut along `n_dim` and `k_dim`, where it has them. Each of its steps along N covers `step`
    rows. With `each`, every merged projection brings its own, and `shape` is that of one.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    n_dim: int | None = None
    k_dim: int | None = None
    step: Literal[1, 8, 128] = 1
    each: bool = False
    fill: float = 0  # what it holds until it is loaded


def _count(size: int, step: int) -> int:
    return -(-size // step)


def _groups(scheme: Scheme, share: Share) -> tuple[int, bool]:
    """How many scales a row has here, and whether ranks have different ones."""
    size, k = scheme.span[1], share.k
    if size == WHOLE or size >= share.whole_k:
        return 1, False
    if scheme.act_order:  # any column may be in any group
        return _count(share.whole_k, size), False
    gr.require(
        k == share.whole_k or k % size == 0,
        f"each rank would have {k} columns, which cuts a group of {size}; use fewer ranks",
    )
    return _count(k, size), True


def _per_word(share: Share, values: int) -> int:
    gr.require(share.k % values == 0, f"its {share.k} columns are no multiple of {values}")
    return share.k // values


def _scalar(fill: float = _NAN) -> Entry:
    return Entry((), torch.float32, each=True, fill=fill)


def _order(share: Share) -> Entry:
    return Entry((share.k,), torch.int32, k_dim=0, each=True, fill=-1)


def _transposed(scheme: Scheme, share: Share, dtype: torch.dtype) -> dict[str, Entry]:
    """GPTQ and AWQ."""
    (groups, cut), n = _groups(scheme, share), share.n
    k_dim, middle = 0 if cut else None, 0x77777777 if scheme.reader == "gptq" else -0x77777778
    fill = 0 if scheme.symmetric is False else middle
    entries = {
        "qweight": Entry((share.k, _count(n, 8)), torch.int32, 1, 0, 8)
        if scheme.reader == "awq"
        else Entry((_per_word(share, 8), n), torch.int32, 1, 0),
        "qzeros": Entry((groups, _count(n, 8)), torch.int32, 1, k_dim, 8, fill=fill),
        "scales": Entry((groups, n), dtype, 1, k_dim, fill=_NAN),
    }
    return entries | ({"g_idx": _order(share)} if scheme.act_order else {})


def _scales(scheme: Scheme, share: Share, dtype: torch.dtype) -> Entry:
    if scheme.span == TENSOR:
        return _scalar()
    (groups, cut), n = _groups(scheme, share), share.n
    if scheme.span == BLOCK:
        rows = _count(n, 128)
        if scheme.reader == "modelopt":
            return Entry((rows, 1, groups, 1), torch.float32, 0, 2 if cut else None, 128, fill=_NAN)
        return Entry((rows, groups), torch.float32, 0, 1 if cut else None, 128, fill=_NAN)
    if scheme.span == ROW and scheme.reader == "modelopt":
        return Entry((n,), torch.float32, 0, fill=_NAN)
    if scheme.format.startswith("mx"):
        return Entry((n, groups), torch.uint8, 0, 1 if cut else None, fill=255)
    dtype = _E4M3 if scheme.format == "nvfp4" else dtype if scheme.words else torch.float32
    return Entry((n, groups), dtype, 0, 1 if cut else None, fill=_NAN)


def _upright(scheme: Scheme, share: Share, dtype: torch.dtype) -> dict[str, Entry]:
    """compressed-tensors, ModelOpt and FP8."""
    n, compressed, entries = share.n, scheme.reader == "compressed-tensors", {}
    if scheme.words:
        width = _per_word(share, 8 if scheme.format == "int4" else 4)
        entries["weight_packed"] = Entry((n, width), torch.int32, 0, 1)
        entries["weight_shape"] = Entry((2,), torch.int64, each=True)
    elif scheme.format.endswith("fp4"):
        codes = Entry((n, _per_word(share, 2)), torch.uint8, 0, 1)
        entries["weight_packed" if compressed else "weight"] = codes
    else:
        entries["weight"] = Entry(
            (n, share.k), torch.int8 if scheme.format == "int8" else _E4M3, 0, 1
        )
    scales = _scales(scheme, share, dtype)
    inverse = scheme.reader == "fp8" and scheme.span == BLOCK
    entries["weight_scale_inv" if inverse else "weight_scale"] = scales
    if scheme.symmetric is False:
        gr.require(scheme.span != TENSOR, "it has one zero point for the whole weight")
        shape = (_count(n, 8), scales.shape[1])
        entries["weight_zero_point"] = Entry(shape, torch.int32, 0, scales.k_dim, 8)
    if scheme.act_order:
        entries["weight_g_idx"] = _order(share)
    if scheme.format == "nvfp4":
        entries["weight_global_scale" if compressed else "weight_scale_2"] = _scalar()
    if scheme.input_scale:
        divides = compressed and scheme.format == "nvfp4"
        entries["input_global_scale" if divides else "input_scale"] = _scalar()
    return entries


def plan_entries(
    scheme: Scheme, share: Share, dtype: torch.dtype, g_idx: str | None = None
) -> dict[str, Entry]:
    """By their names on disk, with the codes first. `dtype` is the model's.

    `g_idx` names such an entry if one is stored. Without act-order it is loaded only to be checked.
    """
    transposed = scheme.reader in ("gptq", "gptq_v2", "awq")
    entries = (_transposed if transposed else _upright)(scheme, share, dtype)
    if g_idx:
        entries[g_idx] = _order(share)
    step = max(entry.step for entry in entries.values())
    ragged_end = step == 128 and not share.splits_n
    gr.require(
        all(rows % step == 0 for rows in share.rows[: -1 if ragged_end else None]),
        f"its projections have {list(share.rows)} rows on each rank, and are stored by the {step}",
    )
    return entries


def _is_unloaded(entry: Entry, tensor: torch.Tensor) -> bool:
    if entry.dtype.is_floating_point:
        return bool(tensor.float().isnan().any())
    return entry.fill in (-1, 255) and bool((tensor == entry.fill).any())


def read_weight(
    entries: Mapping[str, Entry],
    loaded: Mapping[str, torch.Tensor],
    scheme: Scheme,
    share: Share,
    by_row: bool = False,
) -> gr.QTensor:
    """The weight, or a stack of experts, with every projection's exact values.

    Where the projections' scales differ, or with `by_row`, each row gets its projection's.
    """
    tensors, stack = {}, loaded[next(iter(entries))].shape[:-2]
    for name, entry in entries.items():
        tensor = loaded[name]
        if name.endswith("g_idx") and not scheme.act_order:
            _require_in_order(tensor.view(-1, share.k), scheme, share)
            continue
        if entry.fill:
            gr.require(not _is_unloaded(entry, tensor), f"its {name} is missing or invalid")
        if entry.each:
            each = tensor.view(*stack, len(share.rows), *entry.shape).movedim(len(stack), 0)
            # A stack of INT4 has no way to hold one scale for each matrix.
            tensor = _merge(name, each, share, by_row or bool(stack and scheme.words))
        elif stack and len(entry.shape) == 1:  # a scale for each row
            tensor = tensor[..., None]
        tensors[name] = tensor
    return weights.read_weight(tensors, scheme)


def _require_in_order(each: torch.Tensor, scheme: Scheme, share: Share) -> None:
    """A projection's `g_idx` is -1 if it was never set, and starts late on a later rank."""
    each = each[(each != -1).any(1)]
    size = scheme.span[1] or share.whole_k
    in_order = each - each[:, :1] == torch.arange(share.k, device=each.device) // size
    gr.require(
        in_order.all(), f"its config says groups of {size} in order, and its g_idx has others"
    )


def _merge(name: str, each: torch.Tensor, share: Share, by_row: bool) -> torch.Tensor:
    """`each` has the projections first, and then the experts if there are any."""
    if name == "weight_shape":
        return each.new_tensor([share.n, share.k])
    if name.startswith("input_"):  # the widest range, so that no projection's input is clipped
        return each.amin(0) if name == "input_global_scale" else each.amax(0)
    same = bool((each == each[0]).all())
    if name.endswith("g_idx"):
        gr.require(same, f"its projections have different {name}")
        return each[0].clone()
    if same and not by_row:
        return each[0, ..., None, None].clone() if each.dim() > 1 else each[0].clone()
    rows = torch.tensor(share.rows, device=each.device)
    return each.movedim(0, -1).repeat_interleave(rows, -1)[..., None]


def has_row_scales(weight: gr.QTensor) -> bool:
    """Whether a reload needs `by_row` to keep this form, even if its projections' scales agree."""
    scales = weight.parts.get("global_scale", weight.parts["scales"])
    return scales.dim() > 1 and scales.shape[-2] > 1


def make_up(name: str, entry: Entry, tensor: torch.Tensor, act_order: bool) -> None:
    """Give an entry a valid value. The engines' dummy scales may be negative, or no number."""
    if name.endswith("global_scale") or name in ("weight_scale_2", "input_scale"):
        tensor.fill_(1)
    elif "scale" in name:
        tensor.fill_(2.0**-9 if entry.dtype.is_floating_point else 127 - 9)
    elif entry.dtype == torch.int32:
        tensor.fill_(0 if name.endswith("g_idx") and act_order else entry.fill)
