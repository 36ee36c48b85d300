"""A whole transformers model, routed and stock: speed, where the time goes, perplexity, memory.

A variant is `bf16` or a format, then any of `:g32` (the group size), `:zeros` (zero points), `:a8`
(INT8 activations) and `:head` (the output layer has that format too, even if tied). `NAME=FOLDER`
loads a saved model instead, which spares a timed run the quantizing.
"""

import argparse
import collections
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import gemm_router as gr
from gemm_router_transformers import load

PARTS = ("products", "attention", "norms", "rest")
TEXT = "\n".join(topics[name] for name in ("execmodel", "objects", "compound", "types"))
# The decode speedups over stock bf16 that we aim for, by a part of the model's name and variant.
# Attention and norms are not routed, so on Zen 3 even matmuls at the memory's limit would leave
# SmolLM2 short of its target, and would only just bring Granite to its two.
TARGETS = {"SmolLM2-135M": {"bf16": 1.8}, "granite-3.1-1b-a400m": {"bf16": 2.0, "int4": 3.0}}


def stock(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)


def routed(name: str, variant: str) -> Any:
    if "=" in variant:
        return load(variant.partition("=")[2])
    format, *flags = variant.split(":")
    known: dict[str, dict[str, Any]] = {"zeros": {"symmetric": False}, "a8": {"act_quant": "int8"}}
    known |= {f"g{size}": {"group_size": size} for size in (32, 64, 128)}
    known["head"] = {"head": format}
    if unknown := set(flags) - known.keys():
        raise SystemExit(f"{variant}: unknown {', '.join(unknown)}; known: {', '.join(known)}")
    options = {key: value for flag in flags for key, value in known[flag].items()}
    return load(name, None if format == "bf16" else format, dtype=torch.bfloat16, **options)


def tokens(name: str, count: int) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer(" ".join(TEXT.split()), return_tensors="pt").input_ids[:, :count]


class Clock:
    """A streamer that notes when each token arrives. The first call brings the prompt."""

    def __init__(self, on_first: Callable[[], object]) -> None:
        self.times: list[float] = []
        self._on_first = on_first

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == 2:
            self._on_first()

    def end(self) -> None:
        pass


def generate(
    model: Any, prompt: Any, count: int, on_first: Callable[[], object] = lambda: None
) -> tuple[float, float]:
    """Seconds to the first token, and for each later one."""
    clock = Clock(on_first)
    with torch.inference_mode():
        endless: dict[str, Any] = {"eos_token_id": None, "do_sample": False}
        model.generate(prompt, max_new_tokens=count, streamer=clock, **endless)
    start, first, *_, last = clock.times
    return first - start, (last - first) / (count - 1)


def part_of(module: Any) -> str | None:
    kind = type(module).__name__
    if kind == "Half":  # a hook on a fused gate or up would make each run by itself
        return None
    if isinstance(module, torch.nn.Linear | gr.Linear) or kind.endswith(("MLP", "Experts")):
        return "products"
    return "norms" if kind.endswith("Norm") else "attention" if "Attention" in kind else None


def profile(model: Any, prompt: Any, count: int) -> dict[str, float]:
    """Seconds for a token in each part. `attention` leaves out its projections."""
    spent, inside = collections.defaultdict[str, float](float), ["rest"]
    since = time.perf_counter()

    def switch(part: str | None) -> None:
        nonlocal since
        now = time.perf_counter()
        spent[inside[-1]] += now - since
        since = now
        if part:
            inside.append(part)
        else:
            inside.pop()

    def restart() -> None:
        nonlocal since
        spent.clear()
        since = time.perf_counter()

    hooks = []
    for module in model.modules():
        if part := part_of(module):
            hooks.append(module.register_forward_pre_hook(lambda *_, part=part: switch(part)))
            hooks.append(module.register_forward_hook(lambda *_: switch(None)))
    generate(model, prompt, count, restart)
    for hook in hooks:
        hook.remove()
    return {part: spent[part] / (count - 1) for part in PARTS}


def speed(args: argparse.Namespace) -> None:
    field, prompt = {"stock bf16": stock(args.model)}, tokens(args.model, args.prompt)
    field |= {name.partition("=")[0]: routed(args.model, name) for name in args.variants}
    for model in field.values():
        generate(model, prompt, 2)  # plans are made and checked here, once
    # The models take turns, so that a slow spell of the machine falls on all of them.
    rounds = [
        {name: generate(model, prompt, args.tokens) for name, model in field.items()}
        for _ in range(args.rounds)
    ]
    targets = next((known for part, known in TARGETS.items() if part in args.model), {})
    for name in field:
        line = f"{name:24}"
        for index, phase in enumerate(("prefill", "decode")):
            seconds = statistics.median(times[name][index] for times in rounds)
            ratios = [times["stock bf16"][index] / times[name][index] for times in rounds]
            line += f" {phase} {seconds * 1e3:7.1f} ms {statistics.median(ratios):5.2f}x"
            line += f" ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line + (f" target {targets[name]}x" if name in targets else ""), flush=True)
    profiles = [
        {name: profile(model, prompt, args.tokens) for name, model in field.items()}
        for _ in range(min(3, args.rounds))
    ]
    for name in field:
        parts = {part: statistics.median(p[name][part] for p in profiles) for part in PARTS}
        told = ", ".join(f"{part} {seconds * 1e3:.1f}" for part, seconds in parts.items())
        print(f"{name:24} ms a token: {told}", flush=True)


def perplexity(args: argparse.Namespace) -> None:
    windows = tokens(args.model, args.windows * 512).split(512, dim=1)
    print(f"{sum(window.numel() for window in windows)} tokens of Python's language reference")
    for name in args.variants:
        model = routed(args.model, name)
        with torch.inference_mode():
            loss = statistics.fmean(float(model(ids, labels=ids).loss) for ids in windows)
        print(f"{name:24} {math.exp(loss):.2f}", flush=True)


def save(args: argparse.Namespace) -> None:
    for variant in args.variants:
        routed(args.model, variant).save_pretrained(args.folder / variant.replace(":", "-"))


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def memory(args: argparse.Namespace) -> None:
    """Linux only. Resident pages of mapped files count."""
    config = transformers.AutoConfig.from_pretrained(args.model)
    getattr(transformers, config.architectures[0])  # its import is no part of the load
    size = sum(file.stat().st_size for file in Path(args.model).glob("*.safetensors"))
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    model = load(args.model)
    loading = resident("VmHWM") - before
    generate(model, torch.arange(10, 18)[None], 2)
    sizes = {"files": size, "peak while loading": loading}
    sizes["peak after generating"] = resident("VmHWM") - before
    print(", ".join(f"{name} {value / 1e6:.0f} MB" for name, value in sizes.items()))


def main() -> None:
    tasks = {task.__name__: task for task in (speed, perplexity, save, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("variants", nargs="*", default=["bf16", "int4"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", type=int, default=64, help="tokens of prefill")
    parser.add_argument("--tokens", type=int, default=24, help="tokens to generate")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens, for perplexity")
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="for save")
    args = parser.parse_args()
    if args.tokens < 2 or min(args.rounds, args.prompt, args.windows) < 1:
        parser.error("--tokens must be 2 or more, and the other counts 1 or more")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{args.model} on {gr.probe('cpu')}, {torch.get_num_threads()} threads", flush=True)
    tasks[args.task](args)


if __name__ == "__main__":
    main()
