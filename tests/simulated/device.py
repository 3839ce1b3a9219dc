"""Puts the simulated device's parts in place."""

import torch

from simulated import allocator, attention, collectives, cuda_module, dispatch, dry_mode, hooks, inductor

_installed = False


def install(dry: bool = False) -> None:
    """Give this process a `cuda:0`, for good. If `dry`, large tensors have no memory and are only counted."""
    global _installed
    if _installed:
        if dry != dry_mode.enabled:
            raise RuntimeError(f"The simulated device is already installed with dry={dry_mode.enabled}.")
        return
    _installed = True
    dry_mode.enabled = dry
    hooks.install()
    cuda_module.install()
    allocator.install()
    dispatch.install()
    collectives.install()
    inductor.install()
    torch.nn.functional.scaled_dot_product_attention = attention.scaled_dot_product_attention
    torch.empty(1, pin_memory=True)  # until its first pinned tensor, torch says that none is pinned
