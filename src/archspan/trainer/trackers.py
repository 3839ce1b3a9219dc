"""Metrics can also go to TensorBoard, Weights & Biases or MLflow. `metrics.jsonl` stays the record."""

import importlib.util
import math
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from archspan.config.schema import RunConfig
from archspan.errors import UserError
from archspan.trainer import console

Log = Callable[[dict[str, float], int], object]

BACKLOG = 1024  # steps that may wait for a slow tracker; it misses later ones
START_S = 10.0  # for a wrong setting to show, before the run goes on beside trackers that are still starting
RETRY_S = 60.0  # between attempts to start a tracker
FLUSH_S = 60.0  # for all trackers to catch up and close, when the run ends


def _tensorboard(config: RunConfig, run_id: str, first_step: int, stack: ExitStack) -> Log:
    from torch.utils.tensorboard import SummaryWriter

    writer = stack.enter_context(
        SummaryWriter(f"{config.trainer.output_dir}/tensorboard", purge_step=first_step)
    )

    def log(metrics: dict[str, float], step: int) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    return log


def _wandb(config: RunConfig, run_id: str, first_step: int, stack: ExitStack) -> Log:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    folder = Path(config.trainer.output_dir)
    run = wandb.init(
        project=config.trainer.project,
        name=folder.name,
        id=run_id,
        resume="allow",
        dir=folder,
        config=config.model_dump(mode="json"),
    )
    stack.callback(run.finish)
    run.define_metric("*", step_metric="step")  # its own counter cannot go back to a checkpoint's step
    return lambda metrics, step: run.log(metrics)


def _abandon_wandb() -> None:
    """Its exit hook waits for the server without a limit. A teardown removes the hook, and then waits as long."""

    def teardown() -> None:
        with suppress(Exception, SystemExit):
            sys.modules["wandb"].teardown()

    thread = threading.Thread(target=teardown, name="wandb teardown", daemon=True)
    thread.start()
    thread.join(1.0)


def _mlflow(config: RunConfig, run_id: str, first_step: int, stack: ExitStack) -> Log:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    folder = Path(config.trainer.output_dir)
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    mlflow.set_experiment(config.trainer.project)
    earlier = mlflow.search_runs(filter_string=f"tags.archspan_run = '{run_id}'", output_format="list")
    stack.enter_context(
        mlflow.start_run(
            earlier[0].info.run_id if earlier else None, run_name=folder.name, tags={"archspan_run": run_id}
        )
    )
    return lambda metrics, step: mlflow.log_metrics(
        {re.sub(r"[^\w./ -]", "_", name): value for name, value in metrics.items()},
        step,
        synchronous=True,  # the exit would wait for its own queue without a limit
    )


TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}


class _TrackerThread:
    """It starts, feeds and closes one tracker, since a library may keep its run in a thread-local, as MLflow does."""

    def __init__(self, name: str, start: Callable[[ExitStack], Log]) -> None:
        self.name = name
        self.waiting: queue.Queue[tuple[dict[str, float], int] | None] = queue.Queue()  # None ends the thread
        self.is_dropping = self.has_closed = False
        self.started: Future[None] = Future()  # by the first attempt
        self.closing = threading.Event()
        self.thread = threading.Thread(target=self._run, args=(start,), name=name, daemon=True)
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

    def _run(self, start: Callable[[ExitStack], Log]) -> None:
        while not self._attempt(start):
            if self.closing.wait(RETRY_S):
                return

    def _attempt(self, start: Callable[[ExitStack], Log]) -> bool:
        """Whether the tracker started. Until it does, the steps stay in the backlog."""
        has_started = False
        try:
            with ExitStack() as stack:
                log = start(stack)
                has_started = True
                if not self.started.done():
                    self.started.set_result(None)
                self._feed(log)
            self.has_closed = True
        except BaseException as error:  # each library has its own kinds
            if has_started:
                console.note(f"{self.name} did not close: {error}")
            elif not self.started.done():
                self.started.set_exception(error)
        return has_started

    def report_start(self, started: Future[None]) -> None:
        if (error := started.exception()) and not self.closing.is_set():
            console.note(f"{self.name} did not start, and is tried again every {RETRY_S:g} s: {error}")

    def _feed(self, log: Log) -> None:
        while (item := self.waiting.get()) is not None:
            metrics, step = item
            try:
                log(metrics, step)
            except Exception as error:  # a dashboard's outage must not end a run
                console.note(f"{self.name} did not take step {step}: {error}")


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
            self.threads.append(_TrackerThread(name, partial(TRACKERS[name], config, run_id, first_step)))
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
            if tracker.name == "wandb" and not tracker.has_closed:
                _abandon_wandb()
