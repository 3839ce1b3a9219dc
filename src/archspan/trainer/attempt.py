"""What either loop works with, from one start of the ranks to their end: it ends steps, saves and calls back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from archspan.batch.summary import Summary
from archspan.trainer.checkpoints import Checkpointer
from archspan.trainer.debugging.keeper import Keeper
from archspan.trainer.events import Event
from archspan.trainer.groups import Group, groups_of
from archspan.trainer.hooks import ON_SAVE, ON_STEP, ON_VALIDATION
from archspan.trainer.job import Job
from archspan.trainer.metrics import Metrics
from archspan.trainer.recorder import Recorder
from archspan.trainer.signals import Signals
from archspan.trainer.state import Due, Stop, TrainState
from archspan.trainer.timer import Timer
from archspan.workers.group import Workers


class Attempt:
    def __init__(
        self,
        job: Job,
        workers: Workers,
        state: TrainState,
        recorder: Recorder,
        checkpointer: Checkpointer,
        signals: Signals,
    ) -> None:
        self.workers, self.state, self.recorder, self.timer = workers, state, recorder, Timer()
        self._job, self._hooks, self._checkpointer, self._signals = job, job.hooks, checkpointer, signals
        self.keeper = Keeper(job, workers, checkpointer)

    def report_start(self, metrics: Metrics) -> None:
        """Those of the validation before the first step."""
        self.recorder.add_metrics(
            0, metrics | self._call_back(Due(event=ON_STEP, metrics=metrics, groups=[]))
        )

    def remaining_steps(self) -> Iterator[int]:
        self._signals.defer()  # until now there was nothing to lose
        self._call_back_after_save()
        while self.state.step < self._job.steps and not self.state.finished.stop:
            self.check()
            self.keeper.begin(self.state.step + 1)
            yield self.state.step + 1
            self._call_back_after_save()

    def check(self) -> None:
        """Raise if the run was told to stop, or something has failed in the background."""
        self._signals.raise_if_received()
        self.recorder.check()
        self._checkpointer.check()
        self.keeper.check()

    @contextmanager
    def finishing(self, step: int, metrics: Metrics, episodes: Sequence[Summary] = ()) -> Iterator[None]:
        """For what follows a step's update. The block adds to `metrics`, and then the callbacks hear of the step.

        The step is whole, so after an error it is saved on the way out, with the callbacks still due.
        """
        groups = [asdict(group) for group in groups_of(episodes)] if self._hooks.callbacks else []
        due = Due(event=ON_STEP, metrics=metrics, groups=groups)
        try:
            try:
                self.keeper.finish()
                yield
            finally:
                states = self._hooks.states()
                self.state.finish_step(step)
                self.state.keep_hooks(states, due if self._hooks.callbacks else None, stop=None)
            if self._hooks.callbacks:
                metrics |= self._call_back(due)
        finally:
            self.recorder.add_metrics(step, metrics)

    def saves_now(self) -> bool:
        finished = self.state.finished
        return finished.stop is not None or self._job.saves_at(finished.step, finished.best_step)

    def start_save(self) -> None:
        """The checkpoint appears after the records so far, so a kill leaves a resumed run lacking none."""
        self._checkpointer.start(self.state.finished, self.workers, self.recorder.written())

    def _call_back(self, due: Due) -> Metrics:
        """Gives what was logged. If a callback raises, the step's state stays as it was before any had run."""
        step, callbacks = self.state.step, self._hooks.callbacks
        if due["event"] == ON_SAVE:
            event = Event(step, due["metrics"], path=self._checkpointer.path(step))
            event.send(ON_SAVE, callbacks)
        else:
            event = Event(step, due["metrics"], [Group.from_json(group) for group in due["groups"]])
            if "val/count" in due["metrics"]:
                event.send(ON_VALIDATION, callbacks)
            if step:
                event.send(ON_STEP, callbacks)
        stop = self.state.finished.stop
        if event.stopped_by:
            stop = Stop(by=event.stopped_by, steps=self._job.steps)
        is_saved = step > 0 and (stop is not None or self.saves_now())
        following = None
        if due["event"] == ON_STEP and is_saved and self._hooks.hear(ON_SAVE):
            following = Due(event=ON_SAVE, metrics=due["metrics"] | event.logged, groups=[])
        self.state.keep_hooks(self._hooks.states(), following, stop)
        return event.logged

    def _call_back_after_save(self) -> None:
        """What is due of a step that has a checkpoint. What the callbacks change is added to that."""
        while due := self.state.finished.due:
            self._checkpointer.wait(self.workers)
            if logged := self._call_back(due):
                self.recorder.extend_metrics(self.state.step, logged)
            self.recorder.written().result()
            self._checkpointer.amend(self.state.finished)
