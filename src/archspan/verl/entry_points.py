"""verl's trainers: how each is recognised, how its keys are read, and which parts translate them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from archspan.config.schema import Config, SftConfig
from archspan.errors import UserError, suggest
from archspan.types import JsonObject
from archspan.verl import sft
from archspan.verl.given import Given, Native
from archspan.verl.parts import correction, engine, lora, objective, optimizer, reward, rollout, run, teacher

Part = Callable[[Given], Native]


@dataclass(frozen=True)
class EntryPoint:
    kind: type[Config | SftConfig]
    read: Callable[[JsonObject], Given]
    parts: tuple[Part, ...]  # a later one wins


def _read_asynchronous(values: JsonObject) -> Given:
    given = Given(values)
    given.defaults = {"algorithm.rollout_correction.bypass_mode": True}
    given.server_pool = "rollout"
    return given


def _read_fully_asynchronous(values: JsonObject) -> Given:
    """It has no batches. What it trains on between two weight syncs becomes one step."""
    given = _read_asynchronous(dict(values))
    updates = given.count("async_training.require_batches") * _rounds_per_sync(given)
    prompts = given.count("~.actor.ppo_mini_batch_size") * updates
    steps = None
    if given["rollout.total_rollout_steps"]:
        steps = max(1, given.count("rollout.total_rollout_steps") // prompts)
    if limit := given.number("trainer.total_training_steps"):
        given.note_applied("trainer.total_training_steps", " in the fully asynchronous trainer")
        steps = min(int(limit), steps or int(limit))
    given.values |= {
        "data.train_batch_size": prompts,
        "data.gen_batch_size": prompts,
        "trainer.total_training_steps": steps,
    }
    return given


def _rounds_per_sync(given: Given) -> int:
    return given.count("async_training.trigger_parameter_sync_step")


def _one_step_off(given: Given) -> Native:
    return {"rollout.max_staleness": 1}


def _fully_asynchronous(given: Given) -> Native:
    threshold = given.number("async_training.staleness_threshold")
    ahead = math.ceil(threshold)
    if ahead != threshold:
        given.notes.append(
            f"async_training.staleness_threshold={threshold} is rounded up: sampling runs ahead by whole steps."
        )
    native: Native = {"rollout.max_staleness": ahead}
    if not given.flag("~.rollout.multi_turn.enable"):  # only this trainer reads the key
        native |= {"rollout.agent": "single_turn", "rollout.tools": []}
    for theirs, ours in (("~.actor.optim", "optim"), ("critic.optim", "critic.optim")):
        warmup = given.number(f"{theirs}.lr_warmup_steps")
        if warmup > 0 and _rounds_per_sync(given) > 1:
            native[f"{ours}.warmup_steps"] = steps = math.ceil(warmup / _rounds_per_sync(given))
            given.notes.append(
                f"The rate moves once for each weight sync, so {ours}.warmup_steps is {steps}."
            )
    if given.flag("algorithm.filter_groups.enable"):
        given.note_applied("algorithm.filter_groups.enable", " in the fully asynchronous trainer")
    return native


COMMON: tuple[Part, ...] = (
    run.data,
    run.length,
    run.seed,
    run.folder_and_intervals,
    engine.layout,
    engine.engine,
    engine.balancing,
    engine.bias_update,
    optimizer.actor,
    lora.lora,
)
RL: tuple[Part, ...] = (
    *COMMON,
    run.batch,
    engine.frozen_parts,
    engine.router_replay,
    objective.objective,
    objective.kl,
    correction.correction,
    optimizer.critic,
    rollout.rollout,
    rollout.lengths,
    rollout.servers,
    reward.reward,
    lora.reference,
    teacher.teacher,
)
PPO = EntryPoint(Config, Given, RL)
ONE_STEP_OFF = EntryPoint(Config, _read_asynchronous, (*RL, _one_step_off))
FULLY_ASYNC = EntryPoint(Config, _read_fully_asynchronous, (*RL, _fully_asynchronous))
SFT = EntryPoint(SftConfig, sft.read, (*COMMON, sft.validation))
MODULES = {
    "verl.trainer.main_ppo": PPO,
    "verl.experimental.one_step_off_policy.main_ppo": ONE_STEP_OFF,
    "verl.experimental.fully_async_policy.fully_async_main": FULLY_ASYNC,
    "verl.trainer.sft_trainer": SFT,
    "verl.trainer.sft_trainer_ray": SFT,
}


def entry_point(module: str | None, values: JsonObject) -> EntryPoint:
    """The one that was named, or else the one whose keys are there."""
    sections = {key.partition(".")[0] for key in values}
    if "async_training" in sections or "rollout.total_rollout_steps" in values:
        by_keys = FULLY_ASYNC
    elif "rollout" in sections:
        by_keys = ONE_STEP_OFF
    elif "model" in sections and "actor_rollout_ref" not in sections:
        by_keys = SFT
    else:
        by_keys = PPO
    if module is None:
        return by_keys
    if module not in MODULES:
        raise UserError(f"{module} has no counterpart. {suggest(module, MODULES)}")
    named = MODULES[module]
    if by_keys not in (PPO, named) and (by_keys, named) != (ONE_STEP_OFF, FULLY_ASYNC):
        owner = next(name for name, entry in MODULES.items() if entry is by_keys)
        raise UserError(f"Some of these keys belong to {owner}, and not to {module}.")
    return named
