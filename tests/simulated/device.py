"""Puts the simulated device's parts in place."""

import torch

from simulated import (
    allocator,
    attention,
    collectives,
    cost,
    cuda_module,
    dispatch,
    dry_mode,
    graphs,
    hooks,
    inductor,
    ipc,
)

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
    graphs.install()
    allocator.install()
    dispatch.install()
    collectives.install()
    inductor.install()
    ipc.install()
    torch.nn.functional.scaled_dot_product_attention = attention.scaled_dot_product_attention
    torch.empty(1, pin_memory=True)  # until its first pinned tensor, torch says that none is pinned
    _adapt_the_product(dry)


def _adapt_the_product(dry: bool) -> None:
    # These import Dynamo, which keeps the functions of torch.cuda that it finds.
    from archspan.ops.attention.paged import tasks
    from archspan.rollout.sampler import graphs as sampler_graphs
    from archspan.workers import hardware

    # Each rank would time matmuls that are sized for a real GPU, which takes the host up to half a minute.
    hardware.matrix_rate = lambda dtype: cost.FLOP_RATE[cost.matmul_kind(dtype.itemsize)]
    hardware.present_rate = hardware.matrix_rate
    if not dry:  # the interpreter takes a millisecond for each program, even one of padding
        tasks.PROGRAMS, tasks.TABLE_BLOCKS = 4, 4096
        sampler_graphs.SIZES = (2, 4, 6, 9, 12, *sampler_graphs.SIZES[1:])
