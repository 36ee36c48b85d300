"""Races a forward and backward pass against eager torch's, in time and in peak memory.

Eager code is written in both of the usual ways, and each figure is compared with the better one.
"""

import argparse
import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

import gemm_router as gr
from gemm_router.tuning.timer import race

Tensor = torch.Tensor
Step = Callable[[], Sequence[Tensor]]  # gives the output and the gradients
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}  # of each result's norm
HIDDEN, INNER = 576, 1536  # SmolLM2-135M's MLP
EXPERTS, TOP_K, EXPERT_HIDDEN, EXPERT_INNER = 32, 8, 1024, 512  # granite-3.1-1b-a400m's


def swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def weight(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).mul_(shape[-1] ** -0.5).to(dtype)


def step(forward: Callable[..., Tensor], gradient: Tensor, *inputs: Tensor) -> Step:
    leaves = [t.detach().requires_grad_() for t in inputs]

    def run() -> Sequence[Tensor]:
        y = forward(*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, gradient)

    return run


def mlp_steps(tokens: int, dtype: torch.dtype) -> dict[str, Step]:
    x, gradient = torch.randn(2, tokens, HIDDEN).to(dtype)
    gate_up, down = weight(dtype, 2 * INNER, HIDDEN), weight(dtype, HIDDEN, INNER)

    def routed(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return gr.route(gr.route(x, gate_up, activation=gr.SwiGLU()), down)

    def joined(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return F.linear(swiglu(F.linear(x, gate_up)), down)

    def apart(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    return {
        "router": step(routed, gradient, x, gate_up, down),
        "joined": step(joined, gradient, x, gate_up, down),
        "apart": step(apart, gradient, x, *gate_up.chunk(2), down),
    }


def expert_steps(tokens: int, dtype: torch.dtype) -> dict[str, Step]:
    x, gradient = torch.randn(2, tokens, EXPERT_HIDDEN).to(dtype)
    gate_up = weight(dtype, EXPERTS, 2 * EXPERT_INNER, EXPERT_HIDDEN)
    down = weight(dtype, EXPERTS, EXPERT_HIDDEN, EXPERT_INNER)
    scores, ids = torch.randn(tokens, EXPERTS).softmax(-1).topk(TOP_K)

    def routed(x: Tensor, gate_up: Tensor, down: Tensor, scores: Tensor) -> Tensor:
        return gr.moe(x, gate_up, down, ids, scores, activation=gr.SwiGLU())

    def looped(x: Tensor, gate_up: Tensor, down: Tensor, scores: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
            rows, slots = torch.where(ids == expert)
            y = F.linear(swiglu(F.linear(x[rows], first)), second)
            total.index_add_(0, rows, y * scores[rows, slots, None])
        return total

    def grouped(x: Tensor, gate_up: Tensor, down: Tensor, scores: Tensor) -> Tensor:
        order = ids.flatten().argsort()
        ends = ids.flatten().bincount(minlength=EXPERTS).cumsum(0).int()
        y = swiglu(F.grouped_mm(x[order // TOP_K], gate_up.mT, offs=ends))
        y = F.grouped_mm(y, down.mT, offs=ends)[order.argsort()]
        return (y.view(tokens, TOP_K, -1) * scores[..., None]).sum(1)

    forwards = {"router": routed, "loop": looped, "grouped_mm": grouped}
    inputs = x, gate_up, down, scores.to(dtype)
    return {name: step(forward, gradient, *inputs) for name, forward in forwards.items()}


def with_peak(run: Step) -> tuple[Sequence[Tensor], int]:
    """The results, and the most bytes that torch's allocator held for the step at once."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        results = run()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return results, max(itertools.accumulate(changes))


def check(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    if len(theirs) > len(ours):  # gate and up are apart
        theirs = [*theirs[:2], torch.cat(list(theirs[2:4])), *theirs[4:]]
    for got, want in zip(ours, theirs, strict=True):
        error = (got - want).norm(dtype=torch.float32) / want.norm(dtype=torch.float32)
        if not error < TOLERANCES[got.dtype]:
            raise SystemExit(f"a result of shape {list(got.shape)} is off by {error:.1e}")


def measure(steps: dict[str, Step], rounds: int) -> str:
    steps["router"]()  # its first call checks kernels
    peaks = {}
    ours, our_peak = with_peak(steps["router"])
    for name in steps.keys() - {"router"}:
        theirs, peaks[name] = with_peak(steps[name])
        check(ours, theirs)
    times = race(steps, gr.probe("cpu"), rounds)
    our_time, time, peak = times.pop("router"), min(times.values()), min(peaks.values())
    return (
        f"{our_time * 1e3:.0f} | {time * 1e3:.0f} | {our_time / time:.2f} | "
        f"{our_peak / 1e6:.1f} | {peak / 1e6:.1f} | {our_peak / peak:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--mlp", nargs="*", type=int, default=[256, 2048], metavar="TOKENS")
    parser.add_argument("--experts", nargs="*", type=int, default=[64, 512], metavar="TOKENS")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    torch.manual_seed(0)
    print(f"{gr.probe('cpu')}, {torch.get_num_threads()} threads. No ratio should be over 1.\n")
    print("| Layer | Tokens | dtype | ms | Eager's | Ratio | MB | Eager's | Ratio |")
    print("|---|--:|---|" + "--:|" * 6)
    layers = ("MLP", mlp_steps, given.mlp), ("Experts", expert_steps, given.experts)
    for (layer, steps, counts), dtype in itertools.product(layers, given.dtypes):
        for tokens in counts:
            figures = measure(steps(tokens, DTYPES[dtype]), given.rounds)
            print(f"| {layer} | {tokens} | {dtype} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
