"""A batch, by its lengths alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from archspan.modeling.kinds.attention import Attention
from archspan.modeling.kinds.layer import round_up
from archspan.ops.attention.plan import DENSE_KEYS, DENSE_QUERIES

ROUNDING = 1e-9  # by which a whole number can come out too large


@dataclass(frozen=True)
class Group:
    """A prompt and its responses. Lengths are in tokens."""

    prompt: int
    responses: tuple[int, ...]
    image_tokens: int = 0  # of the prompt's, from one image

    @property
    def tokens(self) -> int:
        return self.prompt + sum(self.responses)


class Pairs(NamedTuple):
    """Of a query and a key, by the size of the block in which a kernel meets them."""

    in_small_blocks: float
    in_large_blocks: float


class Share(NamedTuple):
    """What the busiest replica gets."""

    microbatches: int
    of_batch: float  # the part of all tokens that is in one of its micro-batches


class Batch:
    """The groups of all replicas in one pass. A sample of them can stand for `repeats` times as many."""

    def __init__(self, groups: Sequence[Group], repeats: float = 1.0) -> None:
        self.groups, self.repeats = tuple(groups), repeats
        self._cuts: dict[tuple[int, int], Trees] = {}
        self._largest = max(group.tokens for group in groups)
        self._count = len(groups) * repeats

    def trees(self, budget: int, replicas: int) -> "Trees":
        """As the planner cuts the groups: to the token budget, and so that no replica is idle."""
        key = min(budget, self._largest), math.ceil(replicas / self._count)
        if key not in self._cuts:
            self._cuts[key] = Trees(
                [part for group in self.groups for part in _cut(group, *key)], self.repeats
            )
        return self._cuts[key]


def _cut(group: Group, budget: int, fewest_parts: int) -> list[Group]:
    parts: list[list[int]] = []
    room = 0
    for response in group.responses:
        if response > room or not parts:
            parts.append([])
            room = budget - group.prompt
        parts[-1].append(response)
        room -= response
    while len(parts) < min(fewest_parts, len(group.responses)):
        parts.sort(key=len)
        largest = parts.pop()
        parts += [largest[::2], largest[1::2]]
    return [Group(group.prompt, tuple(part), group.image_tokens) for part in parts]


class Trees:
    """Groups that each stay in one micro-batch, where their prompt is computed once. Figures are the whole batch's."""

    def __init__(self, groups: list[Group], repeats: float) -> None:
        self.groups, self.repeats = groups, repeats
        self.sizes = sorted(group.tokens for group in groups)
        self.tokens = repeats * sum(self.sizes)
        self.responses = repeats * sum(sum(group.responses) for group in groups)
        self.forked_tokens = repeats * sum(group.tokens for group in groups if len(group.responses) > 1)
        self.images = repeats * sum(group.image_tokens > 0 for group in groups)
        self.image_tokens = repeats * sum(group.image_tokens for group in groups)
        self.deepest = max(group.prompt + max(group.responses) for group in groups)
        self.large_blocks = repeats * sum(map(_large_blocks, groups))
        self._pairs: dict[Attention, Pairs] = {}

    def total(self, of_sequence: Callable[[int], float]) -> float:
        """Of a quantity that adds up along a sequence, given for its first tokens."""
        total = 0.0
        for group in self.groups:
            total += sum(of_sequence(group.prompt + response) for response in group.responses)
            total -= (len(group.responses) - 1) * of_sequence(group.prompt)
        return self.repeats * total

    def pairs(self, attention: Attention) -> Pairs:
        if attention not in self._pairs:
            window = attention.window or math.inf
            unbounded = (group for group in self.groups if group.prompt + max(group.responses) <= window)
            large = self.repeats * sum(map(_pairs_in_large_blocks, unbounded))
            total = self.total(attention.pairs)
            large = min(large, total)  # sparse attention sees fewer
            self._pairs[attention] = Pairs(total - large, large)
        return self._pairs[attention]

    def share(self, budget: int, replicas: int, multiple: int) -> Share:
        """The planner deals the longest trees first, which comes close to these lower bounds."""
        trees = len(self.sizes) * self.repeats / replicas
        tokens = max(self.tokens / replicas, self.sizes[-1], math.ceil(trees - ROUNDING) * self.sizes[0])
        # Micro-batches are not full. Mixing sizes, the planner needs fewer than if each had trees of one size.
        unmixed = sum(1 / max(1, budget // size) for size in self.sizes)
        fewest = max(
            sum(min(size, budget) for size in self.sizes) / budget,
            sum(2 * size > budget for size in self.sizes),
            len(self.sizes) / max(1, budget // self.sizes[0]),
        )
        count = math.ceil((unmixed + fewest) / 2 * self.repeats * tokens / self.tokens - ROUNDING)
        count = round_up(max(1, count), multiple)
        return Share(count, tokens / count / self.tokens)


def _runs(group: Group) -> list[int]:
    """The first response goes on where the prompt ends, so the two are one causal block."""
    return [group.prompt + group.responses[0], *group.responses[1:]]


def _large_prefix(group: Group) -> int:
    """The prompt's keys that the other responses read in large blocks."""
    return group.prompt // DENSE_KEYS * DENSE_KEYS if sum(group.responses[1:]) >= DENSE_QUERIES else 0


def _large_blocks(group: Group) -> int:
    return sum(run >= DENSE_QUERIES for run in _runs(group)) + _large_prefix(group).bit_count()


def _pairs_in_large_blocks(group: Group) -> float:
    causal = sum(run**2 / 2 for run in _runs(group) if run >= DENSE_QUERIES)
    return causal + _large_prefix(group) * sum(group.responses[1:])
