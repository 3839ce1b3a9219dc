"""Where each rollout server runs."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import torch

from archspan.config.rollout import RolloutConfig
from archspan.config.schema import ClusterConfig
from archspan.errors import UserError
from archspan.rollout.servers.host import Host
from archspan.workers.executor import Place, RankLost

HOST_TIMEOUT_S = 300


def server_hosts(config: RolloutConfig, places: Sequence[Place], cluster: ClusterConfig) -> list[Any]:
    servers, on_cluster, wait_s = config.servers, cluster.address is not None, cluster.wait_s
    if config.shares_gpus and places[0].gpus:
        sets = _beside_ranks(places, servers.tp)
    elif on_cluster:
        return [
            RemoteHost(None, servers.tp * bool(places[0].gpus), wait_s) for _ in range(servers.replicas or 1)
        ]
    elif places[0].gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(
            map(str, range(torch.cuda.device_count()))
        )
        free = [gpu for gpu in visible.split(",") if all(gpu not in place.gpus for place in places)]
        sets = _beside_ranks([Place("", places[0].address, [gpu]) for gpu in free], servers.tp)[
            : servers.replicas or 1
        ]
    else:
        sets = [places[0]] * (servers.replicas or 1)
    if len(sets) < (servers.replicas or 1):
        raise UserError(
            f"rollout.servers needs {servers.replicas or 1} x {servers.tp} GPUs, each replica's on one node. "
            f"With placement={servers.placement} there is room for {len(sets)} replicas."
        )
    chosen = sets[: servers.replicas]
    return [
        RemoteHost(place, 0, wait_s) if on_cluster else Host(place.address, place.gpus) for place in chosen
    ]


def _beside_ranks(places: Sequence[Place], tp: int) -> list[Place]:
    """Sets of `tp` GPUs that share a node."""
    sets = []
    for node, address in dict.fromkeys((place.node, place.address) for place in places):
        gpus = [gpu for place in places if place.node == node for gpu in place.gpus]
        sets += [Place(node, address, gpus[first : first + tp]) for first in range(0, len(gpus) - tp + 1, tp)]
    return sets


class _ActorHost(Host):
    def __init__(self, gpus: list[str] | None) -> None:
        import ray

        super().__init__(ray.util.get_node_ip_address(), gpus)


class RemoteHost:
    """A Host on a node of the cluster: beside the ranks at `place`, or else on GPUs of its own."""

    def __init__(self, place: Place | None, gpus: int, wait_s: float) -> None:
        import ray

        self.ray, strategies = ray, ray.util.scheduling_strategies
        if place:
            strategy = strategies.NodeAffinitySchedulingStrategy(place.node, soft=False)
        else:
            group = ray.util.placement_group([{"GPU": gpus} if gpus else {"CPU": 1}])
            if not group.wait(wait_s):
                raise UserError(
                    f"The cluster has no node with {gpus or 1} free {'GPU' if gpus else 'CPU'}s for a rollout server."
                )
            strategy = strategies.PlacementGroupSchedulingStrategy(group)
        self.actor = ray.remote(num_cpus=0, num_gpus=gpus, scheduling_strategy=strategy)(_ActorHost).remote(
            place and place.gpus
        )

    def _get(self, call: Any) -> Any:
        try:
            return self.ray.get(call, timeout=HOST_TIMEOUT_S)
        except self.ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except self.ray.exceptions.RayError as error:
            raise RankLost(f"A rollout server's node was lost ({type(error).__name__}).") from None

    def start(self, *arguments: Any) -> str:
        return self._get(self.actor.start.remote(*arguments))

    def last_words(self) -> str | None:
        return self._get(self.actor.last_words.remote())

    def stop(self) -> None:
        with contextlib.suppress(RankLost):
            self._get(self.actor.stop.remote())
