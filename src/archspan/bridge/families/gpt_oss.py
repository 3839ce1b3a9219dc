from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from archspan.bridge.families.llama import Llama
from archspan.bridge.families.mixtral import EXPERTS, Mixtral
from archspan.bridge.family import register
from archspan.bridge.mappings import Experts, Same
from archspan.modeling.kinds.gpt_oss import BiasedRouter, ClampedExperts, SinkAttention
from archspan.modeling.rope import Rope


@register("GptOssForCausalLM")
class GptOss(Llama):
    fields = Mixtral.fields
    covered = {"layer_types", "sliding_window", "swiglu_alpha", "swiglu_limit"}  # read from its modules
    interleaved_experts = True
    router = BiasedRouter()
    layer = (
        *Llama.layer,
        *EXPERTS,
        Same("self_attention.core_attention.softmax_offset", "self_attn.sinks"),
        Same("mlp.router.weight", "mlp.router.weight"),
        Experts(
            "mlp.experts.linear_fc1.bias", "mlp.experts.{}.gate_proj.bias", "mlp.experts.{}.up_proj.bias"
        ),
        Experts("mlp.experts.linear_fc2.bias", "mlp.experts.{}.down_proj.bias"),
    )

    def mixer(self, layer: int) -> SinkAttention:
        return SinkAttention(**self.attention_fields(layer))

    def window(self, layer: int) -> int | None:
        return self.attention_module(layer).sliding_window

    def mlp(self, layer: int) -> ClampedExperts:
        experts = self.language_model.layers[layer].mlp.experts
        return ClampedExperts(**self.expert_fields(), alpha=experts.alpha, limit=experts.limit)

    def rope(self) -> Rope:
        """Its own module has the same angles, but gives each once and not for both features of a pair."""
        return Rope(LlamaRotaryEmbedding(self.config))
