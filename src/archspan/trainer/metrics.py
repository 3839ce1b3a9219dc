"""What is reported about episodes."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy
from numpy.typing import ArrayLike

from archspan.episode import Episode, by_group

Metrics = dict[str, float]


def spread(name: str, values: ArrayLike) -> Metrics:
    array = numpy.asarray(values, dtype=float)
    return {
        f"{name}/mean": float(array.mean()),
        f"{name}/min": float(array.min()),
        f"{name}/max": float(array.max()),
    }


def episode_metrics(episodes: Sequence[Episode]) -> Metrics:
    scored = [episode for episode in episodes if episode.reward is not None]
    extras = defaultdict(list)
    for episode in scored:
        for name, value in episode.reward_metrics.items():
            extras[name].append(value)
    surprise = -sum(episode.per_token["rollout_logprobs"].sum().item() for episode in episodes)
    return {
        **{f"reward/{name}/mean": fmean(values) for name, values in extras.items()},
        **spread("reward", [episode.reward or 0.0 for episode in scored]),
        "reward/failed": len(episodes) - len(scored),
        "reward/equal_groups": fmean(len({e.reward for e in group}) == 1 for group in by_group(scored)),
        **spread("response/length", [len(episode.response_ids) for episode in episodes]),
        "response/cut_off": fmean(episode.finish_reason == "length" for episode in episodes),
        "response/turns": fmean(episode.turns for episode in episodes),
        "rollout/episodes": len(episodes),
        "rollout/entropy": surprise / sum(sum(episode.response_mask) for episode in episodes),
    }


class Scores:
    """A validation set's results: for each data source and each number that the reward gives, a list a row."""

    def __init__(self) -> None:
        self.rows: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
        self.failed = 0

    def add(self, episodes: Sequence[Episode]) -> None:
        self.failed += sum(episode.reward is None for episode in episodes)
        for group in by_group(episodes):
            values = [e.reward_metrics | {"reward": e.reward} for e in group if e.reward is not None]
            for name in {name: None for own in values for name in own}:
                self.rows[str(group[0].prompt.task["data_source"])][name].append(
                    [own[name] for own in values if name in own]
                )

    def metrics(self) -> Metrics:
        """Each row weighs the same, however many of its samples were scored."""
        everything = [row for source in self.rows.values() for row in source["reward"]]
        by_source = {
            f"val/{source}/{name}/mean": fmean(map(fmean, rows))
            for source, named in self.rows.items()
            for name, rows in named.items()
        }
        return {
            "val/reward/mean": fmean(map(fmean, everything)),
            "val/count": len(everything),
            "val/failed": self.failed,
        } | by_source
