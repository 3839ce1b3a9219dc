"""What an operator costs on the simulated H100, at the rates that `archspan plan` assumes."""

from enum import StrEnum

from archspan.planning.gpus import COLLECTIVE_SECONDS, H100, KERNEL_SECONDS, LAUNCH_SECONDS


class Kind(StrEnum):
    MATMUL = "matmul"
    GROUPED_MATMUL = "grouped matmul"
    FLOAT32_MATMUL = "float32 matmul"
    FLASH_FORWARD = "flash forward"
    FLASH_BACKWARD = "flash backward"
    CUDNN_FORWARD = "cuDNN forward"
    CUDNN_BACKWARD = "cuDNN backward"
    TRITON_MATMUL = "Triton matmul"  # a Triton kernel that calls tl.dot, as attention does
    ELEMENTWISE = "element-wise"  # also reductions, gathers and all else that is bound by memory
    COLLECTIVE = "collective"
    PAGEABLE_COPY = "pageable copy"
    PINNED_COPY = "pinned copy"
    SYNC = "sync"
    GRAPH_LAUNCH = "graph launch"  # the host's part of a replay; the kernels have their own entries
    UNKNOWN = "unknown"


class UnknownOperator(Exception):
    """The cost model has no class for an operator."""


PEAK_FLOPS = H100.peak  # the denominator of MFU
HOST_LAUNCH_SECONDS = LAUNCH_SECONDS
MEMORY_BANDWIDTH = H100.bandwidth
COLLECTIVE_BANDWIDTH = H100.nvlink
COPY_BANDWIDTH = {Kind.PAGEABLE_COPY: H100.pageable_copy, Kind.PINNED_COPY: H100.pinned_copy}
assert H100.cudnn is not None
FLOP_RATE = {
    Kind.MATMUL: H100.matmul,
    Kind.GROUPED_MATMUL: H100.grouped_matmul,
    Kind.FLOAT32_MATMUL: H100.float32_matmul,
    Kind.FLASH_FORWARD: H100.flash.forward,
    Kind.FLASH_BACKWARD: H100.flash.backward,
    Kind.CUDNN_FORWARD: H100.cudnn.forward,
    Kind.CUDNN_BACKWARD: H100.cudnn.backward,
    Kind.TRITON_MATMUL: H100.triton_matmul,
}


def matmul_kind(itemsize: int) -> Kind:
    return Kind.MATMUL if itemsize <= 2 else Kind.FLOAT32_MATMUL


def seconds(kind: Kind, nbytes: float, flops: float) -> float:
    if kind in (Kind.SYNC, Kind.GRAPH_LAUNCH):
        return 0.0
    if kind is Kind.COLLECTIVE:
        return COLLECTIVE_SECONDS + nbytes / COLLECTIVE_BANDWIDTH
    if kind in COPY_BANDWIDTH:
        return nbytes / COPY_BANDWIDTH[kind]
    if kind is Kind.ELEMENTWISE:
        return KERNEL_SECONDS + nbytes / MEMORY_BANDWIDTH
    return KERNEL_SECONDS + max(nbytes / MEMORY_BANDWIDTH, flops / FLOP_RATE[kind])
