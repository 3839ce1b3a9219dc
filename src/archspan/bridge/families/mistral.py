from archspan.bridge.families.llama import Llama
from archspan.bridge.family import register


@register("MistralForCausalLM")
class Mistral(Llama):
    fixed = Llama.fixed | {"layer_types": None}

    def window(self, layer: int) -> int | None:
        return self.config.sliding_window
