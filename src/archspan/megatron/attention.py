"""The attention that Megatron's layers call: packs with shared prompts, windows and context parallelism."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from archspan.megatron import core
from archspan.megatron.pack import Pack
from archspan.megatron.rope import Rope, rotate
from archspan.megatron.tiles import TilePlan, tree_attention

mappings = core.tensor_parallel.mappings


class PackView(core.PackedSeqParams):
    """A pack as one context-parallel rank sees it. Megatron hands it to every layer."""

    def __init__(self, pack: Pack, rope: Rope, windows: Iterable[int | None], cp: Any, like: Tensor) -> None:
        super().__init__()
        device, length = like.device, len(pack.tokens)
        spans = [_spans(length, rank, cp.size()) for rank in range(cp.size())]
        held = [torch.cat([torch.arange(span.start, span.stop) for span in own]) for own in spans]
        self.held = held[cp.rank()].to(device)  # which of the pack's tokens are here
        self.gathered_order = torch.cat(held).argsort().to(device)
        self.plans = {window: TilePlan(pack.trees, window, device, spans[cp.rank()]) for window in windows}
        angles = rope.angles(pack.positions.to(device), [len(tree) for tree in pack.trees])
        self.cos, self.sin = (part.chunk(2, dim=-1)[0][self.held, None].to(like.dtype) for part in angles)


def _spans(length: int, rank: int, ranks: int) -> list[range]:
    """An early and a late chunk for each rank, because late tokens have more to attend to."""
    if ranks == 1:
        return [range(length)]
    size = length // (2 * ranks)
    return [range(chunk * size, (chunk + 1) * size) for chunk in (rank, 2 * ranks - 1 - rank)]


class PackedAttention(nn.Module):
    """Takes the place of Megatron's core attention. It also applies the rotary positions."""

    def __init__(
        self, window: int | None, scale: float, *, pg_collection: Any, **megatron_arguments: Any
    ) -> None:
        super().__init__()
        self.window, self.scale, self.cp = window, scale, pg_collection.cp

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, *, packed_seq_params: PackView, **_: Any
    ) -> Tensor:
        view = packed_seq_params
        query, key = (rotate(tensor.squeeze(1), view.cos, view.sin) for tensor in (query, key))
        value = value.squeeze(1).contiguous()  # a view would keep the whole projection until the backward
        if self.cp.size() > 1:
            gathered = mappings.gather_from_sequence_parallel_region(
                torch.cat([key, value], dim=-1), group=self.cp
            )
            key, value = gathered[view.gathered_order].split([key.shape[-1], value.shape[-1]], dim=-1)
        return tree_attention(query, key, value, view.plans[self.window], self.scale).flatten(1).unsqueeze(1)


class LatentAttention(core.MLASelfAttention):
    """Megatron's latent attention, leaving the rotation to PackedAttention, which knows the positions."""

    def __init__(self, *args: Any, interleaved: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.interleaved = interleaved
        del self.rotary_pos_emb

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        """Build what the spec names. Megatron would fuse a norm into a full-rank query, which has none."""
        return vars(submodules)

    def get_query_key_value_tensors(self, hidden: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        config, group = self.config, self.tp_group
        plain, rotary = config.qk_head_dim, config.qk_pos_emb_head_dim
        heads = (self.num_attention_heads_per_partition, -1)

        query_latent, latent = self._qkv_down_projection(hidden)
        if config.q_lora_rank is None:
            query, _ = self.linear_q_proj(query_latent)
        else:
            query, _ = self.linear_q_up_proj(self.q_layernorm(query_latent))
        query_plain, query_rotary = query.unflatten(-1, heads).split([plain, rotary], dim=-1)

        latent = mappings.gather_from_tensor_model_parallel_region(latent, group)
        latent, key_rotary = latent.split([config.kv_lora_rank, rotary], dim=-1)
        latent = mappings.scatter_to_sequence_parallel_region(latent, group)
        key_rotary = mappings.copy_to_tensor_model_parallel_region(key_rotary, group)  # all heads share it
        expanded, _ = self.linear_kv_up_proj(self.kv_layernorm(latent))
        key_plain, value = expanded.unflatten(-1, heads).split([plain, config.v_head_dim], dim=-1)
        key_rotary = key_rotary.unsqueeze(-2).expand(*key_plain.shape[:-1], -1)

        query, key = self._rotary_first(query_rotary, query_plain), self._rotary_first(key_rotary, key_plain)
        return query, key, value, query_latent, latent

    def _rotary_first(self, rotary: Tensor, plain: Tensor) -> Tensor:
        halves = (rotary[..., 0::2], rotary[..., 1::2]) if self.interleaved else (rotary,)
        return torch.cat([*halves, plain], dim=-1)
