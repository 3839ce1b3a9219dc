"""As many of a run's timelines as fit in a page."""

import json

from archspan.report.episodes import coarse_to_fine
from archspan.report.run import Run
from archspan.trainer.run_files import read_timeline, timeline_steps
from archspan.types import JsonObject


def sample_timelines(run: Run, budget: int, wanted: list[int]) -> dict[int, JsonObject]:
    """Those of the `wanted` steps, and then evenly spaced ones: about `budget` bytes in all."""
    modelled = {phase: series.by_step() for phase, series in run.matching("plan/(.+)_s").items()}
    timelines = {}
    for step in dict.fromkeys([*wanted, *coarse_to_fine(timeline_steps(run.folder))]):
        if budget <= 0:
            break
        if timeline := read_timeline(run.folder, step):
            timeline["modelled"] = {phase: own[step] for phase, own in modelled.items() if step in own}
            timelines[step] = timeline
            budget -= len(json.dumps(timeline, separators=(",", ":")))
    return timelines
