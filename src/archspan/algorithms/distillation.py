"""The teacher's term in the loss, on the policy's own samples (Agarwal et al. 2024)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy
import torch
from torch import Tensor

from archspan.algorithms import kl
from archspan.algorithms.losses import Tokens, ppo
from archspan.algorithms.measures import Numbers
from archspan.batch.episode import Episode
from archspan.config.algorithm import AlgorithmConfig
from archspan.config.teacher import TeacherConfig

# The columns that a teacher adds.
LOGPROBS, TOP_IDS, TOP_LOGPROBS = "teacher_logprobs", "teacher_top_ids", "teacher_top_logprobs"


@dataclass(frozen=True)
class TeacherTerm:
    config: TeacherConfig

    @property
    def ids(self) -> str | None:
        """The column at whose ids the policy's log-probs are needed."""
        return TOP_IDS if self.config.top_k else None

    @property
    def reads(self) -> tuple[str, ...]:
        return (LOGPROBS, TOP_IDS, TOP_LOGPROBS) if self.config.top_k else (LOGPROBS,)

    def loss(self, batch: Mapping[str, Tensor], tokens: Tokens, weights: Tensor | None = None) -> Tensor:
        """For each token. Importance `weights` correct a policy gradient, and nothing else."""
        config = self.config
        if config.top_k:
            divergence = self._forward_kl(batch)
        else:
            divergence = kl.estimate(tokens.logprobs, batch[LOGPROBS], config.estimator)
        if config.max_loss:
            divergence = divergence.clamp(-config.max_loss, config.max_loss)
        if not config.uses_policy_gradient:
            return divergence
        # The reverse KL's gradient is the mean of (log p - log teacher) * grad log p, over samples from p.
        clips = AlgorithmConfig(clip_low=config.clip_low, clip_high=config.clip_high)
        loss, _ = ppo(replace(tokens, advantages=-divergence.detach()), clips)
        return loss if weights is None else loss * weights

    def _forward_kl(self, batch: Mapping[str, Tensor]) -> Tensor:
        """The top k's part of the whole sum. Unlike the whole, it could be negative."""
        teacher, student = batch[TOP_LOGPROBS], batch["logprobs_at"]
        if (floor := self.config.min_logprob) is not None:
            teacher, student = teacher.clamp(min=floor), student.clamp(min=floor)
        terms = torch.where(batch[TOP_IDS] >= 0, teacher.exp() * (teacher - student), 0)
        return terms.sum(1).clamp(min=0)

    def means(self, batch: Mapping[str, Tensor], logprobs: Tensor) -> dict[str, Tensor]:
        means = {"teacher_kl": logprobs - batch[LOGPROBS]}
        if self.config.top_k:
            is_id = batch[TOP_IDS] >= 0
            means["teacher_top_k_mass"] = batch[TOP_LOGPROBS].exp().where(is_id, 0).sum(1)
            means["teacher_student_top_k_mass"] = batch["logprobs_at"].detach().exp().where(is_id, 0).sum(1)
        return means


def top_columns(ids: numpy.ndarray, logprobs: numpy.ndarray, vocab_size: int) -> dict[str, numpy.ndarray]:
    """A teacher's embedding may be padded further than the policy's, which has `vocab_size` logits."""
    return {TOP_IDS: numpy.where(ids < vocab_size, ids, -1).astype(numpy.int32), TOP_LOGPROBS: logprobs}


def teacher_kl(episode: Episode, logprobs: numpy.ndarray) -> Numbers:
    """A measure of the policy's pass."""
    differences = logprobs - episode.per_token[LOGPROBS]
    return {"kl": float(differences[episode.response_mask].sum(dtype=float))}
