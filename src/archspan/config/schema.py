"""The settings of a run, with their defaults and meanings."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from archspan.config.algorithm import GROUP_ESTIMATORS, AlgorithmConfig
from archspan.config.engine import EngineConfig, RoleConfig
from archspan.config.fields import (
    Amount,
    Beta,
    Count,
    Fraction,
    Hook,
    Listed,
    LocalPath,
    Positive,
    Section,
    Size,
    Source,
    Sources,
    Text,
)
from archspan.config.layout import Layout
from archspan.config.reward import RewardConfig
from archspan.config.rollout import RolloutConfig
from archspan.config.teacher import TeacherConfig


class LoraConfig(Section):
    rank: Count = 0
    """Train adapters of this rank instead of the weights; 0 for none, or for an adapter in `model.path` as it is."""
    alpha: Positive = 16
    """The adapters' output is scaled by alpha / rank."""
    targets: Annotated[list[Text], Field(min_length=1)] | None = None
    """The projections that get adapters, such as `[q_proj, v_proj]`. By default, all of attention and MLP.
    `experts` adds the routed experts."""
    init: Literal["kaiming", "xavier"] = "kaiming"
    """How the first factor starts: as in PEFT, or as in Megatron-Bridge."""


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
    weights: dict[Text, Amount] = {}
    """How often each `data_source` is drawn, such as `{math: 3, code: 1}`. By default, as often as it has rows."""
    sampler: Hook | None = None
    """A function or class that [chooses each step's rows](loop.md#a-sampler-of-rows), as `file.py:name`."""
    system_prompt: Annotated[str, Field(min_length=1)] | None = None
    """A system message to put before each row that has none of its own."""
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

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.weights and self.sampler:
            raise ValueError("weights and sampler both choose the rows; set one of them")
        if self.weights and not any(self.weights.values()):
            raise ValueError("all weights are 0; raise one")
        return self


class ReferenceConfig(RoleConfig):
    path: Source | None = None
    """The model that the KL is measured from; by default the initial policy. It must share its vocabulary."""


class OptimConfig(Section):
    lr: Amount = 1e-6
    """AdamW's learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: Amount = 0.01
    """Applies to matrices."""
    decay_vectors: bool = False
    """Weight decay applies to biases and norms too."""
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
    max_steps: Size | None = None
    """With `epochs`, the run ends here if that comes first."""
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
    """Also save and keep the checkpoint with the best validation reward, or, with a teacher alone, its KL."""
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
    keep_failed_steps: Count = 2
    """How many of the newest steps that were skipped or stopped the run are [kept for replay](debugging.md)."""
    keep_steps: list[Size] = []
    """Steps that are kept for it whatever happens in them."""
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
    callbacks: Annotated[list[Hook], Listed] = []
    """Functions or classes that [hear of steps, validations and saves](loop.md#callbacks), as `file.py:name`."""
    group_filter: Hook | None = None
    """A function or class that [chooses the groups to train on](loop.md#a-filter-on-groups), as `file.py:name`."""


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
        if self.trainer.group_filter:
            raise ValueError("SFT samples no groups; remove trainer.group_filter")
        return self


class Config(RunConfig):
    reward: RewardConfig = RewardConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    critic: CriticConfig = CriticConfig()
    reference: ReferenceConfig = ReferenceConfig()
    teacher: TeacherConfig = TeacherConfig()

    @model_validator(mode="after")
    def _check_teacher(self) -> Self:
        for teacher in self.teacher.teachers.values():
            _check_backend(teacher.engine or self.engine, teacher.parallel or self.parallel, "teacher.")
            if teacher.url and self.rollout.sampling_mask:
                raise ValueError(
                    "a server cannot score within rollout.sampling_mask; give the teacher as a path"
                )
            if teacher.url and self.teacher_temperature != 1:
                raise ValueError(
                    "a server scores only at a temperature of 1; set teacher.temperature=1, or rollout.temperature=1"
                )
        algorithm = self.algorithm
        of_rewards = {
            f"algorithm.advantage={algorithm.advantage}": self.has_critic or self.has_greedy_baseline,
            "algorithm.dynamic_sampling": algorithm.dynamic_sampling and not self.has_reward,
            "algorithm.overlong_buffer": algorithm.overlong_buffer and not self.has_reward,
            "algorithm.kl_in=reward": algorithm.kl_coef and algorithm.kl_in == "reward",
        }
        for key, is_set in of_rewards.items():
            if is_set and self.is_teacher_alone:
                raise ValueError(
                    f"{key} works through a reward, and here the teacher alone trains; remove it"
                )
        # Greedy responses estimate no KL.
        if self.is_teacher_alone and "val_temperature" not in self.rollout.model_fields_set:
            sampled = {"val_temperature": self.rollout.temperature}
            if self.rollout.sampling_mask and not self.rollout.val_top_k:
                sampled["val_top_k"] = self.rollout.top_k
            vars(self)["rollout"] = self.rollout.model_copy(update=sampled)
        return self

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
        has_groups = algorithm.advantage in GROUP_ESTIMATORS and not self.is_teacher_alone
        compares = has_groups or algorithm.dynamic_sampling
        if compares and self.rollout.samples_per_prompt < 2:
            raise ValueError(
                f"{'dynamic sampling' if algorithm.dynamic_sampling else algorithm.advantage} compares the "
                "responses to one prompt; set rollout.samples_per_prompt to 2 or more"
            )
        if self.rollout.router_replay and self.engine.backend == "fsdp":
            raise ValueError("rollout.router_replay applies only to engine.backend=megatron")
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
    def has_reward(self) -> bool:
        """A user's agent or environment may give one."""
        has_own_agent = self.rollout.agent not in (None, "single_turn", "tools")
        return bool(self.reward.function or self.reward.model or self.rollout.environments or has_own_agent)

    @property
    def is_teacher_alone(self) -> bool:
        return bool(self.teacher.teachers) and not (self.has_reward and self.teacher.use_reward)

    @property
    def teacher_temperature(self) -> float:
        return self.teacher.temperature or self.rollout.temperature

    def length_penalty(self, response_tokens: int) -> float:
        """DAPO's soft limit (Yu et al. 2025)."""
        buffer = self.algorithm.overlong_buffer
        if not buffer:
            return 0.0
        excess = max(0, response_tokens - (self.rollout.max_new_tokens - buffer))
        return self.algorithm.overlong_penalty * excess / buffer

    @property
    def has_critic(self) -> bool:
        return self.algorithm.advantage == "gae"

    @property
    def has_greedy_baseline(self) -> bool:
        return self.algorithm.advantage == "remax"
