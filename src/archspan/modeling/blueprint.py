"""All that is needed to build a Megatron model. A family fills it in from a Hugging Face config."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from archspan.modeling.kinds.attention import Attention
from archspan.modeling.kinds.layer import Layer
from archspan.modeling.kinds.mlp import MixtureOfExperts
from archspan.modeling.rope import Rope
from archspan.modeling.vision import Vision


@dataclass(frozen=True)
class AdapterPlan:
    rank: int
    scale: float
    parts: int  # how many of the projections fused in the layer have adapters
    owners: list[int]  # for each row of the whole weight: its part, or -1


@dataclass(frozen=True)
class Blueprint:
    settings: dict[str, Any]  # for Megatron's TransformerConfig
    vocab_size: int
    tied: bool
    pad_id: int | None
    rope: Callable[[], Rope]
    layers: list[Layer]
    biases: set[str]  # among linear_qkv, linear_proj, linear_fc1, linear_fc2 and score
    labels: int | None = None  # outputs of a classification head, which replaces the language head
    vision: Vision | None = None
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # a logit becomes cap * tanh(logit / cap)
    adapters: dict[str, AdapterPlan] = field(default_factory=dict)  # by the key of the weight

    @property
    def windows(self) -> list[int | None]:
        """Of each layer that has attention."""
        return [layer.mixer.window for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def sparse(self) -> list[bool]:
        """For each layer: whether it is a mixture of experts."""
        return [isinstance(layer.mlp, MixtureOfExperts) for layer in self.layers]
