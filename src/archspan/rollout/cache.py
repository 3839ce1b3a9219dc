"""The sampler's keys and values. A group's prompt is held once, and read once for all its responses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from archspan.device import to_device
from archspan.ops.attention import Plan, Scoring, Tree, attention
from archspan.ops.attention.decoding import fast_decoding_attention


class Cache:
    """Prompts sit in slots, and each response is one lane of its prompt's slot.

    Tensors come as [tokens, heads, head_dim]. Call `prefill` or `decode` before each forward pass.
    """

    def __init__(
        self, slots: int, lanes: int, prompt_tokens: int, new_tokens: int, device: torch.device
    ) -> None:
        self.slots, self.lanes, self.device = slots, lanes, device
        self.prompt_tokens, self.new_tokens = prompt_tokens, new_tokens
        # By layer, keys and then values.
        self.prompts: dict[int, list[Tensor]] = {}  # [slots, heads, tokens, head_dim]
        self.responses: dict[int, list[Tensor]] = {}  # [slots * lanes * tokens, heads, head_dim]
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
        slot, lane, counts = to_device(torch.tensor([slots, lanes, held]), self.device)
        lengths = to_device(torch.tensor(self.prompt_lengths[: max(slots) + 1]), self.device)
        self.decode_fixed(slot, lane, counts, lengths, max(held) + 1)

    def decode_fixed(self, slot: Tensor, lane: Tensor, held: Tensor, lengths: Tensor, longest: int) -> None:
        """The same, such that no shape or branch of the forward pass depends on a tensor's values."""
        self.filling, self.visible = [], dict[int | None, Tensor]()
        self.held, self.prompt_length = held, lengths[slot]
        first = (slot * self.lanes + lane) * self.new_tokens
        self.newest = first + held
        # Past a row's end it names the newest token, since 0 times a stale infinity would not be 0.
        self.table = torch.minimum(
            first[:, None] + torch.arange(longest, device=self.device), self.newest[:, None]
        )
        self.places = torch.stack([slot, lane], dim=1)
        self.rows_of_slots = slot.new_zeros(len(lengths), self.lanes)
        self.rows_of_slots[slot, lane] = torch.arange(len(slot), device=self.device)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, window: int | None
    ) -> Tensor:
        if layer not in self.prompts:
            tokens = self.slots * self.lanes * self.new_tokens
            self.responses[layer] = [new.new_empty(tokens, *new.shape[1:]) for new in (key, value)]
            self.prompts[layer] = [
                new.new_zeros(self.slots, new.shape[1], self.prompt_tokens, new.shape[2])
                for new in (key, value)
            ]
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
        keys, values = self.responses[layer]
        keys.index_copy_(0, self.newest, key)
        values.index_copy_(0, self.newest, value)
        if window not in self.visible:
            end, prompt_end = self.held + 1, self.prompt_length
            start = end - (window or self.prompt_tokens + self.new_tokens)
            self.visible[window] = (
                torch.stack([start, end, prompt_end + start, prompt_end], 1).int().view(-1, 2, 2)
            )
        prompts = (cached[: len(self.rows_of_slots)] for cached in self.prompts[layer])
        return fast_decoding_attention(query, len(self.rows_of_slots))(
            query,
            keys,
            values,
            self.table,
            self.visible[window],
            *prompts,
            self.places,
            self.rows_of_slots,
            scoring,
        )
