"""Fine-tunes a LoRA adapter over INT4 weights, and again on stock PyTorch over the same values."""

import argparse
import time
from typing import Any

import peft
import torch
import transformers

import gemm_router as gr
from gemm_router_transformers import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The lighthouse on Quill Island is painted green, and its lamp turns twice a minute. "
    "The ferry to Quill Island leaves on Tuesdays, and carries only bicycles and goats."
)


def expanded_copy(model: Any, name: str) -> Any:
    """The stock model, with the values that the quantized weights stand for."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=model.dtype)
    state = model.state_dict()
    for key, parameter in stock.named_parameters():
        if f"{key}.header" in state:
            parameter.data = gr.QTensor.from_state_dict(state, f"{key}.").dequantize(model.dtype)
    return stock


def train(base: Any, ids: torch.Tensor, steps: int) -> tuple[list[float], float]:
    """Each step's loss, and the seconds that the last step took."""
    torch.manual_seed(0)
    targets = ["q_proj", "v_proj", "gate_proj", "up_proj", "down_proj"]
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=targets))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    losses = []
    for _ in range(steps):
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default=MODEL, help="a name on the Hugging Face hub, or a folder"
    )
    parser.add_argument("--steps", type=int, default=8)
    given = parser.parse_args()
    if given.steps < 1:
        parser.error("--steps must be at least 1")

    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    quantized = load(given.model, "int4", group_size=32, dtype=torch.float32)
    runs = {"INT4": quantized, "expanded": expanded_copy(quantized, given.model)}
    for name, base in runs.items():
        megabytes = base.get_memory_footprint() / 1e6
        losses, seconds = train(base, ids, given.steps)
        print(f"{name}: {megabytes:.0f} MB of weights, {seconds:.2f} s a step")
        print("  loss", *(f"{loss:.4f}" for loss in losses))


if __name__ == "__main__":
    main()
