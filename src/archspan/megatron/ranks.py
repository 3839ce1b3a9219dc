"""Joins the ranks of a job into Megatron's process groups."""

import gc
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from archspan.config.layout import Layout
from archspan.errors import UserError
from archspan.megatron import core
from archspan.stores import interface_settings


def join(store: dist.Store | None = None, rank: int = 0, ranks: int = 1, timeout_s: float = 3600) -> None:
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


def initialize(layout: Layout, timeout_s: float = 3600) -> None:
    """Arrange the ranks in a layout. Every rank calls this before it builds a model."""
    join(timeout_s=timeout_s)
    if dist.get_world_size() != layout.ranks:
        raise UserError(
            f"The layout ({layout}) needs {layout.ranks} ranks, and {dist.get_world_size()} are running."
        )
    if core.parallel_state.model_parallel_is_initialized():
        if current_layout() == layout:
            return
        core.parallel_state.destroy_model_parallel()
        gc.collect()  # a group's threads run until the last model that used it is gone
    core.parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        distributed_timeout_minutes=timeout_s / 60,
        create_gloo_process_groups=False,
    )
    core.tensor_parallel.model_parallel_cuda_manual_seed(0)


def current_layout() -> Layout:
    state = core.parallel_state
    return Layout(
        dp=state.get_data_parallel_world_size(),
        tp=state.get_tensor_model_parallel_world_size(),
        pp=state.get_pipeline_model_parallel_world_size(),
        vpp=state.get_virtual_pipeline_model_parallel_world_size() or 1,
        cp=state.get_context_parallel_world_size(),
        ep=state.get_expert_model_parallel_world_size(),
        etp=state.get_expert_tensor_parallel_world_size(),
    )
