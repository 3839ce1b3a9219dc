"""What the workers need from an engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy
import torch
from torch import Tensor

from archspan.batch.episode import Episode
from archspan.batch.kept_ids import join_kept_ids
from archspan.bridge.export import Export
from archspan.bridge.state_dict_adapter import Stored
from archspan.ops.head_outputs import Extras

Microbatches = Sequence[Sequence[Episode]]
Tensors = dict[str, Tensor]

# Takes the model's outputs and the episodes' `per_token` values, one entry a response token, plus
# `mask` and `sequence`. Gives this micro-batch's share of the whole loss, and sums to report.
Loss = Callable[[Mapping[str, Tensor]], tuple[Tensor, Tensors]]


@dataclass(frozen=True)
class Head:
    """Which outputs are wanted: `logprobs` with `entropy`, `values`, `logits`, or `score_norms`.

    A score norm is 1 - 2 p(token) + sum(p ** 2): the squared norm of the log-prob's gradient in the logits.
    """

    output: str = "logprobs"
    temperature: float = 1.0
    last_token_only: bool = False
    adapters: bool = True  # without them, a LoRA model is its own reference
    # These two name columns of ids, [response tokens, k], in which -1 stands for none.
    ids: str | None = None  # adds `logprobs_at` those ids, which is 0 for none
    within: str | None = None  # `logprobs` is normalised over those ids and the token, if it has any
    top_k: int = 0  # adds the model's own `top_ids` and `top_logprobs`, without a gradient
    replay_routes: bool = False  # tokens go to the experts in their episode's routes

    def extras(self, episodes: Sequence[Episode]) -> Extras:
        def column(name: str | None) -> Tensor | None:
            if name is None:
                return None
            parts = [episode.per_token[name] for episode in episodes]
            return torch.from_numpy(join_kept_ids(parts or [numpy.zeros((0, 1), numpy.int32)]))

        return Extras(column(self.ids), column(self.within), self.top_k)


@dataclass
class Result:
    """Only one rank of each data-parallel replica fills in the outputs and sums."""

    outputs: list[Tensors] = field(default_factory=list)  # for each episode
    sums: dict[str, float] = field(default_factory=dict)
    grad_norm: float = 0.0


class Engine(Protocol):
    """Every rank makes every call, with its replica's micro-batches. All replicas have equally many."""

    dtype: torch.dtype

    @property
    def chunks(self) -> Sequence[torch.nn.Module]:
        """This rank's part of the model. Each is called once for a forward pass."""

    def forward(self, microbatches: Microbatches, head: Head) -> Result: ...

    def forward_backward(self, microbatches: Microbatches, head: Head, loss: Loss) -> Result: ...

    def step(self, lr: float) -> float:
        """Apply the gradient, unless it is not finite. Gives its norm before clipping."""

    def drop_gradients(self) -> None:
        """In place of `step`, after a pass whose gradient is not wanted."""

    def export_weights(self, like: dict[str, Stored] | None = None) -> Iterator[tuple[str, Tensor]]: ...

    def export(self, wanted: dict[str, Stored], merge: bool) -> Export:
        """As `Bridge.export`."""

    def export_gradients(self, like: dict[str, Stored]) -> Iterator[tuple[str, Tensor]]: ...

    def save_pretrained(self, folder: Path, dtype: torch.dtype) -> None: ...

    def start_save(self, folder: Path) -> str:
        """Copy this rank's state to the host, and write it to a draft's `folder` in the background.

        Gives the name under which the rank reports, as `checkpoint/reports.py` describes.
        """

    def load(self, folder: Path) -> None: ...

    def start_offload(self) -> None:
        """Begin copying what `offload` will need to. The engine can still be used meanwhile."""

    def offload(self, keep_weights: bool = False) -> None:
        """Free the device of what `engine.offload` names. Each call brings back what it needs, to stay."""
