from archspan.bridge.families.llama import Llama
from archspan.bridge.family import register


@register("Qwen2ForCausalLM")
class Qwen2(Llama):
    def window(self, layer: int) -> int | None:
        return self.config.sliding_window if self.config.layer_types[layer] == "sliding_attention" else None
