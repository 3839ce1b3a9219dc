"""Scores a model on the validation set, with mean@k and pass@k for each data source."""

import math
from collections.abc import Iterator
from statistics import NormalDist, fmean, stdev

from archspan.config.schema import Config
from archspan.errors import UserError
from archspan.trainer import console
from archspan.trainer.collector import Collector
from archspan.trainer.job import RlJob
from archspan.trainer.metrics import Scores
from archspan.types import JsonObject
from archspan.workers.group import Workers

Z = NormalDist().inv_cdf(0.975)
PASS_MARK = 1.0


def evaluate(config: Config) -> list[JsonObject]:
    if not config.data.val:
        raise UserError("There is nothing to evaluate. Set data.val.")
    if config.is_teacher_alone and not config.has_reward:
        raise UserError(
            "Evaluation scores with a reward, and this config has only a teacher. Set reward.function."
        )
    console.note(f"Scoring {config.model.path}.")
    with (
        RlJob(config, training=False) as job,
        Workers(config, job.roles, job.bridges, planner=job.memory_planner()) as workers,
        Collector(job, workers) as collector,
    ):
        scores = Scores(config.rollout.val_samples, job.val.overlong_by_source, floors={})
        for episodes in collector.validation():
            scores.add(episodes)
    if scores.failed or scores.overlong:
        console.note(
            f"The reward failed for {scores.failed} samples, and {scores.overlong} rows are overlong. "
            f"They count as not passed, with a reward of {scores.floors['reward']:g}."
        )
    return [
        {"data_source": source} | record
        for source, named in scores.by_source().items()
        for record in _measures(named, config.rollout.val_samples)
    ]


def _measures(named: dict[str, list[list[float]]], samples: int) -> Iterator[JsonObject]:
    for name, rows in named.items():
        yield {"measure": f"{name} mean@{samples}"} | estimate([fmean(row) for row in rows])
    judged = named.get("acc") or named["reward"]
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        if chances := [
            pass_at(k, len(row), sum(v >= PASS_MARK for v in row)) for row in judged if len(row) >= k
        ]:
            yield {"measure": f"pass@{k}"} | estimate(chances)


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples include one that passed (Chen et al. 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def estimate(values: list[float]) -> JsonObject:
    """The mean over rows, its standard error, and a 95% interval: Wilson's for zeros and ones, else the normal."""
    count, mean = len(values), fmean(values)
    error = stdev(values) / math.sqrt(count) if count > 1 else None
    if set(values) <= {0, 1}:
        shrink = 1 + Z**2 / count
        middle = (mean + Z**2 / (2 * count)) / shrink
        half = Z * math.sqrt(mean * (1 - mean) / count + Z**2 / (4 * count**2)) / shrink
    elif error is not None:
        middle, half = mean, Z * error
    else:
        return {"value": mean, "stderr": None, "low": None, "high": None, "rows": count}
    return {"value": mean, "stderr": error, "low": middle - half, "high": middle + half, "rows": count}
