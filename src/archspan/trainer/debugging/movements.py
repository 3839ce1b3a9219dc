"""What moved between two rewards: by step and source, by episode, and in each group's ranking."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean

from archspan.types import JsonObject

SHOWN_CHARACTERS = 2000  # from the end of a response, where its answer is


@dataclass
class _Tally:
    episodes: int = 0
    moved: int = 0
    failed_before: int = 0
    failed_after: int = 0
    groups: int = 0
    reranked_groups: int = 0
    pairs: list[tuple[float, float]] = field(default_factory=list)  # of episodes that have both rewards

    def summary(self) -> JsonObject:
        counts = {name: value for name, value in vars(self).items() if name != "pairs"}
        if not self.pairs:
            return counts | {"before": None, "after": None}
        before, after = zip(*self.pairs, strict=True)
        return counts | {"before": fmean(before), "after": fmean(after)}


class Movements:
    """It holds only the `top` episodes and groups."""

    def __init__(self, top: int) -> None:
        self.top = top
        self.tallies: dict[tuple[str, int, str], _Tally] = defaultdict(_Tally)
        self.episodes: list[JsonObject] = []
        self.groups: list[JsonObject] = []

    def add(
        self, split: str, step: int, group: Sequence[JsonObject], rewards: Sequence[float | None]
    ) -> None:
        about = {"split": split, "step": step} | {
            key: group[0][key] for key in ("data_source", "row", "group")
        }
        tally = self.tallies[split, step, group[0]["data_source"]]
        pairs = []
        for saved, after in zip(group, rewards, strict=True):
            before = saved["reward"]
            tally.episodes += 1
            tally.failed_before += before is None
            tally.failed_after += after is None
            if before is None or after is None:
                continue
            pairs.append((before, after))
            if _order(before, after):
                tally.moved += 1
                change = {"sample": saved["sample"], "before": before, "after": after}
                self.episodes.append(about | change | {"response": saved["response"][-SHOWN_CHARACTERS:]})
        tally.pairs += pairs
        tally.groups += 1
        changed = sum(
            _order(before, other_before) != _order(after, other_after)
            for (before, after), (other_before, other_after) in combinations(pairs, 2)
        )
        if changed:
            tally.reranked_groups += 1
            before = [saved["reward"] for saved in group]
            self.groups.append(about | {"changed_pairs": changed, "before": before, "after": list(rewards)})
        self.episodes = heapq.nlargest(self.top, self.episodes, lambda own: abs(own["after"] - own["before"]))
        self.groups = heapq.nlargest(self.top, self.groups, lambda own: own["changed_pairs"])

    def summary(self) -> JsonObject:
        steps = [
            {"split": split, "step": step, "data_source": source} | tally.summary()
            for (split, step, source), tally in sorted(self.tallies.items())
        ]
        return {"steps": steps, "episodes": self.episodes, "groups": self.groups}


def _order(first: float, second: float) -> int:
    """Sums of the same parts in another order are equal."""
    if math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-12):
        return 0
    return 1 if first < second else -1
