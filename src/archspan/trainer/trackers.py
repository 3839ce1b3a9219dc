"""Metrics can also go to TensorBoard, Weights & Biases or MLflow. `metrics.jsonl` stays the record."""

import importlib.util
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from archspan.config.schema import RunConfig
from archspan.errors import UserError
from archspan.trainer import console

Log = Callable[[dict[str, float], int], object]


def _tensorboard(config: RunConfig, run_id: str, first_step: int, stack: ExitStack) -> Log:
    from torch.utils.tensorboard import SummaryWriter

    writer = stack.enter_context(
        SummaryWriter(f"{config.trainer.output_dir}/tensorboard", purge_step=first_step)
    )
    return lambda metrics, step: [writer.add_scalar(name, value, step) for name, value in metrics.items()]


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
        {re.sub(r"[^\w./ -]", "_", k): v for k, v in metrics.items()}, step
    )


TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}


class Trackers:
    def __init__(self, config: RunConfig, run_id: str, first_step: int, stack: ExitStack) -> None:
        self.logs: dict[str, Log] = {}
        for name in config.trainer.trackers:
            if importlib.util.find_spec(name) is None:
                raise UserError(
                    f"trainer.trackers has {name}, which is not installed. Install Archspan's [{name}] extra."
                )
            try:
                self.logs[name] = TRACKERS[name](config, run_id, first_step, stack)
            except Exception as error:  # each library has its own kinds
                raise UserError(f"The tracker {name} did not start: {error}") from error

    def log(self, metrics: Mapping[str, float]) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        for name, log in self.logs.items():
            try:
                log(finite, int(metrics["step"]))
            except Exception as error:  # a dashboard's outage must not end a run
                console.note(f"{name} did not take step {metrics['step']}: {error}")
