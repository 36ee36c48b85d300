"""What a conversion did, and what it left."""

import collections
from dataclasses import dataclass, field


@dataclass
class Report:
    """What `load` did, by the modules' names in the stock model.

    Attributes:
        linear: Linear layers that are routed, those of `fused` among them.
        fused: Gated MLPs whose gate, up and activation are one call.
        experts: Layers of experts that run through `gr.moe`.
        plain: Routed layers whose weight is neither packed nor quantized, and why.
        unfused: Gated MLPs whose layers are still called one by one, and why.
        left: Linear and expert layers that are not routed, and why.
        embeddings: Embeddings that read their rows from a `QTensor`.
        expanded: Weights that the checkpoint stores quantized and that are now floats, and why.
    """

    linear: list[str] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)
    experts: list[str] = field(default_factory=list)
    plain: dict[str, str] = field(default_factory=dict)
    unfused: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    embeddings: list[str] = field(default_factory=list)
    expanded: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(vars(Report()) | state)  # an earlier release's pickle has fewer fields

    def __str__(self) -> str:
        lines = [
            f"linear layers routed: {len(self.linear)}, MLPs fused: {len(self.fused)}, "
            f"expert layers routed: {len(self.experts)}, layers left: {len(self.left)}"
        ]
        kinds = {"plain weight": self.plain, "not fused": self.unfused, "left": self.left}
        for kind, reasons in (kinds | {"expanded": self.expanded}).items():
            alike = collections.defaultdict(list)
            for name, reason in reasons.items():
                alike[reason].append(name)
            for reason, (first, *rest) in alike.items():
                more = f" and {len(rest)} more" if rest else ""
                lines.append(f"  {kind}: {first}{more}: {reason}")
        return "\n".join(lines)
