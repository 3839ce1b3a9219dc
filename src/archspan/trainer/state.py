"""What a checkpoint holds of the controller."""

import itertools
import math
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import TypedDict

from archspan.types import JsonObject


class Due(TypedDict):
    """What the callbacks have yet to hear of the last step. A resumed run tells them first."""

    event: str  # on_step, which follows any on_validation, or on_save
    metrics: dict[str, float]
    groups: list[JsonObject]


class Stop(TypedDict):
    by: str  # the callback's name
    steps: int  # that the run was to have


@dataclass
class Progress:
    """All of the controller's state. The schedule and the order of rows follow from it."""

    step: int = 0
    position: int = 0  # all places in the run's order of rows before this one are consumed
    consumed_ahead: list[int] = field(default_factory=list)  # and so are these, which overtook it
    kl_scale: float = 1.0  # how far the KL coefficient has adapted
    skipped_in_a_row: dict[str, int] = field(default_factory=dict)
    best_step: int | None = None
    best_score: float | None = None
    floors: dict[str, float] = field(default_factory=dict)  # what validation counts an unscored sample as
    best_score_floor: float = 0.0  # the floor that best_score was worked out with
    # Of the best and the last validation, by step.
    unscored_shares: dict[str, float] = field(default_factory=dict)
    # With weights or a sampler, a row does not follow from its place.
    rows_in_flight: dict[str, int] = field(default_factory=dict)  # by place
    drawn_by_source: dict[str, int] = field(default_factory=dict)
    row_rewards: dict[str, float] = field(default_factory=dict)  # for a sampler, by the row's index
    row_visits: dict[str, int] = field(default_factory=dict)
    hook_states: JsonObject = field(default_factory=dict)  # of the callbacks, the filter and the sampler
    due: Due | None = None
    stop: Stop | None = None

    def consume(self, places: Iterable[int]) -> None:
        consumed = {*self.consumed_ahead, *places}
        while self.position in consumed:
            consumed.remove(self.position)
            self.position += 1
        self.consumed_ahead = sorted(consumed)

    def unconsumed(self) -> Iterator[int]:
        """The places that are left now, in order and without end."""
        consumed = set(self.consumed_ahead)
        return (place for place in itertools.count(self.position) if place not in consumed)


class TrainState:
    def __init__(self, progress: Progress) -> None:
        self.progress = progress  # it changes in the course of a step
        self.finished = deepcopy(progress)  # as the last whole step left it, which is what a checkpoint gets
        self.is_between_steps = True  # whether the weights are that step's too

    @property
    def step(self) -> int:
        """The last whole one."""
        return self.finished.step

    def begin_update(self) -> None:
        self.is_between_steps = False

    def finish_step(self, step: int) -> None:
        self.progress.step = step
        self.progress.hook_states = {}  # a resumed run's, which `keep_hooks` replaces
        self.finished = deepcopy(self.progress)
        self.is_between_steps = True

    def keep_hooks(self, states: JsonObject, due: Due | None, stop: Stop | None) -> None:
        """Callbacks run once a step is whole, so what they change is added to it."""
        self.finished = replace(self.finished, hook_states=states, due=due, stop=stop)

    def note_score(self, step: int, score: float) -> None:
        """A validation's. Higher is better."""
        best = self.progress.best_score
        if step and math.isfinite(score) and (best is None or score > best):
            self.progress.best_step, self.progress.best_score = step, score

    def move_floor(self, step: int, floor: float, unscored_share: float) -> None:
        """The best validation so far and this one are compared with their unscored samples at the same floor."""
        progress, best = self.progress, str(self.progress.best_step)
        shares = {str(step): unscored_share}
        if progress.best_score is not None and best in progress.unscored_shares:
            shares[best] = progress.unscored_shares[best]
            progress.best_score += shares[best] * (floor - progress.best_score_floor)
        progress.unscored_shares, progress.best_score_floor = shares, floor
