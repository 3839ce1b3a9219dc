"""The command that plans a job before it has any GPU."""

import json
from pathlib import Path
from typing import Annotated

import typer

from archspan import api
from archspan.cli.runs import AsJson, ConfigName, Overrides
from archspan.errors import printable
from archspan.preload import preload_libraries

app = typer.Typer()


@app.command()
def plan(
    config: ConfigName,
    overrides: Overrides = None,
    gpus: Annotated[int, typer.Option(help="How many GPUs the job has, or CPU ranks.")] = 1,
    gpu: Annotated[str, typer.Option(help="a100, h100, h200 or b200; or cpu, for this machine.")] = "h100",
    gpus_per_node: Annotated[int, typer.Option(help="How many of them share a node.")] = 8,
    host_gib: Annotated[int | None, typer.Option(help="A node's host memory; by default 2000.")] = None,
    lengths_from: Annotated[
        Path | None, typer.Option(metavar="RUN", help="An earlier run, whose episodes give the lengths.")
    ] = None,
    top: Annotated[int, typer.Option(help="How many plans to show.")] = 3,
    command: Annotated[
        api.Command | None, typer.Option("--for", help="The config's command, if it cannot be told.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find the fastest layouts that fit, from the model's config.json alone. An override stays fixed."""
    preload_libraries()
    from archspan.planning.machine import Machine
    from archspan.planning.outcome import solve
    from archspan.recipes.problems import open_problem

    machine = Machine.named(gpu, gpus, gpus_per_node, host_gib)
    runs_it, problem = open_problem(config, overrides or (), machine, lengths_from, command)
    outcome = solve(problem, top)
    if as_json:
        print(json.dumps(outcome.records(), indent=2))
    else:
        print(printable(outcome.text(["archspan", runs_it, config, *(overrides or ())])))
