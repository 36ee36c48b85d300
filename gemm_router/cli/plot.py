"""Draws `bench`'s times."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gemm_router.errors import InvalidRequest

_SUFFIXES = (".png", ".svg", ".pdf")


def check_target(path: Path) -> None:
    """Refuse, before anything is timed, a plot that could not be written."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InvalidRequest(f"--plot {path} must end in {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir() or path.is_dir():
        raise InvalidRequest(f"--plot {path} is not a file in a folder that exists")
    if importlib.util.find_spec("matplotlib") is None:
        raise InvalidRequest("--plot needs matplotlib, which gemm-router's bench extra installs")


def draw(path: Path, title: str, microseconds: Mapping[str, float]) -> None:
    """One bar for each contestant, with the fastest picked out."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.3 + 0.45 * len(microseconds)), layout="constrained")
    axes, times = figure.subplots(), list(microseconds.values())
    colours = ["tab:blue" if time == min(times) else "lightgray" for time in times]
    bars = axes.barh(range(len(times)), times, color=colours)
    axes.bar_label(bars, [f"{time:,.1f}" for time in times], padding=3)
    axes.set_yticks(range(len(times)), list(microseconds), parse_math=False)
    _finish(axes, "microseconds a call, with cold weights")
    figure.suptitle(title, fontsize=10, wrap=True, parse_math=False)
    figure.savefig(path, dpi=150)


def draw_model(
    path: Path, title: str, panels: Mapping[str, Sequence[tuple[str, float, float]]]
) -> None:
    """In each panel, a pair of bars for each layer: its name, our microseconds, and stock's."""
    from matplotlib.figure import Figure

    height = sum(1.1 + 0.5 * len(layers) for layers in panels.values())
    figure = Figure(figsize=(8, 0.6 + height), layout="constrained")
    for place, (heading, layers) in enumerate(panels.items(), 1):
        axes, (names, *times) = figure.add_subplot(len(panels), 1, place), zip(*layers, strict=True)
        styles = (("gemm_router", "tab:blue", -0.2), ("stock torch", "lightgray", 0.2))
        for values, (label, colour, shift) in zip(times, styles, strict=True):
            places = [index + shift for index in range(len(values))]
            bars = axes.barh(places, values, 0.4, color=colour, label=label)
            axes.bar_label(bars, [f"{time:,.1f}" for time in values], padding=3, fontsize=8)
        axes.set_yticks(range(len(names)), names, parse_math=False)
        axes.set_title(heading, fontsize=10, loc="left")
        _finish(axes, "microseconds a token, over all such layers, with cold weights")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(title, fontsize=10, wrap=True, parse_math=False)
    figure.savefig(path, dpi=150)


def _finish(axes: Any, unit: str) -> None:
    axes.set_xlabel(unit)
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
