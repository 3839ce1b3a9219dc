"""Where each rollout server runs."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from archspan.config.rollout import RolloutConfig
from archspan.config.schema import ClusterConfig
from archspan.errors import UserError
from archspan.rollout.servers.host import Host
from archspan.workers.executor import Place, RankLost

if TYPE_CHECKING:
    from ray import ObjectRef

HOST_TIMEOUT_S = 300


def server_hosts(
    config: RolloutConfig, actor_places: Sequence[Place], taken: Sequence[Place], cluster: ClusterConfig
) -> "list[Host | RemoteHost]":
    """`taken` has the places of all ranks, including those of roles with devices of their own."""
    servers = config.servers
    replicas, has_gpus = servers.replicas or 1, bool(actor_places[0].gpus)
    if config.shares_gpus and has_gpus:
        places = _gpu_sets(actor_places, servers.tp)[: servers.replicas]  # by default, all that fit
    elif cluster.address:
        gpus = servers.tp if has_gpus else 0
        return [RemoteHost(None, gpus, cluster.wait_s) for _ in range(replicas)]
    elif has_gpus:
        free = Place("", actor_places[0].address, _free_gpus(taken))
        places = _gpu_sets([free], servers.tp)[:replicas]
    else:
        places = [actor_places[0]] * replicas
    if len(places) < replicas:
        raise UserError(
            f"rollout.servers needs {replicas} x {servers.tp} GPUs, each replica's on one node. "
            f"With placement={servers.placement} there is room for {len(places)} replicas."
        )
    if cluster.address:
        return [RemoteHost(place, 0, cluster.wait_s) for place in places]
    return [Host(place.address, place.gpus) for place in places]


def _free_gpus(taken: Sequence[Place]) -> list[str]:
    """On this machine."""
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        visible = listed.split(",")
    else:
        visible = [str(index) for index in range(torch.cuda.device_count())]
    in_use = {gpu for place in taken for gpu in place.gpus}
    return [gpu for gpu in visible if gpu not in in_use]


def _gpu_sets(places: Sequence[Place], tp: int) -> list[Place]:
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

        strategies = ray.util.scheduling_strategies
        if place:
            strategy = strategies.NodeAffinitySchedulingStrategy(place.node, soft=False)
        else:
            resource, count = ("GPU", gpus) if gpus else ("CPU", 1)
            group = ray.util.placement_group([{resource: count}])
            if not group.wait(wait_s):
                raise UserError(
                    f"The cluster has no node with {count} free {resource}s for a rollout server."
                )
            strategy = strategies.PlacementGroupSchedulingStrategy(group)
        remote_host = ray.remote(num_cpus=0, num_gpus=gpus, scheduling_strategy=strategy)(_ActorHost)
        self.actor = remote_host.remote(place.gpus if place else None)

    def _get(self, call: "ObjectRef") -> Any:
        """Ray does not type an actor's results."""
        import ray

        try:
            return ray.get(call, timeout=HOST_TIMEOUT_S)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise RankLost(f"A rollout server's node was lost ({type(error).__name__}).") from None

    def start(self, python: str | None, arguments: list[str], variables: dict[str, str], log: Path) -> str:
        return self._get(self.actor.start.remote(python, arguments, variables, log))

    def last_words(self) -> str | None:
        return self._get(self.actor.last_words.remote())

    def stop(self) -> None:
        with contextlib.suppress(RankLost):
            self._get(self.actor.stop.remote())
