"""The sampler's keys and values. A group's prompt is held once, and read once for all its responses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from archspan.ops.attention import Plan, Scoring, Tree, attention
from archspan.ops.attention.calls import merge_
from archspan.ops.attention.matmul_kernel import attend


class Cache:
    """Prompts sit in slots. Live responses fill the first rows, and each is one lane of its prompt's slot.

    Tensors come as [tokens, heads, channels]. Call `prefill` or `decode` before each forward pass.
    """

    def __init__(
        self, slots: int, lanes: int, prompt_tokens: int, new_tokens: int, device: torch.device
    ) -> None:
        self.sizes = ((slots, prompt_tokens), (slots * lanes, new_tokens))
        self.lanes, self.device = lanes, device
        # By layer, keys and then values: [slots, heads, tokens, head_dim]. Responses have rows for slots.
        self.prompts: dict[int, list[Tensor]] = {}
        self.responses: dict[int, list[Tensor]] = {}
        self.prompt_lengths = [1] * slots
        self.filling: list[int] = []

    def nbytes(self) -> int:
        return sum(tensor.nbytes for pair in self.prompts.values() for tensor in pair)

    def prefill(self, slots: list[int], lengths: list[int]) -> None:
        self.filling, self.plans = slots, dict[int | None, Plan]()
        for slot, length in zip(slots, lengths, strict=True):
            self.prompt_lengths[slot] = length

    def decode(self, slots: Sequence[int], lanes: Sequence[int], held: Sequence[int]) -> None:
        """For each row: its slot, its lane, and how many of its tokens are here already."""
        slot, lane, counts, lengths = (
            torch.tensor(values, device=self.device)
            for values in (slots, lanes, held, self.prompt_lengths[: max(slots) + 1])
        )
        self.decode_fixed(slot, lane, counts, lengths, max(held) + 1)
        self.prompt_keys = max(self.prompt_lengths[s] for s in slots)

    def decode_fixed(self, slot: Tensor, lane: Tensor, held: Tensor, lengths: Tensor, own_keys: int) -> None:
        """The same, such that no shape or branch of the forward pass depends on a tensor's values."""
        self.filling, self.visible = [], dict[int | None, tuple[Tensor, Tensor]]()
        self.slot, self.lane, self.held, self.lengths = slot, lane, held, lengths
        self.row, self.used_slots = torch.arange(len(slot), device=self.device), len(lengths)
        self.own_keys, self.prompt_keys = own_keys, self.sizes[0][1]

    def move(self, sources: list[int], targets: list[int], tokens: int) -> None:
        """Move responses into the rows of finished ones."""
        if sources and tokens:
            for pair in self.responses.values():
                for tensor in pair:
                    tensor[targets, :, :tokens] = tensor[sources, :, :tokens]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, window: int | None
    ) -> Tensor:
        if layer not in self.prompts:
            self.prompts[layer], self.responses[layer] = (
                [new.new_zeros(count, new.shape[1], tokens, new.shape[2]) for new in (key, value)]
                for count, tokens in self.sizes
            )
        if not self.filling:
            return self._decode(layer, query, key, value, scoring, window)
        lengths = [self.prompt_lengths[slot] for slot in self.filling]
        for cached, new in zip(self.prompts[layer], (key, value), strict=True):
            for slot, prompt in zip(self.filling, new.split(lengths), strict=True):
                cached[slot, :, : len(prompt)] = prompt.transpose(0, 1)
        if window not in self.plans:
            self.plans[window] = Plan([Tree(length) for length in lengths], window, self.device)
        return attention(query, key, value, self.plans[window], scoring)

    def _decode(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, window: int | None
    ) -> Tensor:
        rows, heads, head_dim = key.shape
        for cached, new in zip(self.responses[layer], (key, value), strict=True):
            cached[self.row, :, self.held] = new
        query = query.unflatten(1, (heads, -1))  # the heads that share a key head act as its queries
        sharing = query.shape[2]
        if window not in self.visible:
            self.visible[window] = self._visible(window, heads, sharing)
        in_response, in_prompt = self.visible[window]

        keys, values = (cached[:rows, :, : self.own_keys].flatten(0, 1) for cached in self.responses[layer])
        out, lse = attend(query.flatten(0, 1), keys, values, in_response, scoring)

        by_slot = query.new_zeros(self.used_slots, heads, self.lanes, sharing, head_dim)
        by_slot[self.slot, :, self.lane] = query
        keys, values = (
            cached[: self.used_slots, :, : self.prompt_keys].flatten(0, 1) for cached in self.prompts[layer]
        )
        shared = attend(by_slot.flatten(2, 3).flatten(0, 1), keys, values, in_prompt, scoring)
        by_row = (
            part.view(*by_slot.shape[:-1], *part.shape[2:])[self.slot, :, self.lane].flatten(0, 1)
            for part in shared
        )
        merge_(out, lse, *by_row)
        return out.view(rows, heads * sharing, -1)

    def _visible(self, window: int | None, heads: int, sharing: int) -> tuple[Tensor, Tensor]:
        """For each query of the two parts of `_decode`, the range of keys that it sees."""
        reach = window or self.own_keys + self.prompt_keys
        in_response = torch.stack([self.held + 1 - reach, self.held + 1], dim=-1)
        held = self.held.new_zeros(self.used_slots, self.lanes)
        held[self.slot, self.lane] = self.held
        lengths = self.lengths[:, None].expand_as(held)
        in_prompt = torch.stack([lengths + held + 1 - reach, lengths], dim=-1)
        return (
            in_response[:, None].expand(-1, heads * sharing, -1).reshape(-1, 2).int(),
            in_prompt[:, None, :, None].expand(-1, heads, -1, sharing, -1).reshape(-1, 2).int(),
        )
