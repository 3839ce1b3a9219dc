from archspan.bridge.families.mixtral import EXPERTS
from archspan.bridge.families.qwen2_5_vl import OLD_PREFIXES
from archspan.bridge.families.qwen2_moe import EXPERT_FIELDS, SPARSE_LAYER_FIELDS
from archspan.bridge.families.qwen3 import Qwen3
from archspan.bridge.family import register
from archspan.modeling.vision import GridVision


@register("Qwen3VLForConditionalGeneration")
class Qwen3VL(Qwen3):
    prefix = "model.language_model."
    renames = OLD_PREFIXES
    vision = GridVision

    def window(self, layer: int) -> None:
        return None


@register("Qwen3VLMoeForConditionalGeneration")
class Qwen3VLMoe(Qwen3VL):
    fields = Qwen3VL.fields | EXPERT_FIELDS
    fixed = Qwen3VL.fixed | {"norm_topk_prob": True}
    covered = Qwen3VL.covered | SPARSE_LAYER_FIELDS
    layer = (*Qwen3VL.layer, *EXPERTS)
