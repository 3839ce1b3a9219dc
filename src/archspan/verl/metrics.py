"""The metric names that verl's dashboards expect."""

import re

from archspan.config.schema import Config

NAMES = {
    "training/global_step": "step",
    "actor/pg_clipfrac": "actor/clip_fraction",
    "actor/reward_kl_penalty": "actor/kl",
    "critic/vf_loss": "critic/loss",
    "critic/vf_clipfrac": "critic/clip_fraction",
    "critic/vpred_mean": "critic/value",
    "response_length/clip_ratio": "response/cut_off",
    "timing_s/gen": "timing_s/sample",
    "timing_s/old_log_prob": "timing_s/old_logprobs",
    "timing_s/ref": "timing_s/reference",
    "timing_s/update_actor": "timing_s/update",
    "timing_s/update_weights": "timing_s/sync",
    "timing_s/testing": "timing_s/validate",
    "distillation/loss": "teacher/loss",
    "distillation/teacher_mass": "teacher/top_k_mass",
    "distillation/student_mass": "teacher/student_top_k_mass",
    "perf/mfu/actor": "perf/utilization",
} | {
    f"{theirs}/{statistic}": f"{ours}/{statistic}"
    for theirs, ours in (
        ("critic/score", "reward"),
        ("critic/advantages", "advantage"),
        ("response_length", "response/length"),
    )
    for statistic in ("mean", "max", "min")
}
# Dashboards expect these at every step, even where we had no such work to do.
ALWAYS = ("timing_s/old_log_prob", "timing_s/reward", "actor/pg_loss", "actor/pg_clipfrac", "actor/ppo_kl")


def verl_metrics(config: Config, metrics: dict[str, float]) -> dict[str, float]:
    named = {theirs: metrics[ours] for theirs, ours in NAMES.items() if ours in metrics}
    if metrics["step"]:
        named = {name: 0.0 for name in ALWAYS if name not in metrics} | named
        named["actor/entropy"] = metrics.get("actor/entropy", metrics["rollout/entropy"])
        named["perf/throughput"] = metrics["perf/tokens_per_s"] / config.parallel.ranks
        for statistic in ("mean", "max", "min"):
            reward = metrics.get(f"reward_with_kl/{statistic}", metrics.get(f"reward/{statistic}"))
            if reward is not None:
                named[f"critic/rewards/{statistic}"] = reward
    for key, value in metrics.items():
        if found := re.fullmatch(r"val/(.+)/([^/]+)/mean", key):
            source, name = found.groups()
            core_name = "acc" if f"val/{source}/acc/mean" in metrics else "reward"
            section = "val-core" if name == core_name else "val-aux"
            named[f"{section}/{source}/{name}/mean@{config.rollout.val_samples}"] = value
            if name == core_name:  # verl 0.9 calls a plain score `acc`
                named[f"val-core/{source}/acc/mean@{config.rollout.val_samples}"] = value
    return named
