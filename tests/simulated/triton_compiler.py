"""Remembers every Triton kernel that was launched, and compiles them for real GPUs."""

from dataclasses import dataclass
from typing import Any

SHARED_MEMORY = {80: 166_912, 90: 232_448, 100: 232_448}  # the most that one block may use, in bytes


@dataclass
class Specialization:
    function: Any  # a JITFunction
    signature: dict[str, str]
    constants: dict[str, Any]
    hints: dict[tuple[int, ...], Any]  # which arguments are multiples of 16
    options: dict[str, Any]

    def __post_init__(self) -> None:
        self.key = repr((self.function.src, self.signature, self.constants, self.hints, self.options))


_seen: dict[str, Specialization] = {}


def remember(kernel: Specialization) -> None:
    _seen[kernel.key] = kernel


def _named_kernels() -> dict[str, Specialization]:
    """Names repeat between graphs, so each gets a number."""
    return {f"{kernel.function.__name__}#{index}": kernel for index, kernel in enumerate(_seen.values())}


def kernel_sources() -> dict[str, str]:
    return {name: kernel.function.src for name, kernel in _named_kernels().items()}


def compile_kernels(*architectures: int, matching: str = "") -> dict[tuple[str, int], int]:
    """Compile the kernels whose names contain `matching`, by default for all three architectures.

    Gives the bytes of shared memory for each name and architecture. Triton keeps the binaries on disk.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    shared = {}
    for name, kernel in _named_kernels().items():
        if matching not in name:
            continue
        source = triton.compiler.ASTSource(kernel.function, kernel.signature, kernel.constants, kernel.hints)
        for architecture in architectures or SHARED_MEMORY:
            binary = triton.compile(
                source, target=GPUTarget("cuda", architecture, 32), options=kernel.options
            )
            needed, limit = binary.metadata.shared, SHARED_MEMORY[architecture]
            assert needed <= limit, (
                f"{name} needs {needed} bytes of shared memory; sm_{architecture} has {limit}."
            )
            shared[name, architecture] = needed
    return shared
