"""The settings of advantages and losses."""

from typing import Annotated, Literal

from pydantic import Field

from archspan.config.fields import (
    Amount,
    Count,
    Fraction,
    Function,
    Positive,
    Section,
    Size,
    Text,
)

GROUP_ESTIMATORS = ("grpo", "grpo_passk", "rloo", "reinforce_pp_baseline", "opo", "gpg")


class AlgorithmConfig(Section):
    advantage: Function = "grpo"
    """`grpo`, `grpo_passk`, `rloo`, `reinforce_pp`, `reinforce_pp_baseline`, `remax`, `opo`, `gpg`, `gae`
    (which adds a critic), or `file.py:function`."""
    loss: Function = "ppo"
    """`ppo`, `gspo`, `cispo`, `sapo`, `geo_mean`, `pg`, or `file.py:function`."""
    aggregation: Literal[
        "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-sum-norm", "seq-mean-token-mean"
    ] = "token-mean"
    """How token losses become one number."""
    normalize_by_std: bool = True
    """Divide `grpo` and `grpo_passk` advantages by the group's standard deviation."""
    gamma: Fraction = 1.0
    """The discount of `gae` and `reinforce_pp`."""
    lam: Fraction = 1.0
    """GAE's lambda."""
    clip_low: Amount = 0.2
    """The importance ratio is clipped below at 1 minus this."""
    clip_high: Amount = 0.2
    """The importance ratio is clipped above at 1 plus this."""
    dual_clip: Annotated[Positive, Field(gt=1)] | None = 3.0
    """`ppo` ignores ratios above this where the advantage is negative."""
    sapo_tau: tuple[Positive, Positive] = (1.0, 1.05)
    """SAPO's temperatures for positive and negative advantages."""
    entropy_coef: Amount = 0.0
    """The weight of the entropy bonus."""
    kl_coef: Amount = 0.0
    """The weight of the KL from the initial model. Above 0, it adds a reference policy."""
    kl_estimator: Literal["k1", "abs", "k2", "k3"] = "k3"
    """How the KL is estimated from sampled tokens."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Where the KL term goes."""
    kl_target: Positive | None = None
    """If set, the coefficient adapts to hold the KL per token near this."""
    kl_horizon: Size = 10_000
    """The number of episodes over which the coefficient adapts."""
    importance: Literal["auto", "none", "token", "sequence"] = "auto"
    """Weights that correct for the sampler's log-probs. `auto` is `token` if sampling runs ahead or is in FP8."""
    importance_cap: Positive = 2.0
    """The limit on such a weight."""
    dynamic_sampling: Text | None = None
    """Sample until the batch is full of groups that differ in this: `score`, or a key of the reward's dict."""
    max_sampling_rounds: Size = 10
    """With dynamic sampling, a step trains on what it has after this many batches."""
    overlong_buffer: Count = 0
    """Responses that reach into the last this many of `max_new_tokens` are penalised, rising linearly."""
    overlong_penalty: Amount = 1.0
    """That penalty at `max_new_tokens`."""
