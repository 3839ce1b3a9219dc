"""The rows, the batches, and how long a run lasts."""

import ast
import math
import zlib
from pathlib import Path

from archspan.errors import UserError
from archspan.types import JsonValue
from archspan.verl import keys
from archspan.verl.given import NO_LIMIT, Given, Native
from archspan.verl.patterns import spellings


def data(given: Given) -> Native:
    return {
        "data.overlong": "skip" if given.flag("data.filter_overlong_prompts") else "error",
        "data.train": _files(given["data.train_files"]),
        "data.val": _files(given["data.val_files"]) or [],
    }


def _files(value: JsonValue) -> JsonValue:
    """Scripts often quote a whole list."""
    if isinstance(value, str) and value.startswith("['") and value.endswith("']"):
        return ast.literal_eval(value)
    return value


def batch(given: Given) -> Native:
    batch = given.count("data.train_batch_size")
    mini = given.number("~.actor.ppo_mini_batch_size")
    if mini < 1 or batch % mini != 0:
        raise UserError(
            f"actor_rollout_ref.actor.ppo_mini_batch_size ({mini}) must divide data.train_batch_size ({batch})."
        )
    for name in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode"):
        if given[f"critic.{name}"] not in (None, given[f"~.actor.{name}"]):
            raise UserError(f"critic.{name} must equal the actor's: both are updated on the same batches.")
    native: Native = {"trainer.prompts_per_step": batch, "trainer.updates_per_step": batch // mini}
    if given.flag("algorithm.filter_groups.enable"):
        metric = given["algorithm.filter_groups.metric"]
        if metric in ("reward", "seq_reward", "seq_final_reward"):
            metric = "score"
        max_batches = given.number("algorithm.filter_groups.max_num_gen_batches") or 100
        prompts_per_batch = given.number("data.gen_batch_size") or batch
        native["algorithm.dynamic_sampling"] = metric
        native["algorithm.max_sampling_rounds"] = math.ceil(max_batches * prompts_per_batch / batch)
    return native


def length(given: Given) -> Native:
    if "archspan.trainer.steps" in given:
        return {"trainer.epochs": None}
    if not given["trainer.total_training_steps"]:
        return {}
    steps = given.count("trainer.total_training_steps")
    return {"trainer.steps": steps, "trainer.max_steps": steps}


def seed(given: Given) -> Native:
    """We have one seed. A change to any of verl's must change it, or a sweep would repeat one run."""
    seeds = [given[name] for name in spellings(keys.SEEDS) if given[name] is not None]
    if not seeds:
        return {}
    if all(other == seeds[0] for other in seeds):
        return {"trainer.seed": seeds[0]}
    return {"trainer.seed": zlib.crc32(repr(seeds).encode())}


def folder_and_intervals(given: Given) -> Native:
    folder = (
        given["trainer.default_local_dir"]
        or f"checkpoints/{given['trainer.project_name']}/{given['trainer.experiment_name']}"
    )
    resumes = given.choice("trainer.resume_mode", {"auto": True, "disable": False})
    if not resumes and any(Path(str(folder)).expanduser().glob("checkpoints/step_*")):
        raise UserError(
            f"trainer.resume_mode=disable would overwrite the run in {folder}. Choose another folder."
        )
    if given["trainer.resume_from_path"]:
        given.notes.append("trainer.resume_from_path is unused in this resume_mode, as in verl.")
    for role in ("~.actor", "critic"):
        loaded = given[key := f"{role}.checkpoint.load_contents"]
        if loaded is not None and not all(part in str(loaded) for part in ("model", "optimizer", "extra")):
            raise UserError(
                f"{given.name(key)}={loaded} is not supported: a run resumes with all of its state. "
                "To keep the weights alone, start a new run with the checkpoint as the model's path."
            )
    loggers = given["trainer.logger"] or []
    if not isinstance(loggers, list):
        loggers = [loggers]
    val_every = max(0, given.number("trainer.test_freq"))
    if val_every == 0 and given.flag("trainer.val_before_train"):
        val_every = NO_LIMIT  # validation is on, but its interval never passes
    return {
        "trainer.output_dir": folder,
        "trainer.trackers": [name for name in loggers if name not in ("console", "file")],
        "trainer.save_every": max(0, given.number("trainer.save_freq")),
        "trainer.val_every": val_every,
        "trainer.keep_last": given["trainer.max_actor_ckpt_to_keep"] or NO_LIMIT,
    }
