"""The records that flow through a step."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["stop", "length", "max_turns"]


@dataclass(eq=False)
class Prompt:
    """A data row, encoded once. The episodes of a group share one Prompt object."""

    ids: list[int]
    images: dict[str, Tensor] = field(default_factory=dict)  # what the model's processor made of them
    row: int = 0
    messages: list[dict[str, Any]] = field(default_factory=list)
    task: dict[str, Any] = field(default_factory=dict)  # what the reward function is told about the row
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    pictures: list[Any] = field(default_factory=list)  # the images as decoded, for those who need them so
    unexpanded: list[int] = field(default_factory=list)  # the row's ids with one mark for each image
    added_by_images: int = 0

    def ids_with_marks(self) -> list[int]:
        """For a server, which expands the images itself."""
        return self.unexpanded + self.ids[len(self.unexpanded) + self.added_by_images :]


@dataclass(eq=False)
class Episode:
    """One response to a prompt, and what each phase of the step learned about it."""

    prompt: Prompt
    response_ids: list[int]
    response_mask: list[int] = field(default_factory=list)  # 1 where the loss applies; all, if not given
    # In a recorded chat, the prompt runs on past the last image, over this many tokens of the response.
    overlap: int = 0
    version: int = 0  # how many steps had been trained when sampling began
    group: int = 0
    sample: int = 0
    finish_reason: FinishReason = "stop"
    response: str = ""
    reward: float | None = None  # None if the reward failed
    reward_error: str | None = None
    reward_metrics: dict[str, float] = field(default_factory=dict)
    greedy_reward: float | None = None  # that of the prompt's greedy response, if the estimator needs it
    # With several turns: the model's, and what was answered to each, as assistant and user messages.
    transcript: list[dict[str, Any]] = field(default_factory=list)
    turns: int = 1  # how often the model spoke
    # One value per response token: rollout_logprobs, logprobs, advantages, loss_weights and so on.
    per_token: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.response_mask = self.response_mask or [1] * len(self.response_ids)


def by_group(episodes: Iterable[Episode]) -> list[list[Episode]]:
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())
