"""The settings of a run, with their defaults and meanings."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, StrictBool, ValidationError, ValidationInfo, field_validator, model_validator

from archspan.config.fields import (
    Amount,
    Beta,
    Count,
    Fraction,
    Function,
    LocalPath,
    Number,
    Positive,
    Section,
    Size,
    Source,
    Sources,
    Text,
)
from archspan.config.layout import Layout
from archspan.config.rollout import RolloutConfig

GROUP_ESTIMATORS = ("grpo", "grpo_passk", "rloo", "reinforce_pp_baseline", "opo", "gpg")

CheapPart = Literal["activation", "rope", "norm"]
CHEAP_PARTS: tuple[CheapPart, ...] = get_args(CheapPart)  # the cheapest to recompute first
RecomputeSetting = Literal["auto"] | StrictBool | Count | list[CheapPart]


class LoraConfig(Section):
    rank: Count = 0
    """Train adapters of this rank instead of the weights; 0 for none, or for an adapter in `model.path` as it is."""
    alpha: Positive = 16
    """The adapters' output is scaled by alpha / rank."""
    targets: Annotated[list[Text], Field(min_length=1)] | None = None
    """The projections that get adapters, such as `[q_proj, v_proj]`. By default, all of attention and MLP."""


class ModelConfig(Section):
    path: Source
    """A hub name, a Hugging Face folder, a PEFT adapter, or a checkpoint of ours."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """`auto` is bfloat16 where the hardware is fast at it. Master weights are always float32."""
    families: list[LocalPath] = []
    """Python files that register further model families."""
    freeze_router: bool = False
    """Keep a mixture of experts' routers as they are."""
    freeze_vision: bool = False
    """Keep the vision tower and its connector as they are."""
    lora: LoraConfig = LoraConfig()


class DataConfig(Section):
    train: Annotated[Sources, Field(min_length=1)]
    """One or more Parquet, JSON, JSON Lines or CSV files, folders or globs, or a hub data set as
    `owner/name[:config]:split`. See [Data](data.md)."""
    val: Sources = []
    """The same, for validation."""
    prompt_key: Text = "prompt"
    """The column that holds the prompt: a string or a list of messages."""
    answer_key: Text | None = None
    """The column passed as `ground_truth`. By default `reward_model.ground_truth`, or else the one of
    `ground_truth`, `answer` and `solution` that the row has."""
    image_key: Text = "images"
    """The column that holds a row's images."""
    max_prompt_tokens: Size = 1024
    """The limit on a prompt, with its template, tools and images."""
    overlong: Literal["skip", "error"] = "skip"
    """What a longer prompt causes. Skipped rows are counted and reported; none is ever cut."""
    shuffle: bool = True
    """Take the rows in a new seeded order each epoch."""
    string_prompts: Literal["chat", "raw"] = "chat"
    """A prompt that is a string becomes a user's message, or is used as it is. It is always used as it is
    if the model has no chat template, or if it starts with a special token. With `chat`, a string that
    spells a list of messages is read as that chat."""
    chat_template: LocalPath | None = None
    """A Jinja file to use instead of the model's chat template."""
    template_kwargs: dict[str, Any] = {}
    """Passed to the chat template, such as `{enable_thinking: false}`."""
    processor_kwargs: dict[str, Any] = {}
    """Passed to the image processor, such as `{do_image_splitting: false}`."""
    max_image_pixels: Size = 40_000_000
    """A larger image is refused before it is decoded."""
    fetch_urls: bool = False
    """Allow images to be fetched from the http(s) addresses that rows name."""


class EngineConfig(Section):
    backend: Literal["megatron", "fsdp"] = "megatron"
    """What trains the model. `fsdp` needs no family in the bridge, and has only `parallel.dp`."""
    max_tokens_per_microbatch: Literal["auto"] | Size = "auto"
    """Bounds activation memory and changes no result. A longer sequence gets a micro-batch to itself.
    `auto` is the fastest size that fits."""
    recompute: RecomputeSetting = "auto"
    """What the backward pass computes again instead of keeping: `false`; a list of cheap parts among
    `activation`, `rope` and `norm`; a number n, for those parts and n whole layers of each pipeline stage; or
    `true`, for all layers. `auto` is the least that fits."""
    offload: list[Literal["parameters", "gradients", "optimizer"]] = []
    """What waits in host memory while the sampler or another role has the device."""
    optimizer_on: Literal["auto", "device", "host"] = "auto"
    """Where the optimizer's state lives and is updated. `auto` is `host` only if nothing else fits."""
    megatron: dict[str, Any] = {}
    """Further settings for Megatron's `TransformerConfig`."""

    @field_validator("max_tokens_per_microbatch", "recompute", mode="wrap")
    @classmethod
    def _explain_choices(
        cls, value: object, check: Callable[[object], object], info: ValidationInfo
    ) -> object:
        """One message, in place of one for each member of the union."""
        try:
            return check(value)
        except ValidationError:
            if info.field_name == "recompute":
                raise ValueError(
                    f"expected auto, false, true, a number of layers, or a list among {', '.join(CHEAP_PARTS)}"
                ) from None
            raise ValueError("expected auto, or a number of tokens that is 1 or more") from None


class RoleConfig(Section):
    """Where a model other than the actor runs."""

    parallel: Layout | None = None
    """This model's [own layout](cluster.md#roles); by default the actor's. Sizes that it leaves out are 1."""
    engine: EngineConfig | None = None
    """This model's own `engine` section; by default the actor's. Keys that it leaves out have their defaults."""
    placement: Literal["shared", "separate"] = "shared"
    """`shared` takes turns on the actor's devices. `separate` reserves further ones."""


class ReferenceConfig(RoleConfig):
    path: Source | None = None
    """The model that the KL is measured from; by default the initial policy. It must share its vocabulary."""


class RewardConfig(RoleConfig):
    function: Function | dict[Function, Annotated[float, Number]] | None = None
    """`file.py:function` or a built-in's name; or several, each with its weight: `{gsm8k: 1, format: 0.1}`."""
    model: Source | None = None
    """A sequence classifier whose score is added to the reward."""
    model_weight: Annotated[float, Number] = 1.0
    """The weight of that score."""
    kwargs: dict[str, Any] = {}
    """Further keyword arguments for the function."""
    timeout_s: Positive = 60
    """A call that takes longer is killed, and its episode left out."""
    workers: Size = 4
    """Processes that run the function, for each rollout worker. Raise it for rewards that wait on a network."""
    max_failed: Fraction = 0.5
    """The run stops when more than this share of a batch's rewards fail."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if not self.function and not self.model:
            raise ValueError("reward.function is not set. Give file.py:function or a built-in's name")
        return self

    @property
    def functions(self) -> dict[str, float]:
        return {self.function: 1.0} if isinstance(self.function, str) else self.function or {}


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


class OptimConfig(Section):
    lr: Amount = 1e-6
    """AdamW's learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: Amount = 0.01
    """Applies to matrices, not to biases or norms."""
    clip_grad: Amount = 1.0
    """The limit on the gradient's norm; 0 for none."""
    warmup_steps: Amount = 0
    """Steps over which the rate rises linearly; below 1, a share of all steps. A step's updates share a rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls from the end of warm-up to the last step."""
    min_lr_ratio: Fraction = 0.0
    """The share of `lr` at which the schedule ends."""


class TrainerConfig(Section):
    steps: Size = 100
    """Rounds of sampling and updating."""
    epochs: Size | None = None
    """If set, `steps` is replaced by this many passes over the data."""
    prompts_per_step: Size = 8
    """Groups sampled each step."""
    updates_per_step: Size = 1
    """Optimizer steps that a step's groups are divided among."""
    epochs_per_step: Size = 1
    """Passes over a step's episodes."""
    seed: Count = 0
    """Seeds the order of rows and every response."""
    save_every: Count = 20
    """Steps between checkpoints. The last step is always saved, and so is an interrupted run."""
    keep_last: Size = 3
    """How many of the newest checkpoints stay."""
    keep_best: bool = False
    """Also save and keep the checkpoint with the best validation reward."""
    val_every: Count = 20
    """Steps between validations. The last step is validated too; 0 turns validation off."""
    val_at_start: bool = True
    """Validate before the first step, as step 0."""
    output_dir: LocalPath = "runs/my-run"
    """The run folder."""
    saved_episodes: Count = 256
    """How many of a step's episodes go to `rollouts/`, in whole groups."""
    max_logprob_gap: Positive = 0.5
    """The run stops when the sampler's and the trainer's log-probs differ by more, on average."""
    max_skipped_updates: Size = 3
    """The run stops when this many updates in a row have a non-finite gradient."""
    worker_timeout_s: Positive = 3600
    """A rank that gives no answer for this long counts as dead."""
    max_restarts: Count = 3
    """How often dead ranks are restarted from the last checkpoint."""
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    """Where metrics also go. Each needs its extra installed."""
    project: Text = "archspan"
    """The project or experiment name in a tracker."""
    profile_steps: list[Size] = []
    """Steps for which each rank writes a torch profiler trace to `profiles/`."""


class CriticConfig(RoleConfig):
    path: Source | None = None
    """The model that the critic starts from; by default the policy. It must share the policy's vocabulary."""
    optim: OptimConfig = OptimConfig(lr=1e-5)
    """As `optim`, with a default rate of 1e-5."""
    clip: Positive = 0.5
    """How far an update may move a value."""
    warmup_steps: Count = 0
    """The first steps train the critic alone."""

    @field_validator("optim", mode="before")
    @classmethod
    def _keep_default_rate(cls, value: object) -> object:
        return {"lr": 1e-5} | value if isinstance(value, dict) else value


class ClusterConfig(Section):
    address: Text | None = None
    """A Ray cluster to join, as `host:port` or `auto`. By default, ranks run on this machine."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """What each rank reserves. `auto` is a GPU if the cluster has any yet; set `cuda` if they come later."""
    wait_s: Positive = 10
    """How long to wait at start-up for the cluster to have room."""
    restart_wait_s: Positive = 600
    """The same after a rank is lost, which gives a replacement node time to join."""


class RunConfig(Section):
    """What RL and SFT have in common."""

    model: ModelConfig
    data: DataConfig
    optim: OptimConfig = OptimConfig()
    engine: EngineConfig = EngineConfig()
    parallel: Layout = Layout()
    cluster: ClusterConfig = ClusterConfig()
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        _check_backend(self.engine, self.parallel)
        return self


def _check_backend(engine: EngineConfig, layout: Layout, prefix: str = "") -> None:
    """`prefix` is that of a role's keys, such as `critic.`."""
    if engine.backend != "fsdp":
        return
    if layout != Layout(dp=layout.dp):
        raise ValueError(
            f"{prefix}engine.backend=fsdp has only data parallelism; set {prefix}parallel.dp={layout.ranks} alone"
        )
    if engine.megatron:
        raise ValueError(f"{prefix}engine.megatron applies only to {prefix}engine.backend=megatron")
    if engine.optimizer_on == "host":
        raise ValueError(f"{prefix}engine.optimizer_on=host applies only to {prefix}engine.backend=megatron")
    if isinstance(engine.recompute, list):
        raise ValueError(
            f"{prefix}engine.backend=fsdp recomputes only whole layers; give {prefix}engine.recompute a number"
        )


class SftDataConfig(DataConfig):
    prompt_key: Text = "messages"
    """The column that holds the conversation."""
    max_prompt_tokens: Size = 4096
    """The limit on a whole conversation."""


class SftConfig(RunConfig):
    data: SftDataConfig

    @model_validator(mode="after")
    def _check_updates(self) -> Self:
        if self.trainer.updates_per_step > 1 or self.trainer.epochs_per_step > 1:
            raise ValueError("an SFT step is one update; leave updates_per_step and epochs_per_step at 1")
        return self


class Config(RunConfig):
    reward: RewardConfig
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    critic: CriticConfig = CriticConfig()
    reference: ReferenceConfig = ReferenceConfig()

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        for name, section in self:
            if isinstance(section, RoleConfig):
                _check_backend(section.engine or self.engine, section.parallel or self.parallel, f"{name}.")
        return self

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        algorithm = self.algorithm
        if self.trainer.updates_per_step > self.trainer.prompts_per_step:
            raise ValueError("trainer.updates_per_step is above trainer.prompts_per_step; lower it")
        compares = algorithm.advantage in GROUP_ESTIMATORS or algorithm.dynamic_sampling
        if compares and self.rollout.samples_per_prompt < 2:
            raise ValueError(
                f"{'dynamic sampling' if algorithm.dynamic_sampling else algorithm.advantage} compares the "
                "responses to one prompt; set rollout.samples_per_prompt to 2 or more"
            )
        if self.parallel.ranks % self.rollout.tp:
            raise ValueError(
                f"rollout.tp ({self.rollout.tp}) must divide the {self.parallel.ranks} ranks of `parallel`"
            )
        if algorithm.overlong_buffer > self.rollout.max_new_tokens:
            raise ValueError("algorithm.overlong_buffer is above rollout.max_new_tokens")
        if algorithm.kl_target and not algorithm.kl_coef:
            raise ValueError("algorithm.kl_target adapts algorithm.kl_coef, so that must start above 0")
        return self

    @property
    def has_critic(self) -> bool:
        return self.algorithm.advantage == "gae"

    @property
    def has_greedy_baseline(self) -> bool:
        return self.algorithm.advantage == "remax"
