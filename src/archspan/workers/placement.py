"""Where each rollout server runs."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from archspan.config.rollout import RolloutConfig, ServersConfig
from archspan.config.schema import ClusterConfig
from archspan.errors import UserError
from archspan.rollout.servers.host import Host, ServerHost
from archspan.rollout.servers.replica import Site
from archspan.workers.executor import Place, RankLost

if TYPE_CHECKING:
    from ray import ObjectRef

HOST_TIMEOUT_S = 300


def server_sites(
    config: RolloutConfig, actor_places: Sequence[Place], taken: Sequence[Place], cluster: ClusterConfig
) -> list[Site]:
    """`taken` has the places of all ranks, including those of roles with devices of their own."""
    servers = config.servers
    replicas, has_gpus = servers.replicas or 1, bool(actor_places[0].gpus)
    gpus_a_node = servers.tp // servers.nodes
    if servers.nodes > 1 and not cluster.address:
        raise UserError("rollout.servers.nodes needs a cluster. Set cluster.address.")
    if config.shares_gpus and has_gpus:
        spans = replica_places(actor_places, servers)[: servers.replicas]  # by default, all that fit
    elif cluster.address:
        return [
            _reserve(servers.nodes, gpus_a_node if has_gpus else 0, cluster.wait_s) for _ in range(replicas)
        ]
    elif has_gpus:
        free = Place("", actor_places[0].address, _free_gpus(taken))
        spans = replica_places([free], servers)[:replicas]
    else:
        spans = [[actor_places[0]]] * replicas
    if len(spans) < replicas:
        raise UserError(
            f"rollout.servers needs {replicas} x {servers.tp} GPUs, {gpus_a_node} on each of a replica's "
            f"{servers.nodes} nodes. With placement={servers.placement} there is room for {len(spans)} replicas. "
            "rollout.servers.nodes lets a replica span more."
        )

    def host(place: Place) -> ServerHost:
        return _beside(place) if cluster.address else Host(place.address, place.gpus)

    return [Site([host(place) for place in span], _ranks_at(span, actor_places)) for span in spans]


def replica_places(places: Sequence[Place], servers: ServersConfig) -> list[list[Place]]:
    """As many replicas as these GPUs have room for, each with a place on each of its nodes."""
    return _spans(_gpu_sets(places, servers.tp // servers.nodes), servers.nodes)


def _spans(sets: list[Place], nodes: int) -> list[list[Place]]:
    """Replicas that each take one set of GPUs on each of `nodes` nodes."""
    by_node: dict[str, list[Place]] = {}
    for place in sets:
        by_node.setdefault(place.node, []).append(place)
    spans: list[list[Place]] = []
    for together in itertools.batched(by_node.values(), nodes):
        if len(together) == nodes:
            spans += map(list, zip(*together, strict=False))
    return spans


def _ranks_at(span: list[Place], actor_places: Sequence[Place]) -> tuple[int, ...]:
    gpus = {(place.node, gpu) for place in span for gpu in place.gpus}
    return tuple(
        rank
        for rank, place in enumerate(actor_places)
        if any((place.node, gpu) in gpus for gpu in place.gpus)
    )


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


def _beside(place: Place) -> "RemoteHost":
    import ray

    return RemoteHost(
        ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(place.node, soft=False), 0, place.gpus
    )


def _reserve(nodes: int, gpus: int, wait_s: float) -> Site:
    """`gpus` on each node, or else a core."""
    import ray

    resource, count = ("GPU", gpus) if gpus else ("CPU", 1)
    group = ray.util.placement_group([{resource: count}] * nodes, strategy="STRICT_SPREAD")
    if not group.wait(wait_s):
        where = f"on each of {nodes} nodes" if nodes > 1 else "on one node"
        raise UserError(f"The cluster lacks {count} free {resource}s {where} for a rollout server.")
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
    return Site([RemoteHost(strategy(group, node), gpus, None) for node in range(nodes)])


class RemoteHost:
    """A Host on a node of the cluster. It reserves GPUs, or uses those that are named."""

    def __init__(self, strategy: object, reserved: int, named: list[str] | None) -> None:
        import ray

        remote_host = ray.remote(num_cpus=0, num_gpus=reserved, scheduling_strategy=strategy)(_ActorHost)
        self.actor = remote_host.remote(named)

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

    def wait_for(self, path: Path) -> None:
        self._get(self.actor.wait_for.remote(path))

    def free_port(self) -> tuple[str, int]:
        return self._get(self.actor.free_port.remote())

    def last_words(self) -> str | None:
        return self._get(self.actor.last_words.remote())

    def stop(self) -> None:
        with contextlib.suppress(RankLost):
            self._get(self.actor.stop.remote())
