"""What peft needs of a converted model, whether it attaches an adapter before or afterwards.

It finds layers by their stock names, and puts a wrapper in each one's place, with the layer as the
wrapper's `base_layer`.
"""

import warnings
from typing import Any

import torch
from torch import nn

import gemm_router as gr

_WRAPPED = ("base_layer", "original_module")


def is_wrapper(module: object) -> bool:
    """Whether it is a layer with an adapter."""
    return hasattr(type(module), "get_base_layer")


def stock_name(name: str) -> str:
    """The name that a module had before it was wrapped."""
    while name.rpartition(".")[2] in _WRAPPED:
        name = name.rpartition(".")[0]
    return name


def untranspose(model: nn.Module, transposed: type) -> None:
    """Tell the adapters of that class's layers that their weights are now `[N, K]`."""
    wrapper: Any
    for wrapper in filter(is_wrapper, model.modules()):
        for part in wrapper.modules() if isinstance(wrapper.get_base_layer(), transposed) else ():
            if hasattr(part, "fan_in_fan_out"):
                part.fan_in_fan_out = False


def warn_of_experts(name: str) -> None:
    """peft's wrapper for a linear layer would never be called, and has one matrix for them all."""
    text = (
        f"routed experts take no adapter, so their {name} has none; to adapt them, attach the "
        "adapter before load, or give load skip=['experts']"
    )
    warnings.warn(text, gr.RouterWarning, stacklevel=3)


class Projection(gr.Linear):
    """An MLP's gate, its up, or both."""

    @property
    def out_features(self) -> int:  # type: ignore[override]
        """The weight's rows, which are an adapter's too. The GLU follows the adapter."""
        return int(self.weight.shape[0])

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Under `low_cpu_mem_usage`, peft makes the usual one discard a parameter's values."""
        self._parameters[name] = param

    def like(self, weight: torch.Tensor | gr.QTensor, bias: torch.Tensor | None) -> "Projection":
        """Another with the same options, and no activation."""
        options: Any = {"act_quant": self._options.act_quant, "x_dtype": self.weight.dtype}
        return Projection(weight, bias, **options).train(self.training)

    def before_activation(self, x: torch.Tensor) -> torch.Tensor:
        """The product and the bias."""
        return gr.route(x, self.weight, self.bias, act_quant=self._options.act_quant)


class Half(nn.Linear):
    """Stands under the name of a gate or an up while the two are one layer, and owns nothing."""

    _whole: Projection
    _index: int

    def __init__(self, whole: Projection, index: int) -> None:
        nn.Module.__init__(self)
        vars(self).update(_whole=whole, _index=index, training=whole.training)
        self.in_features, self.out_features = whole.in_features, whole.out_features // 2

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """A view of its rows."""
        return self._whole.weight.chunk(2)[self._index]

    @property
    def bias(self) -> Any:  # type: ignore[override]
        """Likewise."""
        return None if self._whole.bias is None else self._whole.bias.chunk(2)[self._index]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Its columns of the whole product."""
        return self._whole.before_activation(input).chunk(2, -1)[self._index]

    def become(self, layer: Projection) -> None:
        """Turn into that layer, since a wrapper already holds this object. Its hooks stay."""
        hooks = {name: value for name, value in vars(self).items() if "_hook" in name}
        self.__class__, self.__dict__ = Projection, vars(layer) | hooks  # type: ignore[assignment]
