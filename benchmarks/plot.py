"""Draws time against M for one layer, with the peers and the floor."""

import argparse
from pathlib import Path

import matplotlib as mpl
import torch
from matplotlib.figure import Figure

import contestants as c
import gemm_router as gr
from floor import Limits
from gemm_router.tuning.timer import race
from products import SHAPES, races

LAYER = "Llama-3.1-8B q"
ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
PANELS = {"bf16": "bf16", "int4": "INT4, bf16 activations", "int4-a8": "INT4, int8 activations"}


def measure(makers: dict[str, c.Maker], n: int, k: int) -> tuple[dict[str, list[float]], int]:
    """Each contestant's seconds at each M, and the bytes of the first one's weight."""
    weight = c.gaussian(n, k) * k**-0.5
    field = {name: make(weight) for name, make in makers.items()}
    # In one race, so that a slow spell of the machine bends no curve.
    calls = {
        f"{name} {m}": one.checked(c.gaussian(m, k)) for m in ROWS for name, one in field.items()
    }
    took = race(calls, gr.probe("cpu"), 7, seconds=0.02)
    times = {
        name: [took[f"{name} {m}"] / one.products(m) for m in ROWS] for name, one in field.items()
    }
    return times, next(iter(field.values())).nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--ggml", type=Path, help="a folder with llama.cpp's libggml-cpu.so")
    args = parser.parse_args()
    (n, k), limits, results = SHAPES[LAYER], Limits(), {}
    every = races(args.ggml and c.Ggml(args.ggml))
    for name in filter(every.__contains__, PANELS):
        results[name] = measure({"gemm_router": every[name].ours} | every[name].peers, n, k)
        limits.measure()

    figure = Figure(figsize=(4 * len(results), 4), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (name, (times, nbytes)) in zip(panels, results.items(), strict=True):
        for place, (label, seconds) in enumerate(times.items()):
            axes.loglog(ROWS, [t * 1e3 for t in seconds], label=label, lw=1.2 if place else 2.5)
        floor = [limits.floor(2 * m * n * k, nbytes, every[name].arithmetic) * 1e3 for m in ROWS]
        axes.loglog(ROWS, floor, "--", color="gray", label="floor")
        axes.set(title=PANELS[name], xlabel="M")
        axes.set_xticks(ticks := [4**i for i in range(5)], map(str, ticks))
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left")
    panels[0].set_ylabel("milliseconds")
    figure.suptitle(f"N = {n}, K = {k}, cold weights, {torch.get_num_threads()} threads")
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(args.file, dpi=110)
    print(f"{gr.probe('cpu')}; {limits}")


if __name__ == "__main__":
    main()
