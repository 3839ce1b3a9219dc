from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from archspan.bridge.families.deepseek_v3 import DeepseekV3
from archspan.bridge.family import register
from archspan.bridge.mappings import Same
from archspan.errors import UserError
from archspan.modeling.kinds.layer import Layer, Mixer
from archspan.modeling.kinds.sparse_attention import Indexer, SparseAttention


@register("DeepseekV32ForCausalLM")
class DeepseekV32(DeepseekV3):
    # transformers ignores these two, and the servers do not.
    fixed = DeepseekV3.fixed | {"rope_interleave": True, "indexer_rope_interleave": False}
    covered = DeepseekV3.covered | {"mlp_layer_types", "layer_types"}
    layer = (
        *DeepseekV3.layer,
        *(
            Same(f"self_attention.indexer.{name}.weight", f"self_attn.indexer.{name}.weight")
            for name in ("wq_b", "wk", "k_norm", "weights_proj")
        ),
    )

    def __init__(self, skeleton: PreTrainedModel) -> None:
        super().__init__(skeleton)
        self.config.rope_interleave = True  # a config may leave it out

    def mixer(self, layer: int) -> Mixer:
        return SparseAttention(**self.attention_fields(layer))

    def attention_fields(self, layer: int) -> dict[str, Any]:
        config, indexer = self.config, None
        if (module := self.attention_module(layer).indexer) is not None:
            indexer = Indexer(
                heads=config.index_n_heads,
                head_dim=config.index_head_dim,
                interleaved=self.fixed["indexer_rope_interleave"],
                norm_eps=module.k_norm.eps,
            )
        return super().attention_fields(layer) | {"chosen": config.index_topk, "indexer": indexer}

    def shrink(self, config: dict[str, Any], text: dict[str, Any]) -> None:
        """The indexer keeps its heads: with few, scores would tie at 0."""
        text["index_topk"] = min(text["index_topk"], 8)
        text["index_head_dim"] = min(text["index_head_dim"], 2 * text["qk_rope_head_dim"])


@register("GlmMoeDsaForCausalLM")
class GlmMoeDsa(DeepseekV32):
    fixed = DeepseekV32.fixed | {"indexer_rope_interleave": True}

    def describe(self, layer: int) -> Layer:
        chooser = self.chooser(layer)
        return replace(super().describe(layer), needs_layer=chooser if chooser < layer else None)

    def attention_fields(self, layer: int) -> dict[str, Any]:
        is_shared = "shared" in self.config.indexer_types[layer : layer + 2]
        return super().attention_fields(layer) | {"choice_of": self.chooser(layer) if is_shared else None}

    def chooser(self, layer: int) -> int:
        """The layer whose indexer chooses this one's keys."""
        earlier = [index for index in range(layer + 1) if self.config.indexer_types[index] != "shared"]
        if not earlier:
            raise UserError("The model's indexer_types starts with `shared`, but no layer comes before that.")
        return earlier[-1]

    def shrink(self, config: dict[str, Any], text: dict[str, Any]) -> None:
        super().shrink(config, text)
        layers = text["num_hidden_layers"]
        is_shared = "shared" in text["indexer_types"]
        text["indexer_types"] = ["full"] * (layers - 1) + ["shared" if is_shared else "full"]
