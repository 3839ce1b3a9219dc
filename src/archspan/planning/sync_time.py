"""How long new weights take to reach the samplers. Every figure is modelled."""

import math

import torch

from archspan.bridge.architecture import Architecture
from archspan.config.schema import Config
from archspan.device import dtype_name
from archspan.planning.gpus import Gpu
from archspan.rollout.servers.choice import why_merged

PIECE_SECONDS = 25e-6  # the host's, to slice and copy one tensor
# A server's Python, for one tensor: a whole update of 3,147 tiny tensors on a CPU, divided by their number.
LOAD_SECONDS = {"builtin": PIECE_SECONDS, "sglang": 100e-6, "vllm": 210e-6}
CONTROL_SECONDS = 0.1  # a server's pause, its orders, its caches and its resume
FOLDER_RATE = 1e9  # bytes a second, written to a shared file system or read from it


class SyncTime:
    def __init__(self, architecture: Architecture, dtype: torch.dtype, gpu: Gpu) -> None:
        self.architecture, self.dtype, self.gpu = architecture, dtype, gpu
        self.whole_bytes = architecture.parameters * dtype.itemsize

    def seconds(self, config: Config) -> float:
        gpu, rollout, layout = self.gpu, config.rollout, config.parallel
        tensors, sent = self._update(rollout.backend)
        loading = tensors * LOAD_SECONDS[rollout.backend]
        is_split = layout.ranks > layout.dp * layout.cp or layout.ep * layout.etp > 1
        gathering = 0.0
        if is_split or (config.engine.backend == "fsdp" and layout.dp > 1):
            # Every rank gets the whole model. What lies on other nodes crosses the network.
            gathering = sent / (gpu.network if layout.ranks > gpu.per_node else gpu.nvlink)
        if rollout.backend == "builtin":
            return gathering + loading + 4 * sent / gpu.bandwidth

        # A server copies its part, and first fills it with NaN. It loads one bucket while the next travels.
        copying = 2 * sent / rollout.servers.tp / gpu.bandwidth
        if rollout.servers.weights == "folder":
            return CONTROL_SECONDS + 2 * sent / FOLDER_RATE + loading
        travelling = gathering
        if not rollout.shares_gpus:
            gpus = layout.ranks + (rollout.servers.replicas or 1) * rollout.servers.tp
            travelling = sent / (gpu.network if gpus > gpu.per_node else gpu.nvlink)
        return CONTROL_SECONDS + copying + max(travelling, loading + copying)

    def _update(self, backend: str) -> tuple[int, float]:
        """Its tensors and its bytes."""
        architecture, on_cpu = self.architecture, self.gpu.is_cpu
        is_served = backend != "builtin" and architecture.lora is not None
        if is_served and not why_merged(architecture, backend, dtype_name(self.dtype), on_cpu):
            shapes = architecture.adapter_shapes.values()
            return len(shapes), sum(map(math.prod, shapes)) * self.dtype.itemsize
        return len(architecture.shapes), self.whole_bytes
