"""Which models a run needs. All are built by the same engine, and share the same ranks."""

from dataclasses import dataclass
from functools import partial

from archspan.bridge import AutoBridge
from archspan.bridge.chat_defaults import ChatDefaults
from archspan.bridge.lora import Lora
from archspan.bridge.source import Source
from archspan.config.schema import Config, OptimConfig, RunConfig

ACTOR, REFERENCE, CRITIC, REWARD_MODEL = "actor", "reference", "critic", "reward model"


@dataclass(frozen=True)
class Role:
    path: str
    optim: OptimConfig | None = None  # None if it is not trained
    value_head: bool = False
    lora: Lora | None = None
    frozen: tuple[str, ...] = ()  # parts of the keys of tensors that are not trained
    any_family: bool = False
    spare_ids: tuple[int, ...] = ()  # embeddings that the tokenizer has no token for
    chat_defaults: ChatDefaults | None = None

    def open(self) -> AutoBridge:
        bridge = AutoBridge.from_pretrained(self.path, self.value_head, self.lora, self.any_family)
        bridge.chat_defaults = self.chat_defaults
        return bridge

    def is_frozen(self, key: str) -> bool:
        return (
            self.optim is None
            or any(part in key for part in self.frozen)
            or bool(self.lora and ".lora_" not in key)
        )


def roles_of(config: RunConfig, training: bool = True) -> dict[str, Role]:
    role = partial(Role, any_family=config.engine.backend == "fsdp")
    model, frozen = config.model, list[str]()
    if model.freeze_router:
        frozen += [".router.", ".mlp.gate."]
    if model.freeze_vision:
        frozen.append("vision.")
    # An adapter that the model comes with stays apart from its weights, which in bfloat16 could not hold it.
    start = Source(model.path).adapter
    as_loaded = Lora(start.rank, start.alpha, targets=()) if start else None
    lora = as_loaded
    if training and model.lora.rank:
        targets = tuple(model.lora.targets) if model.lora.targets else None
        lora = Lora(model.lora.rank, model.lora.alpha, targets, config.trainer.seed)
    roles = {ACTOR: role(model.path, config.optim if training else None, False, lora, tuple(frozen))}
    if isinstance(config, Config):
        # With new adapters, the reference is the actor less them.
        if training and config.algorithm.kl_coef and (start or not lora):
            roles[REFERENCE] = role(model.path, lora=as_loaded)
        if training and config.has_critic:
            roles[CRITIC] = role(
                config.critic.path or model.path, config.critic.optim, True, None, tuple(frozen)
            )
        if config.reward.model:
            roles[REWARD_MODEL] = role(config.reward.model)
    return roles
