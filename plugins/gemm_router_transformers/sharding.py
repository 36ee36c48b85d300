"""One rank's share of a layer under tensor and expert parallelism, as Megatron and vLLM cut it."""

import re
from collections.abc import Sequence
from typing import Any

import gemm_router as gr

# For the layers that a model's own plan does not name.
_BY_COLUMN = re.compile(
    r"(q|k|v|qkv|q_b|kv_b|gate|up|gate_up)_proj|query_key_value|c_attn|c_fc|fc1"
)
_BY_ROW = re.compile(r"(o|out|down|c)_proj|fc2")


class Sharding:
    """Each refusal is a `gr.Unsupported`."""

    def __init__(self, model: Any, tp: int, ep: int) -> None:
        self._tp, self._ep, self._plan = tp, ep, model.tp_plan or {}
        self._config = model.config.get_text_config(decoder=True)
        self._has_cut = self._has_experts = False

    def _share(self, size: int, what: str) -> int:
        gr.require(size % self._tp == 0, f"--tp {self._tp} does not divide {what}, {size}")
        return size // self._tp

    def _columns(self, name: str, n: int) -> int:
        """A rank has whole heads, so one of keys or values may be on several."""
        own = name.rpartition(".")[2]
        heads = getattr(self._config, "num_attention_heads", None)
        shared = getattr(self._config, "num_key_value_heads", None) or heads
        if not (isinstance(heads, int) and isinstance(shared, int)) or own not in (
            "q_proj",
            "k_proj",
            "v_proj",
            "qkv_proj",
        ):
            return self._share(n, f"the N of {name}")
        mine = self._share(heads, "the number of heads")
        if own == "q_proj":
            return n // self._tp
        pairs = 1 if self._tp % shared == 0 else self._share(shared, "the key-value heads")
        if own == "qkv_proj":
            return n // (heads + 2 * shared) * (mine + 2 * pairs)
        return n // shared * pairs

    def linear(self, name: str, n: int, k: int, is_head: bool) -> tuple[int, int]:
        """Its N and K. A layer that is not known to be cut is whole on every rank."""
        if self._tp == 1 or is_head:
            return -(-n // self._tp), k  # a vocabulary is padded
        style, own = self._plan.get(re.sub(r"\.\d+\.", ".*.", name)), name.rpartition(".")[2]
        if "colwise" in style if style else _BY_COLUMN.fullmatch(own):
            self._has_cut = True
            return self._columns(name, n), k
        if "rowwise" in style if style else _BY_ROW.fullmatch(own):
            return n, self._share(k, f"the K of {name}")
        return n, k

    def experts(
        self, name: str, shape: Sequence[int], down: bool, gated: bool
    ) -> tuple[int, int, int]:
        """Its E, N and K. Experts that are spread over ranks stay whole."""
        count, n, k = shape
        self._has_experts = True
        if self._ep > 1:
            gr.require(count % self._ep == 0, f"--ep {self._ep} does not divide {count} experts")
            return count // self._ep, n, k
        projections = 2 if gated else 1
        width = self._share(k if down else n // projections, f"the width of {name}")
        return (count, n, width) if down else (count, projections * width, k)

    def require_used(self) -> None:
        """Refuse an option that changed nothing."""
        gr.require(self._tp == 1 or self._has_cut, "--tp does not know how to cut its layers")
        gr.require(self._ep == 1 or self._has_experts, "it has no experts for --ep to spread")
