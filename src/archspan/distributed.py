"""Starts torch.distributed, which both engines run on."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from archspan.stores import interface_settings


def init_distributed(
    store: dist.Store | None = None, rank: int = 0, ranks: int = 1, timeout_s: float = 3600
) -> None:
    """Start torch.distributed: on a store, or from torchrun's variables, or as a lone process."""
    if dist.is_initialized():
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    timeout = timedelta(seconds=timeout_s)
    if store is None and "MASTER_ADDR" in os.environ and "RANK" in os.environ:
        dist.init_process_group(backend, timeout=timeout)
        return
    if store is None:
        os.environ.update(interface_settings("127.0.0.1"))
    dist.init_process_group(
        backend, store=store or dist.HashStore(), rank=rank, world_size=ranks, timeout=timeout
    )
