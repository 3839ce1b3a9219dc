"""On a rank: finds what is not finite in an update whose gradient was not."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy
import torch
from torch import Tensor

from archspan.batch.episode import Episode
from archspan.bridge.state_dict_adapter import Stored
from archspan.device import current_device
from archspan.engine.microbatch import LossInputs
from archspan.engine.protocol import Engine, Head, Loss, Microbatches, Tensors


@dataclass
class NotFinite:
    episodes: list[list[str]]  # for each episode: its columns, the model's outputs, the loss or its gradient
    weights: list[str]  # by their Hugging Face names
    gradients: list[str]


def diagnose(
    engine: Engine, microbatches: Microbatches, head: Head, loss: Loss, like: dict[str, Stored]
) -> NotFinite:
    """The weights stay as they are."""
    weights = _not_finite(engine.export_weights(like))
    episodes = []
    if outputs := engine.forward(microbatches, head).outputs:
        pairs = zip(chain.from_iterable(microbatches), outputs, strict=True)
        episodes = [_of_episode(episode, own, loss) for episode, own in pairs]
    engine.forward_backward(microbatches, head, loss)
    gradients = _not_finite(engine.export_gradients(like))
    engine.drop_gradients()
    return NotFinite(episodes, weights, gradients)


def _not_finite(tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
    return [name for name, tensor in tensors if not tensor.isfinite().all()]


@torch.enable_grad()
def _of_episode(episode: Episode, outputs: Tensors, loss: Loss) -> list[str]:
    """The loss sees the episode alone, so that no other one's fault reaches it."""
    names = [name for name, column in episode.per_token.items() if not numpy.isfinite(column).all()]
    names += _not_finite(outputs.items())
    leaves = {name: output.to(current_device()).requires_grad_() for name, output in outputs.items()}
    value, _ = loss(LossInputs([episode], [len(episode.response_ids)], leaves))
    if not value.isfinite():
        return [*names, "loss"]
    if value.requires_grad:
        value.backward()
    gradients = ((name, leaf.grad) for name, leaf in leaves.items() if leaf.grad is not None)
    return names + [f"the gradient of {name}" for name in _not_finite(gradients)]
