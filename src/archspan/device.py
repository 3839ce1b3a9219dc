"""Which device and number format a rank computes in."""

import torch

from archspan.types import HfModel


def current_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def resolve_dtype(name: str, device_type: str | None = None) -> torch.dtype:
    """Emulated bfloat16 is several times slower than float32, so `auto` asks for real instructions."""
    if name != "auto":
        return getattr(torch, name)
    if (device_type or current_device().type) == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        fast = any(capabilities.get(flag) for flag in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if fast else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From the host, without waiting for the work that the device has queued."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def choose_experts(model: HfModel, itemsize: int) -> None:
    """transformers takes the grouped matmul for granted, but it needs rows that fill multiples of 16 bytes."""
    stacks = [
        tensor for name, tensor in model.named_parameters() if ".experts." in name and tensor.dim() == 3
    ]
    row_bytes = [size * itemsize for stack in stacks for size in stack.shape[1:]]
    if any(size % 16 != 0 for size in row_bytes):
        model.set_experts_implementation("eager")
