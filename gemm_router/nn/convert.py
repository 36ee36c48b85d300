"""`convert`: swaps a model's linear layers for routed ones."""

import collections
import fnmatch
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from gemm_router.errors import InvalidRequest
from gemm_router.kit.adapters import adapter_conflict
from gemm_router.nn.attention import MultiheadAttention
from gemm_router.nn.linear import Linear
from gemm_router.quant.quantize import quantize as quantize_tensor
from gemm_router.spec.formats import DENSE_NAMES
from gemm_router.spec.problem import extent


@dataclass(frozen=True)
class Conversion:
    """What `convert` did, by layer name.

    `tied` are those of the converted whose weight is shared, and so stayed a plain parameter.
    `skipped` gives the reason for each linear layer or attention that was left as it was.
    An attention's q, k and v count as one layer, `in_proj`.
    """

    converted: tuple[str, ...]
    tied: tuple[str, ...]
    skipped: dict[str, str]

    def __str__(self) -> str:
        lines = [f"layers converted: {len(self.converted)}, skipped: {len(self.skipped)}"]
        lines += [
            f"  {name}: converted, but its weight is tied, so it stays plain" for name in self.tied
        ]
        return "\n".join(lines + [f"  {name}: {reason}" for name, reason in self.skipped.items()])


def _listed(name: str, skip: Collection[str]) -> bool:
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in skip)


def _obstacle(layer: nn.Module, names: list[str], skip: Collection[str]) -> str | None:
    """Why a linear layer or an attention must stay as it is."""
    attends = isinstance(layer, nn.MultiheadAttention)
    stock = nn.MultiheadAttention if attends else nn.Linear
    if any(_listed(name, skip) for name in names):
        return "skip names it"
    if "" in names:
        cure = "put it in an nn.Sequential" if attends else "use gr.Linear"
        return f"it is the model itself, which cannot be swapped in place; {cure}"
    if type(layer) not in (stock, NonDynamicallyQuantizableLinear):
        return f"it is a {type(layer).__name__}, which may do more than nn.{stock.__name__}"
    if "forward" in vars(layer) or any(
        name.endswith("_hooks") and hooks for name, hooks in vars(layer).items()
    ):
        return "it has hooks, or a forward of its own"
    if attends:
        if layer.bias_k is not None or layer.add_zero_attn:
            return "it has add_bias_kv or add_zero_attn"
        if reason := _obstacle(
            layer.get_submodule("out_proj"), [f"{n}.out_proj" for n in names], skip
        ):
            return f"out_proj: {reason}"
    elif layer._modules or layer._buffers or layer._parameters.keys() != {"weight", "bias"}:
        return "it holds more than a weight and a bias"
    weights = [p for name, p in layer.named_parameters() if name.endswith("weight")]
    if any(type(p) is not nn.Parameter for p in layer.parameters()):
        return "its parameters are a tensor subclass"
    if weights[0].dtype not in DENSE_NAMES:
        return f"its weight is {weights[0].dtype}"
    return "its weight has no values yet" if weights[0].is_meta else None


def _tied_layers(model: nn.Module) -> set[nn.Module]:
    """The modules with a weight whose memory another parameter or buffer also covers."""
    spans = collections.defaultdict(list)
    for module in model.modules():
        for name, t in (*module._parameters.items(), *module._buffers.items()):
            if (
                t is not None
                and type(t) in (torch.Tensor, nn.Parameter)
                and t.layout == torch.strided
            ):
                reach = extent(t.shape, t.stride()) * t.element_size()
                spans[t.device].append((t.data_ptr(), t.data_ptr() + reach, module, name))
    tied = set()
    for every in spans.values():
        running: list[tuple[int, int, nn.Module, str]] = []
        for span in sorted(every, key=lambda span: span[0]):
            running = [other for other in running if other[1] > span[0]] + [span]
            if len(running) > 1:
                tied |= {module for _, _, module, name in running if name.endswith("weight")}
    return tied


def _leave_fused_paths(model: nn.Module) -> None:
    """torch's encoder hands its layers' weights to one kernel of its own, unless these are off."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and any(
            isinstance(child, Linear) for child in module.modules()
        ):
            whole = isinstance(module, nn.TransformerEncoder)
            setattr(module, "use_nested_tensor" if whole else "activation_relu_or_gelu", False)


def convert(
    model: nn.Module, quantize: str | None = None, skip: Collection[str] = (), **options: Any
) -> Conversion:
    """Swap the model's `nn.Linear` layers for `gr.Linear`, in place. If it raises, nothing changed.

    `quantize` is a format, and `options` go to `gr.quantize` with it. `skip` holds names, or shell
    patterns, for a layer or any module above it: `"lm_head"`, `"layers.0"`, `"*_proj"`.
    Only exact `nn.Linear`s and `nn.MultiheadAttention`s with no hooks are swapped, and tied weights
    stay plain and tied.
    """
    if not isinstance(model, nn.Module):
        raise InvalidRequest(f"convert takes an nn.Module, got {type(model).__name__}")
    skip = [skip] if isinstance(skip, str) else skip
    if not isinstance(skip, Collection) or not all(isinstance(name, str) for name in skip):
        raise InvalidRequest(f"skip={skip!r} is not a list of names")
    if quantize is not None:
        quantize_tensor(torch.zeros(1, 32, dtype=torch.float32, device="cpu"), quantize, **options)
    elif options:
        raise InvalidRequest(f"{', '.join(options)} needs quantize=")

    places: dict[Any, list[str]] = collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        stock = isinstance(module, nn.Linear | nn.MultiheadAttention)
        if stock and not isinstance(module, Linear | MultiheadAttention):
            places[module].append(name)
    tied, skipped, swaps = _tied_layers(model), dict[str, str](), dict[Any, nn.Module]()

    def routed(
        weight: torch.Tensor, bias: torch.Tensor | None = None, plain: bool = False
    ) -> Linear:
        shrinks = quantize is not None and not plain
        held = quantize_tensor(weight, str(quantize), **options) if shrinks else weight
        return Linear(held, bias, pack=not plain, x_dtype=weight.dtype)

    def swap(layer: Any) -> nn.Module:
        if isinstance(layer, nn.Linear):
            return routed(layer.weight, layer.bias, layer in tied).train(layer.training)
        own = [p for name, p in layer.named_parameters(recurse=False) if name.endswith("weight")]
        stays = layer in tied or (quantize is None and any(p.requires_grad for p in own))
        out_proj = swaps[layer.out_proj] = swaps.get(layer.out_proj) or swap(layer.out_proj)
        return MultiheadAttention(layer, out_proj, None if stays else routed).train(layer.training)  # type: ignore[arg-type]

    for layer, names in places.items():  # an attention comes before its `out_proj`
        parents = [model.get_submodule(name.rpartition(".")[0]) for name in names if name]
        if layer in swaps:
            continue
        if reason := next(filter(None, (adapter_conflict(model, n) for n in names)), None):
            skipped |= dict.fromkeys(names, reason)
        elif any(isinstance(parent, nn.MultiheadAttention) for parent in parents):
            skipped |= dict.fromkeys(names, "its attention is skipped, and never calls it")
        elif reason := _obstacle(layer, names, skip):
            skipped |= dict.fromkeys(names, reason)
        else:
            try:
                swaps[layer] = swap(layer)
            except InvalidRequest as error:
                raise InvalidRequest(f"{names[0]}: {error}") from None

    converted, kept_plain = list[str](), list[str]()
    for layer in filter(swaps.__contains__, places):
        for name in places[layer]:
            model.set_submodule(name, swaps[layer])
            converted.append(name if isinstance(layer, nn.Linear) else f"{name}.in_proj")
            kept_plain += converted[-1:] if layer in tied else []
    _leave_fused_paths(model)
    return Conversion(tuple(converted), tuple(kept_plain), skipped)
