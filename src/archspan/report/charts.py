"""Which curves go in which chart, with their names and colours."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from archspan.report.run import Run
from archspan.report.series import Series
from archspan.types import JsonObject


class Chart(NamedTuple):
    """A `key` with a group in it is a pattern: the chart is then of one run, with a curve for each match."""

    key: str
    title: str
    unit: str
    parts: str = ""  # what the matches are. Among those of a sort, a name keeps its colour
    planned: str = ""  # the key of what the plan gave for it, which the chart is drawn to compare


CHARTS = (
    Chart("reward/mean", "Reward", "reward"),
    Chart("val/reward/mean", "Validation reward", "reward"),
    Chart("train/(.+)/reward/mean", "Reward by source", "reward", "sources"),
    Chart("val/(.+)/reward/mean", "Validation reward by source", "reward", "sources"),
    Chart("reward/(.+)/mean", "Reward by component", "mean", "components"),
    Chart("val/(.+/(?!reward/)[^/]+)/mean", "Validation by component", "mean", "components"),
    Chart("actor/loss", "Loss", "loss"),
    Chart("val/loss", "Validation loss", "loss"),
    Chart("actor/accuracy", "Pairs ranked right", "share"),
    Chart("val/accuracy", "Validation pairs ranked right", "share"),
    Chart("actor/margin", "Margin", "chosen - rejected"),
    Chart("teacher/kl", "KL from the teacher", "nats a token"),
    Chart("val/teacher/kl", "Validation KL from the teacher", "nats a token"),
    Chart("val/(.+)/teacher/kl", "Validation KL by source", "nats a token", "sources"),
    Chart("response/length/mean", "Response length", "tokens"),
    Chart("rollout/entropy", "Entropy of the samples", "nats a token"),
    Chart("response/cut_off", "Responses cut off", "share"),
    Chart("response/out_of_turns", "Episodes out of turns", "share"),
    Chart("tools/calls", "Tool calls", "calls an episode"),
    Chart("tools/failed", "Tool calls that failed", "share"),
    Chart("reward/equal_groups", "Groups with equal rewards", "share"),
    Chart("actor/kl", "KL from the reference", "nats a token"),
    Chart("actor/grad_norm", "Gradient norm", "norm"),
    Chart("rollout/logprob_gap", "Sampler-trainer log-prob gap", "nats a token"),
    Chart("rollout/staleness", "Staleness", "steps"),
    Chart("critic/loss", "Critic's loss", "loss"),
    Chart("perf/(trainer|sampler)_idle", "Idle", "share of the step", "sides"),
    Chart("timing_s/(?!step$|validate$)(.+)", "Time by phase", "seconds", "phases"),
    Chart("timing_s/step", "Step time against the plan", "seconds", "plan", "plan/step_s"),
    Chart("timing_s/update", "Update time against the plan", "seconds", "plan", "plan/update_s"),
    Chart("perf/peak_memory_gib", "Peak memory against the plan", "GiB", "plan", "plan/peak_memory_gib"),
)
DULL_AT_ZERO = ("rollout/staleness", "response/cut_off", "response/out_of_turns")
# In the order of a step. Any other comes after these.
PHASES = (
    "probe",
    "data",
    "sample",
    "tools",
    "reward",
    "reward_model",
    "teacher",
    "reference",
    "values",
    "old_logprobs",
    "score_norms",
    "advantages",
    "update_critic",
    "covariance",
    "update",
    "sync",
)


def charts(runs: Sequence[Run]) -> list[JsonObject]:
    colours: dict[str, list[str]] = {}
    drawn: list[JsonObject] = []
    for chart in CHARTS:
        if chart.parts:
            drawn += _of_parts(chart, runs, colours.setdefault(chart.parts, []))
        elif curves := list(_of_runs(chart, runs)):
            drawn.append(_described(chart, chart.title, curves))
    return drawn


def _of_runs(chart: Chart, runs: Sequence[Run]) -> Iterator[JsonObject]:
    if chart.key in DULL_AT_ZERO and not any(any(run[chart.key].values) for run in runs):
        return
    for index, run in enumerate(runs):
        # A policy loss is about 0 whatever is learned.
        if run[chart.key] and (chart.key != "actor/loss" or not run["reward/mean"]):
            yield _curve(run[chart.key], run.name, run=index, colour=index)


def _of_parts(chart: Chart, runs: Sequence[Run], coloured: list[str]) -> Iterator[JsonObject]:
    """`coloured` has the names that already have a colour, and grows."""
    for index, run in enumerate(runs):
        parts = _parts(chart, run)
        if len(parts) < (2 if chart.parts == "sources" else 1):
            continue
        coloured += [name for name in parts if name not in coloured]
        curves = [
            _curve(series, name, run=index, colour=coloured.index(name)) for name, series in parts.items()
        ]
        yield _described(chart, f"{chart.title}: {run.name}" if len(runs) > 1 else chart.title, curves)


def _parts(chart: Chart, run: Run) -> dict[str, Series]:
    if chart.planned:
        has_both = run[chart.key] and run[chart.planned]
        return {"measured": run[chart.key], "modelled": run[chart.planned]} if has_both else {}
    parts = run.matching(chart.key)
    return _in_order(parts, run["timing_s/step"]) if chart.parts == "phases" and parts else parts


def _in_order(phases: dict[str, Series], whole: Series) -> dict[str, Series]:
    """With the rest of the step as `other`."""
    ordered = {name: phases[name] for name in (*PHASES, *phases) if name in phases}
    if not whole:
        return ordered
    spent = [series.by_step() for series in phases.values()]
    rest = [total - sum(phase.get(step, 0) for phase in spent) for step, total in whole.by_step().items()]
    return ordered | {"other": Series(whole.steps, [max(0, seconds) for seconds in rest])}


def _curve(series: Series, name: str, run: int, colour: int) -> JsonObject:
    values = [float(f"{value:.4g}") for value in series.values]
    return {"name": name, "run": run, "colour": colour, "x": series.steps, "y": values}


def _described(chart: Chart, title: str, curves: list[JsonObject]) -> JsonObject:
    kind = "validation" if chart.key.startswith("val/") else "training"
    return {"title": title, "unit": chart.unit, "parts": chart.parts, "kind": kind, "curves": curves}
