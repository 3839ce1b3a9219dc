"""A pack as one context-parallel rank sees it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from archspan.batch.pack import Pack
from archspan.device import to_device
from archspan.megatron import compat
from archspan.modeling.rope import Rope
from archspan.modeling.vision import Vision
from archspan.ops.attention import Plan
from archspan.ops.attention.trees import balanced_spans, indices


class PackView(compat.PackedSeqParams):
    """Megatron hands it to every layer."""

    def __init__(
        self,
        pack: Pack,
        rope: Rope,
        windows: Sequence[int | None],
        cp: ProcessGroup,
        device: torch.device,
        vision: Vision | None = None,
    ) -> None:
        super().__init__()
        self.pack, self.rope, self.cp, self.device = pack, rope, cp, device
        self.vision = vision
        spans = balanced_spans(pack.trees, cp.size(), windows)
        held = [indices(runs) for runs in spans]
        self.spans = spans[cp.rank()]
        self.held = held[cp.rank()]  # which of the pack's tokens are here; on the host
        if cp.size() > 1:
            self.gathered_order = to_device(torch.cat(held).argsort(), device)
        self._shared: dict[Hashable, Any] = {}

    def shared[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """What the first layer to ask for it makes, and the others reuse."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def plan(self, window: int | None) -> Plan:
        return self.shared(("plan", window), lambda: self._plan(window))

    def _plan(self, window: int | None) -> Plan:
        images = self.pack.image_runs if self.vision and self.vision.sees_whole_images(window) else []
        return Plan(self.pack.trees, window, self.device, self.spans, images)

    def angles(self, rope: str | None = None) -> tuple[Tensor, Tensor]:
        """The cosines and sines of this rank's tokens, as [tokens, 1, pairs]."""
        return self.shared(("angles", rope), lambda: self._angles(rope))

    def _angles(self, rope: str | None) -> tuple[Tensor, Tensor]:
        sequences = [tree.size for tree in self.pack.trees]
        cos, sin = self.rope.angles(self.pack.positions, sequences, self.device, rope)
        if self.cp.size() > 1:
            held = to_device(self.held, self.device)
            cos, sin = cos[held], sin[held]
        cos, sin = (part.chunk(2, dim=-1)[0].unsqueeze(1).contiguous() for part in (cos, sin))
        return cos, sin

    def of_whole_pack(self, tensor: Tensor) -> Tensor:
        """From this rank's tokens to all of them, in the pack's order."""
        if self.cp.size() == 1:
            return tensor
        gathered = compat.tensor_parallel.mappings.gather_from_sequence_parallel_region(tensor, group=self.cp)
        return gathered.index_select(0, self.gathered_order)
