"""Each sequence's settings and random numbers for a step, as the tensors that `draw` takes."""

import numpy
import torch
from torch import Tensor

from archspan.device import to_device
from archspan.ops.draw import Bans, DrawSettings, draw
from archspan.rollout.sampler.sequence import Sequence


class Drawing:
    def __init__(
        self,
        sequences: list[Sequence],
        repeats: int,
        never: tuple[int, ...],
        vocab_size: int,
        device: torch.device,
    ) -> None:
        """`never` has the ids that no sequence may draw."""
        self.device, self.rows = device, len(sequences)
        if len(sequences) == 1:  # torch would compile again for one row
            sequences = sequences * 2
        samplings = [sequence.request.sampling for sequence in sequences]
        temperature = numpy.array([sampling.temperature for sampling in samplings], dtype=numpy.float32)
        top_k = numpy.array([sampling.top_k for sampling in samplings])
        top_p = numpy.array([sampling.top_p for sampling in samplings], dtype=numpy.float32)
        is_greedy = temperature == 0
        is_masked = numpy.array([sampling.with_kept_ids for sampling in samplings])
        self.settings = DrawSettings(
            temperature=self._upload(numpy.where(is_greedy, 1, temperature)),
            is_greedy=self._upload(is_greedy) if is_greedy.any() else None,
            top_k=self._upload(top_k) if top_k.any() else None,
            largest_top_k=int(top_k.max()),
            top_p=self._upload(top_p) if (top_p < 1).any() else None,
            is_masked=self._upload(is_masked) if is_masked.any() else None,
        )
        width = min(self.settings.largest_top_k, vocab_size) if is_masked.any() else 0
        self._kept_ids = torch.empty(repeats, len(sequences), width, dtype=torch.int32, device=device)
        self.uniforms = self._upload(numpy.array([sequence.uniforms(repeats) for sequence in sequences]).T)
        self._plan_bans(sequences, repeats, never, vocab_size)

    def _upload(self, values: numpy.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), self.device)

    def _plan_bans(
        self, sequences: list[Sequence], repeats: int, never: tuple[int, ...], vocab_size: int
    ) -> None:
        """A response cannot stop until it has `min_new_tokens`."""
        too_short_for = numpy.array(
            [sequence.request.min_new_tokens - sequence.drawn for sequence in sequences]
        )
        stop_sets = [sequence.request.sampling.stop_ids for sequence in sequences]
        stops = set().union(*set(stop_sets)) if too_short_for.max() > 0 else set()
        ids = numpy.array([*never, *sorted(token for token in stops.difference(never) if token < vocab_size)])
        self.banned_ids = self._upload(ids) if len(ids) else None
        is_banned = numpy.ones((repeats, len(sequences), len(ids)), dtype=bool)
        if len(ids) > len(never):
            is_stop = {stop_ids: numpy.isin(ids[len(never) :], list(stop_ids)) for stop_ids in set(stop_sets)}
            is_too_short = numpy.arange(repeats)[:, None] < too_short_for
            is_banned[..., len(never) :] = is_too_short[..., None] & numpy.array(
                [is_stop[own] for own in stop_sets]
            )
        if len(ids):
            self.is_banned = self._upload(is_banned)

    def __call__(self, logits: Tensor, repeat: int) -> tuple[Tensor, Tensor]:
        """`logits` may have further rows, and is overwritten."""
        logits = logits[: self.rows] if self.rows > 1 else logits[:1].repeat(2, 1)
        bans = None if self.banned_ids is None else Bans(self.banned_ids, self.is_banned[repeat])
        tokens, logprobs = draw(logits, self.settings, self.uniforms[repeat], bans, self._kept_ids[repeat])
        return tokens[: self.rows], logprobs[: self.rows]

    @property
    def kept_ids(self) -> Tensor:
        """[rows, repeats, ids], once all is drawn. It has no ids unless a sequence asks for them."""
        return self._kept_ids[:, : self.rows].transpose(0, 1)
