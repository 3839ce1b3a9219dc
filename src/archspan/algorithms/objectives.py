"""What the engine is asked to minimise. Each gives a micro-batch's share of the loss, and sums to report."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from archspan.algorithms import kl
from archspan.algorithms.distillation import TeacherTerm
from archspan.algorithms.losses import LOSSES, value_loss
from archspan.algorithms.mismatch import Mismatch
from archspan.config.algorithm import AlgorithmConfig
from archspan.files import find_function

Tensors = dict[str, Tensor]


def _report(
    batch: Mapping[str, Tensor], weights: Tensor, losses: Tensors, means: Tensors
) -> tuple[Tensor, Tensors]:
    """Of the `losses`, which `weights` aggregate, `loss` is minimised. `means` are to be divided by `tokens`."""
    sums = {name: (value.detach() * weights).sum() for name, value in losses.items()}
    sums |= {f"mean/{name}": (value.detach() * batch["mask"]).sum() for name, value in means.items()}
    return (losses["loss"] * weights).sum(), sums | {"tokens": batch["mask"].sum()}


@dataclass(frozen=True)
class PolicyObjective:
    config: AlgorithmConfig
    kl_coef: float = 0.0  # in the loss, as adapted so far
    importance: str = "none"
    mean_weight: float = 1.0  # importance weights are divided by this
    teacher: TeacherTerm | None = None

    def __call__(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensors]:
        config, logprobs = self.config, batch["logprobs"]
        mismatch = Mismatch.of(batch, config)
        tokens = mismatch.accepted()
        loss, clipped = find_function(config.loss, LOSSES, "algorithm.loss", "loss")(tokens, config)
        means = {
            "clip_fraction": clipped,
            "ppo_kl": tokens.old_logprobs - logprobs,
            "entropy": batch["entropy"],
        }
        if self.importance != "none":
            weights, means["importance_clip_fraction"] = mismatch.weights(self.importance)
            means["importance_weight"] = weights / self.mean_weight
            loss = loss * means["importance_weight"]
        loss_weights = batch["loss_weights"]
        if config.rejection:
            means["rejected_fraction"] = 1 - tokens.mask
            # Rejected tokens stay in the denominator, except in an episode's own mean.
            loss_weights = loss_weights * tokens.mask
            if config.aggregation == "seq-mean-token-mean":
                loss_weights = loss_weights / mismatch.sampled.sequence_mean(tokens.mask).clamp(min=1e-12)
        parts = {"pg_loss": loss}
        if self.teacher:
            # Against the sampler's log-probs, the teacher's own ratio is the importance weight.
            is_samplers = config.old_logprobs == "sampler"
            correction = None if is_samplers else means.get("importance_weight")
            parts["teacher_loss"] = self.teacher.loss(batch, tokens, correction)
            means |= self.teacher.means(batch, logprobs.detach() if is_samplers else tokens.old_logprobs)
            loss = loss + self.teacher.config.coef * parts["teacher_loss"]
        if config.entropy_coef:
            loss = loss - config.entropy_coef * batch["entropy"]
        if self.kl_coef:
            parts["kl_loss"] = kl.estimate(logprobs, batch["ref_logprobs"], config.kl_estimator)
            loss = loss + self.kl_coef * parts["kl_loss"]
        return _report(batch, loss_weights, parts | {"loss": loss}, means)


@dataclass(frozen=True)
class ValueObjective:
    clip: float

    def __call__(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensors]:
        values = batch["values"][:, 0]
        loss, clipped = value_loss(values, batch["old_values"], batch["value_targets"], self.clip)
        means = {"clip_fraction": clipped, "value": values}
        return _report(batch, batch["loss_weights"], {"loss": loss}, means)


def likelihood_objective(batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensors]:
    loss = -batch["logprobs"]
    return _report(batch, batch["loss_weights"], {"loss": loss}, {"entropy": batch["entropy"]})
