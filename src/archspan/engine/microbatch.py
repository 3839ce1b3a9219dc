"""What happens to a micro-batch after the model's forward, in any engine."""

from collections.abc import Sequence

import torch
from torch import Tensor

from archspan.engine.protocol import Head, Loss, Result, Tensors
from archspan.episode import Episode


def apply_loss(
    episodes: Sequence[Episode], outputs: Tensors, head: Head, loss: Loss | None, result: Result
) -> Tensor:
    """Record the outputs and the loss's sums in `result`, and give the loss."""
    lengths = [1 if head.last_token_only else len(episode.response_ids) for episode in episodes]
    split = [tensor.detach().cpu().split(lengths) for tensor in outputs.values()]
    result.outputs += [
        {name: part.clone() for name, part in zip(outputs, parts, strict=True)}
        for parts in zip(*split, strict=True)
    ]
    first = next(iter(outputs.values()))
    if loss is None or not episodes:
        return first.sum() * 0  # an empty micro-batch still takes part in the backward pass's collectives
    given = {name: torch.cat([e.per_token[name] for e in episodes]) for name in episodes[0].per_token}
    given["mask"] = torch.tensor([kept for e in episodes for kept in e.response_mask], dtype=torch.float32)
    given["sequence"] = torch.repeat_interleave(torch.tensor(lengths))
    value, sums = loss({name: tensor.to(first.device) for name, tensor in given.items()} | outputs)
    for name, part in sums.items():
        result.sums[name] = result.sums.get(name, 0.0) + part.item()
    return value if value.requires_grad else value + first.sum() * 0  # so does one whose loss is a constant
