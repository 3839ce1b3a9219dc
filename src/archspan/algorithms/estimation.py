"""Runs the configured estimator on a step's episodes, and gives its result in the smallest form."""

from dataclasses import dataclass, replace

import numpy
import torch
from torch import Tensor

from archspan.algorithms.advantages import ESTIMATORS, Rollouts, raw_gae
from archspan.algorithms.ragged import Ragged, Repeated, as_ragged, gather
from archspan.config.algorithm import AlgorithmConfig
from archspan.errors import UserError
from archspan.files import find_function


@dataclass(frozen=True)
class Advantages:
    """It has either `per_episode` or `per_token`. Numbers are float32, and flat tensors hold all episodes in order."""

    first: Tensor  # [episodes], at each one's first token
    is_nonzero: Tensor  # [episodes]: whether any trained token has an advantage
    mean: float  # these three are over trained tokens
    min: float
    max: float
    per_episode: Tensor | None = None  # [episodes], still to be multiplied by the mask
    per_token: Tensor | None = None  # flat, and masked
    value_targets: Tensor | None = None  # flat, if the batch has values


def estimate(batch: Rollouts, config: AlgorithmConfig) -> Advantages:
    estimator = find_function(config.advantage, ESTIMATORS, "algorithm.advantage", "advantage")
    result = estimator(batch, config)
    if not isinstance(result, Tensor) or result.shape != batch.segments.shape:
        found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise UserError(
            f"{config.advantage} must give a tensor of [episodes, tokens], here {list(batch.segments.shape)}, "
            f"and gave {found}. See `batch.per_token`."
        )
    if isinstance(result, Repeated) and not result.may_have_changed and not batch.mask.may_have_changed:
        advantages = _per_episode(result.per_episode, batch.trained_tokens)
    else:
        advantages = _per_token(as_ragged(result, batch.segments), batch.mask)
    del result  # it can be as large as what is computed next
    if batch.values is None:
        return advantages
    return replace(advantages, value_targets=_value_targets(batch, batch.values, config))


def _per_episode(advantages: Tensor, trained_tokens: Tensor) -> Advantages:
    is_trained = trained_tokens > 0
    rounded = advantages.float()
    trained = advantages[is_trained] if is_trained.any() else advantages.new_zeros(1)
    return Advantages(
        first=torch.where(is_trained, rounded, 0),
        is_nonzero=is_trained & (rounded != 0),
        mean=float((advantages * trained_tokens)[is_trained].sum() / trained_tokens.sum().clamp(min=1)),
        min=float(trained.min()),
        max=float(trained.max()),
        per_episode=rounded,
    )


def _per_token(advantages: Ragged, mask: Ragged) -> Advantages:
    segments = mask.segments
    masked = torch.empty(segments.tokens, dtype=torch.float32)
    is_nonzero, extremes = [], []
    total, count = 0.0, 0
    for block in segments.blocks:
        values, weights = advantages.read(block).double(), mask.read(block)
        masked[block.tokens] = values * weights
        is_nonzero.append(block.reduce(numpy.logical_or, masked[block.tokens].numpy() != 0))
        trained = values.numpy()[weights.numpy() > 0]
        if len(trained):
            total += float(trained.sum())
            count += len(trained)
            extremes += [trained.min(), trained.max()]
    return Advantages(
        first=masked[segments.starts],
        is_nonzero=torch.from_numpy(numpy.concatenate(is_nonzero)),
        mean=total / max(1, count),
        min=float(numpy.min(extremes or [0])),
        max=float(numpy.max(extremes or [0])),
        per_token=masked,
    )


def _value_targets(batch: Rollouts, values: Ragged, config: AlgorithmConfig) -> Tensor:
    advantages = as_ragged(raw_gae(batch, config), batch.segments)
    return gather(batch.segments, torch.float32, lambda block: advantages.read(block) + values.read(block))
