"""Tokens in, tokens out: what every back end is asked for, and what it answers."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy

from archspan.batch.episode import ArrayField, Prompt
from archspan.batch.kept_ids import join_kept_ids
from archspan.batch.routes import Routes, join_routes


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    stop_ids: frozenset[int] = frozenset()
    with_kept_ids: bool = False  # it needs a top_k
    with_routes: bool = False


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Prompt
    sampling: Sampling
    max_new_tokens: int
    min_new_tokens: int = 0
    seed: tuple[int, ...] = (0,)  # the episode's own, so that no result depends on the rank or the batch
    group: tuple[int, ...] = ()  # requests with the same one start alike
    sampler: int = 0  # which of the built-in samplers answers it
    routes_from: int = 0  # the routes of the prompt's tokens before this one are known already


@dataclass(frozen=True, eq=False)
class Completion:
    ids: ArrayField[numpy.int32] = ArrayField(numpy.int32)  # with the stop token, if there was one
    # At the temperature, and before top-k, top-p or any ban: as the trainer scores.
    # With `kept_ids` both score within those instead.
    logprobs: ArrayField[numpy.float32] = ArrayField(numpy.float32)
    finish_reason: Literal["stop", "length"] = "stop"
    # Each run of tokens under one version of the weights: its first index, and the steps that had been trained.
    versions: tuple[tuple[int, int], ...] = ()
    kept_ids: numpy.ndarray | None = None  # a row for each of `ids`
    routes: Routes | None = None  # counted from the prompt's first token. The last id has none.

    def cut(self, tokens: int) -> "Completion":
        """Its first tokens, among which is no stop token."""
        versions = tuple(run for run in self.versions if run[0] < tokens)
        kept_ids = None if self.kept_ids is None else self.kept_ids[:tokens]
        return Completion(
            self.ids[:tokens], self.logprobs[:tokens], "length", versions, kept_ids, self.routes
        )

    def joined(self, rest: "Completion") -> "Completion":
        versions = ((len(self.ids) + first, version) for first, version in rest.versions)
        kept_ids = [part.kept_ids for part in (self, rest) if part.kept_ids is not None]
        return Completion(
            numpy.concatenate([self.ids, rest.ids]),
            numpy.concatenate([self.logprobs, rest.logprobs]),
            rest.finish_reason,
            (*self.versions, *versions),
            join_kept_ids(kept_ids) if kept_ids else None,
            join_routes(self.routes, rest.routes),
        )


class Generator(Protocol):
    """An agent's way to the model."""

    async def generate(self, request: Request) -> Completion: ...
