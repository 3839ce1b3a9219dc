"""A scored group as callbacks, filters and samplers see it: plain values, which they cannot change."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from archspan.batch.summary import Summary, by_group, scored
from archspan.types import JsonObject


@dataclass(frozen=True)
class Outcome:
    """Of one episode."""

    reward: float
    metrics: dict[str, float]  # the reward's further numbers
    response_tokens: int
    turns: int
    finish_reason: str


@dataclass(frozen=True)
class Group:
    index: int  # of its row among those that are trained on
    row: int  # its number in the data, which also counts the overlong rows
    data_source: str
    episodes: tuple[Outcome, ...]  # never empty, and without those whose reward failed

    @property
    def rewards(self) -> list[float]:
        return [episode.reward for episode in self.episodes]

    def __iter__(self) -> Iterator[Outcome]:
        return iter(self.episodes)

    def __len__(self) -> int:
        return len(self.episodes)

    @classmethod
    def from_json(cls, values: JsonObject) -> Self:
        episodes = tuple(Outcome(**episode) for episode in values["episodes"])
        return cls(values["index"], values["row"], values["data_source"], episodes)


def groups_of(episodes: Iterable[Summary]) -> list[Group]:
    """Without the groups in which every reward failed."""
    return [
        Group(group[0].index, group[0].row, group[0].data_source, tuple(map(_outcome, group)))
        for group in by_group(scored(episodes))
    ]


def _outcome(episode: Summary) -> Outcome:
    assert episode.reward is not None
    return Outcome(
        episode.reward,
        dict(episode.reward_metrics),
        episode.size.response_tokens,
        episode.turns,
        episode.finish_reason,
    )
