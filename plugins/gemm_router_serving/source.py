"""What a layer's weight is made from: a checkpoint's scheme, or the setting to quantize."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import gemm_router as gr
from gemm_router_checkpoints.schemes import Scheme
from gemm_router_serving.checkpoint import Checkpoint, Stored, refusing
from gemm_router_serving.engine import Engine
from gemm_router_serving.headers import partly_stored
from gemm_router_serving.quantizing import Quantizer

# Many models do not list all their merged layers.
_MERGED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj_with_mqa": ["q_a_proj", "kv_a_proj_with_mqa"],
}
# Models read these layers' weights themselves: routers, which also choose among near ties, MLA's
# attention, and Mamba's convolution.
_READ_DIRECTLY = ("gate", "router", "shared_expert_gate", "kv_b_proj", "conv1d")


class Source(NamedTuple):
    """Where a layer's weight comes from. With neither a scheme nor a quantizer it is dense."""

    engine: Engine
    checkpoint: Checkpoint
    name: str
    scheme: Scheme | None = None
    quantizer: Quantizer | None = None
    stored: Mapping[str, Stored] = {}  # for each projection of a linear layer
    is_head: bool = False

    @property
    def tokens(self) -> int:
        """The most rows that it gets in a step. A head gets one for each sequence."""
        return self.engine.sequences if self.is_head else self.engine.tokens

    @property
    def is_dense(self) -> bool:
        """Whether the engine's own method could serve it too."""
        return self.scheme is None and self.quantizer is None

    @property
    def is_read_directly(self) -> bool:
        """Whether models may use the layer's `weight` without calling it."""
        return self.name.rpartition(".")[2] in _READ_DIRECTLY

    @property
    def act_quant(self) -> str | None:
        """How its inputs are rounded."""
        how = self.scheme or self.quantizer
        return how.act_quant if how else None

    def refusing(self) -> AbstractContextManager[None]:
        """Add the scheme and the layer's name to a refusal."""
        return refusing(self.checkpoint.method, self.name)

    @contextmanager
    def leaving_dense(self) -> Iterator[None]:
        """A refusal of a dense layer is only logged, since the engine can serve that."""
        try:
            yield
        except gr.Unsupported as error:
            if not self.is_dense:
                raise
            self.engine.keeps(self.name, str(error))

    def as_linear(self, merged: Mapping[str, Sequence[str]]) -> "Source":
        """With the scheme of a linear layer. `merged` names merged layers' projections."""
        checkpoint, name, merged = self.checkpoint, self.name, {**_MERGED, **merged}
        scheme, stored = checkpoint.scheme(name, merged), checkpoint.projections(name, merged)
        for tensor in partly_stored(stored):
            checkpoint.warn(name, f"{tensor} is missing, and is unset unless the model supplies it")
        quantizer = None if self.is_read_directly else self.quantizer
        return self._replace(scheme=scheme, quantizer=quantizer, stored=stored)

    def as_experts(self) -> "Source":
        """With the scheme of a layer of experts."""
        return self._replace(scheme=self.checkpoint.experts_scheme(self.name))
