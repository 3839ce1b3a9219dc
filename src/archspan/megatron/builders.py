"""From a kind of layer, mixer, MLP or router to what Megatron builds it with. Each kind registers its own."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

from torch import nn

from archspan.config.layout import Layout
from archspan.errors import UserError
from archspan.megatron import compat
from archspan.megatron.compat.overrides import with_bias
from archspan.modeling.blueprint import Blueprint

Builder = Callable[..., nn.Module]


@dataclass(frozen=True)
class Site:
    """Where a module is built."""

    blueprint: Blueprint
    config: compat.TransformerConfig
    layout: Layout
    layer: int

    def linear(self, kind: type[nn.Module], name: str) -> Builder:
        """With a bias if the model's `name`, such as `linear_qkv`, has one."""
        return with_bias(kind, name in self.blueprint.biases)


@singledispatch
def builder(kind: object, site: Site) -> Any:
    raise UserError(f"No Megatron module is registered for {type(kind).__name__}. docs/bridge.md shows how.")


def resized(config: compat.TransformerConfig, **sizes: object) -> compat.TransformerConfig:
    """For a module whose sizes are not those of the whole model."""
    if all(getattr(config, name) == size for name, size in sizes.items()):
        return config
    config = copy.copy(config)
    vars(config).update(sizes)
    return config
