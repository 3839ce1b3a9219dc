"""A tracker's library runs in a process of its own.

The libraries wait for their servers without a limit, in threads and exit hooks. A process can be killed. A thread
that is left behind can abort the interpreter as it exits, so that a finished run looks like a crash.
"""

import math
import os
import re
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from archspan.children import Service, parent_connection
from archspan.types import JsonObject

Log = Callable[[dict[str, float], int], object]


@dataclass(frozen=True)
class Setup:
    name: str  # of the tracker
    folder: Path
    project: str
    run_id: str
    first_step: int
    settings: JsonObject


class TrackerError(Exception):
    """What the library raised, as text."""


class TrackerLost(Exception):
    """Its process has died."""


class TrackerProcess:
    """Each call waits for the library. `end` may come from another thread, and releases it."""

    def __init__(self) -> None:
        self.child = Service("archspan.trainer.tracker_process")

    def start(self, setup: Setup) -> None:
        self._ask(vars(setup))

    def log(self, metrics: dict[str, float], step: int) -> None:
        self._ask((metrics, step))

    def close(self) -> None:
        self._ask(None)
        self.child.wait()  # for the library's exit hooks

    def end(self) -> None:
        self.child.end()

    def _ask(self, request: object) -> None:
        try:
            self.child.connection.send(request)
            error = self.child.receive(math.inf)
        except (EOFError, OSError):
            raise TrackerLost("its process died") from None
        if error is not None:
            raise TrackerError(error)


def _tensorboard(setup: Setup, stack: ExitStack) -> Log:
    from torch.utils.tensorboard import SummaryWriter

    writer = stack.enter_context(SummaryWriter(setup.folder / "tensorboard", purge_step=setup.first_step))

    def log(metrics: dict[str, float], step: int) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    return log


def _wandb(setup: Setup, stack: ExitStack) -> Log:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    run = wandb.init(
        project=setup.project,
        name=setup.folder.name,
        id=setup.run_id,
        resume="allow",
        dir=setup.folder,
        config=setup.settings,
    )
    stack.callback(run.finish)
    run.define_metric("*", step_metric="step")  # its own counter cannot go back to a checkpoint's step
    return lambda metrics, step: run.log(metrics)


def _mlflow(setup: Setup, stack: ExitStack) -> Log:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    if not os.environ.get("MLFLOW_TRACKING_URI"):
        mlflow.set_tracking_uri(f"sqlite:///{setup.folder}/mlflow.db")
    mlflow.set_experiment(setup.project)
    earlier = mlflow.search_runs(filter_string=f"tags.archspan_run = '{setup.run_id}'", output_format="list")
    stack.enter_context(
        mlflow.start_run(
            earlier[0].info.run_id if earlier else None,
            run_name=setup.folder.name,
            tags={"archspan_run": setup.run_id},
        )
    )
    return lambda metrics, step: mlflow.log_metrics(
        {re.sub(r"[^\w./ -]", "_", name): value for name, value in metrics.items()},
        step,
        synchronous=True,  # so that a failure is reported with its step
    )


TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}


def serve(parent: Connection) -> None:
    """Answers each request with None, or with the text of an error. Each library has its own kinds of those."""
    setup = Setup(**parent.recv())
    try:
        with ExitStack() as stack:
            log = TRACKERS[setup.name](setup, stack)
            parent.send(None)
            while (request := parent.recv()) is not None:
                try:
                    log(*request)
                    parent.send(None)
                except Exception as error:
                    parent.send(str(error))
        parent.send(None)
    except Exception as error:
        parent.send(str(error))


if __name__ == "__main__":
    # A scheduler signals every process of a job, and the run then still has a step to log.
    signal.signal(signal.SIGTERM, lambda *_: None)
    with suppress(EOFError, ConnectionError):
        serve(parent_connection())
