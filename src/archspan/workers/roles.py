"""Which models a run needs. All are built by the same engine, and share the same ranks."""

from dataclasses import dataclass
from functools import partial

from archspan.bridge import AutoBridge
from archspan.bridge.chat_defaults import ChatDefaults
from archspan.bridge.lora import Lora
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
    model, lora = config.model, config.model.lora
    frozen = (".router.", ".mlp.gate.") * model.freeze_router + ("vision.",) * model.freeze_vision
    adapters = (
        Lora(lora.rank, lora.alpha, tuple(lora.targets or ()), config.trainer.seed) if lora.rank else None
    )
    roles = {ACTOR: role(model.path, config.optim, False, adapters, frozen) if training else role(model.path)}
    if isinstance(config, Config):
        if training and config.algorithm.kl_coef and not adapters:  # with adapters, it is the actor less them
            roles[REFERENCE] = role(model.path)
        if training and config.has_critic:
            roles[CRITIC] = role(config.critic.path or model.path, config.critic.optim, True, None, frozen)
        if config.reward.model:
            roles[REWARD_MODEL] = role(config.reward.model)
    return roles
