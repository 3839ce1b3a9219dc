from archspan.bridge.families.deepseek_v3 import DeepseekV3
from archspan.bridge.family import register


@register("Glm4MoeLiteForCausalLM")
class Glm4MoeLite(DeepseekV3):
    covered = DeepseekV3.covered | {"mlp_layer_types"}
