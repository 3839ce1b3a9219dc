"""The ways in which the FSDP engine can run a model."""

from dataclasses import dataclass

PACKED = "archspan_packed"


@dataclass(frozen=True)
class Mode:
    """The default is transformers alone, one sequence at a time. Every other is compared with it."""

    attention: str = "eager"  # or sdpa, or ours on packs
    fused_head: bool = False  # ours, on the input of the model's own
    padded: bool = False  # several sequences in a forward, padded on the right
    # Modules that would be FSDP units, and stay in the root since not every forward runs them by themselves.
    in_root: frozenset[str] = frozenset()
    why_not_packed: str = ""

    @property
    def is_packed(self) -> bool:
        return self.attention == PACKED

    def __str__(self) -> str:
        batches = "in padded batches" if self.padded else "one at a time"
        costs = ["no prefix is shared"]
        if self.attention == "eager":
            costs.append("any attention takes memory quadratic in length")
        if not self.fused_head:
            costs.append("each batch's logits are held whole")
        if self.in_root:
            costs.append(f"{len(self.in_root)} of its layers stay gathered throughout a pass")
        return (
            f"runs as plain sequences, {batches}, through its own forward, because {self.why_not_packed}. "
            f"That is slower: {'; '.join(costs)}."
        )
