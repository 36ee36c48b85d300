"""The activations, each defined once in torch operations that work in any float type."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import ClassVar, Self, TypeAlias

import torch
import torch.nn.functional as F

from gemm_router.errors import InvalidRequest

_GELU_IS_X = 10  # from here on, even in float64


def _gelu(x: torch.Tensor, approximate: str = "none") -> torch.Tensor:
    y = F.gelu(x, approximate=approximate)
    # With AVX-512, torch's exact one overflows near float32's limit, and makes NaN of infinity.
    return torch.where(x > _GELU_IS_X, x, y) if x.is_cpu and approximate == "none" else y


POINTWISE: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": torch.relu,
    "gelu": _gelu,
    "gelu_tanh": functools.partial(_gelu, approximate="tanh"),
    "silu": F.silu,
    "relu2": lambda x: torch.relu(x).square(),
}
# Layout to the columns in each run of gates. `halves` has one run, of N/2.
GLU_LAYOUTS = {"halves": -1, "interleaved": 1, "blocks32": 32}
_FLOAT32 = torch.finfo(torch.float32)


@dataclass(frozen=True)
class GLU:
    """A gated activation: N columns of gates and ups make N/2 of output.

    `layout` places the gates: `"halves"` (the first N/2), `"interleaved"` (the even columns) or
    `"blocks32"` (0 to 31, 64 to 95, and so on).
    """

    name: ClassVar[str]
    layout: str = field(default="halves", kw_only=True)
    # Every field, as text. It is how the activation travels through a traced graph.
    text: str = field(init=False, repr=False, compare=False)

    def __new__(cls, *_: object, **__: object) -> Self:
        # Without one, torch 2.11's compiler pairs positional arguments with the fields in their
        # order, keyword-only ones too.
        return object.__new__(cls)

    def _settle(self, *parameters: object) -> None:
        if not isinstance(self.layout, str) or self.layout not in GLU_LAYOUTS:
            raise InvalidRequest(f"layout={self.layout!r} is not one of {', '.join(GLU_LAYOUTS)}")
        words = [self.name, self.layout, *[f"{value}" for value in parameters]]
        object.__setattr__(self, "text", " ".join(words))

    def _number(self, name: str, value: float, *, positive: bool) -> float:
        """Store a parameter as a float. Kernels hold it in float32, so it must fit there."""
        least = _FLOAT32.tiny if positive else _FLOAT32.min
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not least <= value <= _FLOAT32.max
        ):
            bounds = "finite and above 0" if positive else "finite"
            raise InvalidRequest(f"{name}={value!r} must be a number, {bounds} in float32")
        object.__setattr__(self, name, float(value))
        return float(value)

    def combine(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        """The output, from gates and ups of the same shape."""
        raise NotImplementedError

    def slopes(self, gate: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The output's derivatives by the gate and by the up."""
        raise NotImplementedError

    def split(self, both: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The gate columns and the up columns."""
        runs = both.unflatten(-1, self._runs(both.shape[-1] // 2, 2))
        return runs[..., 0, :].flatten(-2), runs[..., 1, :].flatten(-2)

    def join(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        """The inverse of `split`."""
        *rows, half = gate.shape
        runs = *rows, *self._runs(half, 1)  # a batched gradient has no `unflatten`
        return torch.cat([gate.reshape(runs), up.reshape(runs)], -2).reshape(*rows, 2 * half)

    def _runs(self, half: int, sides: int) -> tuple[int, int, int]:
        run = GLU_LAYOUTS[self.layout]
        return (1, sides, half) if run < 0 else (half // run, sides, run)

    def __call__(self, both: torch.Tensor) -> torch.Tensor:
        """Apply it to a tensor of gates and ups."""
        return self.combine(*self.split(both))


def _swish_slope(x: torch.Tensor) -> torch.Tensor:
    return torch.sigmoid(x) * (1 + x * torch.sigmoid(-x))


@dataclass(frozen=True)
class SwiGLU(GLU):
    """`silu(G) * U`."""

    name: ClassVar[str] = "swiglu"

    def __post_init__(self) -> None:
        self._settle()

    def combine(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return F.silu(gate) * up

    def slopes(self, gate: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return _swish_slope(gate) * up, F.silu(gate)


@dataclass(frozen=True)
class GeGLU(GLU):
    """`gelu(G) * U`. `approximate` is `"none"` or `"tanh"`, as in torch."""

    name: ClassVar[str] = "geglu"
    approximate: str = "none"

    def __post_init__(self) -> None:
        if self.approximate not in ("none", "tanh"):
            raise InvalidRequest(f"approximate={self.approximate!r} is not 'none' or 'tanh'")
        self._settle(self.approximate)

    def combine(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return _gelu(gate, self.approximate) * up

    def slopes(self, gate: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        by_gate = torch.ops.aten.gelu_backward(up, gate, approximate=self.approximate)
        return by_gate, _gelu(gate, self.approximate)


@dataclass(frozen=True)
class ClampedSwiGLU(GLU):
    """gpt-oss's activation: `g * sigmoid(alpha * g) * (clamp(U, ±limit) + offset)`.

    `g` is `min(G, limit)`.
    """

    name: ClassVar[str] = "clamped_swiglu"
    alpha: float = 1.702
    limit: float = 7.0
    offset: float = 1.0

    def __post_init__(self) -> None:
        self._settle(
            self._number("alpha", self.alpha, positive=False),
            self._number("limit", self.limit, positive=True),
            self._number("offset", self.offset, positive=False),
        )

    def combine(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.offset)

    def slopes(self, gate: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        g, u = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        by_gate = _swish_slope(self.alpha * g) * (u + self.offset)
        return by_gate * (g == gate), g * torch.sigmoid(self.alpha * g) * (u == up)


@dataclass(frozen=True)
class SituGLU(GLU):
    """`beta1 * tanh(G / beta1) * sigmoid(G) * beta2 * tanh(U / beta2)`."""

    name: ClassVar[str] = "situglu"
    beta1: float = 4.0
    beta2: float = 25.0

    def __post_init__(self) -> None:
        self._settle(
            self._number("beta1", self.beta1, positive=True),
            self._number("beta2", self.beta2, positive=True),
        )

    def combine(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gated = self.beta1 * torch.tanh(gate / self.beta1) * torch.sigmoid(gate)
        return gated * (self.beta2 * torch.tanh(up / self.beta2))

    def slopes(self, gate: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        g, u = torch.tanh(gate / self.beta1), torch.tanh(up / self.beta2)
        opened = torch.sigmoid(gate)
        by_gate = opened * (1 - g * g + self.beta1 * g * torch.sigmoid(-gate))
        return by_gate * (self.beta2 * u), self.beta1 * g * opened * (1 - u * u)


GLUS: dict[str, type[GLU]] = {c.name: c for c in (SwiGLU, GeGLU, ClampedSwiGLU, SituGLU)}


@dataclass(frozen=True)
class DGLU:
    """The backward epilogue of `glu`.

    The product is the gradient at the GLU's output, with N columns. `saved=` holds the forward
    `alpha * x @ weight.T + bias`, and the result is the gradient there: 2N columns in its layout.
    """

    glu: GLU

    def __post_init__(self) -> None:
        if type(self.glu) not in (SwiGLU, GeGLU, ClampedSwiGLU, SituGLU):
            raise InvalidRequest(f"DGLU takes a gated activation, got {self.glu!r}")

    @property
    def name(self) -> str:
        """The GLU's name after a `d`."""
        return f"d{self.glu.name}"

    @property
    def layout(self) -> str:
        """The GLU's layout."""
        return self.glu.layout

    def __call__(self, gradient: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        """Carry a gradient back through the GLU."""
        by_gate, by_up = self.glu.slopes(*self.glu.split(saved))
        return self.glu.join(gradient * by_gate, gradient * by_up)


Activation: TypeAlias = str | GLU | DGLU | None


def to_text(activation: object) -> str:
    """An activation as text. Raises for anything else, a subclass too: kernels would ignore it."""
    if activation is None:
        return ""
    if isinstance(activation, str) and activation in POINTWISE:
        return activation
    if isinstance(activation, GLU) and type(activation) in (SwiGLU, GeGLU, ClampedSwiGLU, SituGLU):
        return activation.text
    if type(activation) is DGLU:
        return "d" + activation.glu.text
    known = ", ".join([*map(repr, POINTWISE), *(f"gr.{c.__name__}()" for c in GLUS.values())])
    raise InvalidRequest(f"unknown activation {activation!r}; known: {known}, gr.DGLU(glu)")


def from_text(text: str) -> Activation:
    """The inverse of `to_text`."""
    if not text or text in POINTWISE:
        return text or None
    name, layout, *words = text.split()
    parameters = [word if word.isalpha() else float(word) for word in words]
    glu = GLUS[name.removeprefix("d")](*parameters, layout=layout)
    return glu if name in GLUS else DGLU(glu)


def output_columns(activation: Activation, n: int) -> int:
    """The columns that `activation` makes of `n`."""
    if isinstance(activation, GLU):
        return n // 2
    return 2 * n if isinstance(activation, DGLU) else n
