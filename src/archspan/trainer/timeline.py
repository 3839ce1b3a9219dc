"""A step's timeline as the run folder keeps it: a lane for the controller, each server, rollout worker and rank."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from archspan.rollout.busy import Interval, union
from archspan.rollout.worker import WorkerTimes
from archspan.types import JsonObject
from archspan.workers.group import RankStep
from archspan.workers.roles import ACTOR
from archspan.workers.stopwatch import PASSES, RESOLUTION

SHORTEST_PAUSE = 3  # in parts of the step
MOST_RANKS_WITH_PASSES = 32  # with more, only the total of each rank's passes is kept


@dataclass(frozen=True)
class RolloutTimes:
    workers: Sequence[WorkerTimes] = ()
    server_urls: Sequence[str] = ()


def timeline(
    seconds: float, phases: Mapping[str, list[Interval]], ranks: Sequence[RankStep], rollout: RolloutTimes
) -> JsonObject:
    """A lane has each activity's starts and ends by turns, counted in `parts` of the step."""

    def lane(name: str, busy: Mapping[str, Iterable[Interval]]) -> JsonObject:
        edges = {activity: _edges(intervals, seconds) for activity, intervals in busy.items()}
        return {"name": name, "busy": {activity: own for activity, own in edges.items() if own}}

    lanes = [lane("controller", phases)]
    for index, url in enumerate(rollout.server_urls):
        requests = [interval for worker in rollout.workers for interval in worker.servers.get(url, ())]
        lanes.append(lane(f"server {index}", {"sample": requests}))
    lanes += [lane(f"rollout worker {index}", worker.own) for index, worker in enumerate(rollout.workers)]
    for rank in ranks:
        busy = dict(rank.times.busy)
        if len(ranks) > MOST_RANKS_WITH_PASSES:
            busy.pop(PASSES, None)
        name = f"rank {rank.rank}" if rank.group == ACTOR else f"{rank.group} rank {rank.rank}"
        lanes.append(lane(name, busy) | _facts(rank))
    return {"seconds": _rounded(seconds), "parts": RESOLUTION, "lanes": lanes}


def _edges(intervals: Iterable[Interval], seconds: float) -> list[int]:
    part = seconds / RESOLUTION
    joined = union(intervals, 0, seconds, gap=SHORTEST_PAUSE * part)
    return [round(edge / part) for interval in joined for edge in interval]


def _facts(rank: RankStep) -> JsonObject:
    return {
        "group": rank.group,
        "stage": rank.stage,
        "replica": rank.replica,
        "passes_s": _rounded(rank.times.passes_s),
        "replica_tflop": _rounded(rank.replica_flops / 1e12),
        "matmul_tflop_per_s": rank.matmul_rate and _rounded(rank.matmul_rate / 1e12),
    }


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
