from archspan.bridge.families.qwen3_next import SPARSE_FIELDS, SPARSE_SETTINGS, GatedHybrid, QKVByKeyHead
from archspan.bridge.family import register
from archspan.modeling.vision import GridVision


@register("Qwen3_5ForCausalLM")
class Qwen35(GatedHybrid):
    # transformers can save the text model under the vision-language model's names.
    renames = {r"^model\.language_model\.": "model."}
    layer = (
        *GatedHybrid.layer,
        QKVByKeyHead(
            "self_attention.linear_in.weight",
            "linear_attn.in_proj_qkv.weight",
            "linear_attn.in_proj_z.weight",
            "linear_attn.in_proj_b.weight",
            "linear_attn.in_proj_a.weight",
        ),
    )


@register("Qwen3_5MoeForCausalLM")
class Qwen35Moe(Qwen35):
    settings = Qwen35.settings | SPARSE_SETTINGS
    fields = Qwen35.fields | SPARSE_FIELDS | {"ffn_hidden_size": "moe_intermediate_size"}
    fixed = Qwen35.fixed | {"norm_topk_prob": True}


@register("Qwen3_5ForConditionalGeneration")
class Qwen35VL(Qwen35):
    prefix = "model.language_model."
    renames = {}
    vision = GridVision


@register("Qwen3_5MoeForConditionalGeneration")
class Qwen35VLMoe(Qwen35Moe):
    prefix = "model.language_model."
    renames = {}
    vision = GridVision
