"""`Linear`: a layer whose product is routed."""

import weakref
from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import nn

from gemm_router.errors import InvalidRequest
from gemm_router.nn.parameter import QParameter
from gemm_router.ops.pack import check_x_dtype
from gemm_router.ops.pack import pack as pack_weight
from gemm_router.ops.route import run
from gemm_router.quant.qtensor import QTensor, unwrapped
from gemm_router.quant.saving import HEADER
from gemm_router.registry import registry
from gemm_router.routing.call.validate import check_columns, make_options
from gemm_router.routing.dispatch.fast_path import hit
from gemm_router.routing.ranking.layouts import usual_dtype
from gemm_router.spec.activations import Activation, output_columns
from gemm_router.spec.epilogue import Extras
from gemm_router.spec.formats import DENSE, DENSE_NAMES
from gemm_router.torch_internals import compiling, exporting, is_aliased


def _parameter(name: str, t: object) -> nn.Parameter:
    if not isinstance(t, torch.Tensor) or t.dtype not in DENSE_NAMES:
        got = getattr(t, "dtype", type(t).__name__)
        raise InvalidRequest(f"{name} must be a float32, float16 or bfloat16 tensor, got {got}")
    if t.grad_fn is not None:
        raise InvalidRequest(
            f"{name} is computed from a tensor that would lose its gradient; detach it"
        )
    return t if isinstance(t, nn.Parameter) else nn.Parameter(t.detach(), t.requires_grad)


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, QTensor):
        return list(value._parts.values())
    return [] if value is None else [value]


class Linear(nn.Linear):
    """`route` with a weight, a bias and the static options bound. They mean what they do there.

    The weight is packed into a `QTensor` that is also a frozen parameter, unless `pack` is false or
    it is dense and requires grad; a dense one then stays an ordinary parameter. An update through
    `.weight` or `load_state_dict` takes effect. A dense weight is saved as `nn.Linear` saves it,
    and a quantized one as `QTensor.state_dict` does, under `weight.`. `x_dtype` is a hint for
    `gr.pack` and a quantized weight's `dtype`, and follows `.half()` and its kin.
    """

    # What an earlier release's pickle lacks, and the two that no pickle has.
    _x_dtype: torch.dtype | None = None
    _last_weight: "weakref.ref[QParameter] | None" = None
    _lent: Collection[torch.UntypedStorage] = ()  # the memory that the caller gave it

    def __init__(
        self,
        weight: torch.Tensor | QTensor,
        bias: torch.Tensor | None = None,
        *,
        activation: Activation = None,
        act_quant: str | None = None,
        out_dtype: torch.dtype | None = None,
        backend: str | Collection[str] | None = None,
        pack: bool = True,
        x_dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        check_x_dtype(x_dtype)
        self._x_dtype = x_dtype
        self._options, self._packs = make_options(activation, act_quant, out_dtype, backend), pack
        registry.require_known(self._options.backend or ())
        self._parameters.update(weight=None, bias=None)
        if bias is not None:
            self.bias = _parameter("bias", bias)
        if isinstance(weight, QTensor) or (
            pack and isinstance(weight, torch.Tensor) and not weight.requires_grad
        ):
            self.weight = self._packed(weight)
        else:
            self.weight = _parameter("weight", weight)
        shape = tuple(self.weight.shape)
        if len(shape) not in (2, 3):
            raise InvalidRequest(f"a weight is [N, K] or [E, N, K], got shape {list(shape)}")
        check_columns(activation, shape[-2])
        if self.bias is not None and self.bias.shape not in (shape[:-1], shape[-2:-1]):
            raise InvalidRequest(f"bias has shape {list(self.bias.shape)}, not {list(shape[:-1])}")
        # A parameter that it adopts is its own, as with any module.
        lent = [given for given in (weight, bias) if not any(given is p for p in self.parameters())]
        self._lent = weakref.WeakSet(t.untyped_storage() for one in lent for t in _tensors(one))

    @property
    def weight(self) -> Any:
        """A `QTensor` that is also a parameter, or else a dense parameter."""
        own = self._parameters
        if "weight" not in own:  # pruning and its kin put an attribute or a buffer in its place
            return vars(self)["weight"] if "weight" in vars(self) else self.__getattr__("weight")
        weight = own["weight"]
        # `torch.export` puts dense fakes in place of parameters, but the graph needs the parts.
        if not (isinstance(weight, QTensor) or compiling()) and self._last_weight and exporting():
            return self._last_weight()
        return weight

    @weight.setter
    def weight(self, value: Any) -> None:
        vars(self)["weight"] = value

    @weight.deleter
    def weight(self) -> None:
        del vars(self)["weight"]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            if type(value) is QTensor:
                value = self._as_parameter(value)
            elif type(value) is torch.Tensor and isinstance(self._parameters.get(name), QTensor):
                del self._parameters[name]
            self._last_weight = weakref.ref(value) if type(value) is QParameter else None
        if name not in ("in_features", "out_features"):  # they follow the weight
            super().__setattr__(name, value)

    @property
    def in_features(self) -> int:  # type: ignore[override]
        """K."""
        return int(self.weight.shape[-1])

    @property
    def out_features(self) -> int:  # type: ignore[override]
        """The output's columns: N, or half of it under a GLU."""
        return output_columns(self.activation, self.weight.shape[-2])

    @property
    def activation(self) -> Activation:
        """The bound activation. Assigning to it takes effect on the next call."""
        return self._options.activation

    @activation.setter
    def activation(self, value: Activation) -> None:
        self._options = make_options(value, *self._options[1:])

    def forward(
        self,
        x: torch.Tensor | QTensor,
        *,
        row_scale: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
        offsets: torch.Tensor | None = None,
        saved: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Apply the layer."""
        # A module finds a parameter only after its usual look-up has raised, which is slow.
        own, options = self._parameters, self._options
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        weight: Any = own.get("weight")
        # Not `type(weight) is`, which Dynamo would check on every call in Python.
        weight = weight._held if isinstance(weight, QTensor) else self.weight
        extras = Extras(bias, 1.0, offsets, row_scale, residual, saved)
        if out is None and not compiling() and (y := hit(x, weight, extras, options)) is not None:
            return y
        return run(x, weight, extras, options, out)

    def extra_repr(self) -> str:
        weight = self.weight
        held = f"{weight.format}, {weight.layout}" if isinstance(weight, QTensor) else "parameter"
        options = [f"{name}={value!r}" for name, value in self._options._asdict().items() if value]
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return ", ".join([sizes, f"bias={self.bias is not None}", f"weight=({held})", *options])

    def _packed(self, weight: torch.Tensor | QTensor) -> Any:
        packed = bare = unwrapped(weight)
        if self._packs or not isinstance(bare, QTensor):
            activation, act_quant, _, backend = self._options
            hints: dict[str, Any] = {"activation": activation, "act_quant": act_quant}
            packed = pack_weight(bare, backend=backend, x_dtype=self._x_dtype, **hints)
        if type(weight) is not QParameter:
            return packed
        return weight if packed is bare else QParameter(packed, dtype=weight.dtype)

    def _as_parameter(self, weight: QTensor) -> QParameter:
        """Around aliases of the parts, so that `is_aliased` sees who else holds them."""
        # With no hint, float32 is the dtype that loses nothing in code that casts x to match.
        dtype = self._x_dtype or getattr(self._parameters.get("bias"), "dtype", None)
        aliases = weight._map(lambda part: part if part.requires_grad else part.detach())
        return QParameter(aliases, dtype=dtype if dtype in DENSE_NAMES else torch.float32)

    def _leave_lent_memory(self) -> None:
        """Copy whatever the caller gave and still holds. All else keeps its address."""
        weight = self.weight
        for t in (*_tensors(weight), *_tensors(self.bias)) if self._lent else ():
            if not t.is_meta and t.untyped_storage() in self._lent and is_aliased(t):
                place = weight._layout.empty if isinstance(weight, QTensor) else None
                t.data = (place(t.shape, t) if place else torch.empty_like(t)).copy_(t.detach())
        self._lent = ()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`.to()` and its kin. A quantized weight moves, and is never cast."""
        weight = self._parameters.get("weight")
        if not isinstance(weight, QParameter):
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]
        held = weight._held
        dtype = DENSE.get(held.format) or self._x_dtype or usual_dtype(held._operand)
        target, seen = (
            fn(torch.empty(1, dtype=t, device=held.device)) for t in (dtype, weight.dtype)
        )
        if recast := target.dtype != dtype and target.dtype in DENSE_NAMES:
            self._x_dtype = target.dtype
        if held.format in DENSE and (target.dtype, target.device) != (dtype, held.device):
            self.weight = self._packed(fn(held.dequantize(dtype)))
        elif held.device.type == "meta":  # to_empty
            self.weight = self._packed(
                held._map(lambda p: torch.zeros_like(p, device=target.device))
            )
        elif recast or target.device != held.device:
            self.weight = self._packed(held.to(target.device))
        elif target.is_cpu and target.is_shared():
            self._leave_lent_memory()
            weight.share_memory_()
        if seen.dtype != self.weight.dtype and seen.dtype in DENSE_NAMES:
            self.weight = QParameter(self.weight, dtype=seen.dtype)
        weight, self._parameters["weight"] = self.weight, None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = weight

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: v for name, v in state.items() if name not in ("_last_weight", "_lent")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if isinstance(weight := self.weight, QTensor):  # a pickle holds the plain layout
            # Release 0.1.0 kept it as an attribute. It comes first, as in `nn.Linear`.
            self._parameters = {"weight": None} | self._parameters
            self.weight = self._packed(weight)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weight, name = self._parameters.get("weight"), f"{prefix}weight"
        if isinstance(weight, QTensor) and weight.format in DENSE:
            destination[name] = weight.dequantize(DENSE[weight.format])
        elif isinstance(weight, QTensor):
            # A stock layer can neither load nor broadcast this shape. With no such entry, lenient
            # loaders such as `from_pretrained` would leave the layer random.
            destination[name] = torch.zeros(1, 1, 1, 1, dtype=weight.dtype, device="cpu")
            destination.update(weight.state_dict(f"{name}."))

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        name, weight = f"{prefix}weight", self._parameters.get("weight")
        mine = {key: t for key, t in state.items() if key == name or key.startswith(f"{name}.")}
        if mine or f"{prefix}bias" in state:
            self._leave_lent_memory()
        if isinstance(weight, QTensor):
            state = {key: t for key, t in state.items() if key not in mine}
            if not mine:
                missing.append(name if weight.format in DENSE else f"{name}.{HEADER}")
            else:
                try:
                    self._load_weight(weight, mine, name)
                except InvalidRequest as error:
                    errors.append(f"{name}: {error}")
            state[name] = self.weight  # which torch copies onto itself
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)

    def _load_weight(self, old: QTensor, entries: dict[str, torch.Tensor], name: str) -> None:
        if entries.keys() != {name}:
            new = QTensor.from_state_dict(entries, f"{name}.")
        elif isinstance(entries[name], QTensor):  # from `named_parameters`
            new = unwrapped(entries[name])
        elif old.format in DENSE:
            new = QTensor._dense(entries[name].to(DENSE[old.format]))
        else:
            raise InvalidRequest(
                f"the entry is dense, and the layer is {old.format}; load, then convert"
            )
        if new.shape != old.shape:
            raise InvalidRequest(f"the saved weight is {list(new.shape)}, not {list(old.shape)}")
        device = new.device if old.device.type == "meta" else old.device
        try:
            if device != old.device:
                raise InvalidRequest("a meta weight has no memory")
            old.copy_(new)
        except InvalidRequest:  # it was saved with other options, so it takes the old one's place
            self.weight = self._packed(new._map(lambda part: part.to(device, copy=True)))
