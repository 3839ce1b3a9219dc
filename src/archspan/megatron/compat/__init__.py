"""The one package that imports Megatron-Core, and that holds every patch of it. Check it on an upgrade.

This file imports Megatron and patches it as it does. `cpu` lets it run without a GPU, `pipeline` replaces
its exchange of shapes, and `overrides` has the subclasses that work round its layers.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from unittest import mock

import torch

from archspan.megatron.compat import cpu

load_pickled_storage = torch.storage._load_from_bytes


@contextlib.contextmanager
def _without(name: str) -> Iterator[None]:
    """Megatron takes this optional package to be missing."""
    if name in sys.modules:
        yield
        return
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]


# Megatron imports wandb for timers that we do not use, and it makes folders that a killed rank leaves.
# Megatron wraps small functions in torch.compile as it is imported. Packs differ in length and a
# machine may have no compiler, so they stay eager.
with _without("wandb"), mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
    from megatron.core import parallel_state, safe_globals, tensor_parallel
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBuffer as ParamAndGradBuffer
    from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
    from megatron.core.models.gpt import GPTModel
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
    from megatron.core.pipeline_parallel.schedules import get_schedule_table
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import (
        MLATransformerConfig,
        ModuleSpec,
        TransformerConfig,
        multi_latent_attention,
    )
    from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.mlp import MLP, MLPSubmodules
    from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
    from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function
    from megatron.core.transformer.moe.router import TopKRouter
    from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
    from megatron.core.transformer.multi_latent_attention import MLASelfAttention, MLASelfAttentionSubmodules
    from megatron.core.transformer.transformer_block import (
        TransformerBlockSubmodules,
        get_num_layers_to_build,
    )
    from megatron.core.transformer.transformer_layer import (
        TransformerLayer,
        TransformerLayerSubmodules,
        get_transformer_layer_offset,
    )

# Every config imports Megatron's own delta net, which we do not use. With fla that takes 3 s.
with _without("fla"), mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
    import megatron.core.ssm.gated_delta_net

# Megatron swaps torch's loader for one that newer torch refuses, so no tensor could pass between processes.
# Its readers of checkpoints trust that swap, and must not reach the original.
torch.storage._load_from_bytes = load_pickled_storage
for unpickler in (safe_globals.SafeUnpickler, safe_globals.SafeDCPUnpickler):
    unpickler._SAFE_CLASSES -= {("torch.storage", "_load_from_bytes")}

# Without Transformer Engine this name is None, and latent attention passes it to isinstance.
multi_latent_attention.QuantizedTensor = multi_latent_attention.QuantizedTensor or ()

if not torch.cuda.is_available():
    cpu.install()


def constructing() -> contextlib.AbstractContextManager[object]:
    """The context in which Megatron's models and optimizers are built."""
    return contextlib.nullcontext() if torch.cuda.is_available() else cpu.TensorMethods()
