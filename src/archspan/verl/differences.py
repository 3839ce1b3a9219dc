"""Where a translated run keeps our maths, because verl's depends on the micro-batch or is a mistake."""

from archspan.config.schema import Config, SftConfig

LOSSES = {
    "geo_mean": "geo_mean (GMPO) takes one mean over an update. verl sums each micro-batch's mean.",
    "clip_cov": "clip_cov picks its tokens from a whole update. verl picks them in each micro-batch.",
    "kl_cov": "kl_cov picks its tokens from a whole update. verl picks them in each micro-batch.",
}
ADVANTAGES = {
    "gpg": "gpg scales by the share of responses whose group's scores differ. verl counts the non-zero scores.",
    "grpo_passk": "grpo_passk gives nothing to a best score that is tied.",
}


def differences(config: Config | SftConfig) -> list[str]:
    notes = []
    if config.optim.warmup_steps:
        notes.append("Warm-up's first step has a rate of lr / warmup_steps. In verl it has 0.")
    if config.trainer.epochs:
        notes.append(
            "An epoch's last rows start the next batch. verl drops them, and so can take fewer steps."
        )
    if isinstance(config, SftConfig):
        return notes
    algorithm = config.algorithm
    if config.trainer.updates_per_step > 1:
        notes.append(
            "Mini-batches hold whole groups. verl cuts them after it reorders the responses by length."
        )
    if "archspan.verl.rewards" in str(config.reward.function):
        notes.append(
            "Any geometry3k answers are judged by math-verify. verl uses mathruler, which differs on a few forms."
        )
    if config.has_critic and config.engine.megatron and not config.critic.engine:
        notes.append("The critic takes the actor's override_transformer_config. In verl it has its own.")
    if algorithm.loss in LOSSES:
        notes.append(LOSSES[algorithm.loss])
    if algorithm.advantage in ADVANTAGES:
        notes.append(ADVANTAGES[algorithm.advantage])
    return notes
