"""Which layers of a model must stay as they are, for the sake of peft's adapters.

peft takes seconds to import, so its classes are known by their attributes.
"""

from torch import nn


def adapter_conflict(model: nn.Module, name: str) -> str | None:
    """Why an adapter forbids replacing the submodule of that name, if one does."""
    module = model
    for step in name.split(".") if name else ():
        kind, child = type(module), module.get_submodule(step)
        wraps = hasattr(kind, "adapter_layer_names")
        if wraps or hasattr(kind, "active_peft_config"):
            if step not in ("base_layer", "original_module", "base_model"):
                return "it is part of an adapter"
            if wraps and (hasattr(kind, "get_param") or isinstance(child, nn.MultiheadAttention)):
                return "its adapter rewrites its weights in every call"
        module = child
    return None
