"""Divides episodes into micro-batches by token budget, evenly across data-parallel replicas."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from archspan.batch.size import Size, shared_tokens

CPU_FILL = 2048  # tokens on a rank; larger micro-batches are no faster on a CPU, and take more memory


@dataclass(slots=True)
class _Group:
    """Episodes with one prompt, which stay together."""

    size: Size  # the first one's
    episodes: list[int]
    tokens: int


@dataclass(slots=True)
class _Bin:
    """A replica's share, or a micro-batch."""

    groups: list[_Group]
    tokens: int  # its pack has no more, filler aside

    def fits(self, limit: int) -> bool:
        return len(self.groups) <= 1 or self.tokens <= limit


def plan(
    sizes: Sequence[Size],
    replicas: int,
    budget: int,
    multiple: int = 1,
    fill: int | None = None,
    shared_up_to: float = math.inf,
) -> list[list[list[int]]]:
    """Indices of `sizes`. Each replica has the same number of micro-batches, a multiple of `multiple`.

    Some may be empty. The episodes of a prompt are split only if they exceed the budget, or a replica would be
    idle. Prompts are put together up to `fill` tokens, which is the budget unless a smaller size is as fast.
    `shared_up_to` is the packer's: a longer sequence shares nothing.
    """
    fill = min(fill or budget, budget)
    groups = _groups(sizes, budget, shared_up_to)
    _split_for_idle_replicas(groups, sizes, replicas)
    shares = [_Divider(share.groups, fill) for share in _Divider(groups, fill).among_replicas(replicas)]
    count = max(share.fewest_microbatches() for share in shares)
    count = math.ceil(count / multiple) * multiple
    while True:
        planned = [share.into_microbatches(count) for share in shares]
        if all(planned):
            return [[_episodes(microbatch) for microbatch in microbatches] for microbatches in planned]
        count += multiple * max(1, count // (16 * multiple))


def _episodes(microbatch: _Bin) -> list[int]:
    return [index for group in microbatch.groups for index in group.episodes]


def _groups(sizes: Sequence[Size], budget: int, shared_up_to: float) -> list[_Group]:
    groups: list[_Group] = []
    latest: dict[int, _Group] = {}  # for each prompt
    for index, size in enumerate(sizes):
        if size.longest_sequence > shared_up_to:
            size = replace(size, prompt_hash=index, prefix_hashes=())  # a prompt like no other
        group = latest.get(size.prompt_hash)
        if group is None or group.tokens + size.response_tokens > budget:
            group = latest[size.prompt_hash] = _Group(size, [], size.prompt_tokens)
            groups.append(group)
        group.episodes.append(index)
        group.tokens += size.response_tokens
    return groups


def _split_for_idle_replicas(groups: list[_Group], sizes: Sequence[Size], replicas: int) -> None:
    while len(groups) < replicas:
        divisible = [group for group in groups if len(group.episodes) > 1]
        if not divisible:
            return
        largest = max(divisible, key=lambda group: group.tokens)
        groups.remove(largest)
        for half in (largest.episodes[::2], largest.episodes[1::2]):
            tokens = largest.size.prompt_tokens + sum(sizes[index].response_tokens for index in half)
            groups.append(_Group(largest.size, half, tokens))


class _Divider:
    """Has two ways to divide groups into bins, and takes the better.

    Longest first balances best, but counts only on the prefix that all the groups have. Cutting the groups in
    the order of their prefixes keeps together those that have more in common.
    """

    def __init__(self, groups: list[_Group], fill: int) -> None:
        self.fill = fill
        self.by_length = sorted(groups, key=lambda group: -group.tokens)
        self.by_prefix = sorted(groups, key=lambda group: (group.size.prefix_hashes, group.size.prompt_hash))
        shared = [shared_tokens(left.size, right.size) for left, right in pairwise(self.by_prefix)]
        self.common = min(shared, default=0)
        for index, (left, right) in enumerate(pairwise(self.by_prefix)):
            if left.tokens + right.tokens - shared[index] > fill:  # they will not be in one micro-batch
                shared[index] = self.common
        self.order_matters = max(shared, default=0) > self.common
        self.shared_with_previous = [0, *shared]
        added = (group.tokens - saved for group, saved in zip(self.by_prefix, [0, *shared], strict=False))
        self.tokens_before = [0, *accumulate(added)]

    def among_replicas(self, replicas: int) -> list[_Bin]:
        options = [self._longest_first(replicas)]
        if self.order_matters:
            options.append(self._in_prefix_order(replicas))
        return min(options, key=lambda shares: max(share.tokens for share in shares))

    def fewest_microbatches(self) -> int:
        """A lower bound."""
        room = max(1, self.fill - self.common)
        count = math.ceil(sum(min(group.tokens - self.common, room) for group in self.by_length) / room)
        if self.order_matters:
            count = min(count, len(self._cuts(self.fill)) - 1)
        return max(1, count)

    def into_microbatches(self, count: int) -> list[_Bin]:
        """Empty if `count` are too few."""
        options = []
        balanced = self._longest_first(count)
        if all(microbatch.fits(self.fill) for microbatch in balanced):
            options.append(balanced)
        if self.order_matters and len(self._cuts(self.fill)) - 1 <= count:
            options.append(self._in_prefix_order(count))
        return min(options, key=lambda option: sum(microbatch.tokens for microbatch in option), default=[])

    def _longest_first(self, count: int) -> list[_Bin]:
        """Each group goes to the lightest bin."""
        bins = [_Bin([], 0) for _ in range(count)]
        loads = [(0, index) for index in range(count)]
        for group in self.by_length:
            index = loads[0][1]
            lightest = bins[index]
            lightest.tokens += group.tokens - self.common if lightest.groups else group.tokens
            lightest.groups.append(group)
            heapq.heapreplace(loads, (lightest.tokens, index))
        return bins

    def _in_prefix_order(self, count: int) -> list[_Bin]:
        """Cut at the lowest limit that needs no more than `count` bins."""
        limits = range(self.tokens_before[-1] + 1)
        limit = bisect_left(limits, True, key=lambda limit: len(self._cuts(limit)) - 1 <= count)
        bins = []
        for start, stop in pairwise(self._cuts(limit)):
            tokens = self.shared_with_previous[start] + self.tokens_before[stop] - self.tokens_before[start]
            bins.append(_Bin(self.by_prefix[start:stop], tokens))
        return bins + [_Bin([], 0) for _ in range(count - len(bins))]

    def _cuts(self, limit: int) -> list[int]:
        """The bounds of bins in `by_prefix`, each as full as `limit` allows. A larger group gets a bin of its own."""
        cuts = [0]
        while (start := cuts[-1]) < len(self.by_prefix):
            most = self.tokens_before[start] + limit - self.shared_with_previous[start]
            cuts.append(max(start + 1, bisect_right(self.tokens_before, most) - 1))
        return cuts
