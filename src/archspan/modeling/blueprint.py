"""All that is needed to build a Megatron model. A family fills it in from a Hugging Face config."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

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
    attention_scale: float
    windows: list[int | None]  # for each layer
    sparse: list[bool]  # for each layer: whether it is a mixture of experts
    biases: set[str]  # among linear_qkv, linear_proj, linear_fc1, linear_fc2 and score
    labels: int | None = None  # outputs of a classification head, which replaces the language head
    vision: Vision | None = None
    attention_options: dict[str, Any] = field(default_factory=dict)
    router_options: dict[str, Any] = field(default_factory=dict)
    adapters: dict[str, AdapterPlan] = field(default_factory=dict)  # by the key of the weight
