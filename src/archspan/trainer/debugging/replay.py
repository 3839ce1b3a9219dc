"""Runs a kept step's updates again. It only reads the run folder."""

import math
from collections.abc import Sequence
from pathlib import Path

from archspan.algorithms.distillation import TeacherTerm
from archspan.algorithms.measures import Divergences
from archspan.algorithms.objectives import PolicyObjective, ValueObjective, likelihood_objective
from archspan.algorithms.preferences import DpoObjective, RewardModelObjective
from archspan.batch.handles import Handle
from archspan.bridge import AutoBridge
from archspan.bridge.folder import read_json
from archspan.checkpoint import manifest
from archspan.config.load import Override, Setting, load_config
from archspan.config.preferences import DpoConfig, RewardModelConfig
from archspan.config.reward import RewardConfig
from archspan.config.rollout import RolloutConfig
from archspan.config.schema import Config, RunConfig
from archspan.engine.protocol import Head, Loss
from archspan.files import import_file
from archspan.trainer import console
from archspan.trainer.debugging.kept_step import WEIGHTS, KeptStep, KeptUpdate, folder_of, json_number
from archspan.trainer.debugging.overrides import require_only
from archspan.trainer.run_files import RUN_FILE, step_of
from archspan.types import JsonObject
from archspan.workers.group import Workers
from archspan.workers.memory import MemoryPlanner
from archspan.workers.passes import Pass
from archspan.workers.roles import ACTOR, CRITIC, Role, roles_of
from archspan.workers.user_files import UserFiles

OTHER_WEIGHTS = (
    "These are not the weights that the step started from, so the numbers will differ. They are {}."
)
OF_THE_LOSS = ("loss", "clip_low", "clip_high", "dual_clip", "sapo_tau", "ppo_kl_coef", "entropy_coef")
OF_THE_MISMATCH = ("kl_estimator", "importance_cap", "importance_bounds", "rejection")
# Any other setting has gone into the kept columns, or plays no part in an update.
CHANGEABLE = (
    *("parallel", "engine", "cluster", "model.dtype", "model.path", "model.families"),
    *(f"critic.{key}" for key in ("parallel", "engine", "placement", "path", "clip")),
    *(f"algorithm.{key}" for key in (*OF_THE_LOSS, *OF_THE_MISMATCH)),
    *("dpo", "reward_model", "trainer.worker_timeout_s"),
)


def configure[C: RunConfig](kind: type[C], run: Path, kept: KeptStep, overrides: Sequence[Override]) -> C:
    """The step's own config, on one rank of this machine unless the overrides say otherwise."""
    settings: JsonObject = {
        "parallel": {},
        "cluster": {},
        "model.dtype": kept["dtype"],
        "trainer.output_dir": str(run),
    }
    if kind is Config:
        settings |= {"critic.parallel": None, "critic.placement": "shared", "rollout.tp": 1}
    on_one_rank = [Setting(key, value) for key, value in settings.items()]
    config = load_config(kind, kept["config"], [*on_one_rank, *overrides])
    require_only(CHANGEABLE, load_config(kind, kept["config"], on_one_rank), config, "replay")
    return config


def replay(run: Path, kept: KeptStep, config: RunConfig) -> JsonObject:
    folder = folder_of(run, kept["step"])
    checkpoint, caveat = _weights(run, kept)
    console.note(f"Replaying step {kept['step']} of {run} on {config.parallel}.")
    if checkpoint:
        manifest.check(checkpoint)
    for path in config.model.families:
        import_file(Path(path))
    roles = {name: role for name, role in roles_of(config).items() if role.optim}
    bridges = {name: role.open() for name, role in roles.items()}
    if checkpoint is None and _are_other_models(run, bridges):
        caveat = OTHER_WEIGHTS.format("those of a model that the run did not begin with")
    with _start_ranks(config, roles, bridges, kept["longest_episode"]) as workers:
        if checkpoint:
            workers.load(checkpoint)
        updates = [
            _replay_update(
                workers, config, update, workers.read_batch([folder / name for name in update["files"]])
            )
            for update in kept["updates"]
        ]
    return {
        "step": kept["step"],
        "reason": kept["reason"],
        "error": kept["error"],
        "other_weights": caveat,
        "updates": updates,
    }


def _weights(run: Path, kept: KeptStep) -> tuple[Path | None, str | None]:
    """A checkpoint, or None for the initial models; and what to say if the step did not start from them."""
    own, kind = folder_of(run, kept["step"]) / WEIGHTS, kept["weights"]
    if kind == "initial":
        return None, None
    if kind == "before" and own.exists():
        return own, None
    earlier = {step: path for path in run.glob("checkpoints/step_*") if (step := step_of(path))}
    newest = max((step for step in earlier if step < kept["step"]), default=0)
    if newest == kept["step"] - 1 and kept["updates"][0]["number"] == 1:
        return earlier.get(newest), None
    if own.exists():
        return own, OTHER_WEIGHTS.format("those from after its updates")
    return earlier.get(newest), OTHER_WEIGHTS.format(
        f"those of step {newest}" if newest else "the initial ones"
    )


def _are_other_models(run: Path, bridges: dict[str, AutoBridge]) -> bool:
    identity = read_json(run / RUN_FILE)["identity"]
    keys = {ACTOR: "model.path", CRITIC: "critic"}
    return any(bridge.source.fingerprint() != identity[keys[name]] for name, bridge in bridges.items())


def _start_ranks(
    config: RunConfig, roles: dict[str, Role], bridges: dict[str, AutoBridge], longest_episode: int
) -> Workers:
    """Without a sampler or a reward."""
    if isinstance(config, Config):
        config = config.model_copy(update={"reward": RewardConfig(), "rollout": RolloutConfig()})
    bare = RunConfig.model_construct(**{name: getattr(config, name) for name in RunConfig.model_fields})
    planner = MemoryPlanner(bare, roles, bridges, longest_episode)
    return Workers(bare, roles, bridges, planner=planner, user_files=UserFiles.of(config))


def _loss(config: RunConfig, update: KeptUpdate) -> Loss:
    if isinstance(config, DpoConfig):
        return DpoObjective(config.dpo)
    if isinstance(config, RewardModelConfig):
        return RewardModelObjective(config.reward_model.center_coef)
    if not isinstance(config, Config):
        return likelihood_objective
    if update["role"] == CRITIC:
        return ValueObjective(config.critic.clip)
    teacher = TeacherTerm(config.teacher) if config.teacher.teachers else None
    return PolicyObjective(config.algorithm, teacher=teacher, **update["objective"])


def _replay_update(
    workers: Workers, config: RunConfig, update: KeptUpdate, handles: list[Handle]
) -> JsonObject:
    role, loss, head, measure = update["role"], _loss(config, update), update["head"], None
    if isinstance(config, Config) and role == ACTOR:
        head = head | {"replay_routes": config.rollout.router_replay}
        if update["compares_sampler"]:
            measure = Divergences(config.algorithm.kl_estimator)
    request = Pass(Head(**head), measure=measure)
    result = workers.update(role, handles, request, loss, update["lr"])
    replayed: JsonObject = {
        "update": update["number"],
        "role": role,
        "episodes": len(handles),
        "loss": json_number(result.sums.get("loss", 0.0)),
        "original_loss": update["loss"],
        "grad_norm": json_number(result.grad_norm),
        "original_grad_norm": update["grad_norm"],
        "logprob_gap": None,
        "not_finite": None,
    }
    if result.numbers:
        gap = sum(numbers["logprob_gap"] for numbers in result.numbers)
        replayed["logprob_gap"] = json_number(gap / sum(handle.size.trained_tokens for handle in handles))
    if not math.isfinite(result.grad_norm):
        found = workers.diagnose(role, handles, request, loss)
        faults = zip(update["episodes"], found.episodes, strict=True)
        replayed["not_finite"] = {
            "episodes": [episode | {"in": names} for episode, names in faults if names],
            "weights": found.weights,
            "gradients": found.gradients,
        }
    return replayed
