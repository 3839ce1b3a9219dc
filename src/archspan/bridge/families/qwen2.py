from archspan.bridge.families.llama import Llama
from archspan.bridge.family import register


@register("Qwen2ForCausalLM")
class Qwen2(Llama):
    # The config turns these into `layer_types` and `sliding_window`.
    covered = {"use_sliding_window", "max_window_layers", "sliding_window"}

    def window(self, layer: int) -> int | None:
        return self.config.sliding_window if self.config.layer_types[layer] == "sliding_attention" else None
