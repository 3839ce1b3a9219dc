"""What corrects for the gap between the sampler's log-probs and the trainer's."""

from archspan.errors import UserError
from archspan.verl.given import Given, Native
from archspan.verl.patterns import CORRECTION

LOSS_MODE = "~.actor.policy_loss.loss_mode"
LEVELS = {"None": "none", "token": "token", "sequence": "sequence"}


def correction(given: Given) -> Native:
    level = given.choice(f"{CORRECTION}.rollout_is", LEVELS)
    native = _rejection(given)
    if given.flag(f"{CORRECTION}.bypass_mode") or given[LOSS_MODE] == "bypass_mode":
        native["algorithm.old_logprobs"] = "sampler"
        has_own_loss = given[LOSS_MODE] not in ("vanilla", "bypass_mode")
        if given.choice(f"{CORRECTION}.loss_type", {"ppo_clip": False, "reinforce": True}):
            if has_own_loss:
                raise UserError(
                    f"{given.name(LOSS_MODE)} and loss_type=reinforce each name a loss. Choose one."
                )
            native["algorithm.loss"] = "pg"
        else:
            if has_own_loss:
                given.notes.append(
                    f"In bypass mode, the loss stays {given[LOSS_MODE]}, on the sampler's log-probs."
                )
            if level != "none":
                given.notes.append(
                    "In bypass mode, the loss's own ratio stands in for rollout_is, as in verl."
                )
            level = "none"
    native["algorithm.importance"] = level
    if level == "none":
        return native
    native["algorithm.importance_normalize"] = given.flag(f"{CORRECTION}.rollout_is_batch_normalize")
    key = f"{CORRECTION}.rollout_is_threshold"
    bounds = _bounds(given, key, str(given[key]))
    if len(bounds) == 2:
        return native | {"algorithm.importance_bounds": bounds}
    return native | {"algorithm.importance_cap": bounds[0]}


def _rejection(given: Given) -> Native:
    if not given[f"{CORRECTION}.rollout_rs"]:
        return {}
    key = f"{CORRECTION}.rollout_rs_threshold"
    rules = [rule.strip() for rule in str(given[f"{CORRECTION}.rollout_rs"]).split(",")]
    thresholds = str(given[key]).split(",")
    if len(thresholds) == 1:
        thresholds *= len(rules)
    if len(thresholds) != len(rules) or len(set(rules)) != len(rules):
        raise UserError(
            f"{given.name(key)} needs one threshold, or one for each of rollout_rs's distinct rules."
        )
    rejection: Native = {}
    for rule, threshold in zip(rules, thresholds, strict=True):
        bounds = _bounds(given, key, threshold)
        if len(bounds) == 2:
            rejection[rule] = bounds
        elif rule.endswith("k1"):
            rejection[rule] = [1 / bounds[0], bounds[0]]
        else:
            rejection[rule] = bounds[0]
    return {"algorithm.rejection": rejection}


def _bounds(given: Given, key: str, text: str) -> list[float]:
    try:
        bounds = [float(bound) for bound in text.split("_", 1)]
    except ValueError:
        bounds = []
    if not bounds or min(bounds) <= 0:
        raise UserError(f"{given.name(key)} is {given[key]!r}. Write a positive number, or two as 0.5_2.0.")
    return bounds
