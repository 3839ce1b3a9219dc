"""The advantage, the loss and the KL term."""

from archspan.errors import UserError
from archspan.verl.given import Given, Native
from archspan.verl.patterns import spellings

ESTIMATORS = {
    **{name: name for name in ("gae", "grpo", "grpo_passk", "rloo", "remax", "opo", "gpg", "gdpo")},
    **{name: name for name in ("optimal_token_baseline", "tir_optimal_token_baseline")},
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
    "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "reinforce_pp_baseline",
}
LOSSES = {
    **{
        name: name
        for name in ("gspo", "cispo", "sapo", "geo_mean", "dppo_tv", "dppo_kl", "clip_cov", "kl_cov")
    },
    "vanilla": "ppo",
    "bypass_mode": "ppo",
    "gpg": "pg",
}
KL_ESTIMATORS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"} | {
    name: name for name in ("k1", "abs", "k2", "k3")
}


def objective(given: Given) -> Native:
    advantage = given.choice("algorithm.adv_estimator", ESTIMATORS)
    if given["critic.enable"] not in (None, advantage == "gae"):
        raise UserError("critic.enable disagrees with algorithm.adv_estimator. Only gae has a critic.")
    native: Native = {
        "algorithm.advantage": advantage,
        "algorithm.loss": given.choice("~.actor.policy_loss.loss_mode", LOSSES),
        "algorithm.sapo_tau": [
            given["~.actor.{,policy_loss.}tau_pos"],
            given["~.actor.{,policy_loss.}tau_neg"],
        ],
    }
    if advantage == "gdpo":
        native |= {
            key: given[key] for key in spellings("algorithm.gdpo_reward_{keys,weights}") if key in given
        }
    for side in ("low", "high"):
        bound = given[f"~.actor.clip_ratio_{side}"]
        native[f"algorithm.clip_{side}"] = given["~.actor.clip_ratio"] if bound is None else bound
    if native["algorithm.loss"] in ("sapo", "geo_mean"):  # verl aggregates these in one way only
        native["algorithm.aggregation"] = "seq-mean-token-mean"
    if given["~.actor.loss_scale_factor"] not in (None, given.response_length):
        raise UserError(
            f"{given.name('~.actor.loss_scale_factor')} must be the response length ({given.response_length})."
        )
    # verl counts steps from 1, and updates the actor from the step that has this number.
    native["critic.warmup_steps"] = max(0, given.number("trainer.critic_warmup") - 1)
    if advantage != "gae" and native["critic.warmup_steps"]:
        raise UserError(
            "trainer.critic_warmup would leave the first steps idle, since there is no critic. Set it to 0."
        )
    return native


def kl(given: Given) -> Native:
    loss_coef = given["~.actor.kl_loss_coef"] if given.flag("~.actor.use_kl_loss") else 0
    reward_coef = given["algorithm.kl_ctrl.kl_coef"] if given.flag("algorithm.use_kl_in_reward") else 0
    if loss_coef and reward_coef:
        raise UserError(
            "algorithm.use_kl_in_reward and actor_rollout_ref.actor.use_kl_loss are both on. Choose one."
        )
    if loss_coef:
        return {
            "algorithm.kl_coef": loss_coef,
            "algorithm.kl_in": "loss",
            "algorithm.kl_estimator": given.choice("~.actor.kl_loss_type", KL_ESTIMATORS),
            "algorithm.kl_target": None,
        }
    if reward_coef:
        adaptive = given.choice("algorithm.kl_ctrl.type", {"fixed": False, "adaptive": True})
        return {
            "algorithm.kl_coef": reward_coef,
            "algorithm.kl_in": "reward",
            "algorithm.kl_estimator": given.choice("algorithm.kl_penalty", KL_ESTIMATORS),
            "algorithm.kl_target": given["algorithm.kl_ctrl.target_kl"] if adaptive else None,
        }
    return {}
