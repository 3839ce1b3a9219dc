"""What the engine is asked to minimise. Each gives a micro-batch's share of the loss, and sums to report."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from archspan.algorithms import kl
from archspan.algorithms.losses import LOSSES, Tokens, importance_weights, value_loss
from archspan.config.algorithm import AlgorithmConfig
from archspan.files import find_function

Tensors = dict[str, Tensor]


def _report(batch: Mapping[str, Tensor], losses: Tensors, means: Tensors) -> Tensors:
    """`losses` are aggregated as the loss is. `means` are to be divided by `tokens`."""
    sums = {name: (value.detach() * batch["loss_weights"]).sum() for name, value in losses.items()}
    sums |= {f"mean/{name}": (value.detach() * batch["mask"]).sum() for name, value in means.items()}
    return sums | {"tokens": batch["mask"].sum()}


@dataclass(frozen=True)
class PolicyObjective:
    config: AlgorithmConfig
    kl_coef: float = 0.0  # in the loss, as adapted so far
    importance: str = "none"

    def __call__(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensors]:
        config, logprobs = self.config, batch["logprobs"]
        # With one update a step, the policy being scored is the old policy.
        old = batch.get("old_logprobs", logprobs.detach())
        tokens = Tokens(logprobs, old, batch["advantages"], batch["mask"], batch["sequence"])
        loss, clipped = find_function(config.loss, LOSSES, "algorithm.loss", "loss")(tokens, config)
        means = {"clip_fraction": clipped, "ppo_kl": old - logprobs, "entropy": batch["entropy"]}
        if self.importance != "none":
            weights = importance_weights(
                tokens, batch["rollout_logprobs"], self.importance, config.importance_cap
            )
            loss, means["importance_weight"] = loss * weights, weights
        parts = {"pg_loss": loss}
        if config.entropy_coef:
            loss = loss - config.entropy_coef * batch["entropy"]
        if self.kl_coef:
            parts["kl_loss"] = kl.estimate(logprobs, batch["ref_logprobs"], config.kl_estimator)
            loss = loss + self.kl_coef * parts["kl_loss"]
        return (loss * batch["loss_weights"]).sum(), _report(batch, parts | {"loss": loss}, means)


@dataclass(frozen=True)
class ValueObjective:
    clip: float

    def __call__(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensors]:
        values = batch["values"][:, 0]
        loss, clipped = value_loss(values, batch["old_values"], batch["value_targets"], self.clip)
        means = {"clip_fraction": clipped, "value": values}
        return (loss * batch["loss_weights"]).sum(), _report(batch, {"loss": loss}, means)


def likelihood_objective(batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensors]:
    loss = -batch["logprobs"]
    return (loss * batch["loss_weights"]).sum(), _report(batch, {"loss": loss}, {"entropy": batch["entropy"]})
