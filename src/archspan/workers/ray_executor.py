"""A group of ranks as Ray actors."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from archspan.config.layout import Layout
from archspan.errors import RunError
from archspan.workers.executor import Call, Place, RankLost
from archspan.workers.ray_rank import Failure, Rank
from archspan.workers.ray_session import RaySession

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle
    from ray.util.placement_group import PlacementGroup

START_S = 600  # for a rank to import its libraries, which is slow on a network file system
CAUSE_S = 3  # for the rank that caused a broken connection to report why


class RayExecutor:
    """Its ranks end with the session."""

    def __init__(
        self,
        session: RaySession,
        layout: Layout,
        timeout_s: float,
        name: str | None = None,
        beside: Sequence[Place] | None = None,
    ) -> None:
        """The ranks reserve devices, or else use those at `beside`. Messages call them by their `name`."""
        self.size, self.timeout_s, self.broken = layout.ranks, timeout_s, False
        self.prefix = f"The {name}'s ranks: " if name else ""
        self.reservation: PlacementGroup | None = None
        if beside is None:
            whose = f"The {name}'s layout" if name else "The layout"
            self.reservation = session.reserve(layout.ranks, layout.tp, whose)
            self.actors = _start_reserved(self.reservation, session.resource, layout.tp)
            self.places: list[Place] = self._gather([actor.place.remote() for actor in self.actors], START_S)
        else:
            self.places = list(beside)
            self.actors = _start_beside(beside)
        self._join()

    def _join(self) -> None:
        address = self.places[0].address
        ports: list[int] = self._gather([self.actors[0].host_store.remote(address)], START_S)
        timeout_s = max(self.timeout_s, START_S)
        joining = [
            actor.join.remote(self.places, rank, ports[0], timeout_s)
            for rank, actor in enumerate(self.actors)
        ]
        self._gather(joining, START_S)

    def build(self, factory: Callable[[], object]) -> None:
        self._gather([actor.build.remote(factory) for actor in self.actors], max(self.timeout_s, START_S))

    def run[T, R](self, calls: Sequence[Call[T, R]], collective: bool) -> list[R]:
        answers = [actor.run.remote(call) for actor, call in zip(self.actors, calls, strict=False)]
        return self._gather(answers, self.timeout_s, collective)

    def repeat[T, R](
        self, call: Call[T, R], again: Callable[[R], bool], together: int
    ) -> Iterator[tuple[int, R]]:
        pending = {actor.run.remote(call): rank for rank, actor in enumerate(self.actors)}
        answered: Counter[int] = Counter()  # in each run, by its first rank
        result: R
        while pending:
            rank, result = self._next(pending, self.timeout_s, collective=together > 1)
            first = rank - rank % together
            answered[first] = (answered[first] + 1) % together
            if not answered[first] and again(result):
                pending |= {
                    self.actors[peer].run.remote(call): peer for peer in range(first, first + together)
                }
            yield rank, result

    def _gather[R](self, answers: "list[ObjectRef[R]]", timeout_s: float, collective: bool = True) -> list[R]:
        pending = {answer: rank for rank, answer in enumerate(answers)}
        results: dict[int, R] = {}
        while pending:
            rank, results[rank] = self._next(pending, timeout_s, collective)
        return [results[rank] for rank in range(len(answers))]

    def _next[R](
        self, pending: "dict[ObjectRef[R], int]", timeout_s: float, collective: bool
    ) -> tuple[int, R]:
        """The first answer. A failure is raised at once, since the other ranks may be waiting for that one."""
        import ray

        self.broken = True  # until an answer shows otherwise
        deadline = time.monotonic() + timeout_s
        symptom: Failure | None = None
        while pending:
            ready, _ = ray.wait(list(pending), timeout=max(0, deadline - time.monotonic()))
            if not ready:
                break
            rank = pending.pop(ready[0])
            try:
                result = ray.get(ready[0])
            except ray.exceptions.RayTaskError as error:
                raise RunError(f"{self.prefix}Rank {rank} failed.\n{error}") from None
            except ray.exceptions.RayError as error:
                raise RankLost(
                    f"{self.prefix}Rank {rank} died ({type(error).__name__}). If its machine ran out of "
                    "memory, lower engine.max_tokens_per_microbatch."
                ) from None
            if isinstance(result, Failure) and not result.lost_peer:
                self.broken = collective
                raise type(result.error)(f"{self.prefix}{result.error}")
            if isinstance(result, Failure):
                symptom = result
                deadline = min(deadline, time.monotonic() + CAUSE_S)
            elif symptom is None:
                self.broken = False
                return rank, result
        if symptom:
            raise RankLost(f"{self.prefix}The ranks lost touch. {symptom.error}")
        silent = ", ".join(map(str, sorted(pending.values())))
        raise RankLost(
            f"{self.prefix}Rank {silent} gave no answer within {timeout_s:g} s (trainer.worker_timeout_s)."
        )


def _start_reserved(reservation: "PlacementGroup", resource: str, per_bundle: int) -> "list[ActorHandle]":
    import ray

    if resource == "GPU":
        remote_rank = ray.remote(num_cpus=0, num_gpus=1)(Rank)
    else:
        remote_rank = ray.remote(num_cpus=1, num_gpus=0)(Rank)
    nodes = ray.util.placement_group_table(reservation)["bundles_to_node_id"]
    actors = []
    for bundle in sorted(nodes, key=lambda bundle: (nodes[bundle], bundle)):  # neighbours share a node
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(reservation, bundle)
        actors += [remote_rank.options(scheduling_strategy=strategy).remote() for _ in range(per_bundle)]
    return actors


def _start_beside(places: Sequence[Place]) -> "list[ActorHandle]":
    """They reserve nothing. Each is told its GPU when it joins."""
    import ray

    remote_rank = ray.remote(num_cpus=0, num_gpus=0)(Rank)
    actors = []
    for place in places:
        strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(place.node, soft=False)
        actors.append(remote_rank.options(scheduling_strategy=strategy).remote())
    return actors
