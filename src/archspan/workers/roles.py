"""Which models a run needs. All are built by the same engine, and share the same ranks."""

from dataclasses import dataclass, field

from archspan.bridge import AutoBridge
from archspan.bridge.lora import Lora
from archspan.config.schema import Config, OptimConfig, RunConfig

ACTOR, REFERENCE, CRITIC, REWARD_MODEL = "actor", "reference", "critic", "reward model"


@dataclass(frozen=True)
class Role:
    path: str
    optim: OptimConfig | None = None  # None if it is not trained
    value_head: bool = False
    lora: Lora | None = None
    frozen: tuple[str, ...] = field(default=())  # parts of the keys of tensors that are not trained

    def open(self) -> AutoBridge:
        return AutoBridge.from_pretrained(self.path, self.value_head, self.lora)

    def is_frozen(self, key: str) -> bool:
        return (
            self.optim is None
            or any(part in key for part in self.frozen)
            or bool(self.lora and ".lora_" not in key)
        )


def roles_of(config: RunConfig, training: bool = True) -> dict[str, Role]:
    model, lora = config.model, config.model.lora
    frozen = (".router.",) * model.freeze_router + ("vision.",) * model.freeze_vision
    adapters = (
        Lora(lora.rank, lora.alpha, tuple(lora.targets or ()), config.trainer.seed) if lora.rank else None
    )
    roles = {ACTOR: Role(model.path, config.optim, False, adapters, frozen) if training else Role(model.path)}
    if isinstance(config, Config):
        if training and config.algorithm.kl_coef and not adapters:  # with adapters, it is the actor less them
            roles[REFERENCE] = Role(model.path)
        if training and config.has_critic:
            roles[CRITIC] = Role(config.critic.path or model.path, config.critic.optim, True, None, frozen)
        if config.reward.model:
            roles[REWARD_MODEL] = Role(config.reward.model)
    return roles
