"""Megatron's layers and functions, where one of them has to be worked round. Ours build on these."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from archspan.megatron import compat


class SharedExpertMLP(compat.SharedExpertMLP):
    def __init__(self, config: compat.TransformerConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        # Megatron copies the config, and each copy of the activation would be compiled and checked anew.
        self.config.activation_func = config.activation_func


class MLASelfAttention(compat.MLASelfAttention):
    """Without Megatron's rotary embedding, which knows no position but a token's index."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        del self.rotary_pos_emb

    def _resolve_qk_norm_config(self, submodules: compat.MLASelfAttentionSubmodules) -> dict[str, object]:
        """Build what the spec names. Megatron would fuse a norm into a full-rank query, which has none."""
        return vars(submodules)

    def down_projections(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The query's latent, and that of the key and value."""
        return self._qkv_down_projection(hidden)


def with_bias(linear: type[nn.Module], has_bias: bool) -> Callable[..., nn.Module]:
    """Megatron has one switch for the biases of attention and MLP; families set them apart."""

    def build(*args: Any, **kwargs: Any) -> nn.Module:
        kwargs["bias"] = has_bias
        return linear(*args, **kwargs)

    return build


def ignore_placeholder_gradients(model: nn.Module) -> None:
    """Or Megatron adds a tied embedding's placeholder to its gradient, which `ops` has already accumulated."""
    for parameter in model.parameters():
        vars(parameter).pop("zero_out_wgrad", None)


def finalize_gradients(chunks: list[nn.Module], token_count: Tensor, **options: object) -> None:
    """The loss is already divided, so Megatron is given no token count to divide by."""
    compat.finalize_model_grads(chunks, **options)
