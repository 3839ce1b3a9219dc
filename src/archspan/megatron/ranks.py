"""Joins the ranks of a job into Megatron's process groups."""

import gc

import torch.distributed as dist

from archspan.config.layout import Layout
from archspan.distributed import init_distributed
from archspan.errors import UserError
from archspan.megatron import compat


def initialize(layout: Layout, timeout_s: float = 3600) -> None:
    """Arrange the ranks in a layout. Every rank calls this before it builds a model."""
    init_distributed(timeout_s=timeout_s)
    if dist.get_world_size() != layout.ranks:
        raise UserError(
            f"The layout ({layout}) needs {layout.ranks} ranks, and {dist.get_world_size()} are running."
        )
    if compat.parallel_state.model_parallel_is_initialized():
        if current_layout() == layout:
            return
        compat.parallel_state.destroy_model_parallel()
        gc.collect()  # a group's threads run until the last model that used it is gone
    compat.parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        distributed_timeout_minutes=timeout_s / 60,
        create_gloo_process_groups=False,
    )
    compat.tensor_parallel.model_parallel_cuda_manual_seed(0)


def current_layout() -> Layout:
    state = compat.parallel_state
    return Layout(
        dp=state.get_data_parallel_world_size(),
        tp=state.get_tensor_model_parallel_world_size(),
        pp=state.get_pipeline_model_parallel_world_size(),
        vpp=state.get_virtual_pipeline_model_parallel_world_size() or 1,
        cp=state.get_context_parallel_world_size(),
        ep=state.get_expert_model_parallel_world_size(),
        etp=state.get_expert_tensor_parallel_world_size(),
    )
