"""Says what a stock module computes, where that is certain. Each doubt is a `gr.Unsupported`."""

import inspect
import types
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import activations, pytorch_utils
from transformers.integrations import moe

import gemm_router as gr

LINEAR = (nn.Linear, pytorch_utils.Conv1D)
GLU = gr.SwiGLU | gr.GeGLU | gr.ClampedSwiGLU
_GLUS: dict[type, GLU] = {
    nn.SiLU: gr.SwiGLU(),
    activations.SiLUActivation: gr.SwiGLU(),
    activations.GELUActivation: gr.GeGLU(),
    activations.GELUTanh: gr.GeGLU("tanh"),
    activations.NewGELUActivation: gr.GeGLU("tanh"),
    activations.AccurateGELUActivation: gr.GeGLU("tanh"),
}
_RELUS: dict[type, str] = {nn.ReLU: "relu", activations.ReLUSquaredActivation: "relu2"}
_CLAMPED_GATE = ("transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts._apply_gate")
_LLAMA4 = ("transformers.models.llama4.modeling_llama4", "Llama4TextExperts")


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it may do more than its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def require_unhooked(module: nn.Module) -> None:
    """Refuse a module that has hooks, or a `forward` of its own."""
    gr.require(not is_hooked(module), "it has hooks, or a forward of its own")


def _glu(activation: Any) -> GLU:
    name = type(activation).__name__
    gr.require(type(activation) in _GLUS, f"its activation is {name}, which no epilogue has")
    require_unhooked(activation)
    return _GLUS[type(activation)]


def _pointwise(activation: Any) -> str:
    if type(activation) in _RELUS:
        require_unhooked(activation)
        return _RELUS[type(activation)]
    return {gr.SwiGLU(): "silu", gr.GeGLU(): "gelu"}.get(_glu(activation), "gelu_tanh")


class _Term:
    """Stands for a tensor, and allows only what a gated MLP does to one."""

    def __init__(self, *formula: Any) -> None:
        self.formula = formula

    def __mul__(self, other: "_Term") -> "_Term":
        return _Term("*", self.formula, other.formula)

    def __bool__(self) -> bool:
        raise TypeError("a term has no value")

    def chunk(self, chunks: int, dim: int = 0) -> list["_Term"]:
        return [_Term("chunk", index, chunks, dim, self.formula) for index in range(chunks)]


class Gated(NamedTuple):
    """A gated MLP's children by name. `inputs` is gate and up, or the one layer that has both."""

    inputs: tuple[str, ...]
    output: str
    glu: GLU


def _formula(module: nn.Module) -> Any:
    """What `forward` makes of its one argument, when all it can see of `self` is the children.

    A branch on a setting, on `training` or on a value therefore fails, and gives None.
    """
    forward: Any = type(module).forward
    children = {
        name: lambda term, name=name: _Term("call", name, term.formula) for name in module._modules
    }
    try:
        if len(inspect.signature(forward).parameters) == 2:
            return forward(types.SimpleNamespace(**children), _Term("x")).formula
    except Exception:
        return None
    return None


def looks_gated(module: nn.Module) -> bool:
    """Whether its children suggest a gated MLP, so that leaving it unfused is worth a report."""
    linear = [name for name, child in module.named_children() if isinstance(child, nn.Linear)]
    named = {"gate_proj", "gate_up_proj", "wi_0", "w3"} & set(linear)
    return len(linear) in (2, 3) and (bool(named) or _gated(_formula(module)) is not None)


def _gated(formula: Any) -> tuple[tuple[str, ...], str, str] | None:
    match formula:
        case ("call", down, ("*", one, other)):
            for pair in ((one, other), (other, one)):
                match pair:
                    case ("call", act, ("call", gate, ("x",))), ("call", up, ("x",)):
                        return (gate, up), act, down
                    case (
                        ("call", act, ("chunk", 0, 2, -1, ("call", both, ("x",)) as whole)),
                        ("chunk", 1, 2, -1, same),
                    ) if same == whole:
                        return (both,), act, down
    return None


def gated_mlp(module: nn.Module) -> Gated:
    """The parts of a module that computes `down(activation(gate(x)) * up(x))`, and only that."""
    found = _gated(_formula(module))
    if found is None:
        raise gr.Unsupported("its forward may do more than down(act(gate(x)) * up(x))")
    inputs, act, down = found
    require_unhooked(module)
    alone = sorted([*inputs, act, down]) == sorted(module._modules)
    gr.require(alone and not module._parameters and not module._buffers, "it holds more than that")
    return Gated(inputs, down, _glu(getattr(module, act)))


class Activated(NamedTuple):
    """The children of `last(act(first(x)))` by name, the class of `act`, and its epilogue."""

    first: str
    act: str
    last: str | None
    kind: type
    activation: str


def activated(module: nn.Module) -> Activated | None:
    """The parts of a module that computes only that, with or without `last`."""
    children: dict[str, Any] = module._modules
    known = [name for name, child in children.items() if type(child) in _GLUS | _RELUS]
    if len(known) != 1 or is_hooked(children[act := known[0]]):
        return None
    last, formula = None, _formula(module)
    if formula and formula[0] == "call" and formula[1] != act:
        _, last, formula = formula
    match formula:
        case ("call", called, ("call", first, ("x",))) if called == act:
            return Activated(first, act, last, type(children[act]), _pointwise(children[act]))
    return None


def looks_like_experts(module: nn.Module) -> bool:
    """Whether it holds stacked experts, of a known kind or not."""
    stacked = any(p.dim() == 3 for p in module.parameters(recurse=False))
    return experts_layout(module) is not None or (stacked and "Expert" in type(module).__name__)


def is_llama4_experts(module: nn.Module) -> bool:
    """Llama 4's experts lack transformers' interface, so they are known by their class."""
    return (type(module).__module__, type(module).__qualname__) == _LLAMA4


class ExpertsLayout(NamedTuple):
    """How a stock layer holds its stacks."""

    transposed: bool  # as `[E, K, N]`
    interleaved: bool  # with gate and up in alternate columns
    has_bias: bool
    has_gate: bool = True


def experts_layout(module: Any) -> ExpertsLayout | None:
    """None, unless it is a layer of experts whose layout is known."""
    if is_llama4_experts(module):
        return ExpertsLayout(transposed=True, interleaved=False, has_bias=False)
    if hasattr(module, "is_concatenated"):
        interleaved = module.has_gate and not module.is_concatenated
        return ExpertsLayout(module.is_transposed, interleaved, module.has_bias, module.has_gate)
    return None


def experts_activation(module: Any) -> GLU | str:
    """The activation of Llama 4's experts, or of those that use transformers' interface."""
    if is_llama4_experts(module):
        require_unhooked(module)
        return _glu(module.act_fn)
    declared = type(module).forward.__code__.co_filename == moe.__file__
    gr.require(declared, "it does not use transformers' experts interface")
    require_unhooked(module)
    gr.require(not module.has_post_expert_norm, "it has a norm after each expert")
    gr.require(not module._is_expert_parallel, "its experts are spread over ranks")
    known = {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
    known |= {f"{name}_bias" for name in known if module.has_bias}
    gr.require(set(module.state_dict()) <= known, "it holds more than weights and biases")
    if not module.has_gate:
        return _pointwise(module.act_fn)
    gate = getattr(module._apply_gate, "__func__", module._apply_gate)
    if (gate.__module__, gate.__qualname__) == _CLAMPED_GATE:
        return gr.ClampedSwiGLU(module.alpha, module.limit, layout="interleaved")
    gr.require(gate is moe._default_apply_gate, "it has a gating function of its own")
    return _glu(module.act_fn)


def require_ordinary(tensor: torch.Tensor) -> None:
    """Refuse a weight or bias that the router cannot take as it is."""
    kind = type(tensor)
    gr.require(kind in (nn.Parameter, torch.Tensor), f"it holds a {kind.__name__}")
    floats = (torch.float32, torch.float16, torch.bfloat16)
    gr.require(tensor.dtype in floats, f"its weight is {tensor.dtype}")
    gr.require(not tensor.is_meta, "its weight is offloaded, or has no values yet")
