"""On a CPU, the sampler's linear layers keep their weights in the order in which a matmul reads them."""

from collections.abc import Container
from typing import Any

from torch import Tensor, nn

from archspan.ops.packed_weight import PackedWeight, can_pack

# Nothing reads these layers' weights but the layers themselves.
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class PackedLinear:
    def __init__(self, linear: Any, keep_plain: bool) -> None:
        self.bias = linear.bias
        if not keep_plain:
            linear.weight.data = linear.weight.new_zeros(()).expand_as(linear.weight)
        linear.forward = self.forward

    def load(self, weight: Tensor) -> None:
        self.weight = PackedWeight(weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.weight.linear(hidden, self.bias)


def pack_linears(model: Any, skipped: Container[nn.Module] = ()) -> dict[Tensor, PackedLinear]:
    """By their plain weights, of which only a head that is also the embedding keeps its values."""
    layers = [module for name, module in model.get_decoder().named_modules() if name.endswith(PROJECTIONS)]
    return {
        linear.weight: PackedLinear(linear, linear.weight is model.get_input_embeddings().weight)
        for linear in (*layers, model.get_output_embeddings())
        if type(linear) is nn.Linear and linear not in skipped and can_pack(linear.weight)
    }
