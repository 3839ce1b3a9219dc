"""A simulated H100: real `cuda:0` tensors over host memory, so that the CUDA branches run without a GPU.

It checks device placement, kernels' preconditions, host syncs, live memory and operator counts. It says
nothing of real kernels, NCCL, races between streams or fragmentation. Its times are modelled.
It has no `torch.Generator("cuda")`, and it never runs out of memory.

From a test, whose own process stays without the device:

    @on_device                              the test's body runs in a long-lived simulated process
    @on_device(dry=True, eager=True)        see `install` and `eager_regions`
    run(function, *arguments)               the same for any importable function; gives its result
    run_on_ranks(layout, function, ...)     on each of several simulated Ray ranks

In that process, a job on several ranks gets simulated Ray ranks too. From a shell, with `tests` on the path:

    python -m simulated [--dry] [--eager] MODULE_OR_SCRIPT ARGUMENTS

On the device:

    install(dry=False)                      irreversible; call it before Megatron is imported
    with record() as ledger                 every launch, copy, collective and sync, with its modelled time
    with forbid_syncs()                     a host sync on any thread raises SyncError
    with unobserved()                       suspends both of those, on every thread
    with eager_regions()                    torch.compile does nothing
    torch.cuda.memory_allocated()           also max_memory_allocated, reset_peak_memory_stats, mem_get_info
    torch.cuda.graph(...)                   captures; a replay costs the host one launch
    cudnn_shapes                            the distinct problems that cuDNN attention has seen
    kernel_sources()                        of the Triton kernels seen so far, by name
    compile_kernels(80, 90, 100)            really compiles them, and checks their shared memory
"""

from simulated.attention import cudnn_shapes
from simulated.cost import PEAK_FLOPS, Kind, UnknownOperator
from simulated.device import install
from simulated.inductor import eager_regions
from simulated.ledger import Entry, Ledger, SyncError, forbid_syncs, record, unobserved
from simulated.process import on_device, run, run_on_ranks
from simulated.triton_compiler import compile_kernels, kernel_sources

__all__ = [
    "PEAK_FLOPS",
    "Entry",
    "Kind",
    "Ledger",
    "SyncError",
    "UnknownOperator",
    "compile_kernels",
    "cudnn_shapes",
    "eager_regions",
    "forbid_syncs",
    "install",
    "kernel_sources",
    "on_device",
    "record",
    "run",
    "run_on_ranks",
    "unobserved",
]
