"""Times all the products of one token, and of a prompt, in three models' shapes, all cold.

The layers are INT4 in groups of 32 and the output layer is INT8, with `act_quant="int8"`.
"""

import argparse
import collections
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import contestants as c
import gemm_router as gr
from floor import Limits
from gemm_router.tuning.timer import race

PROMPT = 256


class Model(NamedTuple):
    """`target` is the share of a bare read's speed that a token's products should reach."""

    layers: int
    hidden: int
    qkv: int
    inner: int
    vocabulary: int
    target: float
    experts: int = 0
    top_k: int = 1


MODELS = {
    "SmolLM2-135M": Model(30, 576, 960, 1536, 49152, 0.6),
    "granite-3.1-1b-a400m": Model(24, 1024, 2048, 512, 49155, 0.8, experts=32, top_k=8),
    "SmolLM2-1.7B": Model(24, 2048, 6144, 8192, 49152, 0.8),
}
_HEAD_ROWS = 8192  # of the output layer that are timed, since its time is in proportion


class Part(NamedTuple):
    """`times` of these make a token. ggml multiplies plain weights of the `shapes`."""

    name: str
    times: float
    ours: c.Contestant
    shapes: list[tuple[int, int]]
    ggml_type: str = "q4_0"


def _weight(n: int, k: int) -> torch.Tensor:
    return c.gaussian(n, k).mul_(k**-0.5)


def expert_layer(model: Model) -> c.Contestant:
    """`gr.moe`. The experts are copies of one, and are linear, so that the result is a product."""
    up, down = _weight(model.inner, model.hidden), _weight(model.hidden, model.inner)
    pair = [
        gr.quantize(w.bfloat16().expand(model.experts, -1, -1), "int4", group_size=32)
        for w in (torch.cat([torch.zeros_like(up), up]), down)
    ]
    nbytes = sum(q.nbytes for q in pair)
    ring = c.cold_copies(lambda: [gr.pack(q, act_quant="int8") for q in pair], nbytes)
    gate = 16.0  # at which SiLU changes nothing
    bias = torch.tensor([gate, 0]).repeat_interleave(model.inner).bfloat16()
    options: dict[str, Any] = {"activation": gr.SwiGLU(), "act_quant": "int8", "gate_up_bias": bias}

    def bind(x: torch.Tensor) -> Callable[[], torch.Tensor]:
        x, scores = x.bfloat16(), torch.full((len(x), model.top_k), 1 / gate / model.top_k)
        draws = torch.rand(101, len(x), model.experts).topk(model.top_k).indices
        ids = itertools.cycle(list(draws))

        def call() -> torch.Tensor:
            first, second = next(ring)
            return gr.moe(x, first, second, next(ids), scores, **options)

        return call

    up, down = (q.dequantize()[0] for q in pair)
    return c.Contestant(bind, down @ up[model.inner :], nbytes // model.experts * model.top_k, 0.03)


def parts(model: Model) -> list[Callable[[], Part]]:
    """Each is made when it is timed, to bound the memory."""

    def dense(name: str, n: int, k: int) -> Part:
        ours = c.routed(_weight(n, k), "int4", act_quant="int8", group=32)
        return Part(name, model.layers, ours, [(n, k)])

    def head() -> Part:
        ours = c.OURS["int8-a8"](_weight(_HEAD_ROWS, h))
        return Part("head", model.vocabulary / _HEAD_ROWS, ours, [(_HEAD_ROWS, h)], "q8_0")

    h, inner = model.hidden, model.inner * model.top_k
    sizes = {"qkv": (model.qkv, h), "o": (h, h), "gate and up": (2 * inner, h), "down": (h, inner)}
    made: list[Callable[[], Part]] = [functools.partial(dense, n, *s) for n, s in sizes.items()]
    if model.experts:  # ggml gets the chosen experts as one dense layer, which only helps it
        mlp = list(sizes.values())[2:]
        made[2:] = [lambda: Part("experts", model.layers, expert_layer(model), mlp)]
    return [*made, head]


def measure(
    part: Part, m: int, limits: Limits, ggml: c.Ggml | None, rounds: int
) -> dict[str, float]:
    """The seconds of ours, of ggml's fastest layout, and at one row of the fastest bare read."""
    cpu, ours = gr.probe("cpu"), part.ours.checked(c.gaussian(m, part.ours.weight.shape[1]))
    reads = limits.bare_reads(part.ours.nbytes) if m == 1 else {}
    mine, *bare = race({"ours": ours} | reads, cpu, rounds).values()
    seconds = {"ours": mine, "read": min(bare, default=0), "ggml": 0}
    for n, k in part.shapes if ggml else ():
        assert ggml
        layouts = ["plain"] if part.ggml_type == "q8_0" else ggml.layouts
        weight, x = _weight(n, k), c.gaussian(m, k)
        calls = {one: ggml.contestant(weight, part.ggml_type, one).checked(x) for one in layouts}
        again, *theirs = race({"ours": ours} | calls, cpu, rounds).values()
        seconds["ggml"] += min(theirs) * mine / again  # as if the machine had kept its speed
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ggml", type=Path, help="a folder with llama.cpp's libggml-cpu.so")
    parser.add_argument("--m", type=int, nargs="+", default=(1, PROMPT))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--cold-mib", type=int, default=c.COLD_BYTES >> 20, help="of each weight's copies"
    )
    args = parser.parse_args()
    c.COLD_BYTES, limits, ggml = args.cold_mib << 20, Limits(), args.ggml and c.Ggml(args.ggml)
    print(f"{gr.probe('cpu')}, {torch.get_num_threads()} threads\n")
    print("| Model | M | Products | ms | Of a bare read's speed | Over ggml's |")
    print("|---|--:|---|--:|--:|--:|")

    def show(name: str, m: int, what: str, t: dict[str, float]) -> None:
        share = f"{t['read'] / t['ours']:.0%}" if m == 1 else ""
        ratio = f"{t['ggml'] / t['ours']:.2f}×" if ggml else ""
        print(f"| {name} | {m} | {what} | {t['ours'] * 1e3:.2f} | {share} | {ratio} |", flush=True)

    for name in args.models:
        totals: dict[int, dict[str, float]] = {m: collections.defaultdict(float) for m in args.m}
        for part in (make() for make in parts(MODELS[name])):
            for m in args.m if part.name != "head" else set(args.m) & {1}:  # a prompt needs one row
                seconds = measure(part, m, limits, ggml, args.rounds)
                seconds = {who: part.times * t for who, t in seconds.items()}
                show(name, m, part.name, seconds)
                for who, t in seconds.items():
                    totals[m][who] += t
        for m, seconds in totals.items():
            show(name, m, f"all (target {MODELS[name].target:.0%})" if m == 1 else "all", seconds)


if __name__ == "__main__":
    main()
