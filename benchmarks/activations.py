"""Real inputs of linear layers. Unlike Gaussian ones, they have outliers and many tiny values."""

from pathlib import Path
from typing import Any

import torch

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_LENGTH = 128  # tokens in a sequence


def manual_tokens(tokenizer: Any, sequences: int, length: int) -> torch.Tensor:
    """Token ids of `[sequences, length]`, from the project's own manual."""
    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    text = "\n".join(page.read_text() for page in pages)
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    return torch.as_tensor(ids[torch.arange(sequences * length) % len(ids)].view(sequences, length))


class Recorded:
    """The inputs of the up and the down projection in the middle of a model."""

    def __init__(self, encoder: bool, rows: int) -> None:
        from transformers import AutoModel, AutoTokenizer

        name = ENCODER if encoder else DECODER
        model = AutoModel.from_pretrained(name, dtype=torch.float32)
        if encoder:
            layer = model.encoder.layer[len(model.encoder.layer) // 2]
            projections = layer.intermediate.dense, layer.output.dense
        else:
            mlp = model.layers[len(model.layers) // 2].mlp
            projections = mlp.up_proj, mlp.down_proj
        self._inputs: list[torch.Tensor] = []
        for projection in projections:
            projection.register_forward_pre_hook(lambda _, x: self._inputs.append(x[0]))
        with torch.no_grad():
            model(manual_tokens(AutoTokenizer.from_pretrained(name), -(-rows // _LENGTH), _LENGTH))

    def __call__(self, m: int, k: int) -> torch.Tensor:
        """The last `m` rows of the input whose width is nearest, repeated or cut to `k` columns."""
        x = min(self._inputs, key=lambda x: abs(x.shape[-1] - k)).flatten(0, 1)
        return x[-m:, torch.arange(k) % x.shape[1]].bfloat16().float().contiguous()
