"""The arguments and options that several commands take."""

import functools
import inspect
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import typer

from gemm_router.spec.activations import GLUS, POINTWISE
from gemm_router.spec.formats import ACT_QUANTS, DENSE, FORMATS

WEIGHT_FORMATS = ChainMap[str, Any](FORMATS, DENSE)  # it lists the dense ones first
ACTIVATIONS = [*POINTWISE, *GLUS]
GROUPED = [name for name, form in FORMATS.items() if "group_size" in form.options]

Size = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="M N K",
        help="Or MxNxK, for an x of [M, K] and a weight of [N, K]. With --model, each is an M.",
    ),
]
Sizes = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="M N K",
        help="Or MxNxK. M may be a range, as in 1..256, for all its buckets. With --model, each is "
        "an M.",
    ),
]
Files = Annotated[
    list[Path] | None,
    typer.Option(
        "--shapes", metavar="FILE", help="A CSV file, or what the record setting wrote. Repeatable."
    ),
]
Backends = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Consider only this backend. Repeatable.")
]
DeviceName = Annotated[
    str | None,
    typer.Option(
        help="A torch device, a product such as h100, or an architecture such as sm_90 or aarch64. "
        "The default is this worker's."
    ),
]
ModelName = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Take every layer of this model: a name on the hub, or a folder."
    ),
]
Tp = Annotated[int | None, typer.Option(min=1, help="Cut the model's layers among so many ranks.")]
Ep = Annotated[int | None, typer.Option(min=1, help="Spread its experts over so many ranks.")]
Jobs = Annotated[int | None, typer.Option(min=1, max=256, help="Processes to run at once.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Layer:
    """All of a product but its sizes, unchecked. Each field is an option, and a column of CSV."""

    format: Annotated[
        str | None,
        typer.Option(help=f"The weight's: {', '.join(WEIGHT_FORMATS)}. The default is x's dtype."),
    ] = None
    dtype: Annotated[
        str | None,
        typer.Option(help=f"x's: {', '.join(DENSE)}. The default is a dense weight's, or bf16."),
    ] = None
    group_size: Annotated[
        int | None, typer.Option(help=f"For {' and '.join(GROUPED)}: 32, 64, 128, or -1 for a row.")
    ] = None
    act_quant: Annotated[
        str | None, typer.Option(help=f"A format to round x to: {', '.join(ACT_QUANTS)}.")
    ] = None
    activation: Annotated[str | None, typer.Option(help=f"One of {', '.join(ACTIVATIONS)}.")] = None
    bias: Annotated[bool, typer.Option("--bias", help="Add a bias.")] = False
    experts: Annotated[
        str | None, typer.Option(metavar="E", help="Make it a grouped product, of M rows in all.")
    ] = None
    plain: Annotated[bool, typer.Option("--plain", help="Leave the weight unpacked.")] = False

    def in_format(self, format: str) -> Self:
        """With another format, and without the options that only other formats have."""
        return replace(
            self,
            format=format,
            dtype=None if format.lower() in DENSE else self.dtype,
            group_size=self.group_size if format.lower() in GROUPED else None,
        )


def layer_options(without: str = "") -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Show Typer a command's `layer` parameter as one option for each field, but `without`."""
    shared = {n: p for n, p in inspect.signature(Layer).parameters.items() if n != without}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def gathering(**values: Any) -> None:
            command(layer=Layer(**{name: values.pop(name) for name in shared}), **values)

        parameters = [
            one.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for own in inspect.signature(command).parameters.values()
            for one in (shared.values() if own.name == "layer" else [own])
        ]
        gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return gathering

    return decorate
