from archspan.bridge.families.llama import Llama
from archspan.bridge.family import register
from archspan.modeling.vision import Vision


@register("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
class Idefics3(Llama):
    prefix = "model.text_model."
    fixed = Llama.fixed | {"model_type": "llama"}
    vision = Vision
