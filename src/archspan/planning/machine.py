"""The devices that a plan is for: some GPUs of one kind, or ranks on this machine's CPU."""

import re
from dataclasses import dataclass, replace

import psutil
import torch

from archspan.device import resolve_dtype
from archspan.engine.memory import GIB, USABLE, Device
from archspan.errors import UserError, suggest
from archspan.planning.gpus import GPUS, H100, AttentionRates, Gpu

CPU = "cpu"
MOST_GPUS = 16384
HOST_GIB = 2000  # of the largest nodes that are common

# Rough rates of one core, which serve only to rank layouts.
CORE_MATMUL, CORE_FLOAT32_MATMUL = 400e9, 80e9  # FLOP/s
CORE_BANDWIDTH, GLOO_RATE = 10e9, 1e9  # bytes a second


@dataclass(frozen=True)
class Machine:
    gpu: Gpu
    count: int
    host_memory: float  # bytes, of a node
    is_host_assumed: bool = False

    @classmethod
    def named(cls, name: str, count: int, per_node: int, host_gib: int | None = None) -> "Machine":
        if name.lower() not in (*GPUS, CPU):
            raise UserError(
                f"There is no GPU named {name} to plan for. {suggest(name.lower(), [*GPUS, CPU])}"
            )
        for option, value in (("gpus", count), ("gpus-per-node", per_node)):
            if type(value) is not int or not 1 <= value <= MOST_GPUS:
                raise UserError(f"--{option} is {value!r}. Give a whole number from 1 to {MOST_GPUS:,}.")
        if host_gib is not None and (type(host_gib) is not int or host_gib < 1):
            raise UserError(f"--host-gib is {host_gib!r}. Give a whole number, 1 or more.")
        if name.lower() == CPU:
            memory = host_gib * GIB if host_gib else psutil.virtual_memory().total
            return cls(_this_cpu(count, memory), count, memory)
        gpu = replace(GPUS[name.lower()], per_node=per_node)
        return cls(gpu, count, (host_gib or HOST_GIB) * GIB, is_host_assumed=host_gib is None)

    @property
    def device(self) -> Device:
        return Device("cpu", self.gpu.memory) if self.gpu.is_cpu else device_of(self.gpu)

    @property
    def usable_host(self) -> float:
        return USABLE * self.host_memory

    def dtype(self, name: str) -> torch.dtype:
        return torch.bfloat16 if name == "auto" and not self.gpu.is_cpu else resolve_dtype(name, "cpu")

    def describe(self, count: int | None = None) -> str:
        count = count or self.count
        noun = "CPU rank" if self.gpu.is_cpu else f"{self.gpu.name.upper()} GPU"
        return f"{count:,} {noun}{'s' if count > 1 else ''}"


def device_of(gpu: Gpu) -> Device:
    """In whole GiB, since cards of one kind differ a little by their driver, and a plan must fit them all."""
    return Device("cuda", gpu.memory // GIB * GIB)


def gpu_named(device_name: str) -> Gpu | None:
    """For a name such as `NVIDIA H100 80GB HBM3`. The PCIe and NVL cards have other rates."""
    words = re.split("[ -]", device_name.lower())
    if "pcie" in words or "nvl" in words:
        return None
    return next((GPUS[word] for word in words if word in GPUS), None)


def _this_cpu(ranks: int, memory: int) -> Gpu:
    """One rank's share of it."""
    cores = (psutil.cpu_count(logical=False) or 1) / ranks
    has_bfloat16 = resolve_dtype("auto", "cpu") == torch.bfloat16
    matmul = cores * (CORE_MATMUL if has_bfloat16 else CORE_FLOAT32_MATMUL / 4)
    return replace(
        H100,
        name=CPU,
        memory=memory // ranks,
        peak=matmul,
        matmul=matmul,
        grouped_matmul=matmul,
        float32_matmul=cores * CORE_FLOAT32_MATMUL,
        triton_matmul=matmul / 2,
        flash=AttentionRates(matmul / 2, matmul / 2),
        cudnn=None,
        bandwidth=cores * CORE_BANDWIDTH,
        nvlink=GLOO_RATE,
        network=GLOO_RATE,
        per_node=ranks,
    )
