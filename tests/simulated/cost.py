"""The cost model of an H100. Its rates are assumptions, fixed so that figures compare.

Only a measurement on a real H100 may replace one.
"""

from enum import StrEnum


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


PEAK_FLOPS = 989e12  # the denominator of MFU
KERNEL_SECONDS = 2e-6
HOST_LAUNCH_SECONDS = 12e-6
COLLECTIVE_SECONDS = 10e-6
MEMORY_BANDWIDTH = 2.6e12
COLLECTIVE_BANDWIDTH = 350e9
COPY_BANDWIDTH = {Kind.PAGEABLE_COPY: 10e9, Kind.PINNED_COPY: 45e9}
FLOP_RATE = {
    Kind.MATMUL: 650e12,
    Kind.GROUPED_MATMUL: 500e12,
    Kind.FLOAT32_MATMUL: 45e12,
    Kind.FLASH_FORWARD: 340e12,
    Kind.FLASH_BACKWARD: 300e12,
    Kind.CUDNN_FORWARD: 620e12,
    Kind.CUDNN_BACKWARD: 520e12,
    Kind.TRITON_MATMUL: 340e12,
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
