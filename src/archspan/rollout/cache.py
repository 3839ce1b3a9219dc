"""The sampler's keys and values. A group's prompt is held once, and read once for all its responses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from archspan import native
from archspan.megatron import kernels
from archspan.megatron.tiles import TilePlan, Tree, tree_attention

UNSEEN = -1e30  # finite, because a window can hide the whole prompt


class Cache:
    """Prompts sit in slots. Live responses fill the first rows, and each is one lane of its prompt's slot.

    Tensors come as [tokens, heads, channels]. Call `prefill` or `decode` before each forward pass.
    """

    def __init__(
        self, slots: int, lanes: int, prompt_tokens: int, new_tokens: int, device: torch.device
    ) -> None:
        self.sizes = ((slots, prompt_tokens), (slots * lanes, new_tokens))
        self.lanes, self.device = lanes, device
        self.prompts: dict[int, Tensor] = {}  # by layer: [keys and values, slots, heads, tokens, channels]
        self.responses: dict[int, Tensor] = {}  # the same, with rows for slots
        self.prompt_lengths = [1] * slots
        self.filling: list[int] = []

    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.prompts.values())

    def prefill(self, slots: list[int], lengths: list[int]) -> None:
        self.filling, self.plans = slots, dict[int | None, TilePlan]()
        for slot, length in zip(slots, lengths, strict=True):
            self.prompt_lengths[slot] = length

    def decode(self, slots: Sequence[int], lanes: Sequence[int], held: Sequence[int]) -> None:
        """For each row: its slot, its lane, and how many of its tokens are here already."""
        slot, lane, counts, lengths = (
            torch.tensor(values, device=self.device)
            for values in (slots, lanes, held, self.prompt_lengths[: max(slots) + 1])
        )
        self.decode_fixed(slot, lane, counts, lengths, max(held) + 1)
        self.places = torch.tensor([(s, self.prompt_lengths[s], n) for s, n in zip(slots, held, strict=True)])
        self.prompt_keys, self.is_fixed = max(self.prompt_lengths[s] for s in slots), False

    def decode_fixed(self, slot: Tensor, lane: Tensor, held: Tensor, lengths: Tensor, own_keys: int) -> None:
        """The same, such that no shape or branch of the forward pass depends on a tensor's values."""
        self.filling, self.masks = [], dict[int | None, tuple[Tensor | None, Tensor | None]]()
        self.slot, self.lane, self.held, self.lengths = slot, lane, held, lengths
        self.row, self.used_slots = torch.arange(len(slot), device=self.device), len(lengths)
        self.own_keys, self.prompt_keys, self.is_fixed = own_keys, self.sizes[0][1], True

    def move(self, sources: list[int], targets: list[int], tokens: int) -> None:
        """Move responses into the rows of finished ones."""
        for tensor in self.responses.values() if sources and tokens else ():
            tensor[:, targets, :, :tokens] = tensor[:, sources, :, :tokens]

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: kernels.Scoring,
        window: int | None,
    ) -> Tensor:
        if layer not in self.prompts:
            self.prompts[layer], self.responses[layer] = (
                key.new_zeros(2, count, key.shape[1], tokens, key.shape[2]) for count, tokens in self.sizes
            )
        if not self.filling and native.applies(key) and not scoring.cap:
            return self._decode_fused(layer, query, key, value, scoring.scale, window)
        if not self.filling:
            return self._decode(layer, query, key, value, scoring, window)
        lengths = [self.prompt_lengths[slot] for slot in self.filling]
        for slot, pair in zip(self.filling, torch.stack([key, value]).split(lengths, dim=1), strict=True):
            self.prompts[layer][:, slot, :, : pair.shape[1]] = pair.transpose(1, 2)
        if window not in self.plans:
            self.plans[window] = TilePlan([Tree(length) for length in lengths], window, self.device)
        return tree_attention(query, key, value, self.plans[window], *scoring)

    def _decode_fused(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        query, key, value = (tensor.to(key.dtype).contiguous() for tensor in (query, key, value))
        out, (rows, heads, channels) = torch.empty_like(query), key.shape
        tensors = (query, key, value, self.prompts[layer], self.responses[layer], self.places, out)
        sizes = (rows, heads, query.shape[1] // heads, channels, *self.sizes[0], *self.sizes[1])
        native.run("decode", *tensors, *sizes, window or 0, float(scale))
        return out

    def _decode(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: kernels.Scoring,
        window: int | None,
    ) -> Tensor:
        rows, heads, channels = key.shape
        own_keys, own_values = self.responses[layer]
        own_keys[self.row, :, self.held], own_values[self.row, :, self.held] = key, value
        query = query.unflatten(1, (heads, -1))  # the heads that share a key head act as its queries
        if window not in self.masks:
            self.masks[window] = self._masks(window, query.shape[2], query.dtype)
        own_mask, prompt_mask = self.masks[window]
        own = (slice(rows), slice(None), slice(self.own_keys))
        out, lse = kernels.attend(query, own_keys[own], own_values[own], scoring, mask=own_mask)

        by_slot = query.new_zeros(self.used_slots, heads, self.lanes, query.shape[2], channels)
        by_slot[self.slot, :, self.lane] = query
        keys, values = self.prompts[layer][:, : self.used_slots, :, : self.prompt_keys]
        shared = kernels.attend(by_slot.flatten(2, 3), keys, values, scoring, mask=prompt_mask)
        kernels.merge_(
            out, lse, *(part.unflatten(2, (self.lanes, -1))[self.slot, :, self.lane] for part in shared)
        )
        return out.flatten(1, 2)

    def _masks(
        self, window: int | None, sharing: int, dtype: torch.dtype
    ) -> tuple[Tensor | None, Tensor | None]:
        lengths = self.lengths[:, None, None]
        behind = self.held[:, None, None] - torch.arange(self.own_keys, device=self.device)
        places = torch.arange(self.prompt_keys, device=self.device)
        own, prompt = behind >= 0, places < lengths
        if window:
            held = self.held.new_zeros(self.used_slots, self.lanes, sharing)
            held[self.slot, self.lane] = self.held[:, None]
            own = own & (behind < window)
            prompt = prompt & (held.view(self.used_slots, -1, 1) + lengths - places < window)

        def additive(seen: Tensor) -> Tensor | None:
            if not self.is_fixed and seen.all():
                return None
            return torch.where(seen, 0, UNSEEN).to(dtype).unsqueeze(1)

        return additive(own), additive(prompt)
