"""A weight in the order in which oneDNN reads it. With few tokens, reordering costs a CPU as much as the matmul."""

import torch
from torch import Tensor
from torch.nn import functional

from archspan.ops import forms

EXPECTED_TOKENS = 64


class PackedWeight:
    def __init__(self, weight: Tensor) -> None:
        self.data = torch.ops.mkldnn._reorder_linear_weight(weight, EXPECTED_TOKENS)

    def linear(self, hidden: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(hidden, self.data, bias, "none", [], "")


def can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False

    def check(_: bool) -> None:
        hidden, matrix, bias = forms.random_tensors([(5, 72), (130, 72), (130,)], weight.dtype, weight.device)
        expected = functional.linear(hidden.float(), matrix.float(), bias.float())
        forms.require_close([PackedWeight(matrix).linear(hidden, bias)], [expected], weight.dtype)

    return forms.choose("linear", weight.dtype, weight.device, lambda: {"oneDNN": True}, check, False)
