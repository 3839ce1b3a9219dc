"""What happens to a micro-batch after the model's forward, in any engine."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from archspan.batch.episode import Episode
from archspan.device import to_device
from archspan.engine.protocol import Head, Loss, Result, Tensors


class Collector:
    """Keeps a call's outputs and sums on the device until its end, so that no pass waits for the one before."""

    def __init__(self, head: Head, loss: Loss | None) -> None:
        self.head, self.loss = head, loss
        self.lengths: list[int] = []  # of each episode's outputs
        self.outputs: dict[str, list[Tensor]] = defaultdict(list)
        self.sums: dict[str, list[Tensor]] = defaultdict(list)

    def apply_loss(self, episodes: Sequence[Episode], outputs: Tensors) -> Tensor:
        """Record the outputs and the loss's sums, and give the loss."""
        lengths = [1 if self.head.last_token_only else len(episode.response_ids) for episode in episodes]
        self.lengths += lengths
        for name, tensor in outputs.items():
            self.outputs[name].append(tensor.detach())
        first = next(iter(outputs.values()))
        if self.loss is None or not episodes:
            return first.sum() * 0  # an empty micro-batch still takes part in the backward pass's collectives
        given = {name: torch.cat([e.per_token[name] for e in episodes]) for name in episodes[0].per_token}
        given["mask"] = torch.tensor(
            [kept for e in episodes for kept in e.response_mask], dtype=torch.float32
        )
        given["sequence"] = torch.repeat_interleave(torch.tensor(lengths))
        given = {name: to_device(tensor, first.device) for name, tensor in given.items()}
        value, sums = self.loss(given | outputs)
        for name, part in sums.items():
            self.sums[name].append(part.detach())
        return (
            value if value.requires_grad else value + first.sum() * 0
        )  # so does one whose loss is a constant

    def result(self) -> Result:
        """This waits for the device."""
        split = [torch.cat(parts).cpu().split(self.lengths) for parts in self.outputs.values()]
        outputs = [
            {name: part.clone() for name, part in zip(self.outputs, parts, strict=True)}
            for parts in zip(*split, strict=True)
        ]
        return Result(outputs, {name: sum(torch.stack(parts).tolist()) for name, parts in self.sums.items()})
