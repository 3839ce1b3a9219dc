"""A weight in the order in which oneDNN reads it. With few tokens, reordering costs a CPU as much as the matmul."""

import torch
from torch import Tensor
from torch.nn import functional

from archspan.ops import forms

EXPECTED_TOKENS = 64


class PackedWeight:
    def __init__(self, weight: Tensor) -> None:
        self.data = torch.ops.mkldnn._reorder_linear_weight(weight, EXPECTED_TOKENS)

    def linear(self, hidden: Tensor, bias: Tensor | None, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return torch.ops.mkldnn._linear_pointwise.default(hidden, self.data, bias, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(hidden, residual, self.data, bias, "add")


def can_pack(dtype: torch.dtype, device: torch.device) -> bool:
    if not (device.type == "cpu" and torch.backends.mkldnn.is_available()):
        return False
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False

    def check(_: bool) -> None:
        hidden, matrix, bias, residual = forms.random_tensors(
            [(5, 72), (130, 72), (130,), (5, 130)], dtype, device
        )
        expected = functional.linear(hidden.float(), matrix.float(), bias.float())
        packed = PackedWeight(matrix)
        found = [packed.linear(hidden, bias), packed.linear(hidden, bias, residual)]
        forms.require_close(found, [expected, expected + residual], dtype)

    return forms.choose("linear", dtype, device, lambda: {"oneDNN": True}, check, False)
