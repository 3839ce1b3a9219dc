from archspan.bridge.families.qwen2 import Qwen2
from archspan.bridge.family import register
from archspan.modeling.vision import GridVision

OLD_PREFIXES = {
    r"^visual\.": "model.visual.",
    r"^model\.(?!visual\.|language_model\.)": "model.language_model.",
}


@register("Qwen2_5_VLForConditionalGeneration")
class Qwen25VL(Qwen2):
    prefix = "model.language_model."
    renames = OLD_PREFIXES
    served = {r"^model\.visual\.": "visual.", r"^model\.language_model\.": "model."}
    vision = GridVision
