"""What can become of a key of verl's, and the patterns that name keys. `~` is `actor_rollout_ref`."""

import re
from dataclasses import dataclass
from functools import cache

from archspan.types import JsonValue

OFF = (None, False, 0)
ROLES = "{~.actor,~.ref,critic,reward_model}"
OPTIM = "{~.actor,critic}.optim"
OVERRIDE = "~.actor.megatron.override_transformer_config"
ANY_OVERRIDE = f"{ROLES}.megatron.override_transformer_config"
MODEL_OVERRIDE = "{~,critic}.model.override_config{,.model_config}"
CORRECTION = "{algorithm,~.actor.policy_loss}.rollout_correction"
OVERLONG = "{{reward,reward_model}.reward_kwargs.overlong_buffer_cfg,reward_model.overlong_buffer}"
DISTILLATION_LOSS = "distillation.distillation_loss"


@dataclass(frozen=True)
class Same:
    """Becomes one key of ours. A pattern's `*` carries over."""

    pattern: str
    native: str
    default: JsonValue = None


@dataclass(frozen=True)
class Read:
    """Translated together with other keys."""

    pattern: str
    meaning: str
    default: JsonValue = None


@dataclass(frozen=True)
class Only:
    """Refused, unless it has one of these values."""

    pattern: str
    allowed: tuple[object, ...]
    reason: str


@dataclass(frozen=True)
class Kept:
    """We keep our own way, and say so at start-up unless it has one of these values."""

    pattern: str
    agreeing: tuple[object, ...]
    ours: str


@dataclass(frozen=True)
class Hint:
    """About speed, memory or logging alone, and has no effect here."""

    pattern: str


Key = Same | Read | Only | Kept | Hint


@cache
def spellings(pattern: str) -> tuple[str, ...]:
    """A pattern with its `~` and its `{a,b}` choices written out."""
    choice = re.search(r"\{([^{}]*)\}", pattern)
    if choice is None:
        return (pattern.replace("~", "actor_rollout_ref"),)
    before, after = pattern[: choice.start()], pattern[choice.end() :]
    names: list[str] = []
    for option in choice[1].split(","):
        names += spellings(before + option + after)
    return tuple(dict.fromkeys(names))
