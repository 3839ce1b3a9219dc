"""Metrics can also go to TensorBoard, Weights & Biases or MLflow. `metrics.jsonl` stays the record."""

import importlib.util
import math
import queue
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from archspan.config.schema import RunConfig
from archspan.errors import UserError
from archspan.trainer import console
from archspan.trainer.tracker_process import Setup, TrackerError, TrackerLost, TrackerProcess

BACKLOG = 1024  # steps that may wait for a slow tracker; it misses later ones
START_S = 10.0  # for a wrong setting to show, before the run goes on beside trackers that are still starting
RETRY_S = 60.0  # between attempts to start a tracker
FLUSH_S = 60.0  # for all trackers to catch up and close, when the run ends
END_S = 5.0  # for a tracker's thread to see that its process was killed


class _TrackerThread:
    """It starts, feeds and closes one tracker's process."""

    def __init__(self, setup: Setup) -> None:
        self.name, self.setup = setup.name, setup
        self.waiting: queue.Queue[tuple[dict[str, float], int] | None] = queue.Queue()  # None ends the thread
        self.is_dropping = False
        self.started: Future[None] = Future()  # by the first attempt
        self.closing = threading.Event()
        self.process = TrackerProcess()
        self.thread = threading.Thread(target=self._run, name=self.name, daemon=True)
        self.thread.start()

    def put(self, metrics: dict[str, float], step: int) -> None:
        is_full = self.waiting.qsize() >= BACKLOG
        if not is_full:
            self.waiting.put((metrics, step))
        elif not self.is_dropping:
            console.note(f"{self.name} is {BACKLOG} steps behind. It misses steps until it catches up.")
        self.is_dropping = is_full

    def close(self) -> None:
        self.closing.set()
        self.waiting.put(None)

    def abandon(self) -> None:
        self.process.end()
        self.thread.join(END_S)

    def _run(self) -> None:
        while True:
            try:
                if self._start():
                    self._feed()
            finally:
                self.process.end()
            if self.closing.wait(RETRY_S):
                return
            self.process = TrackerProcess()

    def _start(self) -> bool:
        """Until a tracker has started, the steps stay in the backlog."""
        try:
            self.process.start(self.setup)
        except (TrackerError, TrackerLost) as error:
            if not self.started.done():
                self.started.set_exception(error)
            return False
        if not self.started.done():
            self.started.set_result(None)
        return True

    def report_start(self, started: Future[None]) -> None:
        if (error := started.exception()) and not self.closing.is_set():
            console.note(f"{self.name} did not start, and is tried again every {RETRY_S:g} s: {error}")

    def _feed(self) -> None:
        """A dashboard's outage must not end a run."""
        while (item := self.waiting.get()) is not None:
            metrics, step = item
            try:
                self.process.log(metrics, step)
            except (TrackerError, TrackerLost) as error:
                console.note(f"{self.name} did not take step {step}: {error}")
                if isinstance(error, TrackerLost):
                    # TensorBoard hides what was logged from the first step on.
                    self.setup = replace(self.setup, first_step=step + 1)
                    return
        try:
            self.process.close()
        except (TrackerError, TrackerLost) as error:
            console.note(f"{self.name} did not close: {error}")


class Trackers:
    """`log` never waits for a tracker. Closing `stack` flushes them."""

    def __init__(self, config: RunConfig, run_id: str, first_step: int, stack: ExitStack) -> None:
        self.threads: list[_TrackerThread] = []
        stack.callback(self._close)
        for name in dict.fromkeys(config.trainer.trackers):
            if importlib.util.find_spec(name) is None:
                raise UserError(
                    f"trainer.trackers has {name}, which is not installed. Install Archspan's [{name}] extra."
                )
            folder, settings = Path(config.trainer.output_dir), config.model_dump(mode="json")
            setup = Setup(name, folder, config.trainer.project, run_id, first_step, settings)
            self.threads.append(_TrackerThread(setup))
        if first_step == 0:  # a resumed run's settings have worked, and nobody may be there to start it again
            self._refuse_wrong_settings()
        for tracker in self.threads:
            tracker.started.add_done_callback(tracker.report_start)

    def _refuse_wrong_settings(self) -> None:
        wait([tracker.started for tracker in self.threads], START_S)
        for tracker in self.threads:
            if not tracker.started.done():
                console.note(f"{tracker.name} is still starting. It gets the steps once it has.")
            elif error := tracker.started.exception():
                raise UserError(f"The tracker {tracker.name} did not start: {error}") from error

    def log(self, metrics: Mapping[str, float]) -> None:
        for tracker in self.threads:
            finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
            tracker.put(finite, int(metrics["step"]))

    def _close(self) -> None:
        deadline = time.monotonic() + FLUSH_S
        for tracker in self.threads:
            tracker.close()
        for tracker in self.threads:
            tracker.thread.join(max(0.0, deadline - time.monotonic()))
            if tracker.thread.is_alive():
                console.note(
                    f"{tracker.name} did not finish within {FLUSH_S:g} s. metrics.jsonl has every step."
                )
                tracker.abandon()
