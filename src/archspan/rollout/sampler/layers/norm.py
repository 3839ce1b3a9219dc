"""RMSNorm."""

import torch
from torch import Tensor, nn

from archspan.ops.norm import rms_norm
from archspan.rollout.sampler.projection import Builder
from archspan.types import HfModule


class Norm(nn.Module):
    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__()
        self.weight = builder.weights.whole(builder.names[module.weight], module.weight)
        self.eps = module.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.eps)


class ZeroCenteredNorm(Norm):
    """Its scale is one plus the model's weight, in float32."""

    def __init__(self, builder: Builder, module: HfModule) -> None:
        nn.Module.__init__(self)
        self.weight, self.eps = builder.weights.new(module.weight.shape, torch.float32), module.eps
        builder.weights.expect(builder.names[module.weight], module.weight, self._load)

    def _load(self, weight: Tensor) -> None:
        self.weight.copy_(weight).add_(1)
