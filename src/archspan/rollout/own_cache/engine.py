"""Samples batches of sequences that have one length, so that no padding and no mask is needed."""

import logging
from collections.abc import Callable

import numpy
import torch
from torch import Tensor

from archspan.batch.episode import Prompt
from archspan.errors import RunError
from archspan.rollout.own_cache.model import Choose, OwnCacheModel
from archspan.rollout.request import Completion, Request
from archspan.rollout.sampler import Sampler, SamplerSettings
from archspan.rollout.sampler.drawing import Drawing
from archspan.rollout.sampler.engine import Computed
from archspan.rollout.sampler.sequence import Sequence

# A batch ends after this many tokens. What is unfinished goes on in a later one, which is without what has ended.
ROUND_TOKENS = 512
BATCH_TOKENS = {"cpu": 1 << 14, "cuda": 1 << 17}  # in a batch's cache at the end of a round

Decode = Callable[[Tensor, Prompt, int, Choose], None]

_logger = logging.getLogger(__name__)


def agreement(dtype: torch.dtype) -> float:
    """The mean difference between two ways to a token's log-prob that rounding explains."""
    return 2e-4 if dtype == torch.float32 else 0.1


class OwnCacheSampler(Sampler):
    """Every sequence waits among the arrivals between steps, and no cache outlives a step."""

    model: OwnCacheModel

    def __init__(self, model: OwnCacheModel, settings: SamplerSettings | None = None) -> None:
        super().__init__(model, settings)
        self.never = tuple({*(model.vision.reserved_ids if model.vision else ()), *self.settings.spare_ids})
        self.decode: Decode | None = None  # chosen once there are weights

    def add(self, request: Request) -> int:
        self.arrivals.append(Sequence(next(self.numbers), request))
        return self.arrivals[-1].number

    @torch.no_grad()
    def step(self) -> list[tuple[int, Completion]]:
        if not self.model.weights.is_loaded:
            raise RunError("The sampler has no weights.")
        self.decode = self.decode or self._choose_decoding()
        batch = self._take_batch()
        start, drawn_before = batch[0].length, [sequence.drawn for sequence in batch]
        most = min(ROUND_TOKENS, max(sequence.max_length for sequence in batch) - start)
        for sequence in batch:
            sequence.note_version(self.version)

        def choose(logits: Tensor) -> Tensor | None:
            never = tuple(token for token in self.never if token < logits.shape[1])
            draw = Drawing(batch, 1, never, logits.shape[1], logits.device)
            tokens, logprobs = draw(logits.clone(), 0)
            drawn = zip(batch, tokens.tolist(), logprobs.tolist(), draw.kept_ids.cpu().numpy(), strict=True)
            for sequence, token, logprob, kept_ids in drawn:
                if not sequence.is_finished:
                    sequence.extend([token], [logprob], kept_ids)
            return None if all(sequence.is_finished for sequence in batch) else tokens

        ids = torch.from_numpy(numpy.stack([sequence.ids for sequence in batch])).long()
        self.decode(ids, batch[0].request.prompt, most, choose)
        for sequence, before in zip(batch, drawn_before, strict=True):
            self.computed.append(Computed(0, sequence.length - 1, sequence.drawn - before))
        self.arrivals.extendleft(reversed([sequence for sequence in batch if not sequence.is_finished]))
        return [(sequence.number, sequence.completion()) for sequence in batch if sequence.is_finished]

    def _take_batch(self) -> list[Sequence]:
        """The first that waits, and others with its length and its images."""
        first = self.arrivals[0]
        longest = min(first.max_length, first.length + ROUND_TOKENS)
        room = min(self.limits.sequences, max(1, BATCH_TOKENS[self.model.device.type] // longest))
        images = first.request.prompt.image_hashes
        alike = [
            sequence
            for sequence in self.arrivals
            if sequence.length == first.length and sequence.request.prompt.image_hashes == images
        ]
        for sequence in alike[:room]:
            self.arrivals.remove(sequence)
        return alike[:room]

    def _choose_decoding(self) -> Decode:
        """A cache is used only if it gives what the model gives without one."""
        model, generator = self.model, torch.Generator().manual_seed(0)
        ids = torch.randint(model.holder.blueprint.vocab_size // 2, (2, 14), generator=generator)
        ids[torch.isin(ids, torch.tensor(self.never, dtype=torch.long))] = 0

        def logprobs(decode: Decode) -> Tensor:
            found: list[Tensor] = []

            def choose(logits: Tensor) -> Tensor:
                tokens = ids[:, 10 + len(found)].to(logits.device)
                found.append(logits.log_softmax(1).gather(1, tokens[:, None]))
                return tokens

            decode(ids[:, :10], Prompt([]), 4, choose)
            return torch.cat(found)

        expected = logprobs(model.decode_without_cache)
        try:
            gap = (logprobs(model.decode) - expected).abs().mean().item()
            fault = f"changes log-probs by {gap:.2g}"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model can fail in any way
            gap, fault = torch.inf, f"fails with {error!r:.200}"
        if gap <= agreement(model.model.dtype):
            return model.decode
        _logger.warning(f"{type(model.model).__name__} is sampled without a cache, slowly: its own {fault}.")
        return model.decode_without_cache
