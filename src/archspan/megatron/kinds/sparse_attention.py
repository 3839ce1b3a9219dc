"""Latent attention to the keys that an indexer chooses.

All heads read the same gathered latents. So for the attention itself, tensor-parallel ranks trade their heads of
all tokens for all heads of their own tokens, and each latent is gathered, and each choice made, on one rank.
"""

from typing import Any

import torch
from torch import Tensor, nn

from archspan.megatron import compat
from archspan.megatron.builders import Site, builder
from archspan.megatron.kinds.latent_attention import LatentSelfAttention, latent_attention_spec
from archspan.megatron.view import PackView
from archspan.modeling.kinds import sparse_attention as kinds
from archspan.ops.attention.sparse import sparse_attention
from archspan.ops.attention.sparse.indexer import choose_keys, pack_contexts
from archspan.ops.attention.sparse.rotation import rotate_for_index, rotate_key, rotate_query

mappings = compat.tensor_parallel.mappings


class Indexer(nn.Module):
    """As in transformers it gets no gradient, so it is frozen. Every tensor-parallel rank holds all of it."""

    def __init__(self, kind: kinds.Indexer, config: compat.MLATransformerConfig) -> None:
        super().__init__()
        self.kind, dtype = kind, config.params_dtype

        def linear(inputs: int, outputs: int) -> nn.Module:
            return nn.utils.skip_init(nn.Linear, inputs, outputs, bias=False, dtype=dtype)

        self.wq_b = linear(config.q_lora_rank, kind.heads * kind.head_dim)
        self.wk = linear(config.hidden_size, kind.head_dim)
        self.k_norm = nn.LayerNorm(kind.head_dim, kind.norm_eps, dtype=dtype)
        self.weights_proj = linear(config.hidden_size, kind.heads)
        self.requires_grad_(False)

    @torch.no_grad()
    def forward(self, hidden: Tensor, query_latent: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """The queries, their heads' weights, and the keys."""
        query, norm = self.wq_b(query_latent).unflatten(1, (self.kind.heads, -1)), self.k_norm
        query, key = rotate_for_index(
            query, self.wk(hidden), cos, sin, norm.weight, norm.bias, norm.eps, self.kind.interleaved
        )
        return query, self.weights_proj(hidden), key


class SparseSelfAttention(LatentSelfAttention):
    kind: kinds.SparseAttention

    def __init__(self, *args: Any, kind: kinds.SparseAttention, **kwargs: Any) -> None:
        super().__init__(*args, kind=kind, **kwargs)
        self.indexer = Indexer(kind.indexer, self.config) if kind.indexer else None

    def forward(
        self, hidden: Tensor, *, packed_seq_params: PackView, **_: object
    ) -> tuple[Tensor, Tensor | None]:
        view, kind, group = packed_seq_params, self.kind, self.tp_group
        if all(tree.depth <= kind.chosen for tree in view.pack.trees):  # every key would be chosen
            return super().forward(hidden, packed_seq_params=view)

        query_latent, compressed = self.down_projections(hidden)
        query_latent = self.q_layernorm(query_latent)
        chosen = self._chosen(hidden.squeeze(1), query_latent.squeeze(1), view)
        latents = self._latents(compressed, view)

        into_latent, out_of_latent = self._expansion(hidden)
        query, _ = self.linear_q_up_proj(query_latent)
        query = query.squeeze(1).unflatten(1, (len(into_latent), -1))
        plain, rotary = query.split([kind.head_dim - kind.rotary_dim, kind.rotary_dim], dim=-1)
        query = rotate_query(_by_head(plain, into_latent), rotary, *view.angles(), kind.interleaved)

        ranks = group.size()
        query = mappings.all_to_all(group, query).unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1, 2)
        out = sparse_attention(query, latents, chosen, kind.latent, kind.scale)
        out = mappings.all_to_all(group, out.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1))
        return self.linear_proj(_by_head(out, out_of_latent).flatten(1).unsqueeze(1))

    def _own(self, tensor: Tensor) -> Tensor:
        """From the tensor-parallel group's tokens to this rank's."""
        return tensor.chunk(self.tp_group.size())[self.tp_group.rank()]

    def _of_whole_pack(self, own: Tensor, view: PackView) -> Tensor:
        return view.of_whole_pack(mappings.gather_from_sequence_parallel_region(own, True, self.tp_group))

    def _latents(self, compressed: Tensor, view: PackView) -> Tensor:
        """For each token of the pack: its normed latent, then its rotary key."""
        kind, group = self.kind, self.tp_group
        compressed = mappings.gather_from_tensor_model_parallel_region(compressed, group)
        compressed = mappings.scatter_to_sequence_parallel_region(compressed, group)
        norm, angles = self.kv_layernorm, map(self._own, view.angles())
        own = rotate_key(compressed, *angles, norm.scale, norm.eps, kind.interleaved)
        return self._of_whole_pack(own.squeeze(1), view)

    def _expansion(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """For each head: the matrix that takes a query into the latent's space, and that which takes a value out.

        They are the projection of an identity, which brings in any adapter, and gives both their gradients.
        """
        kind = self.kind
        identity = torch.eye(kind.latent, dtype=like.dtype, device=like.device)
        matrix, _ = self.linear_kv_up_proj(self._own(identity).unsqueeze(1))
        by_head = matrix.view(kind.latent, self.num_attention_heads_per_partition, -1).transpose(0, 1)
        keys, values = by_head.split([kind.head_dim - kind.rotary_dim, kind.value_dim], dim=-1)
        return keys.mT, values

    def _chosen(self, hidden: Tensor, query_latent: Tensor, view: PackView) -> Tensor:
        def choose() -> Tensor:
            assert self.indexer is not None
            query, weights, key = self.indexer(hidden, query_latent, *map(self._own, view.angles()))
            spans = _share_of(view.spans, self.tp_group.rank(), self.tp_group.size())
            contexts = pack_contexts(view.pack.trees, spans, view.device)
            return choose_keys(query, weights, self._of_whole_pack(key, view), contexts, self.kind.chosen)

        # The view outlives recomputation, so it holds only the choices that another layer needs.
        if self.kind.choice_of is None:
            return choose()
        return view.shared(("chosen", self.kind.choice_of), choose)


def _by_head(heads: Tensor, matrices: Tensor) -> Tensor:
    return (heads.transpose(0, 1) @ matrices).transpose(0, 1)


def _share_of(spans: list[range], rank: int, ranks: int) -> list[range]:
    """A rank's runs, when the spans' tokens are dealt out in equal and consecutive shares."""
    size = sum(map(len, spans)) // ranks
    start, runs = rank * size, []
    for span in spans:
        runs.append(span[max(0, start) : max(0, start + size)])
        start -= len(span)
    return runs


@builder.register
def _(kind: kinds.SparseAttention, site: Site) -> compat.ModuleSpec:
    return latent_attention_spec(kind, site, SparseSelfAttention)
