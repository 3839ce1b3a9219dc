"""Builds the engine that `engine.backend` names. Each is imported only when a rank builds it."""

from collections.abc import Callable, Collection

import torch

from archspan.bridge import AutoBridge
from archspan.config.engine import EngineConfig
from archspan.config.layout import Layout
from archspan.config.schema import OptimConfig
from archspan.distributed import init_distributed
from archspan.engine.protocol import Engine


def init_process_groups(backends: Collection[str], layout: Layout, timeout_s: float) -> None:
    """Those that these engines need. FSDP needs none but the default one."""
    init_distributed(timeout_s=timeout_s)
    if "megatron" in backends:
        from archspan.megatron import ranks

        ranks.initialize(layout, timeout_s)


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
