"""Races `route` against its peers over real models' layer shapes, with cold weights.

Each table gives our speed over the faster peer's, then our share of the floor's speed.
"""

import argparse
import functools
import importlib.util
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import contestants as c
import gemm_router as gr
from activations import Recorded
from contestants import OURS, Maker
from floor import MEETS, Limits
from gemm_router.tuning.timer import race

SHAPES = {  # N and K
    "SmolLM2-135M up": (1536, 576),
    "SmolLM2-135M down": (576, 1536),
    "Qwen2.5-0.5B up": (4864, 896),
    "Llama-3.2-1B k": (512, 2048),
    "Llama-3.2-1B down": (2048, 8192),
    "Llama-3.1-8B q": (4096, 4096),
    "Llama-3.1-8B up": (14336, 4096),
}
ROWS = (1, 2, 4, 8, 16, 64, 256)
ENCODER_SHAPES = {
    "MiniLM-L6 q": (384, 384),
    "MiniLM-L6 up": (1536, 384),
    "MiniLM-L6 down": (384, 1536),
    "BERT-base up": (3072, 768),
}
ENCODER_ROWS = (1, 4, 16, 64, 256, 1024, 4096)
# From this M on, a peer that takes so many times as long as another is dropped, to save minutes.
_MANY_ROWS, _HOPELESS = 64, 4


class Race(NamedTuple):
    """`least` and `geomean` are the targets for our speed over the faster peer's."""

    ours: Maker
    peers: dict[str, Maker]
    arithmetic: str
    least: float
    geomean: float = 0
    most_rows: int = sys.maxsize
    k_step: int = 1  # it skips the shapes whose K is no multiple of this


def races(ggml: c.Ggml | None) -> dict[str, Race]:
    """Every race that can be run, by name."""

    def linear(dtype: torch.dtype) -> dict[str, Maker]:
        return {
            f"F.linear in {dtype}".replace("torch.", ""): lambda weight: c.linear(weight, dtype)
        }

    int4_peers: dict[str, Maker] = {
        "torch INT4": c.torch_int4,
        "ONNX Runtime, f32": lambda w: c.onnx_int4(w, int8=False),
    }
    every = {
        "int4": Race(OURS["int4"], int4_peers, "bf16", 1.3, 2),
        "bf16": Race(
            OURS["plain bf16"],
            linear(torch.bfloat16) | linear(torch.float32),
            "bf16",
            0.95,
            1.4,
        ),
        "f16": Race(OURS["plain f16"], linear(torch.float16), "f32", 0.95),
        "f32": Race(OURS["plain f32"], linear(torch.float32), "f32", 0.95),
        "packed-f32": Race(OURS["packed f32"], {"ONNX Runtime": c.onnx_f32}, "f32", 1),
        "int8-a8": Race(
            OURS["int8-a8"], {"torch._int_mm": c.torch_int8, "ONNX Runtime": c.onnx_int8}, "int8", 1
        ),
        "mxfp4": Race(OURS["mxfp4"], {"our nvfp4": OURS["nvfp4"]}, "bf16", 1),
        # FP8's range is too wide for 16-bit integers, so on AVX2 float32 arithmetic limits it at
        # four rows, where bf16 is still limited by memory.
        "fp8": Race(
            OURS["fp8"], {"our packed bf16": OURS["packed bf16"]}, "bf16", 1.6, most_rows=4
        ),
        "int8": Race(
            OURS["int8"], {"our packed bf16": OURS["packed bf16"]}, "bf16", 1.6, most_rows=4
        ),
    }
    nf4 = functools.partial(c.routed, format="nf4")
    every["nf4"] = Race(nf4, {"our int4": OURS["int4"]}, "bf16", 0.8)
    if importlib.util.find_spec("bitsandbytes"):
        every["nf4-bnb"] = Race(nf4, {"bitsandbytes": c.bitsandbytes_nf4}, "bf16", 1)
    if ggml:
        # On x86, ggml repacks Q4_K and not Q6_K. Elsewhere, Q6_K's peer may not be its fastest.
        for kind, usual in (("q4_k", "repacked"), ("q6_k", "plain")):
            theirs: dict[str, Maker] = {
                f"ggml {kind.upper()}, {layout}": functools.partial(
                    ggml.contestant, name=kind, layout=layout
                )
                for layout in ggml.layouts
                if layout in (usual, "AMX")
            }
            ours = functools.partial(c.routed, format=kind, act_quant="int8")
            every[f"{kind}-a8"] = Race(ours, theirs, "int8", 0.95, 1.5, k_step=256)
        peers: dict[str, Maker] = {
            "ONNX Runtime, int8": lambda w: c.onnx_int4(w, int8=True),
            **{
                f"ggml Q4_0, {name}": functools.partial(ggml.contestant, name="q4_0", layout=name)
                for name in ggml.layouts
                if name != "plain"
            },
        }
        # At one or two rows every contestant waits for memory. On the smallest layers the peers
        # also pay less for a call: ONNX Runtime runs all its copies in one, and ggml uses ctypes.
        every["int4-a8"] = Race(OURS["int4-a8"], peers, "int8", 1.3, 1.8)
        # ggml rounds `x` to int8 here, which `route` may not do without `act_quant`.
        every["nvfp4"] = Race(
            OURS["nvfp4"], {"ggml NVFP4": lambda w: ggml.contestant(w, "nvfp4")}, "bf16", 2, 4
        )
    return every


class Cell(NamedTuple):
    """One shape at one M."""

    seconds: float
    ratio: float
    operations: float
    weight_bytes: int


def measure(
    entry: Race,
    n: int,
    k: int,
    rows: list[int],
    rounds: int,
    inputs: Callable[[int, int], torch.Tensor],
) -> list[Cell]:
    """Check every contestant's result, then time them in turns."""
    weight = c.gaussian(n, k) * k**-0.5
    field = {name: make(weight) for name, make in ({"ours": entry.ours} | entry.peers).items()}
    cells = []
    for m in rows:
        x = inputs(m, k)
        calls = {name: one.checked(x) for name, one in field.items()}
        times = {
            name: t / field[name].products(m)
            for name, t in race(calls, gr.probe("cpu"), rounds).items()
        }
        mine = times.pop("ours")
        for name, t in times.items():
            if m >= _MANY_ROWS and t > _HOPELESS * min(times.values()):
                del field[name]
        cells.append(Cell(mine, min(times.values()) / mine, 2 * m * n * k, field["ours"].nbytes))
    return cells


def report(
    name: str, entry: Race, rows: list[int], table: dict[str, list[Cell]], limits: Limits
) -> None:
    """Print a race as Markdown."""

    def share(cell: Cell) -> float:
        return limits.floor(cell.operations, cell.weight_bytes, entry.arithmetic) / cell.seconds

    print(f"\n### {name}, against {' and '.join(entry.peers)}\n")
    print("| Layer | " + " | ".join(f"M={m}" for m in rows) + " |\n|---|" + "--:|" * len(rows))
    for shape, cells in table.items():
        print(
            f"| {shape} | "
            + " | ".join(f"{cell.ratio:.2f}× {share(cell):.0%}" for cell in cells)
            + " |"
        )
    cells = [cell for row in table.values() for cell in row]
    ratios = [cell.ratio for cell in cells]
    short = [cell for cell in cells if cell.ratio < entry.least]
    goal = f" (target {entry.geomean}×)" if entry.geomean else ""
    print(
        f"\nGeomean {statistics.geometric_mean(ratios):.2f}×{goal}, least {min(ratios):.2f}×. "
        f"Of {len(cells)} cells, {len(short)} are under {entry.least}×, and "
        f"{sum(share(cell) < MEETS for cell in short)} of those are under {MEETS:.0%} of the floor."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", help="the default is all of them")
    parser.add_argument("--ggml", type=Path, help="a folder with llama.cpp's libggml-cpu.so")
    parser.add_argument("--m", type=int, nargs="+")
    parser.add_argument("--encoders", action="store_true", help="their layers, up to M = 4096")
    parser.add_argument("--real", action="store_true", help="take x from a model that reads text")
    parser.add_argument(
        "--cold-mib", type=int, default=c.COLD_BYTES >> 20, help="of each weight's copies"
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    c.COLD_BYTES = args.cold_mib << 20
    shapes, sizes = (ENCODER_SHAPES, ENCODER_ROWS) if args.encoders else (SHAPES, ROWS)
    inputs = Recorded(args.encoders, max(args.m or sizes)) if args.real else c.gaussian
    every, limits, tables = races(args.ggml and c.Ggml(args.ggml)), Limits(), {}
    if unknown := set(args.races) - every.keys():
        parser.error(
            f"no race {unknown.pop()!r}; there are {', '.join(every)}, and more with --ggml"
        )
    for name in args.races or every:
        rows, table = [m for m in args.m or sizes if m <= every[name].most_rows], {}
        for shape, (n, k) in shapes.items():
            if k % every[name].k_step == 0:
                table[shape] = measure(every[name], n, k, rows, args.rounds, inputs)
                limits.measure()
        tables[name] = rows, table
    print(
        f"{gr.probe('cpu')}, {torch.get_num_threads()} threads, torch {torch.__version__}; {limits}"
    )
    for name, (rows, table) in tables.items():
        if rows:
            report(name, every[name], rows, table, limits)


if __name__ == "__main__":
    main()
