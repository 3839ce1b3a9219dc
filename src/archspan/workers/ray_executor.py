"""Ranks as Ray actors, on a private local Ray or on the user's cluster."""

import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from archspan.config.schema import ClusterConfig
from archspan.errors import RunError, UserError
from archspan.workers import local_ray
from archspan.workers.executor import RankLost
from archspan.workers.ray_rank import Failure, Rank, send_tensors_as_arrays

START_S = 600  # for a rank to import its libraries, which is slow on a network file system
CAUSE_S = 3  # for the rank that caused a broken connection to report why


class RayExecutor:
    def __init__(self, size: int, together: int, cluster: ClusterConfig, timeout_s: float) -> None:
        self.size, self.timeout_s, self.broken = size, timeout_s, False
        self.actors: list[Any] = []
        with ExitStack() as stack:
            self._connect(cluster, stack)
            found = "GPU" if self.ray.cluster_resources().get("GPU") else "CPU"
            self.resource = {"cuda": "GPU", "cpu": "CPU"}.get(cluster.device, found)
            self._start_actors(self._reserve(together, cluster.wait_s), together)
            self._join()
            self.stack = stack.pop_all()

    def _connect(self, cluster: ClusterConfig, stack: ExitStack) -> None:
        address = cluster.address
        os.environ.update(local_ray.QUIET)
        if address is None:
            gpus = 0 if cluster.device == "cpu" else torch.cuda.device_count()
            if 0 < gpus < self.size:
                raise UserError(f"The layout needs {self.size} GPUs, and this machine has {gpus}.")
            os.environ.update(local_ray.PRIVATE)
            private = local_ray.LocalRay(self.size, gpus)
            stack.callback(private.close)
        import ray

        self.ray = ray
        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            with warnings.catch_warnings(action="ignore"):
                ray.init(address or private.address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise UserError(
                f"There is no Ray cluster to join at cluster.address={address}: {error}"
            ) from None
        stack.callback(ray.shutdown)  # which ends our actors, and frees their places
        send_tensors_as_arrays()
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray replaces it with one that does not save

    def _reserve(self, together: int, wait_s: float) -> Any:
        ray, resource = self.ray, self.resource
        group = ray.util.placement_group([{resource: together}] * (self.size // together), strategy="PACK")
        if not group.wait(wait_s):
            nodes = [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]
            raise UserError(
                f"The layout needs {self.size} {resource}s, with {together} together on a node for tp. "
                f"The cluster's nodes have {nodes}, of which {ray.available_resources().get(resource, 0):g} "
                "are free. Add nodes or shrink `parallel`; raise cluster.wait_s if nodes are on their way."
            )
        return group

    def _start_actors(self, group: Any, together: int) -> None:
        ray = self.ray
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        actor = ray.remote(num_cpus=int(self.resource == "CPU"), num_gpus=int(self.resource == "GPU"))(Rank)
        for bundle in sorted(nodes, key=lambda bundle: (nodes[bundle], bundle)):  # neighbours share a node
            strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, bundle)
            self.actors += [actor.options(scheduling_strategy=strategy).remote() for _ in range(together)]

    def _join(self) -> None:
        places = self.places = self._gather([actor.place.remote() for actor in self.actors], START_S)
        nodes = [node for node, _, _ in places]
        address = places[0][1]
        host = (address, self._gather([self.actors[0].host_store.remote(address)], START_S)[0])
        joining = []
        for rank, (actor, node) in enumerate(zip(self.actors, nodes, strict=True)):
            neighbours = [gpus for other, _, gpus in places if other == node]
            local = nodes[:rank].count(node)
            timeout_s = max(self.timeout_s, START_S)
            joining.append(actor.join.remote(host, rank, self.size, neighbours, local, timeout_s))
        self._gather(joining, START_S)

    def build(self, factory: Callable[[], object]) -> None:
        self._gather([actor.build.remote(factory) for actor in self.actors], max(self.timeout_s, START_S))

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]], collective: bool = True) -> list[Any]:
        calls = [actor.run.remote(method, own) for actor, own in zip(self.actors, arguments, strict=True)]
        return self._gather(calls, self.timeout_s, collective)

    def drain(self, method: str) -> Iterator[tuple[int, Any]]:
        pending = {actor.run.remote(method, ()): rank for rank, actor in enumerate(self.actors)}
        while pending:
            rank, result = self._next(pending, self.timeout_s, collective=False)
            if result is not None:
                pending[self.actors[rank].run.remote(method, ())] = rank
                yield rank, result

    def _gather(self, calls: list[Any], timeout_s: float, collective: bool = True) -> list[Any]:
        pending, results = {call: rank for rank, call in enumerate(calls)}, [None] * len(calls)
        while pending:
            rank, results[rank] = self._next(pending, timeout_s, collective)
        return results

    def _next(self, pending: dict[Any, int], timeout_s: float, collective: bool) -> tuple[int, Any]:
        """The first answer. A failure is raised at once, since the other ranks may be waiting for that one."""
        deadline, symptom, self.broken = time.monotonic() + timeout_s, None, True
        while pending:
            ready, _ = self.ray.wait(list(pending), timeout=max(0, deadline - time.monotonic()))
            if not ready:
                break
            rank = pending.pop(ready[0])
            try:
                result = self.ray.get(ready[0])
            except self.ray.exceptions.RayTaskError as error:
                raise RunError(f"Rank {rank} failed.\n{error}") from None
            except self.ray.exceptions.RayError as error:
                raise RankLost(
                    f"Rank {rank} died ({type(error).__name__}). If its machine ran out of memory, lower "
                    "engine.max_tokens_per_microbatch."
                ) from None
            if isinstance(result, Failure) and not result.lost_peer:
                self.broken = collective
                raise result.error
            if isinstance(result, Failure):
                symptom, deadline = result, min(deadline, time.monotonic() + CAUSE_S)
            elif symptom is None:
                self.broken = False
                return rank, result
        if symptom:
            raise RankLost(f"The ranks lost touch. {symptom.error}")
        raise RankLost(
            f"Rank {', '.join(map(str, sorted(pending.values())))} gave no answer within {timeout_s:g} s "
            "(trainer.worker_timeout_s)."
        )

    def close(self) -> None:
        self.stack.close()
