"""What a language model's head gives, by name, whichever engine computes its scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from archspan.device import to_device
from archspan.ops.head import Scores

Scorer = Callable[[Tensor, float, int], Scores]  # of ids [tokens, k], a temperature and a top k


@dataclass(frozen=True)
class Extras:
    """What is wanted beside each token's log-prob. Tensors are [tokens, k], and -1 stands for no id."""

    ids: Tensor | None = None  # for `logprobs_at`, which is 0 where there is no id
    within: Tensor | None = None  # `logprobs` is normalised over these ids and the target, if a row has any
    top_k: int = 0  # for `top_logprobs` and `top_ids`

    def of_tokens(self, tokens: Tensor, device: torch.device) -> "Extras":
        """From the host to the device."""

        def select(ids: Tensor | None) -> Tensor | None:
            return None if ids is None else to_device(ids[tokens], device).long()

        return replace(self, ids=select(self.ids), within=select(self.within))


NO_EXTRAS = Extras()


def head_outputs(
    score: Scorer, targets: Tensor, output: str, temperature: float, extras: Extras
) -> dict[str, Tensor]:
    targets = targets[:, None]
    if output == "score_norms":
        return {"score_norms": _score_norms(score, targets, temperature)}
    ids = targets[:, :0] if extras.ids is None else extras.ids
    within = targets[:, :0] if extras.within is None else extras.within
    found = score(torch.cat([targets, ids, within], dim=1).clamp(min=0), temperature, extras.top_k)
    logprobs, at_ids, at_within = found.logprobs.split([1, ids.shape[1], within.shape[1]], dim=1)
    if extras.within is not None:
        others = at_within.masked_fill((within < 0) | (within == targets), -torch.inf)
        kept_mass = torch.cat([logprobs, others], dim=1).logsumexp(1, keepdim=True)
        logprobs = logprobs - torch.where((within >= 0).any(1, keepdim=True), kept_mass, 0)
    outputs = {"logprobs": logprobs.squeeze(1), "entropy": found.entropy}
    if extras.ids is not None:
        outputs["logprobs_at"] = torch.where(ids >= 0, at_ids, 0)
    if extras.top_k:
        outputs |= {"top_logprobs": found.top_logprobs, "top_ids": found.top_ids.int()}
    return outputs


def _score_norms(score: Scorer, targets: Tensor, temperature: float) -> Tensor:
    """1 - 2 p(target) + sum(p ** 2). At half the temperature, p(target) is p(target) ** 2 / sum(p ** 2)."""
    logprobs = score(targets, temperature, 0).logprobs.squeeze(1)
    sharpened = score(targets, temperature / 2, 0).logprobs.squeeze(1)
    return (1 - 2 * logprobs.exp() + (2 * logprobs - sharpened).exp()).clamp(min=0)
