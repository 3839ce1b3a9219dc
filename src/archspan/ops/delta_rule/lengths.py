"""Sequences laid end to end, with the tables that the kernels need. Layers share them."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from archspan.device import to_device

CHUNK = 64


class Steps(NamedTuple):
    """Step n holds chunk n of each sequence that has one, longest sequence first."""

    widths: list[int]  # how many chunks each step has
    tokens: Tensor  # [chunks, CHUNK]; a sequence's last token also fills the rest of its last chunk
    is_token: Tensor  # false for that filling
    places: Tensor  # each token's index in `tokens`, flattened
    order: Tensor  # the sequences, longest first
    ranks: Tensor  # each sequence's place in that order


class Lengths:
    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        if min(lengths) < 1:
            raise ValueError("A sequence needs at least one token.")
        self.lengths, self.device = list(lengths), device
        self.host_bounds = torch.tensor([0, *accumulate(lengths)])
        self._histories: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def bounds(self) -> Tensor:
        return to_device(self.host_bounds, self.device)

    @cached_property
    def chunks(self) -> Tensor:
        """[chunks, 2]: each one's sequence, and its number in that sequence."""
        return to_device(torch.stack(self._chunks(), dim=1), self.device)

    def _chunks(self) -> tuple[Tensor, Tensor]:
        counts = (self.host_bounds.diff() + CHUNK - 1) // CHUNK
        sequences = torch.repeat_interleave(counts)
        return sequences, torch.arange(len(sequences)) - (counts.cumsum(0) - counts)[sequences]

    @cached_property
    def steps(self) -> Steps:
        order = self.host_bounds.diff().argsort(descending=True, stable=True)
        ranks = order.argsort()
        sequences, numbers = self._chunks()
        by_step = (numbers * len(self) + ranks[sequences]).argsort()
        sequences, numbers = sequences[by_step, None], numbers[by_step, None]

        tokens = self.host_bounds[sequences] + numbers * CHUNK + torch.arange(CHUNK)
        last = self.host_bounds[sequences + 1] - 1
        is_token = tokens <= last
        places = is_token.flatten().nonzero().flatten()[tokens[is_token].argsort()]
        tables = (tokens.minimum(last), is_token, places, order, ranks)
        return Steps(numbers.flatten().bincount().tolist(), *(to_device(t, self.device) for t in tables))

    def histories(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """For a stream in which each sequence follows `size` rows of history, three tables of rows:

        the stream's, among all the histories followed by all the tokens; the tokens', in the stream; and each
        sequence's last `size`, in the stream.
        """
        if size not in self._histories:
            sequences = torch.repeat_interleave(self.host_bounds.diff())
            tokens = torch.arange(len(sequences)) + (sequences + 1) * size
            starts = self.host_bounds + torch.arange(len(self) + 1) * size
            before, last = (first[:, None] + torch.arange(size) for first in (starts[:-1], starts[1:] - size))
            stream = torch.cat([before.flatten(), tokens]).argsort()
            stream, tokens, last = (to_device(rows, self.device) for rows in (stream, tokens, last))
            self._histories[size] = stream, tokens, last
        return self._histories[size]
