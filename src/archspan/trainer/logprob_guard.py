"""Stops a run whose sampler and trainer give different log-probs on the same weights."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from archspan.batch.episode import Episode
from archspan.config.schema import Config
from archspan.engine.protocol import Head
from archspan.errors import RunError
from archspan.rollout.backend import Backend
from archspan.rollout.request import Request, Sampling
from archspan.workers.group import Workers
from archspan.workers.roles import ACTOR

PROBE_SAMPLES = 4
PROBE_TOKENS = 16


def check_gap(gaps: Sequence[Tensor], step: int, config: Config) -> None:
    limit = config.trainer.max_logprob_gap
    if gaps and not (gap := torch.cat(list(gaps)).mean().item()) <= limit:  # NaN fails too
        raise RunError(
            f"At step {step} the sampler's and the trainer's log-probs differ by {gap:.2f} a token on the same "
            f"weights (trainer.max_logprob_gap is {limit:g}), so the gradient would be wrong. This step was not "
            "saved.\nEither they compute different models, which `archspan verify` will show for this model and "
            "layout, or the sampler changes the logits."
        )


def probe_gaps(
    episode: Episode, backend: Backend, workers: Workers, config: Config, stop_ids: frozenset[int]
) -> list[Tensor]:
    """Sample the end of `episode` again, and score it. Stale episodes cannot tell a fault from their lag."""
    kept = episode.response_ids[:-PROBE_TOKENS]
    prompt = replace(episode.prompt, ids=episode.prompt.ids.tolist() + kept.tolist())
    rollout = config.rollout
    sampling = Sampling(rollout.temperature, rollout.top_k, rollout.top_p, stop_ids)
    tokens = min(PROBE_TOKENS, rollout.max_new_tokens)
    requests = [Request(prompt, sampling, tokens, seed=(episode.group, n)) for n in range(PROBE_SAMPLES)]
    completions = backend.probe(requests)
    if not completions:
        return []
    probes = [Episode(prompt, completion.ids) for completion in completions]
    outputs = workers.forward(ACTOR, probes, Head(temperature=rollout.temperature))
    return [
        (output["logprobs"] - torch.tensor(completion.logprobs)).abs()
        for output, completion in zip(outputs, completions, strict=True)
    ]
