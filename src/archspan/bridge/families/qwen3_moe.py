from typing import Any

from archspan.bridge.families.mixtral import EXPERTS
from archspan.bridge.families.qwen2_moe import EXPERT_FIELDS, SPARSE_LAYER_FIELDS
from archspan.bridge.families.qwen3 import Qwen3
from archspan.bridge.family import register


@register("Qwen3MoeForCausalLM")
class Qwen3Moe(Qwen3):
    fields = Qwen3.fields | EXPERT_FIELDS
    covered = Qwen3.covered | SPARSE_LAYER_FIELDS
    layer = (*Qwen3.layer, *EXPERTS)

    def configure(self) -> dict[str, Any]:
        return super().configure() | {"moe_router_pre_softmax": not self.config.norm_topk_prob}

    def window(self, layer: int) -> int | None:
        return self.config.sliding_window
