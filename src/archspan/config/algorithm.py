"""The settings of advantages and losses."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from archspan.config.fields import (
    Amount,
    Count,
    Fraction,
    Function,
    Listed,
    Number,
    Positive,
    Section,
    Size,
    Text,
)

TOKEN_BASELINES = ("optimal_token_baseline", "tir_optimal_token_baseline")
GROUP_ESTIMATORS = (
    "grpo",
    "grpo_passk",
    "rloo",
    "reinforce_pp_baseline",
    "opo",
    "gpg",
    "gdpo",
    *TOKEN_BASELINES,
)

Share = Annotated[Positive, Field(le=1)]
Real = Annotated[float, Number]
Bounds = tuple[Positive, Positive]
Rejection = Literal[
    "token_k1",
    "token_k2",
    "token_k3",
    "seq_sum_k1",
    "seq_sum_k2",
    "seq_sum_k3",
    "seq_mean_k1",
    "seq_mean_k2",
    "seq_mean_k3",
    "seq_max_k2",
    "seq_max_k3",
]


class AlgorithmConfig(Section):
    advantage: Function = "grpo"
    """`grpo`, `grpo_passk`, `rloo`, `reinforce_pp`, `reinforce_pp_baseline`, `remax`, `opo`, `gpg`, `gdpo`,
    `optimal_token_baseline`, `tir_optimal_token_baseline`, `gae` (which adds a critic), or `file.py:function`."""
    loss: Function = "ppo"
    """`ppo`, `gspo`, `cispo`, `sapo`, `geo_mean`, `pg`, `dppo_tv`, `dppo_kl`, `clip_cov`, `kl_cov`, or
    `file.py:function`."""
    aggregation: Literal[
        "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-sum-norm", "seq-mean-token-mean"
    ] = "token-mean"
    """How token losses become one number."""
    normalize_by_std: bool = True
    """Divide `grpo`, `grpo_passk` and `gdpo` advantages by the group's standard deviation."""
    gdpo_reward_keys: Annotated[list[Text], Listed] = []
    """The keys of the reward's dict that `gdpo` normalises one by one."""
    gdpo_reward_weights: list[Real] | None = None
    """A weight for each of those keys; 1 by default."""
    gamma: Fraction = 1.0
    """The discount of `gae` and `reinforce_pp`."""
    lam: Fraction = 1.0
    """GAE's lambda."""
    clip_low: Amount = 0.2
    """The importance ratio is clipped below at 1 minus this. In DPPO, the divergence allowed downward."""
    clip_high: Amount = 0.2
    """The importance ratio is clipped above at 1 plus this. In DPPO, the divergence allowed upward."""
    dual_clip: Annotated[Positive, Field(gt=1)] | None = 3.0
    """`ppo` ignores ratios above this where the advantage is negative. DPPO truncates all ratios here."""
    sapo_tau: tuple[Positive, Positive] = (1.0, 1.05)
    """SAPO's temperatures for positive and negative advantages."""
    clip_cov_ratio: Share = 0.0002
    """The share of an update's tokens that `clip_cov` takes out of the loss."""
    clip_cov_lb: Real = 1.0
    """It draws them from those whose covariance is above this."""
    clip_cov_ub: Real = 5.0
    """And below this."""
    kl_cov_ratio: Share = 0.0002
    """The share of an update's tokens, by largest covariance, that `kl_cov` penalises."""
    ppo_kl_coef: Amount = 0.1
    """The weight of that penalty."""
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
    old_logprobs: Literal["trainer", "sampler"] = "trainer"
    """Whose log-probs the ratio is taken against. The sampler's need no pass of their own."""
    importance: Literal["auto", "none", "token", "sequence"] = "auto"
    """Weights that correct for the sampler's log-probs. `auto` is `token` if sampling runs ahead or is in FP8."""
    importance_cap: Positive = 2.0
    """The limit on such a weight."""
    importance_bounds: Bounds | None = None
    """In place of the cap: a weight outside `[low, high]` becomes 0."""
    importance_normalize: bool = False
    """Divide the weights by their mean over the step's tokens, or sequences."""
    rejection: dict[Rejection, Bounds | Positive] = {}
    """[Leaves out of the loss](algorithms.md#the-samplers-mismatch) what the sampler and the trainer disagree on,
    as in `{token_k1: [0.5, 2]}`."""
    dynamic_sampling: Text | None = None
    """Sample until the batch is full of groups that differ in this: `score`, or a key of the reward's dict."""
    max_sampling_rounds: Size = 10
    """With dynamic sampling, a step trains on what it has after this many batches."""
    overlong_buffer: Count = 0
    """Responses that reach into the last this many of `max_new_tokens` are penalised, rising linearly."""
    overlong_penalty: Amount = 1.0
    """That penalty at `max_new_tokens`."""

    @model_validator(mode="after")
    def _check_gdpo(self) -> Self:
        keys, weights = self.gdpo_reward_keys, self.gdpo_reward_weights
        if weights is not None and len(weights) != len(keys):
            raise ValueError(
                "give one of algorithm.gdpo_reward_weights for each of algorithm.gdpo_reward_keys"
            )
        if self.advantage != "gdpo":
            if keys:
                raise ValueError("algorithm.gdpo_reward_keys applies only to algorithm.advantage=gdpo")
            return self
        if not keys:
            raise ValueError(
                "gdpo needs algorithm.gdpo_reward_keys: keys of the dict that the reward returns"
            )
        if self.kl_coef and self.kl_in == "reward":
            raise ValueError("gdpo reads only the reward's keys, and no KL penalty; set algorithm.kl_in=loss")
        return self

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.clip_cov_lb >= self.clip_cov_ub:
            raise ValueError("algorithm.clip_cov_lb must be below algorithm.clip_cov_ub")
        for name, limit in self.rejection.items():
            if name.endswith("k1") != isinstance(limit, tuple):
                wanted = "two bounds on a ratio, as in [0.5, 2]" if name.endswith("k1") else "one upper limit"
                raise ValueError(f"algorithm.rejection.{name} takes {wanted}")
        named = {f"rejection.{name}": limit for name, limit in self.rejection.items()}
        for key, bounds in {**named, "importance_bounds": self.importance_bounds}.items():
            if isinstance(bounds, tuple) and bounds[0] > bounds[1]:
                raise ValueError(f"algorithm.{key} is [low, high]; give the lower bound first")
        return self

    @model_validator(mode="after")
    def _check_importance(self) -> Self:
        has_weights = self.importance in ("token", "sequence")
        if (self.importance_bounds or self.importance_normalize) and not has_weights:
            raise ValueError(
                "algorithm.importance_bounds and importance_normalize act on importance weights; "
                "set algorithm.importance to token or sequence"
            )
        if self.old_logprobs == "sampler" and has_weights and self.loss != "pg":
            raise ValueError(
                "with algorithm.old_logprobs=sampler the loss's ratio already corrects for the sampler, and "
                "algorithm.importance would do so twice; remove it, or set algorithm.loss=pg"
            )
        if self.old_logprobs == "sampler" and self.importance_normalize:
            raise ValueError("algorithm.importance_normalize needs algorithm.old_logprobs=trainer")
        return self
