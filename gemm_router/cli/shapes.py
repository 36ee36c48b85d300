"""The products that `tune` and `compile` are given: as arguments, a model, CSV or a recording."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from gemm_router.cli import csv_file, models
from gemm_router.cli.options import WEIGHT_FORMATS, Layer
from gemm_router.cli.request import Request, read_rows, split_sizes
from gemm_router.device import Device, probe
from gemm_router.errors import InvalidRequest, summary
from gemm_router.kit import files
from gemm_router.quant.layouts import known_layouts
from gemm_router.registry import registry
from gemm_router.routing.call.derive import derive
from gemm_router.settings import backend_names
from gemm_router.spec.problem import Problem
from gemm_router.tuning import entries, recording

MAX_CSV_BYTES = 1 << 20
COLUMNS = ("m", "n", "k", *(field.name for field in fields(Layer)))
_MOST_VALUES = 1 << 31  # in x, one matrix and the output together
_MOST_STACKED = 1 << 34
_FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "y"), True),
    **dict.fromkeys(("0", "false", "no", "n", "none"), False),
}


class Shape(NamedTuple):
    """`threads` is what a recorded run had. With `packs`, its weight has yet to be packed."""

    problem: Problem
    threads: int | None = None
    packs: bool = False


def _bounded(p: Problem) -> Problem:
    rows = p.m * (p.groups if p.form == "batched" else 1)
    if (rows + p.n) * p.k + rows * p.n > _MOST_VALUES or p.groups * p.n * p.k > _MOST_STACKED:
        raise InvalidRequest(
            f"{p} is too large: at most {_MOST_VALUES:,} values in x, a matrix and the output, "
            f"and {_MOST_STACKED:,} in a stack"
        )
    return p


def _learn_layouts() -> None:
    """A problem only names its layout, and this process has packed no weight into it yet."""
    known_layouts.update({layout.name: layout for layout in registry.layouts()})


def of_sizes(
    sizes: Sequence[str], layer: Layer, backends: list[str] | None, device: Device
) -> list[Shape]:
    """The products of one M, N and K, where M may be a range."""
    _learn_layouts()
    registry.require_known(backend_names(backends or ()))
    rows, n, k = sizes
    request = Request.read((rows.partition("..")[0], n, k), layer, backends, device)
    calls = [replace(request, m=m).call(plain=True) for m in read_rows(rows, request.experts or 1)]
    return [Shape(_bounded(derive(call, device)), packs=not layer.plain) for call in calls]


def _value(column: str, text: str) -> Any:
    """A cell as `Layer` holds it."""
    if column in ("bias", "plain"):
        if text.lower() not in _FLAGS:
            raise InvalidRequest(f"{column} is yes or no, got {text!r}")
        return _FLAGS[text.lower()]
    if text.lower() == "none":
        return None
    if column == "group_size":
        if not re.fullmatch(r"-?[0-9]{1,10}", text):
            raise InvalidRequest(f"group_size is a whole number, got {text!r}")
        return int(text)
    return text


def _layer_of(cells: Mapping[str, str], defaults: Layer) -> Layer:
    own = {name: _value(name, text) for name, text in cells.items() if name in COLUMNS[3:]}
    return replace(defaults.in_format(own["format"]) if own.get("format") else defaults, **own)


def _recorded(line: str, device: Device | None) -> Shape:
    family = recording.read_line(line.encode())
    _learn_layouts()
    for of in (family.x, family.weight):
        if of.layout not in known_layouts or of.format not in WEIGHT_FORMATS:
            raise InvalidRequest(f"nothing here reads {of.format!r} in the layout {of.layout!r}")
    device = device or probe(family.device.partition("/")[0])
    try:
        problem = family.problem(device)
    except (LookupError, TypeError, ValueError) as error:
        raise InvalidRequest(f"it is not a product ({summary(error)})") from None
    return Shape(_bounded(problem), family.threads)


def of_file(
    path: Path,
    defaults: Layer | None = None,
    backends: list[str] | None = None,
    device: Device | None = None,
) -> list[Shape]:
    """A file's products. `defaults` stand in for a CSV file's missing or blank cells."""
    try:
        data = files.read_bytes(path, entries.MAX_BYTES)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    text = data.decode(json.detect_encoding(data), "replace")
    shapes: list[Shape] = []
    if text.lstrip().startswith("{"):
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
            if line.strip():
                with csv_file.at_line(path, number):
                    shapes.append(_recorded(line, device))
    elif len(data) > MAX_CSV_BYTES:
        raise InvalidRequest(f"{path} is longer than a CSV file's limit of {MAX_CSV_BYTES:,} bytes")
    else:
        for number, cells in list(csv_file.rows(path, text, COLUMNS)):
            with csv_file.at_line(path, number):
                sizes = [cells.get(name, "") for name in "mnk"]
                layer = _layer_of(cells, defaults or Layer())
                shapes += of_sizes(sizes, layer, backends, probe(device))
    if not shapes:
        raise InvalidRequest(f"{path} holds no shape")
    return shapes


def _of_model(rows: Iterable[models.Row]) -> Iterator[Shape]:
    _learn_layouts()
    for row in rows:
        problem = derive(row.request.call(plain=True), row.request.device)
        yield Shape(_bounded(problem), packs=not row.plain)


def given(
    arguments: list[str] | None,
    paths: list[Path] | None,
    layer: Layer,
    backends: list[str] | None,
    device: Device | None,
    model: models.Model | None = None,
) -> list[Shape]:
    """The products of the arguments or of the model, and of the files."""
    sizes = [] if model else split_sizes(arguments or ())
    if len(sizes) % 3 or not (sizes or paths or model):
        got = f"; got {arguments}" if arguments else ""
        raise InvalidRequest(f"give M N K for each product, or --shapes FILE or --model NAME{got}")
    shapes = []
    for start in range(0, len(sizes), 3):
        shapes += of_sizes(sizes[start : start + 3], layer, backends, probe(device))
    if model:
        registry.require_known(backend_names(backends or ()))
        for rows in models.tables(model, arguments, layer, backends, probe(device)).values():
            shapes += _of_model(rows)
    for path in paths or ():
        shapes += of_file(path, layer, backends, device)
    return shapes
