"""What is reported about episodes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

import numpy
from numpy.typing import ArrayLike

from archspan.batch.summary import Summary, by_group, scored

Metrics = dict[str, float]


def spread(name: str, values: ArrayLike) -> Metrics:
    array = numpy.asarray(values, dtype=float)
    return {
        f"{name}/mean": float(array.mean()),
        f"{name}/min": float(array.min()),
        f"{name}/max": float(array.max()),
    }


def episode_metrics(episodes: Sequence[Summary]) -> Metrics:
    with_reward = scored(episodes)
    extras = defaultdict(list)
    for episode in with_reward:
        for name, value in episode.reward_metrics.items():
            extras[name].append(value)
    distinct_rewards = [len({episode.reward for episode in group}) for group in by_group(with_reward)]
    trained_tokens = sum(episode.size.trained_tokens for episode in episodes)
    return {
        **{f"reward/{name}/mean": fmean(values) for name, values in extras.items()},
        **spread("reward", [episode.reward or 0.0 for episode in with_reward]),
        "reward/failed": len(episodes) - len(with_reward),
        "reward/equal_groups": fmean(count == 1 for count in distinct_rewards),
        **spread("response/length", [episode.size.response_tokens for episode in episodes]),
        "response/cut_off": fmean(episode.finish_reason == "length" for episode in episodes),
        "response/out_of_turns": fmean(episode.finish_reason == "max_turns" for episode in episodes),
        "response/turns": fmean(episode.turns for episode in episodes),
        **_tool_metrics(episodes),
        "rollout/episodes": len(episodes),
        "rollout/entropy": -sum(episode.logprob_sum for episode in episodes) / trained_tokens,
    }


def _tool_metrics(episodes: Sequence[Summary]) -> Metrics:
    calls = sum(episode.tool_calls for episode in episodes)
    if not calls:
        return {}
    errors = sum(len(episode.tool_errors) for episode in episodes)
    return {"tools/calls": calls / len(episodes), "tools/failed": errors / calls}


def source_metrics(episodes: Sequence[Summary]) -> Metrics:
    """Of a step. A source that it did not draw has none."""
    values: defaultdict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        numbers = {"response/length": episode.size.response_tokens} | (numbers_of(episode) or {})
        for name, value in numbers.items():
            values[f"train/{episode.data_source}/{name}/mean"].append(value)
    counts = Counter(f"train/{episode.data_source}/episodes" for episode in episodes)
    return {**counts, **{name: fmean(numbers) for name, numbers in values.items()}}


def without_rewards(metrics: Metrics) -> Metrics:
    """For a run that has only a teacher, in which every episode's reward is 0."""
    return {
        name: value
        for name, value in metrics.items()
        if name == "reward/failed" or not (name.startswith("reward/") or name.endswith("/reward/mean"))
    }


def numbers_of(episode: Summary) -> Metrics | None:
    """All that the reward gave, or None if it failed."""
    return None if episode.reward is None else episode.reward_metrics | {"reward": episode.reward}


def lower_floors(floors: Metrics, episodes: Iterable[Summary]) -> None:
    """A number's floor is the lowest value that the reward has given it, and at most 0."""
    for episode in episodes:
        for name, value in (numbers_of(episode) or {}).items():
            floors[name] = min(floors.get(name, 0.0), value)


class Scores:
    """A validation set's results. A sample that failed, or whose row is overlong, counts at the floor."""

    def __init__(self, samples: int, overlong: Mapping[str, int], floors: Metrics) -> None:
        """`overlong` counts the skipped rows of each data source. `floors` is lowered in place."""
        self.floors = floors
        self.failed, self.overlong = 0, sum(overlong.values())
        self._unsampled = {source: [[None] * samples] * count for source, count in overlong.items()}
        self._sampled: dict[str, list[list[Metrics | None]]] = defaultdict(list)

    def add(self, episodes: Sequence[Summary]) -> None:
        self.failed += sum(episode.reward is None for episode in episodes)
        lower_floors(self.floors, episodes)
        for group in by_group(episodes):
            self._sampled[group[0].data_source].append(list(map(numbers_of, group)))

    def _rows(self) -> dict[str, list[Sequence[Metrics | None]]]:
        return {
            source: [*self._sampled.get(source, ()), *self._unsampled.get(source, ())]
            for source in (*self._sampled, *self._unsampled)
        }

    def by_source(self) -> dict[str, dict[str, list[list[float]]]]:
        """For each data source and each number that the reward gives, a list a row."""
        table = {}
        for source, rows in self._rows().items():
            samples = [sample for row in rows for sample in row if sample]
            names = [name for sample in samples for name in sample] or ["reward"]
            at_floor = {name: self.floors.get(name, 0.0) for name in names}
            filled = [[sample or at_floor for sample in row] for row in rows]
            table[source] = {name: _values_by_row(filled, name) for name in at_floor}
        return table

    def unscored_share(self) -> float:
        return fmean(sample is None for rows in self._rows().values() for row in rows for sample in row)

    def metrics(self) -> Metrics:
        table = self.by_source()
        return {
            "val/reward/mean": fmean(fmean(row) for named in table.values() for row in named["reward"]),
            "val/count": sum(any(row) for rows in self._sampled.values() for row in rows),
            "val/failed": self.failed,
            "val/overlong": self.overlong,
        } | {
            f"val/{source}/{name}/mean": fmean(map(fmean, rows))
            for source, named in table.items()
            for name, rows in named.items()
        }


def _values_by_row(rows: list[list[Metrics]], name: str) -> list[list[float]]:
    """Without the rows for which the reward never gave this number."""
    values = [[sample[name] for sample in row if name in sample] for row in rows]
    return [row for row in values if row]
