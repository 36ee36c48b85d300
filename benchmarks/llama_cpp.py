"""A whole model in transformers against llama.cpp's Q4_0: tokens a second, and perplexity.

Make the file with llama.cpp's `convert_hf_to_gguf.py --outtype bf16` and `llama-quantize ... Q4_0`.
The two take turns, and each ratio is the median over the rounds. Compiling is not timed.
"""

import argparse
import json
import math
import shutil
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import gemm_router as gr
from decode import generate, tokens
from gemm_router_transformers import load

SETTINGS: dict[str, Any] = {"group_size": 32, "act_quant": "int8", "head": "int8"}
# The ratios that we aim for, prompt and then decode, by a part of the model's name.
TARGETS = {"SmolLM2-135M": (1.3, 0.7), "granite-3.1-1b-a400m": (3, 1), "SmolLM2-1.7B": (2, 1.2)}
MOST_DIVERGENCE = 0.05  # nats a token; rounding differs, and a wrong mask or cache gives over 1


def peer(args: argparse.Namespace, prompt: int, depth: int, count: int) -> float:
    """llama.cpp's tokens a second, after its own warm-up."""
    sizes = {"-p": prompt, "-d": depth, "-n": count, "-t": torch.get_num_threads(), "-r": 1}
    command = [args.llama_bench, "-m", args.gguf, "-o", "json"]
    command += [str(word) for pair in sizes.items() for word in pair]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return float(result["avg_ts"])


def check(model: Any, prompt: Any, count: int) -> None:
    """The decoding steps' predictions, against those of one uncached pass over the same text."""
    start = time.perf_counter()
    lengths = {"max_new_tokens": count, "min_new_tokens": count}
    with torch.inference_mode():
        made = model.generate(
            prompt, **lengths, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        took = time.perf_counter() - start
        whole = model(made.sequences[:, :-1], use_cache=False, logits_to_keep=count).logits[0]
    got, want = (t.float().log_softmax(-1) for t in (torch.cat(made.logits), whole))
    divergence = float((want.exp() * (want - got)).sum(-1).mean())
    print(
        f"first call {took:.0f} s; KL divergence from one whole pass {divergence:.4f}", flush=True
    )
    if not divergence < MOST_DIVERGENCE:
        raise SystemExit("the decoded results are wrong")


def race(args: argparse.Namespace, model: Any, prompt: Any) -> None:
    ours, theirs = [], []
    for _ in range(args.rounds):
        first, each = generate(model, prompt, args.tokens + 1)
        ours.append((args.prompt / first, 1 / each))
        theirs.append((peer(args, args.prompt, 0, 0), peer(args, 0, args.prompt, args.tokens)))
    targets = next((known for part, known in TARGETS.items() if part in args.model), None)
    for index, phase in enumerate(("prompt", "decode")):
        mine, its = ([rates[index] for rates in side] for side in (ours, theirs))
        ratios = [a / b for a, b in zip(mine, its, strict=True)]
        print(
            f"{phase}: {statistics.median(mine):.1f} tokens a second, llama.cpp "
            f"{statistics.median(its):.1f}: {statistics.median(ratios):.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
            + (f" target {targets[index]}x" if targets else ""),
            flush=True,
        )


def perplexity(label: str, model: Any, args: argparse.Namespace) -> None:
    windows = tokens(args.model, args.windows * 512).split(512, dim=1)
    with torch.inference_mode():
        loss = statistics.fmean(float(model(ids, labels=ids).loss) for ids in windows)
    print(f"perplexity, {label}: {math.exp(loss):.2f}", flush=True)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="the model's Q4_0 file")
    parser.add_argument("--llama-bench", default="llama-bench", help="the program's path")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", type=int, default=256, help="tokens of prefill")
    parser.add_argument("--tokens", type=int, default=48, help="tokens to decode")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens, for perplexity")
    parser.add_argument("--eager", action="store_true", help="leave out compile=True")
    args = parser.parse_args()
    if min(args.rounds, args.prompt, args.tokens) < 1 or args.windows < 0:
        parser.error("--windows must be 0 or more, and the other counts 1 or more")
    if not args.gguf.is_file() or not shutil.which(args.llama_bench):
        parser.error(f"it needs both the file {args.gguf} and the program {args.llama_bench}")
    return args


def main() -> None:
    args = arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{args.model} on {gr.probe('cpu')}, {torch.get_num_threads()} threads", flush=True)
    model = load(args.model, "int4", compile=not args.eager, **SETTINGS)
    prompt = tokens(args.model, args.prompt)
    check(model, prompt, args.tokens + 1)
    race(args, model, prompt)
    if args.windows:
        perplexity("the raced settings", model, args)
        del model
        theirs = load(args.gguf.parent, gguf_file=args.gguf, act_quant="int8")
        perplexity("llama.cpp's weights in our kernels", theirs, args)
        del theirs
        perplexity("not quantized", load(args.model), args)


if __name__ == "__main__":
    main()
