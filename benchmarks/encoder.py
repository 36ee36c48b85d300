"""Races all-MiniLM-L6-v2 in transformers against ONNX Runtime, in float32 and in INT8."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoModel, AutoTokenizer

import gemm_router as gr
import gemm_router_transformers
from activations import ENCODER, manual_tokens
from contestants import onnx_session
from gemm_router.tuning.timer import race

TARGET = 1.25  # our time over ONNX Runtime's, in INT8
LEAST_SIMILARITY = {"float32": 0.9999, "INT8": 0.9}  # of any sentence's embedding to the stock one


class Encoder(torch.nn.Module):
    """Tokens to their last hidden states."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> Any:
        return self.model(input_ids=ids).last_hidden_state


def in_onnx_runtime(stock: Encoder, ids: torch.Tensor) -> dict[str, Callable[[], torch.Tensor]]:
    """The exported model by precision. INT8 is what `quantize_dynamic` makes of its products."""
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: str(Path(folder, f"{name}.onnx")) for name in LEAST_SIMILARITY}
        torch.onnx.export(stock, (ids,), paths["float32"], input_names=["ids"], dynamo=False)
        quantize_dynamic(paths["float32"], paths["INT8"], op_types_to_quantize=["MatMul"])
        sessions = {name: onnx_session(path) for name, path in paths.items()}

    def run(session: Any) -> torch.Tensor:
        return torch.from_numpy(session.run(None, {"ids": ids.numpy()})[0])

    return {name: functools.partial(run, session) for name, session in sessions.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    ids = manual_tokens(AutoTokenizer.from_pretrained(ENCODER), args.batch, args.length)
    stock = Encoder(AutoModel.from_pretrained(ENCODER, dtype=torch.float32)).eval()
    calls: dict[tuple[str, str], Callable[[], Any]] = {
        ("stock", "float32"): functools.partial(stock, ids)
    }
    options: dict[str, dict[str, Any]] = {
        "float32": {},
        "INT8": {"quantize": "int8", "act_quant": "int8"},
    }
    for precision, peer in in_onnx_runtime(stock, ids).items():
        model = gemm_router_transformers.load(ENCODER, dtype=torch.float32, **options[precision])
        calls["ours", precision] = functools.partial(Encoder(model), ids)
        calls["ONNX Runtime", precision] = peer

    expected, similarity = stock(ids).mean(1), {}
    for (who, precision), call in calls.items():
        similarity[who, precision] = float(F.cosine_similarity(call().mean(1), expected).min())
        if not similarity[who, precision] > LEAST_SIMILARITY[precision]:
            raise SystemExit(f"{who} in {precision} is wrong: {similarity[who, precision]:.4f}")
    times = race({str(key): call for key, call in calls.items()}, gr.probe("cpu"), args.rounds)

    print(f"{gr.probe('cpu')}, {args.threads} threads, {args.batch} by {args.length} tokens\n")
    print("| Model | ms | Over ONNX Runtime's time | Least cosine similarity |\n|---|--:|--:|--:|")
    for key in calls:
        took, peers = times[str(key)], times[str(("ONNX Runtime", key[1]))]
        print(
            f"| {', '.join(key)} | {took * 1e3:.0f} | {took / peers:.2f} | {similarity[key]:.4f} |"
        )
    print(f"\nThe target for INT8 is {TARGET}.")


if __name__ == "__main__":
    main()
