"""What the controller learns from a pass. A rank reduces each episode's outputs to a few numbers."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy
import torch

from archspan.algorithms import kl
from archspan.batch.episode import Episode

Numbers = dict[str, float]
Measure = Callable[[Episode, numpy.ndarray], Numbers]  # of an episode, and the head's output for it


@dataclass(frozen=True)
class Divergences:
    """Of the actor's log-probs: from the sampler's, and from the reference's if the episode has those."""

    kl_estimator: str

    def __call__(self, episode: Episode, logprobs: numpy.ndarray) -> Numbers:
        trained, columns = episode.response_mask, episode.per_token
        gaps = numpy.abs(logprobs - columns["rollout_logprobs"])
        numbers = {"logprob_gap": float(gaps[trained].sum(dtype=float))}
        if "ref_logprobs" in columns:
            numbers["kl"] = token_kl(episode, logprobs, self.kl_estimator).sum().item()
        return numbers


@dataclass(frozen=True)
class SamplerKl:
    """Of the reference's log-probs: how far the sampler's are from them."""

    kl_estimator: str

    def __call__(self, episode: Episode, reference: numpy.ndarray) -> Numbers:
        scored = replace(episode, per_token={"ref_logprobs": reference})
        return {"kl": token_kl(scored, episode.per_token["rollout_logprobs"], self.kl_estimator).sum().item()}


def token_kl(episode: Episode, logprobs: numpy.ndarray, estimator: str) -> torch.Tensor:
    """In float64, and 0 outside the loss."""
    estimates = kl.estimate(
        torch.tensor(logprobs), torch.tensor(episode.per_token["ref_logprobs"]), estimator
    )
    return estimates.double() * torch.tensor(episode.response_mask)


def log_likelihood(episode: Episode, logprobs: numpy.ndarray) -> Numbers:
    return {"log_likelihood": float(logprobs[episode.response_mask].sum(dtype=float))}


def last_value(episode: Episode, values: numpy.ndarray) -> Numbers:
    return {"score": float(values[-1])}
