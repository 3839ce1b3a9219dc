"""Tokens in, tokens out: what every back end is asked for, and what it answers."""

from dataclasses import dataclass
from typing import Literal

from archspan.batch.episode import Prompt


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    stop_ids: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Prompt
    sampling: Sampling
    max_new_tokens: int
    min_new_tokens: int = 0
    seed: tuple[int, ...] = (0,)  # the episode's own, so that no result depends on the rank or the batch
    group: tuple[int, ...] = ()  # requests with the same one start alike


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # with the stop token, if there was one
    logprobs: list[float]  # at the temperature, and before top-k, top-p or any ban: as the trainer scores
    finish_reason: Literal["stop", "length"]
