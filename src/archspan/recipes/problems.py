"""A config and its overrides as a job to be planned."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from archspan.errors import UserError, suggest
from archspan.files import import_file
from archspan.planning.machine import Machine
from archspan.planning.overrides import fixed_by, given_keys, without_layout
from archspan.planning.problem import LengthsFor, Problem
from archspan.planning.step_lengths import assumed_lengths
from archspan.recipes import CONFIGS, command_by_sections, command_of, is_recipe, load, sections_of
from archspan.trainer import real_lengths
from archspan.types import JsonObject
from archspan.workers.roles import Catalog

STAND_IN_DATA = "data.train=unread.parquet"  # a plan needs none


def open_problem(
    config: str | Path | JsonObject,
    overrides: Sequence[str],
    machine: Machine,
    lengths_from: str | Path | None = None,
    command: str | None = None,
) -> tuple[str, Problem]:
    """Also gives the command that runs it."""
    sections, fixed = sections_of(config), fixed_by(overrides)
    given = given_keys(sections, fixed)
    one_rank = [f"{key}={size}" for key, size in without_layout(given).items()]
    overridden = {str(override).partition("=")[0] for override in overrides}
    if "data.train" not in given and not {"data", "data.train"} & overridden:
        command = command or command_by_sections(sections, overrides) or "train"
        overrides = [STAND_IN_DATA, *overrides]
    command = command or command_of(sections, [*overrides, *one_rank])
    if command not in CONFIGS:
        raise UserError(f"There is no command {command} to plan for. {suggest(command, CONFIGS)}")
    kind, catalog = CONFIGS[command], Catalog()
    for path in load(kind, sections, [*overrides, *one_rank]).model.families:
        import_file(Path(path))

    lengths_for: LengthsFor = assumed_lengths
    if lengths_from is not None:
        lengths_for = partial(real_lengths.of_run, Path(lengths_from).expanduser())
    elif machine.gpu.is_cpu:
        lengths_for = partial(real_lengths.of_local_data, catalog)
    # A recipe names a cluster only for the GPUs that it was written for.
    keeps_cluster = not is_recipe(config) or bool({"cluster", "cluster.address"} & overridden)
    problem = Problem(
        lambda more: load(kind, sections, [*overrides, *more]),
        fixed,
        given,
        machine,
        lengths_for,
        catalog,
        keeps_cluster,
    )
    return command, problem
