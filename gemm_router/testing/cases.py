"""The problems that the suite poses. A backend's features select those that apply to it."""

import functools
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch

from gemm_router.device import Device, probe
from gemm_router.ops.explain import call_of
from gemm_router.quant.layouts import SWIZZLED_LAYOUT
from gemm_router.quant.parts import describe_parts, plain_parts
from gemm_router.quant.qtensor import QTensor
from gemm_router.quant.quantize import quantize
from gemm_router.routing.call.derive import derive
from gemm_router.routing.key import Call
from gemm_router.spec import activations as acts
from gemm_router.spec.formats import (
    ACT_QUANTS,
    DENSE,
    FORMATS,
    SWIZZLED,
    WHOLE,
    Operand,
    count_blocks,
)
from gemm_router.spec.problem import Problem


@functools.lru_cache(maxsize=512, typed=True)
def _storage(stack: tuple[int, ...], dtype: torch.dtype, format: str, **options: Any) -> Operand:
    """A key holds no values, so one quantized value tells all that a whole weight would."""
    return quantize(
        torch.zeros(*stack, 1, 1, dtype=dtype, device="cpu"), format, **options
    )._operand


@dataclass(frozen=True)
class Case:
    """One problem, of sizes `m`, `n` and `k`. `format` is the weight's, or None for `dtype`.

    `options` go to `gr.quantize`. `parts` adds `g_idx`, `input_scale`, or a `global_scale` for each
    row. `operands` holds any of `bias`, `bias:f32`, `bias:groups`, `alpha`, `alpha:tensor`,
    `alpha:groups`, `row_scale` and `residual`. With `x_format`, `x` arrives quantized, and
    `x_parts` gives it `g_idx`, a `global_scale` for each row, or `swizzled` scales. `memory` is how
    dense operands lie, and `stacked` gives `x` a leading dimension. `form`, `groups`,
    `activation`, `act_quant` and `out_dtype` are as in `gr.Problem`, with dtypes by name.
    """

    m: int
    n: int
    k: int
    dtype: str = "bf16"
    format: str | None = None
    options: tuple[tuple[str, Any], ...] = ()
    parts: tuple[str, ...] = ()
    form: Literal["plain", "batched", "grouped"] = "plain"
    groups: int = 1
    activation: acts.Activation = None
    operands: tuple[str, ...] = ()
    out_dtype: str | None = None
    act_quant: str | None = None
    x_format: str | None = None
    memory: Literal["contiguous", "stacked", "padded", "transposed", "misaligned"] = "contiguous"
    x_parts: tuple[str, ...] = ()

    def __str__(self) -> str:
        values = [
            getattr(self, f.name) for f in fields(self)[4:] if getattr(self, f.name) != f.default
        ]
        words = [acts.to_text(v) if isinstance(v, acts.GLU | acts.DGLU) else str(v) for v in values]
        text = " ".join([f"{self.m}x{self.n}x{self.k}", self.dtype, *words])
        return "-".join(text.translate(str.maketrans("", "", "(),'")).split())

    def _dense(self, *shape: int) -> torch.Tensor:
        *outer, rows, k = shape
        dtype = DENSE[self.dtype]
        if self.memory == "transposed":
            return torch.empty(*outer, k, rows, dtype=dtype, device="cpu").mT
        skip, pad = {"padded": (0, 64), "misaligned": (1, 1)}.get(self.memory, (0, 0))
        return torch.empty(*outer, rows, k + pad, dtype=dtype, device="cpu")[..., skip : skip + k]

    def _blank(
        self, shape: tuple[int, ...], format: str, names: tuple[str, ...], **options: Any
    ) -> QTensor:
        *stack, rows, k = shape
        of = _storage(tuple(stack), DENSE[self.dtype], format, **options)
        assert of.block is not None
        of = of._replace(shape=shape, scale_shape=(*stack, *map(count_blocks, (rows, k), of.block)))
        extra = {
            "g_idx": ((k,), torch.int32),
            "input_scale": (stack, torch.float32),
            "global_scale": ((*stack, rows, 1), torch.float32),
        }
        forms = plain_parts(of) | {name: extra[name] for name in names if name != SWIZZLED}
        parts = {
            name: torch.empty(size, dtype=dtype, device="cpu")
            for name, (size, dtype) in forms.items()
        }
        spare = FORMATS[format].codes.spare(k)
        made = QTensor(*describe_parts(format, parts, spare=spare, block=of.block))
        return made._in_layout(SWIZZLED_LAYOUT) if SWIZZLED in names else made

    def _weight(self) -> torch.Tensor | QTensor:
        shape = (self.n, self.k) if self.form == "plain" else (self.groups, self.n, self.k)
        if self.format is None:
            return self._dense(*shape)
        return self._blank(shape, self.format, self.parts, **dict(self.options))

    def call(self) -> Call:
        """The key of a call on the CPU that poses it."""
        rows = (self.groups, self.m) if self.form == "batched" else (self.m,)
        if self.memory == "stacked" and self.form == "plain":
            rows = (2, self.m)
        out_dtype, groups = DENSE[self.out_dtype or self.dtype], self.groups
        out_shape = (*rows, acts.output_columns(self.activation, self.n))

        def blank(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=dtype, device="cpu")

        every = {
            "bias": blank(DENSE[self.dtype], self.n),
            "bias:f32": blank(torch.float32, self.n),
            "bias:groups": blank(DENSE[self.dtype], groups, self.n),
            "alpha": 0.5,
            "alpha:tensor": blank(torch.float32),
            "alpha:groups": blank(torch.float32, groups),
            "row_scale": blank(torch.float32, *rows),
            "residual": blank(out_dtype, *out_shape),
        }
        x = self._dense(*rows, self.k)
        return call_of(
            self._blank(tuple(x.shape), self.x_format, self.x_parts) if self.x_format else x,
            self._weight(),
            activation=self.activation,
            offsets=blank(torch.int32, groups) if self.form == "grouped" else None,
            saved=blank(out_dtype, *out_shape) if isinstance(self.activation, acts.DGLU) else None,
            act_quant=self.act_quant,
            out_dtype=out_dtype,
            **{name.partition(":")[0]: every[name] for name in self.operands},
        )

    def problem(self, device: Device | torch.device | str = "cpu") -> Problem:
        """What a backend is asked, on any device, with the weight in the plain layout."""
        found = probe(device)
        return derive(self.call().on(found.torch), found)


_GLUS = [
    kind(*parameters, layout=layout)
    for kind, parameters in [
        (acts.SwiGLU, ()),
        (acts.GeGLU, ()),
        (acts.GeGLU, ("tanh",)),
        (acts.ClampedSwiGLU, (1.5, 3.0, 0.5)),  # none of these are the defaults, which hide a bug
        (acts.SituGLU, (1.5, 3.0)),
    ]
    for layout in acts.GLU_LAYOUTS
]
_ACTIVATIONS: list[acts.Activation] = [*acts.POINTWISE, *_GLUS, *map(acts.DGLU, _GLUS)]
_EVERYTHING = ("bias", "alpha", "row_scale", "residual")
# Aligned, for libraries that take nothing else; one element; ragged all round; thin and long; tall.
_SIZES = [(32, 128, 256), (1, 1, 1), (1, 161, 343), (3, 47, 1000), (7, 16, 4200), (69, 207, 552)]


def _weights() -> Iterator[dict[str, Any]]:
    """Each format with its defaults, and with another value for every option."""
    for name, form in FORMATS.items():
        yield {"format": name}
        usual = (None, form.blocks[0])
        others = [
            (key, next(value for value, means in values.items() if means not in usual))
            for key, (values, _) in form.options.items()
        ]
        if others or form.global_range:
            parts = ("global_scale",) * bool(form.global_range)
            yield {"format": name, "options": tuple(others), "parts": parts}
    # Libraries have separate INT4 kernels for each group size, and for act-order.
    for size, parts in ((64, ()), (WHOLE, ()), (32, ("g_idx",))):
        options = (("group_size", size), ("symmetric", False))
        yield {"format": "int4", "options": options, "parts": parts}


_WEIGHTS = list(_weights())


def _products() -> Iterator[Case]:
    for size, dtype in itertools.product(_SIZES, DENSE):
        yield Case(*size, dtype)
    for memory, dtype, m in itertools.product(
        ("stacked", "padded", "transposed", "misaligned"), DENSE, (2, 13)
    ):
        yield Case(m, 48, 136, dtype, memory=memory)  # type: ignore[arg-type]
    for weight, ((m, n, k), dtype) in itertools.product(
        _WEIGHTS, zip(_SIZES, ["bf16", "f32", "bf16", "f16", "f32", "bf16"], strict=True)
    ):
        yield Case(m, n, k, dtype, **weight)


def _epilogues() -> Iterator[Case]:
    base = Case(9, 80, 128)
    for name in ("bias", "bias:f32", "alpha", "alpha:tensor", "row_scale", "residual"):
        yield replace(base, operands=(name,))
    for dtype, out_dtype in itertools.permutations(DENSE, 2):
        yield replace(base, dtype=dtype, out_dtype=out_dtype)
    for activation in _ACTIVATIONS:
        n = 320 if getattr(activation, "layout", "") == "blocks32" else 190
        yield Case(16, 128, 64, activation=activation)
        yield Case(3, n, 72, "f32", activation=activation, operands=_EVERYTHING)
    # A quantized kernel may have an epilogue of its own, and ReLU is where one loses a NaN.
    for (name, form), m in itertools.product(FORMATS.items(), (2, 32)):
        mode = (name if form.act_quant else "int8") if m > 2 else None
        yield Case(m, 64, 128, format=name, activation="relu", act_quant=mode)


def _stacks() -> Iterator[Case]:
    for form in ("batched", "grouped"):
        base = Case(23, 64, 128, form=form, groups=5)
        yield from (replace(base, dtype=dtype) for dtype in DENSE)
        yield from (replace(base, m=m, n=47, k=200) for m in (1, 150))
        yield from (replace(base, **weight) for weight in _WEIGHTS)
        alpha = "alpha:groups" if form == "grouped" else "alpha"
        for activation in (None, acts.SwiGLU(), acts.DGLU(acts.SituGLU(1.5, 3.0))):
            yield replace(
                base,
                activation=activation,
                operands=("bias:groups", alpha, "row_scale", "residual"),
            )


def _quantized_activations() -> Iterator[Case]:
    for mode, size in itertools.product(ACT_QUANTS, (_SIZES[0], _SIZES[2], _SIZES[5])):
        yield Case(*size, format=mode, act_quant=mode)
        yield Case(*size, format=mode, x_format=mode)
    for weight, size in itertools.product(_WEIGHTS, _SIZES):
        for mode in FORMATS[weight["format"]].shares_groups:
            yield replace(Case(*size), act_quant=mode, **weight)
    for mode, form in itertools.product(ACT_QUANTS, ("plain", "batched", "grouped")):
        case = Case(11, 64, 160, format=mode, act_quant=mode, parts=("input_scale",), form=form)  # type: ignore[arg-type]
        yield replace(
            case, groups=1 if form == "plain" else 3, activation=acts.SwiGLU(), operands=("bias",)
        )


def _narrow_conditions() -> Iterator[Case]:
    """For tactics that are defaults in real layers, and that no case above is offered."""
    # The tallest tiles need 256 rows for each matrix.
    yield Case(261, 128, 128, operands=("bias",))
    yield Case(523, 64, 64, form="grouped", groups=2, activation=acts.SwiGLU())
    yield from (Case(261, 64, 128, format=name, act_quant=name) for name in ("int8", "fp8"))
    # Kernels for 4-bit weights are built for one 16-bit dtype, and take only aligned sizes.
    for name in ("int4", "nvfp4"):
        yield Case(19, 128, 256, "f16", name)
        yield Case(19, 64, 128, "f16", name, form="grouped", groups=3)
    # A GLU over block scales may need its halves in whole tiles.
    for name, form in itertools.product(("mxfp8", "nvfp4"), ("plain", "grouped")):
        case = Case(19, 256, 128, format=name, act_quant=name, activation=acts.SwiGLU())
        yield case if form == "plain" else replace(case, form="grouped", groups=3)


def all_cases() -> list[Case]:
    """The fixed cases."""
    kinds = (_products, _epilogues, _stacks, _quantized_activations, _narrow_conditions)
    return [case for kind in kinds for case in kind()]


def random_cases(seed: int, count: int) -> list[Case]:
    """Cases with sizes and options drawn from `seed`, which favour the edges of tiles."""
    rng = random.Random(seed)

    def size(most: int) -> int:
        edge = rng.choice([8, 16, 32, 64, 128]) * rng.randint(1, 4) + rng.choice([-1, 0, 0, 1])
        return min(most, rng.choice([edge, edge, rng.randint(1, 12), rng.randint(1, most)]))

    def maybe(choices: Any, chance: float = 0.4) -> Any:
        return rng.choice(list(choices)) if rng.random() < chance else None

    cases = []
    for _ in range(count):
        activation, form = maybe(_ACTIVATIONS), maybe(["batched", "grouped"], 0.25) or "plain"
        step = {"": 1, "blocks32": 64}.get(getattr(activation, "layout", ""), 2)
        cases.append(
            Case(
                size(320 if form == "grouped" else 320 // (1 + (form == "batched"))),
                -(-size(400) // step) * step,
                size(3000),
                rng.choice(list(DENSE)),
                form=form,  # type: ignore[arg-type]
                groups=1 if form == "plain" else rng.randint(1, 9),
                activation=activation,
                operands=tuple(name for name in _EVERYTHING if rng.random() < 0.3),
                out_dtype=maybe(DENSE, 0.2),
                act_quant=maybe(ACT_QUANTS, 0.15),
                memory=maybe(["stacked", "padded", "transposed", "misaligned"], 0.3)
                or "contiguous",
                **(maybe(_WEIGHTS, 0.6) or {}),
            )
        )
    return cases
