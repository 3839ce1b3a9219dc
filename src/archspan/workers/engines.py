"""Builds the engine that `engine.backend` names. Each is imported only when a rank builds it."""

from collections.abc import Callable

import torch

from archspan.bridge import AutoBridge
from archspan.config.schema import EngineConfig, OptimConfig
from archspan.engine.protocol import Engine


def build_engine(
    bridge: AutoBridge,
    dtype: torch.dtype,
    settings: EngineConfig,
    optim: OptimConfig | None,
    is_frozen: Callable[[str], bool] = lambda key: False,
) -> Engine:
    if settings.backend == "fsdp":
        from archspan.engine.fsdp import FsdpEngine

        return FsdpEngine(bridge, dtype, settings, optim, is_frozen)

    from archspan.engine.megatron import MegatronEngine

    return MegatronEngine(bridge, dtype, settings, optim, is_frozen)
