"""The built-in sampler. A step admits groups to free slots, decodes a token, and retires what ended."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, groupby

import numpy
import torch
from torch import Tensor

from archspan.batch.episode import Prompt
from archspan.rollout.cache import Cache
from archspan.rollout.draw import draw
from archspan.rollout.graphs import CudaRecorder, RecordedSteps
from archspan.rollout.model import SamplingModel
from archspan.rollout.request import Completion, Request

MAX_SEQUENCES = 256  # bounds the logits of one step
PREFILL_TOKENS = 1024  # prompts are put together up to this, for larger matmuls


@dataclass(eq=False)
class _Sequence:
    index: int
    request: Request
    slot: int = 0
    lane: int = 0
    position: int = 0  # of its first new token
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.bits = numpy.random.PCG64(self.request.seed)

    def uniform(self) -> float:
        return (self.bits.random_raw() >> 11) / 2**53

    @property
    def stopped(self) -> bool:
        return self.ids[-1] in self.request.sampling.stop_ids

    @property
    def done(self) -> bool:
        return self.stopped or len(self.ids) >= self.request.max_new_tokens


class Sampler:
    def __init__(
        self,
        model: SamplingModel,
        cache_gib: float | None = None,
        graphs: bool = False,
        spare_ids: Sequence[int] = (),
    ) -> None:
        """`spare_ids` have an embedding but no token, and are never drawn."""
        self.model, self.cache_gib, self.graphs = model, cache_gib, graphs
        reserved = model.vision.reserved_ids if model.vision else []
        self.banned = torch.tensor([*reserved, *spare_ids], dtype=torch.long)
        self.token_bytes = 0

    @torch.no_grad()
    def generate(self, requests: Sequence[Request]) -> Iterator[list[tuple[int, Completion]]]:
        """After each token, what ended, with its request's index. Neighbours share a Prompt's prefill."""
        sequences = [_Sequence(index, request) for index, request in enumerate(requests)]
        try:
            for _, alike in groupby(sequences, lambda sequence: sequence.request.sampling):
                yield from self._run(list(alike))
        finally:
            self.model.cache = None

    def _run(self, sequences: list[_Sequence]) -> Iterator[list[tuple[int, Completion]]]:
        waiting, cache = self._allocate(sequences)
        recorded = RecordedSteps(self.model, cache, CudaRecorder()) if self.graphs else None
        live: list[_Sequence] = []
        while waiting or live:
            free = sorted(set(range(len(cache.prompt_lengths))) - {sequence.slot for sequence in live})
            if live:
                self._extend(live, self._decode(cache, recorded, live))
            while free and waiting:
                live += self._prefill(cache, waiting, free)
            ended = [sequence for sequence in live if sequence.done]
            live = [sequence for sequence in live if not sequence.done]
            yield [(s.index, Completion(s.ids, s.logprobs, "stop" if s.stopped else "length")) for s in ended]

    def _allocate(self, sequences: list[_Sequence]) -> tuple[deque[tuple[_Sequence, ...]], Cache]:
        """As many slots as the budget holds. A group too large for it is sampled in parts."""
        device = self.model.device
        if not self.token_bytes:
            probe = self.model.cache = Cache(1, 1, 1, 1, device)
            probe.prefill([0], [1])
            self.model.logits([0], self.model.positions_of(Prompt([0])), [1], {})
            self.token_bytes = probe.nbytes()
        self.model.cache = None
        if self.cache_gib or device.type == "cpu":
            budget = int((self.cache_gib or 1) * 2**30) // self.token_bytes
        else:
            torch.cuda.empty_cache()
            budget = torch.cuda.mem_get_info()[0] // 2 // self.token_bytes
        groups = [
            list(group) for _, group in groupby(sequences, lambda sequence: id(sequence.request.prompt))
        ]
        prompt = max(len(sequence.request.prompt.ids) for sequence in sequences)
        new = max(sequence.request.max_new_tokens for sequence in sequences)
        lanes = max(1, min(max(map(len, groups)), (budget - prompt) // new, MAX_SEQUENCES))
        waiting = deque(part for group in groups for part in batched(group, lanes))
        slots = max(1, min(len(waiting), budget // (prompt + lanes * new), MAX_SEQUENCES // lanes))
        self.model.cache = Cache(slots, lanes, prompt, new, device)
        return waiting, self.model.cache

    def _prefill(
        self, cache: Cache, waiting: deque[tuple[_Sequence, ...]], free: list[int]
    ) -> list[_Sequence]:
        groups = [waiting.popleft()]
        prompts = [groups[0][0].request.prompt]
        while waiting and len(groups) < len(free):
            together = [*prompts, waiting[0][0].request.prompt]
            if any(p.images for p in together) or sum(len(p.ids) for p in together) > PREFILL_TOKENS:
                break
            prompts = together
            groups.append(waiting.popleft())
        slots = [free.pop(0) for _ in groups]
        lengths = [len(prompt.ids) for prompt in prompts]
        positions = [self.model.positions_of(prompt) for prompt in prompts]
        for group, slot, own in zip(groups, slots, positions, strict=True):
            for lane, sequence in enumerate(group):
                sequence.slot, sequence.lane, sequence.position = slot, lane, int(own.max()) + 1
        cache.prefill(slots, lengths)
        tokens = [token for prompt in prompts for token in prompt.ids.tolist()]
        logits = self.model.logits(tokens, torch.cat(positions, dim=-1), lengths, prompts[0].images)
        admitted = [sequence for group in groups for sequence in group]
        self._extend(admitted, logits[[index for index, group in enumerate(groups) for _ in group]])
        return admitted

    def _decode(self, cache: Cache, recorded: RecordedSteps | None, live: list[_Sequence]) -> Tensor:
        rows = [(s.slot, s.lane, len(s.ids) - 1, s.ids[-1], s.position + len(s.ids) - 1) for s in live]
        axes = self.model.positions_of(Prompt([0])).shape[:-1]
        if recorded:
            return recorded.logits(rows, axes)
        slots, lanes, held, tokens, positions = map(list, zip(*rows, strict=True))
        cache.decode(slots, lanes, held)
        return self.model.logits(tokens, torch.tensor(positions).expand(*axes, -1), [1] * len(live), {})

    def _extend(self, sequences: list[_Sequence], logits: Tensor) -> None:
        uniform = torch.tensor([sequence.uniform() for sequence in sequences], dtype=torch.float64)
        too_short = torch.tensor(
            [len(sequence.ids) < sequence.request.min_new_tokens for sequence in sequences]
        )
        sampling = sequences[0].request.sampling
        tokens, logprobs = draw(
            logits, sampling, uniform.to(logits.device), self.banned, too_short.to(logits.device)
        )
        for sequence, token, logprob in zip(sequences, tokens.tolist(), logprobs.tolist(), strict=True):
            sequence.ids.append(token)
            sequence.logprobs.append(logprob)
