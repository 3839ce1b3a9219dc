"""Megatron's attention layers, on packs: shared prefixes, windows and context parallelism."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from archspan.batch.pack import Pack
from archspan.device import to_device
from archspan.megatron import compat
from archspan.megatron.compat.overrides import MLASelfAttention
from archspan.modeling.rope import Rope
from archspan.ops.attention import Plan, Scoring, attention
from archspan.ops.attention.trees import balanced_spans, indices
from archspan.ops.rope import expand_and_rotate, split_and_rotate

mappings = compat.tensor_parallel.mappings


class PackView(compat.PackedSeqParams):
    """A pack as one context-parallel rank sees it. Megatron hands it to every layer."""

    def __init__(
        self, pack: Pack, rope: Rope, windows: Sequence[int | None], cp: ProcessGroup, device: torch.device
    ) -> None:
        super().__init__()
        spans = balanced_spans(pack.trees, cp.size(), windows)
        held = [indices(runs) for runs in spans]
        self.held = held[cp.rank()]  # which of the pack's tokens are here; on the host
        self.plans = {window: Plan(pack.trees, window, device, spans[cp.rank()]) for window in set(windows)}
        cos, sin = rope.angles(pack.positions, [tree.size for tree in pack.trees], device)
        if cp.size() > 1:
            self.gathered_order = to_device(torch.cat(held).argsort(), device)
            held_on_device = to_device(self.held, device)
            cos, sin = cos[held_on_device], sin[held_on_device]
        self.cos, self.sin = (part.chunk(2, dim=-1)[0].unsqueeze(1).contiguous() for part in (cos, sin))


class PackedAttention(nn.Module):
    """Takes the place of Megatron's core attention. Its inputs are [tokens, heads, head_dim]."""

    def __init__(
        self,
        window: int | None,
        scale: float,
        *,
        pg_collection: compat.ProcessGroupCollection,
        **_: object,
    ) -> None:
        super().__init__()
        self.window, self.scoring, self.cp = window, Scoring(scale), pg_collection.cp

    def forward(self, query: Tensor, key: Tensor, value: Tensor, view: PackView) -> Tensor:
        if self.cp.size() > 1:
            key, value = (self._of_whole_pack(tensor, view) for tensor in (key, value))
        return attention(query, key, value, view.plans[self.window], self.scoring).flatten(1).unsqueeze(1)

    def _of_whole_pack(self, tensor: Tensor, view: PackView) -> Tensor:
        gathered = mappings.gather_from_sequence_parallel_region(tensor, group=self.cp)
        return gathered.index_select(0, view.gathered_order)


class SelfAttention(compat.SelfAttention):
    """Megatron's parameters, with one fused pass from the projection to attention's inputs."""

    def forward(
        self, hidden: Tensor, *, packed_seq_params: PackView, **_: object
    ) -> tuple[Tensor, Tensor | None]:
        view, config, group = packed_seq_params, self.config, self.tp_group
        qkv, _ = self.linear_qkv(hidden)
        ranks_per_kv_head = group.size() // config.num_query_groups
        if ranks_per_kv_head > 1:  # each of them has projected only a part of it
            qkv = mappings.all_gather_last_dim_from_tensor_parallel_region(qkv, group)
            qkv = qkv.chunk(config.num_query_groups, dim=-1)[group.rank() // ranks_per_kv_head]
        queries_per_kv_head = config.num_attention_heads // config.num_query_groups
        qkv = qkv.squeeze(1).unflatten(1, (-1, queries_per_kv_head + 2, config.kv_channels))
        norms = (self.q_layernorm.weight, self.k_layernorm.weight) if config.qk_layernorm else (None, None)
        query, key, value = split_and_rotate(qkv, view.cos, view.sin, *norms, config.layernorm_epsilon)
        if ranks_per_kv_head > 1:
            query = query.chunk(ranks_per_kv_head, dim=1)[group.rank() % ranks_per_kv_head]
        return self.linear_proj(self.core_attention(query, key, value, view))


class LatentAttention(MLASelfAttention):
    """Megatron's latent attention, rotated by each token's own position."""

    def __init__(self, *args: object, interleaved: bool, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.interleaved = interleaved

    def forward(
        self, hidden: Tensor, *, packed_seq_params: PackView, **_: object
    ) -> tuple[Tensor, Tensor | None]:
        view, config, group = packed_seq_params, self.config, self.tp_group
        heads = (self.num_attention_heads_per_partition, -1)

        query_latent, latent = self.down_projections(hidden)
        if config.q_lora_rank is None:
            query, _ = self.linear_q_proj(query_latent)
        else:
            query, _ = self.linear_q_up_proj(self.q_layernorm(query_latent))

        latent = mappings.gather_from_tensor_model_parallel_region(latent, group)
        latent, key_rotary = latent.split([config.kv_lora_rank, config.qk_pos_emb_head_dim], dim=-1)
        latent = mappings.scatter_to_sequence_parallel_region(latent, group)
        key_rotary = mappings.copy_to_tensor_model_parallel_region(key_rotary, group)  # all heads share it
        key_value, _ = self.linear_kv_up_proj(self.kv_layernorm(latent))

        query, key_value = (tensor.squeeze(1).unflatten(1, heads) for tensor in (query, key_value))
        inputs = expand_and_rotate(query, key_value, key_rotary, view.cos, view.sin, self.interleaved)
        return self.linear_proj(self.core_attention(*inputs, view))
