"""One number over a run's steps, and what can be said of it through its noise."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean, median

WINDOW = 10  # steps
SMALLEST_CHANGE = 0.02  # as a share of the value


@dataclass(frozen=True)
class Series:
    steps: list[int]
    values: list[float]
    longest_window: int = WINDOW
    error: float = 0.0  # of one value, where more is known of it than the series shows

    def __len__(self) -> int:
        return len(self.values)

    @property
    def window(self) -> int:
        return max(1, min(self.longest_window, len(self) // 3))

    @property
    def early(self) -> float:
        return fmean(self.values[: self.window] or [0.0])

    @property
    def late(self) -> float:
        return fmean(self.values[-self.window :] or [0.0])

    @property
    def noise(self) -> float:
        """A value's standard deviation, from the median jump, which neither a trend nor a spike moves."""
        jumps = [after - before for before, after in pairwise(self.values)]
        if len(jumps) < 5:
            return self.error
        usual = median(jumps)
        return max(self.error, median(abs(jump - usual) for jump in jumps))

    def differ(self, first: float, second: float) -> bool:
        """Whether two means over a window are further apart than noise would put them."""
        chance = 3 * self.noise * (2 / self.window) ** 0.5
        return abs(first - second) > max(chance, SMALLEST_CHANGE * max(abs(first), abs(second)))

    @property
    def rose(self) -> bool:
        return self.late > self.early and self.differ(self.early, self.late)

    @property
    def fell(self) -> bool:
        return self.late < self.early and self.differ(self.early, self.late)

    def peak(self) -> tuple[int, float]:
        """The last step of the highest window, and its mean."""
        ends = range(self.window, len(self) + 1)
        mean, end = max((fmean(self.values[end - self.window : end]), end) for end in ends)
        return self.steps[end - 1], mean

    def since(self, holds: Callable[[float], bool]) -> int:
        """The step from which this has mostly held."""
        votes = list(accumulate(1 if holds(value) else -1 for value in reversed(self.values)))
        return self.steps[-1 - votes.index(max(votes))]

    def since_above(self, limit: float) -> int:
        return self.since(lambda value: value > limit)

    def by_step(self) -> dict[int, float]:
        return dict(zip(self.steps, self.values, strict=True))

    def over(self, other: "Series") -> "Series":
        """The ratio, at the steps that have both."""
        divisors = other.by_step()
        ratios = {
            step: value / divisors[step] for step, value in self.by_step().items() if divisors.get(step)
        }
        return Series(list(ratios), list(ratios.values()))

    def plus(self, other: "Series") -> "Series":
        """At this one's steps."""
        added = other.by_step()
        return Series(self.steps, [value + added.get(step, 0) for step, value in self.by_step().items()])

    def after(self, step: int) -> "Series":
        start = sum(earlier < step for earlier in self.steps)
        return Series(self.steps[start:], self.values[start:], self.longest_window, self.error)
