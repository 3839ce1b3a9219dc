"""What happens to a micro-batch after the model's forward, in any engine."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy
import torch
from torch import Tensor

from archspan.batch.episode import Episode
from archspan.batch.kept_ids import join_kept_ids
from archspan.device import current_device, to_device
from archspan.engine.protocol import Head, Loss, Result, Tensors

TOP_K_OUTPUTS = ("top_ids", "top_logprobs")  # a whole batch's would crowd the device


class LossInputs(Mapping[str, Tensor]):
    """The model's outputs, `mask`, `sequence` and the episodes' columns. Only what is read goes to the device."""

    def __init__(self, episodes: Sequence[Episode], lengths: list[int], outputs: Tensors) -> None:
        self.episodes, self.lengths = episodes, lengths
        self.device = next(iter(outputs.values())).device
        self.on_device = dict(outputs)
        columns = [name for episode in episodes for name in episode.per_token]
        self.names = dict.fromkeys([*outputs, "mask", "sequence", *columns])

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.names:
            raise KeyError(name)
        if name not in self.on_device:
            self.on_device[name] = to_device(torch.from_numpy(self._on_host(name)), self.device)
        return self.on_device[name]

    def _on_host(self, name: str) -> numpy.ndarray:
        if name == "mask":
            return numpy.concatenate(
                [episode.response_mask for episode in self.episodes], dtype=numpy.float32
            )
        if name == "sequence":
            return numpy.repeat(numpy.arange(len(self.lengths)), self.lengths)
        if not all(name in episode.per_token for episode in self.episodes):
            raise ValueError(f"The loss reads the column {name}, which only some of the episodes have.")
        parts = [episode.per_token[name] for episode in self.episodes]
        return join_kept_ids(parts) if name == "kept_ids" else numpy.concatenate(parts)


class OutputCollector:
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
            if name in TOP_K_OUTPUTS:
                self.outputs[name].append(tensor.to("cpu", non_blocking=True))
            elif name != "logprobs_at" or self.loss is None:
                self.outputs[name].append(tensor.detach())
        if self.loss is None or not episodes:
            return _zero_loss(outputs)
        loss, sums = self.loss(LossInputs(episodes, lengths, outputs))
        for name, part in sums.items():
            self.sums[name].append(part.detach())
        if not loss.requires_grad:
            return loss + _zero_loss(outputs)
        return loss

    def result(self) -> Result:
        """This waits for the device."""
        if self.head.top_k and current_device().type == "cuda":
            torch.cuda.synchronize()
        outputs: list[Tensors] = [{} for _ in self.lengths]
        for name, parts in self.outputs.items():
            for output, part in zip(outputs, torch.cat(parts).cpu().split(self.lengths), strict=True):
                output[name] = part.clone()  # a view would be pickled with all the other episodes' values
        return Result(outputs, {name: sum(torch.stack(parts).tolist()) for name, parts in self.sums.items()})


def _zero_loss(outputs: Tensors) -> Tensor:
    """A micro-batch without a gradient must still take part in the backward pass's collectives."""
    return next(iter(outputs.values())).sum() * 0
