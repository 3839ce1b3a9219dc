"""The settings of an engine, and of where a role runs."""

from collections.abc import Callable
from typing import Any, Literal, get_args

from pydantic import StrictBool, ValidationError, ValidationInfo, field_validator

from archspan.config.fields import (
    Count,
    Section,
    Size,
)
from archspan.config.layout import Layout

CheapPart = Literal["activation", "rope", "norm"]
CHEAP_PARTS: tuple[CheapPart, ...] = get_args(CheapPart)  # the cheapest to recompute first
RecomputeSetting = Literal["auto"] | StrictBool | Count | list[CheapPart]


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
