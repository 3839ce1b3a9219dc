"""Divides episodes into micro-batches by token budget, evenly across data-parallel replicas."""

import heapq
from collections.abc import Sequence
from itertools import groupby

from archspan.batch.episode import Episode

CPU_FILL = 2048  # tokens on a rank; larger micro-batches are no faster on a CPU, and take more memory

Unit = list[Episode]  # episodes that share one copy of their prompt


def tokens(unit: Sequence[Episode]) -> int:
    return len(unit[0].prompt.ids) + sum(len(episode.response_ids) for episode in unit)


def plan(
    episodes: Sequence[Episode], replicas: int, budget: int, multiple: int = 1, fill: int | None = None
) -> list[list[list[Episode]]]:
    """For each replica, the same number of micro-batches: a multiple of `multiple`. Some may be empty.

    A group is split only if it exceeds the budget, or a replica would be idle. Groups are put together
    up to `fill` tokens, which is the budget unless a smaller size is as fast.
    """
    fill = min(fill or budget, budget)
    units = [
        unit for _, group in groupby(episodes, lambda e: id(e.prompt)) for unit in _fit(list(group), budget)
    ]
    while len(units) < replicas and (divisible := [unit for unit in units if len(unit) > 1]):
        largest = max(divisible, key=tokens)
        units.remove(largest)
        units += [largest[::2], largest[1::2]]
    shares = _spread(units, replicas)
    count = max(_needed(share, fill) for share in shares)
    count += -count % multiple
    while True:
        planned = [_spread(share, count) for share in shares]
        if all(_fits(batch, fill) for batches in planned for batch in batches):
            return [[[e for unit in batch for e in unit] for batch in batches] for batches in planned]
        count += multiple * max(1, count // (16 * multiple))


def _fit(group: Unit, budget: int) -> list[Unit]:
    units: list[Unit] = []
    size = budget
    for episode in group:
        size += len(episode.response_ids)
        if size > budget or not units:
            units.append([])
            size = tokens([episode])
        units[-1].append(episode)
    return units


def _needed(units: list[Unit], fill: int) -> int:
    return max(1, -(-sum(min(tokens(unit), fill) for unit in units) // fill))


def _fits(batch: list[Unit], fill: int) -> bool:
    return len(batch) <= 1 or sum(map(tokens, batch)) <= fill


def _spread(units: list[Unit], count: int) -> list[list[Unit]]:
    """Longest first, each onto the lightest bin."""
    bins: list[list[Unit]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for unit in sorted(units, key=tokens, reverse=True):
        load, index = heapq.heappop(loads)
        bins[index].append(unit)
        heapq.heappush(loads, (load + tokens(unit), index))
    return bins
