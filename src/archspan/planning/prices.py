"""What a kernel or a collective costs a rank, by the rules of the simulated device, and between nodes."""

from dataclasses import dataclass
from typing import NamedTuple

from archspan.config.layout import Layout
from archspan.planning.gpus import COLLECTIVE_SECONDS, KERNEL_SECONDS, Gpu


@dataclass(slots=True)
class Cost:
    compute: float = 0  # seconds
    communication: float = 0  # seconds, none of which is taken to overlap
    launches: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.compute + other.compute,
            self.communication + other.communication,
            self.launches + other.launches,
        )

    def __sub__(self, other: "Cost") -> "Cost":
        return self + other * -1

    def __mul__(self, times: float) -> "Cost":
        return Cost(self.compute * times, self.communication * times, self.launches * times)

    @property
    def seconds(self) -> float:
        return self.compute + self.communication


class Peers(NamedTuple):
    """A process group: `size` ranks that are `stride` apart."""

    size: int
    stride: int = 1


def peers_of(layout: Layout) -> dict[str, Peers]:
    """Megatron orders ranks as tp, cp, dp, pp, and for experts as etp, ep, dp, pp."""
    stage, experts = layout.ranks // layout.pp, layout.ep * layout.etp
    return {
        "tp": Peers(layout.tp),
        "cp": Peers(layout.cp, layout.tp),
        "replicas": Peers(layout.dp * layout.cp, layout.tp),
        "experts": Peers(experts),
        "expert replicas": Peers(stage // experts, experts),
        "pp": Peers(layout.pp, stage),
    }


@dataclass(frozen=True)
class Prices:
    gpu: Gpu

    def kernels(self, nbytes: float, launches: float = 1) -> Cost:
        return Cost(launches * KERNEL_SECONDS + nbytes / self.gpu.bandwidth, 0, launches)

    def arithmetic(self, flops: float, rate: float, nbytes: float = 0, launches: float = 1) -> Cost:
        return Cost(launches * KERNEL_SECONDS + max(flops / rate, nbytes / self.gpu.bandwidth), 0, launches)

    def collective(self, peers: Peers, nbytes: float, is_all_to_all: bool = False) -> Cost:
        """Between nodes, a ring spreads its bytes over the adapters of the group's ranks on each node.

        In an all-to-all, each rank sends through its own adapter all that is for other nodes.
        """
        if peers.size == 1:
            return Cost()
        gpu = self.gpu
        on_node = min(peers.size, max(1, gpu.per_node / peers.stride))
        seconds = nbytes / gpu.nvlink
        if is_all_to_all:
            seconds = max(seconds, nbytes * (1 - on_node / peers.size) / gpu.network)
        elif on_node < peers.size:
            seconds = max(seconds, nbytes * (1 - 1 / peers.size) / (on_node * gpu.network))
        return Cost(0, COLLECTIVE_SECONDS + seconds, 1)

    def send(self, peers: Peers, nbytes: float) -> Cost:
        """To a neighbour in the group."""
        is_on_one_node = peers.size * peers.stride <= self.gpu.per_node
        rate = self.gpu.nvlink if is_on_one_node else self.gpu.network
        return Cost(0, COLLECTIVE_SECONDS + nbytes / rate, 1)
