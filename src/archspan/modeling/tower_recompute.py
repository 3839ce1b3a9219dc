"""On a GPU, a vision tower's layers keep only their inputs for the backward pass.

An image's token otherwise holds about as much in the tower as in the whole language model. How much of a micro-batch
is images depends on how short the responses turn out, so no token budget would be both safe and fast.
"""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def recomputes_tower(device_kind: str) -> bool:
    """A CPU's micro-batches are small already."""
    return device_kind == "cuda"


def recompute_tower(model: nn.Module, language_model: nn.Module | None = None) -> None:
    """transformers' own switch works only in training mode, which would also turn dropout on."""
    done = set(language_model.modules()) if language_model is not None else set()
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer) and module not in done:
            done.update(module.modules())
            module.forward = partial(
                checkpoint, module.forward, use_reentrant=False, preserve_rng_state=False
            )
