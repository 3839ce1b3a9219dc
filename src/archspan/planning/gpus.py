"""The GPUs that a job can be planned for. Their rates are assumptions, and none is measured.

The H100's are those of the simulated device, fixed so that figures compare: only a measurement on a real H100 may
replace one. The others' are the H100's, scaled by the ratio of the makers' published peaks for the SXM cards.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

KERNEL_SECONDS = 2e-6  # on the device, beyond a kernel's work
LAUNCH_SECONDS = 12e-6  # on the host, for each kernel
COLLECTIVE_SECONDS = 10e-6  # beyond its bytes


class AttentionRates(NamedTuple):
    """FLOP/s."""

    forward: float
    backward: float

    def scaled(self, factor: float) -> "AttentionRates":
        return AttentionRates(self.forward * factor, self.backward * factor)


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """Arithmetic is in FLOP/s, in bfloat16 unless its name says otherwise. Transfers are in bytes a second."""

    name: str
    memory: int  # bytes, as torch reports them
    peak: float  # the maker's figure, without sparsity
    matmul: float
    grouped_matmul: float
    float32_matmul: float
    triton_matmul: float
    flash: AttentionRates
    cudnn: AttentionRates | None  # None where the product does not use cuDNN's attention
    has_grouped_matmul: bool = True  # without it, each expert has a matmul of its own
    bandwidth: float  # of its memory
    nvlink: float  # to the other GPUs of its node, one way
    network: float  # to other nodes, one way, with an adapter for each GPU
    pinned_copy: float  # to or from the host
    pageable_copy: float = 10e9
    per_node: int = 8

    @property
    def is_cpu(self) -> bool:
        """A CPU can stand in for one, with its own rough rates."""
        return self.name == "cpu"


H100 = Gpu(
    name="h100",
    memory=85 * 10**9,
    peak=989e12,
    matmul=650e12,
    grouped_matmul=500e12,
    float32_matmul=45e12,
    triton_matmul=340e12,
    flash=AttentionRates(340e12, 300e12),
    cudnn=AttentionRates(620e12, 520e12),
    bandwidth=2.6e12,
    nvlink=350e9,
    network=45e9,
    pinned_copy=45e9,
)


def _like_h100(
    name: str, memory: float, tflops: float, float32_tflops: float, tb_per_s: float, nvlink_gb_per_s: float
) -> Gpu:
    """From published peaks. An H100's are 989 and 67 TFLOP/s, 3.35 TB/s, and 900 GB/s."""
    factor = tflops * 1e12 / H100.peak
    assert H100.cudnn is not None
    return replace(
        H100,
        name=name,
        memory=round(memory),
        peak=tflops * 1e12,
        matmul=H100.matmul * factor,
        grouped_matmul=H100.grouped_matmul * factor,
        float32_matmul=H100.float32_matmul * float32_tflops / 67,
        triton_matmul=H100.triton_matmul * factor,
        flash=H100.flash.scaled(factor),
        cudnn=H100.cudnn.scaled(factor),
        bandwidth=H100.bandwidth * tb_per_s / 3.35,
        nvlink=H100.nvlink * nvlink_gb_per_s / 900,
    )


# FlashAttention-2 was written for the A100, and reaches there the share of the peak that cuDNN has on an H100.
# The network is 200 Gb/s where the others' is 400, and PCIe is one generation older.
A100 = replace(
    _like_h100("a100", 85e9, tflops=312, float32_tflops=19.5, tb_per_s=2.039, nvlink_gb_per_s=600),
    flash=AttentionRates(195e12, 165e12),
    cudnn=None,
    has_grouped_matmul=False,
    network=H100.network / 2,
    pinned_copy=H100.pinned_copy / 2,
)
H200 = _like_h100("h200", 150e9, tflops=989, float32_tflops=67, tb_per_s=4.8, nvlink_gb_per_s=900)
# FlashAttention-2 has none of the instructions that make a B200's matmuls faster.
B200 = replace(
    _like_h100("b200", 191.5e9, tflops=2250, float32_tflops=75, tb_per_s=7.7, nvlink_gb_per_s=1800),
    flash=H100.flash,
)

GPUS = {gpu.name: gpu for gpu in (A100, H100, H200, B200)}
