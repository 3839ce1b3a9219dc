"""On-policy distillation."""

from archspan.errors import UserError
from archspan.verl.given import Given, Native
from archspan.verl.parts.objective import KL_ESTIMATORS
from archspan.verl.patterns import DISTILLATION_LOSS as LOSS

MODELS = "distillation.teacher_models"


def teacher(given: Given) -> Native:
    if not given.flag("distillation.enabled"):
        return {}
    given.notes.append(
        "Teachers take turns on the actor's devices, in its layout. +archspan.teacher.placement=separate and "
        "+archspan.teacher.parallel.* give them their own."
    )
    return _models(given) | _term(given) | _beside_reward(given)


def _models(given: Given) -> Native:
    stems = [
        key.removesuffix(".model_path")
        for key, value in given.values.items()
        if key.startswith(MODELS) and key.endswith(".model_path") and value
    ]
    if not stems:
        raise UserError(f"distillation.enabled needs {MODELS}.teacher_model.model_path.")
    if len(stems) == 1:  # verl then gives it every row, whatever its key
        return {"teacher.path": given[f"{stems[0]}.model_path"]}
    by_source: Native = {}
    for stem in stems:
        source = given[f"{stem}.key"]
        if source is None or str(source) in by_source:
            raise UserError(f"{stem}.key must name a data_source that no other teacher has.")
        by_source[str(source)] = given[f"{stem}.model_path"]
    return {"teacher.by_source": by_source}


def _term(given: Given) -> Native:
    native: Native = {
        "teacher.temperature": 1.0,  # whatever the rollout's is
        "teacher.policy_gradient": given.flag(f"{LOSS}.use_policy_gradient"),
        "teacher.max_loss": given[f"{LOSS}.loss_max_clamp"],
    }
    for side in ("low", "high"):
        bound = given[f"{LOSS}.clip_ratio_{side}"]
        native[f"teacher.clip_{side}"] = given[f"{LOSS}.clip_ratio"] if bound is None else bound
    mode = given.choice(f"{LOSS}.loss_mode", KL_ESTIMATORS | {"forward_kl_topk": "top_k"})
    if mode != "top_k":
        return native | {"teacher.estimator": mode}
    return native | {
        "teacher.top_k": given.count(f"{LOSS}.topk"),
        "teacher.min_logprob": given[f"{LOSS}.log_prob_min_clamp"],
    }


def _beside_reward(given: Given) -> Native:
    if given.flag(f"{LOSS}.use_task_rewards"):
        return {"teacher.coef": given[f"{LOSS}.distillation_loss_coef"]}
    if given.flag("~.actor.use_kl_loss") or given.number("~.actor.entropy_coeff"):
        given.notes.append(
            "Without task rewards, the KL loss and the entropy bonus are left out too, as in verl."
        )
    return {
        "teacher.use_reward": False,
        "algorithm.entropy_coef": 0,
        "algorithm.kl_coef": 0,
        "algorithm.kl_target": None,
    }
