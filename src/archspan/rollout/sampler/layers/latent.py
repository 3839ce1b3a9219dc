"""Latent attention."""

from functools import partial

from torch import Tensor, nn

from archspan.bridge.lora import factor_name
from archspan.ops.attention import Scoring
from archspan.ops.attention.paged import Widths
from archspan.ops.rope import rotate_latent_for_cache
from archspan.rollout.sampler.cache import LayerState
from archspan.rollout.sampler.layers.attention import Angles, head_rows
from archspan.rollout.sampler.layers.norm import Norm
from archspan.rollout.sampler.projection import Builder, Part, Projection
from archspan.types import HfModule


class LatentAttention(nn.Module):
    """The cache holds only the latent and the rotary key, which all heads share.

    So a query is taken into the latent's space, and the output out of it, by the matrix that would expand it.
    """

    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__()
        heads, _ = builder.parallel.heads(module.num_heads, module.num_heads)
        self.heads, self.plain = len(heads), module.qk_nope_head_dim
        latent, rotary, value = module.kv_lora_rank, module.qk_rope_head_dim, module.v_head_dim
        query_rows = head_rows(heads, module.qk_head_dim)
        if module.q_lora_rank is None:
            self.query = nn.Sequential(Projection(builder, [Part(module.q_proj, query_rows)]))
        else:
            self.query = nn.Sequential(
                Projection(builder, [Part(module.q_a_proj)]),
                Norm(builder, module.q_a_layernorm),
                Projection(builder, [Part(module.q_b_proj, query_rows)]),
            )
        self.compress = Projection(builder, [Part(module.kv_a_proj_with_mqa)])
        self.norm = Norm(builder, module.kv_a_layernorm)
        self.expand = Expansion(builder, module.kv_b_proj, heads, self.plain + value)
        self.out = Projection(builder, [Part(module.o_proj)], head_rows(heads, value))
        self.widths = Widths(key=latent + rotary, value_start=0, value=latent)
        self.scoring, self.interleaved = (
            Scoring(module.scaling),
            getattr(module.config, "rope_interleave", True),
        )

    def forward(self, hidden: Tensor, residual: Tensor, angles: Angles, state: LayerState) -> Tensor:
        query, new = self.rotated(self.query(hidden), hidden, angles)
        return self.projected(state.attend(self, query, new, self.widths, self.scoring, None), residual)

    def rotated(self, query: Tensor, hidden: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        """The queries in the latent's space, and what the cache keeps."""
        query = query.view(len(hidden), self.heads, -1)
        in_latent = self.expand.into_latent(query[..., : self.plain])
        return rotate_latent_for_cache(
            query,
            in_latent,
            self.compress(hidden),
            *angles,
            self.norm.weight,
            self.norm.eps,
            self.interleaved,
        )

    def projected(self, out: Tensor, residual: Tensor) -> Tensor:
        return self.out(self.expand.out_of_latent(out, self.plain).flatten(1), residual)


class Expansion:
    """Latent attention's matrix from the latent to each head's key and value, with any adapter kept apart."""

    def __init__(self, builder: Builder, linear: nn.Linear, heads: range, rows_per_head: int) -> None:
        weights, name, like = builder.weights, builder.names[linear.weight], linear.weight

        def by_head(target: Tensor, whole: Tensor) -> None:
            target.copy_(whole.unflatten(0, (-1, rows_per_head))[heads.start : heads.stop])

        self.weight = weights.new((len(heads), rows_per_head, like.shape[1]), like.dtype)
        weights.expect(name, like, partial(by_head, self.weight))
        self.lora_a = None
        if builder.lora and name in builder.adapted:
            rank, self.scale = builder.lora.rank, builder.lora.scale
            self.lora_a = weights.whole(factor_name(name, "A"), like.new_empty(rank, like.shape[1]))
            self.lora_b = weights.new((len(heads), rows_per_head, rank), like.dtype)
            weights.expect(
                factor_name(name, "B"), like.new_empty(len(like), rank), partial(by_head, self.lora_b)
            )

    def into_latent(self, query: Tensor) -> Tensor:
        """Both are [tokens, heads, features]."""
        rows, by_head = slice(query.shape[-1]), query.transpose(0, 1)
        if self.lora_a is None:
            return (by_head @ self.weight[:, rows]).transpose(0, 1)
        change = (by_head @ self.lora_b[:, rows] * self.scale) @ self.lora_a
        return change.baddbmm_(by_head, self.weight[:, rows]).transpose(0, 1)

    def out_of_latent(self, latent: Tensor, first_row: int) -> Tensor:
        rows, by_head = slice(first_row, None), latent.transpose(0, 1)
        if self.lora_a is None:
            return (by_head @ self.weight[:, rows].mT).transpose(0, 1)
        change = (by_head @ self.lora_a.T * self.scale) @ self.lora_b[:, rows].mT
        return change.baddbmm_(by_head, self.weight[:, rows].mT).transpose(0, 1)
