"""Finds which of a model's weights are one and the same."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn


def tied_groups(
    model: Any, stored: Collection[str], shared: Mapping[str, str]
) -> dict[str, list[str]]:
    """For each tied parameter, the names of all that it is tied to, its own among them.

    `stored` are the weights that a checkpoint still holds, and `shared` is `untie_stored`'s result.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    places = collections.defaultdict(list)
    for name, parameter in parameters.items():
        if type(parameter) is nn.Parameter and not parameter.is_meta:
            places[parameter.device, parameter.data_ptr()].append(name)
    pairs = [(first, other) for first, *rest in places.values() for other in rest]
    pairs += shared.items()
    # The config may have changed since the load, but it cannot be asked while weights are hidden.
    declared = model.all_tied_weights_keys if stored else model.get_expanded_tied_weights_keys(True)
    pairs += [pair for pair in declared.items() if _may_be_one(*map(parameters.get, pair))]
    groups: dict[str, list[str]] = {}
    for one, other in pairs:
        group = sorted({*groups.get(one, [one]), *groups.get(other, [other])})
        groups |= dict.fromkeys(group, group)
    return groups


def _may_be_one(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    """Some configs, such as Flan-T5's, declare a tie between weights that differ."""
    if one is None or other is None or one is other or one.is_meta or other.is_meta:
        return True
    return one.shape == other.shape and torch.equal(one, other.to(one.device, one.dtype))


def untie_stored(model: Any, stored: Collection[str], present: Collection[str]) -> dict[str, str]:
    """Stop the coming load from tying any quantized weight, since it will not see those.

    `stored` are a checkpoint's quantized weights, and `present` its other tensors. Returns each
    weight that the checkpoint lacks because it is tied, with the stored one that it stands for.
    """
    ties, shared = model.all_tied_weights_keys, dict[str, str]()
    for source in set(ties.values()):
        group = [source, *(target for target in ties if ties[target] == source)]
        held = [name for name in group if name in stored or name in present]
        if held and held[0] in stored:
            shared |= {name: held[0] for name in group if name not in held}
        for target in group[1:]:
            if target in stored or (held and held[0] in stored):
                del ties[target]
    return shared
