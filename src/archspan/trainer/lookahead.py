"""Decides how far sampling runs ahead of training, and which groups a step takes."""

from collections.abc import Collection


class Lookahead:
    """A group is known by its place in the run. Its deadline is the last step that may train on it.

    A full pool gives every group the most time, but has a whole batch due at each step. A smaller one is
    fresher, and leaves the slack in which a slow group is passed over.
    """

    def __init__(self, batch_size: int, max_staleness: int, last_step: int) -> None:
        self.batch_size, self.max_staleness, self.last_step = batch_size, max_staleness, last_step
        self.deadlines: dict[int, int] = {}  # of the groups in flight, oldest first
        self.taken_at = 0  # the step of the last batch
        self.pool_size = self.full_size = (max_staleness + 1) * batch_size
        # Finished groups beyond a batch, at each of the last steps that did not wait.
        self.spare: list[int] = []

    def wanted(self, step: int, finished: Collection[int]) -> int:
        """How many groups to start before the next batch is chosen. Ask once for each batch."""
        self._resize(step, finished)
        still_needed = (self.last_step - step + 1) * self.batch_size
        return max(0, min(self.pool_size, still_needed) - len(self.deadlines))

    def _resize(self, step: int, finished: Collection[int]) -> None:
        if len(finished) < self.batch_size or self.taken_at == step:
            self.pool_size, self.spare = self.full_size, []
        elif self.choose(step, finished) is None:  # more groups would not hurry the one that is due
            self.spare = []
        else:
            self.spare.append(len(finished) - self.batch_size)
        # A wait leaves a burst of finished groups. Only those that are spare for longer show that sampling keeps up.
        if len(self.spare) > self.max_staleness:
            has_all = len(finished) == len(self.deadlines)
            excess = min(self.spare) if has_all else min(self.spare) // 2
            self.pool_size, self.spare = max(2 * self.batch_size, self.pool_size - excess), []

    def start(self, step: int, places: Collection[int]) -> None:
        self.deadlines |= dict.fromkeys(places, step + self.max_staleness)

    def choose(self, step: int, finished: Collection[int]) -> list[int] | None:
        """The oldest finished groups. None while they are too few, or the others would miss a deadline."""
        if len(finished) < self.batch_size:
            return None
        chosen = sorted(finished)[: self.batch_size]
        leaving = set(chosen)
        left = [deadline for place, deadline in self.deadlines.items() if place not in leaving]
        for index, deadline in enumerate(left):
            if step + 1 + index // self.batch_size > deadline:
                return None
        return chosen

    def take(self, step: int, places: Collection[int]) -> None:
        for place in places:
            del self.deadlines[place]
        self.taken_at = step
