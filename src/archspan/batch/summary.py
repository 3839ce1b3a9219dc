"""All that the controller knows of an episode: a row of numbers, and a handle on the rest."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from archspan.batch.handles import Handle
from archspan.batch.size import Size

FinishReason = Literal["stop", "length", "max_turns"]


@dataclass(eq=False)
class Summary:
    # From the rollout worker:
    row: int  # its number in the data files
    data_source: str
    group: int
    sample: int
    size: Size
    finish_reason: FinishReason
    turns: int  # how often the model spoke
    logprob_sum: float  # of the sampled tokens, as the sampler gave them
    reward: float | None = None  # None if the reward failed
    reward_error: str | None = None
    reward_metrics: dict[str, float] = field(default_factory=dict)
    turn_rewards: tuple[tuple[int, float], ...] = ()  # parts of the reward, each at an index in the response
    tool_calls: int = 0
    tool_errors: tuple[str, ...] = ()  # the start of each one's text

    # From the controller:
    index: int = 0  # of its row in the Dataset, which skips overlong rows
    version: int = 0  # how many steps had been trained when sampling began
    handle: Handle = field(init=False)
    reward_model_input: Handle | None = None
    greedy_reward: float | None = None  # that of the prompt's greedy response, if the estimator needs it

    # From the ranks:
    advantage: float | None = None  # at the first token, if it differs between them
    has_advantage: bool = False  # at any token
    logprob_gap: float | None = None  # between the trainer and the sampler, summed over the trained tokens
    kl: float = 0.0  # from the reference, summed likewise


def by_group(episodes: Iterable[Summary]) -> list[list[Summary]]:
    groups: dict[int, list[Summary]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())


def scored(episodes: Iterable[Summary]) -> list[Summary]:
    return [episode for episode in episodes if episode.reward is not None]


def token_count(episodes: Sequence[Summary]) -> int:
    """With each group's prompt once."""
    prompts = sum(group[0].size.prompt_tokens for group in by_group(episodes))
    return prompts + sum(episode.size.response_tokens for episode in episodes)
