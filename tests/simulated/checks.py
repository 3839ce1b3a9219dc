"""What kernels use to check their arguments."""

import torch
from torch import Tensor

HALF_TYPES = (torch.bfloat16, torch.float16)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(f"Simulated CUDA kernel: {message}.")


def is_aligned(elements: int, tensor: Tensor) -> bool:
    """Whether an offset or a stride of this tensor is a multiple of 16 bytes."""
    return elements * tensor.element_size() % 16 == 0
