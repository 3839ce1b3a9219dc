"""A sampler's linear layer whose adapter is kept apart. Merged into bfloat16 weights, most of it would round away."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class AdaptedLinear:
    def __init__(self, linear: nn.Module, rank: int, scale: float) -> None:
        assert isinstance(linear, nn.Linear)
        self.weight, self.bias, self.scale = linear.weight, linear.bias, scale
        self.lora_a = self.weight.new_zeros(rank, linear.in_features)
        self.lora_b = self.weight.new_zeros(linear.out_features, rank)
        vars(linear)["forward"] = self.forward

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, -2)
        change = functional.linear(functional.linear(rows, self.lora_a) * self.scale, self.lora_b)
        # The matmul adds the change before it rounds. Added to a rounded output, a small one would be lost.
        output = torch.addmm(change, rows, self.weight.T)
        if self.bias is not None:
            output += self.bias
        return output.unflatten(0, hidden.shape[:-1])
