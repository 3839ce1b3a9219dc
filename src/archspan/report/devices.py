"""Findings on how the devices spend their time: slow ranks, unequal shares of the work, and waits."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from statistics import fmean, median, median_low

from archspan.errors import some
from archspan.report.episodes import coarse_to_fine
from archspan.report.finding import Finding
from archspan.report.run import Run
from archspan.report.series import WINDOW, Series
from archspan.trainer.run_files import read_timeline, timeline_steps
from archspan.types import JsonObject

TIMELINE = {"at": "timeline"}
EARLIER_STEPS = 64  # that are read, to find where a fault began
FEWEST_STEPS = 5
MOSTLY = 0.8  # of the latest steps
SMALLEST_LOSS = 0.05  # of a step
PASSES_AN_UPDATE = 3  # a backward pass costs two forward ones

Lane = JsonObject  # as trainer/timeline.py writes it
Ratios = Iterator[tuple[str, float]]  # of a rank's or a stage's time to what it should be, by its name
Measure = Callable[[list[Lane], float], Ratios]  # takes one group's ranks, and the step's seconds


def device_findings(run: Run) -> Iterator[Finding]:
    timelines = _timelines(run)
    yield from list(_rank_findings(run, timelines)) or _slower_updates(run)
    yield from islice(chain(_waits(run), _long_tail(run, timelines)), 1)


def _timelines(run: Run) -> dict[int, JsonObject]:
    """Without the first step, which compiles."""
    steps = timeline_steps(run.folder)[1:]
    chosen = sorted({*steps[-WINDOW:], *islice(coarse_to_fine(steps), EARLIER_STEPS)})
    return {step: timeline for step in chosen if (timeline := read_timeline(run.folder, step))}


def _by(key: str, lanes: Iterable[Lane]) -> dict[object, list[Lane]]:
    """Only ranks have these keys."""
    parts = defaultdict(list)
    for lane in lanes:
        if key in lane:
            parts[lane[key]].append(lane)
    return parts


def _rank_findings(run: Run, timelines: dict[int, JsonObject]) -> Iterator[Finding]:
    limit = 1.25 if run.is_on_gpus else 2  # a CPU's ranks share cores and caches

    def over_limit(measure: Measure) -> tuple[list[str], int, float] | None:
        """Who is over it lately, since which step, and the largest ratio."""
        latest, found = list(timelines)[-WINDOW:], {}
        for name, series in _series(timelines, measure).items():
            lately = series.after(latest[0]).values
            if sum(ratio > limit for ratio in lately) >= MOSTLY * max(len(latest), FEWEST_STEPS):
                found[name] = series.since_above(limit), median(lately)
        if not found:
            return None
        steps, ratios = zip(*found.values(), strict=True)
        return list(found), min(steps), max(ratios)

    if slow := over_limit(_matmul_slowdowns):
        names, step, ratio = slow
        yield Finding(
            f"A slow device: {some(names, 8)}",
            step,
            f"The same matmul takes {ratio:.1f} times as long there as on the other ranks.",
            "See whether it is throttled or shared, and resume without it. trainer.profile_steps records its kernels.",
            TIMELINE | {"lane": names[0]},
        )
    elif slow := over_limit(_pass_slowdowns):
        names, step, ratio = slow
        yield Finding(
            f"A slow rank: {some(names, 8)}",
            step,
            f"Its forward passes take {ratio:.1f} times as long as other replicas' for the same arithmetic, "
            "though its device is as fast as theirs.",
            "Check that host's CPU load and its links. trainer.profile_steps records where it waits.",
            TIMELINE | {"lane": names[0]},
        )
    if uneven := over_limit(_replica_excess):
        names, step, ratio = uneven
        yield Finding(
            f"The {some(names)}'s replicas get unequal work",
            step,
            f"The busiest has {ratio:.1f} times the mean arithmetic, and the others wait for it.",
            "Raise trainer.prompts_per_step, or lower trainer.updates_per_step or parallel.dp.",
            TIMELINE,
        )
    # A slow rank makes its stage look heavy.
    if not slow and (heavy := over_limit(_stage_excess)):
        names, step, ratio = heavy
        yield Finding(
            f"A heavy pipeline stage: {some(names)}",
            step,
            f"Its forward passes take {ratio:.1f} times the stages' mean, and the others wait for it.",
            "Lower parallel.pp, or set parallel.vpp.",
            TIMELINE,
        )


def _series(timelines: dict[int, JsonObject], measure: Measure) -> dict[str, Series]:
    series: defaultdict[str, Series] = defaultdict(lambda: Series([], []))
    for step, timeline in timelines.items():
        for ranks in _by("group", timeline["lanes"]).values():
            for name, ratio in measure(ranks, timeline["seconds"]):
                series[name].steps.append(step)
                series[name].values.append(ratio)
    return series


def _if_costly(ratio: float, passes_s: float, seconds: float) -> float:
    """The ratio, or 1 if to be rid of it would hardly shorten the step."""
    return (
        ratio if ratio > 1 and PASSES_AN_UPDATE * passes_s * (1 - 1 / ratio) > SMALLEST_LOSS * seconds else 1
    )


def _matmul_slowdowns(ranks: list[Lane], seconds: float) -> Ratios:
    """The lower median is a sound rank's, even if half are slow."""
    times = {rank["name"]: 1 / rank["matmul_tflop_per_s"] for rank in ranks if rank["matmul_tflop_per_s"]}
    usual = median_low(times.values() or [0])
    return ((name, time / usual) for name, time in times.items())


def _pass_slowdowns(ranks: list[Lane], seconds: float) -> Ratios:
    """Against the same stage of other replicas.

    A rank must be slower both in all and for each FLOP. More tokens raise only the first. Passes that hold
    collectives among replicas, as with FSDP, take all equally long, and fewer tokens then raise only the second.
    """

    def pace(rank: Lane) -> float:
        return float(rank["passes_s"] / rank["replica_tflop"])

    working = [rank for rank in ranks if rank["passes_s"] and rank["replica_tflop"]]
    for peers in _by("stage", working).values():
        usual_s, usual_pace = median_low(rank["passes_s"] for rank in peers), median_low(map(pace, peers))
        for rank in peers:
            ratio = min(rank["passes_s"] / usual_s, pace(rank) / usual_pace)
            yield rank["name"], _if_costly(ratio, rank["passes_s"], seconds)


def _replica_excess(ranks: list[Lane], seconds: float) -> Ratios:
    busiest = max(ranks, key=lambda rank: rank["replica_tflop"])
    if mean := fmean(rank["replica_tflop"] for rank in ranks):
        yield busiest["group"], _if_costly(busiest["replica_tflop"] / mean, busiest["passes_s"], seconds)


def _stage_excess(ranks: list[Lane], seconds: float) -> Ratios:
    times = {stage: fmean(rank["passes_s"] for rank in own) for stage, own in _by("stage", ranks).items()}
    if mean := fmean(times.values()):
        for stage, passes_s in times.items():
            yield f"the {ranks[0]['group']}'s stage {stage}", _if_costly(passes_s / mean, passes_s, seconds)


def _slower_updates(run: Run) -> Iterator[Finding]:
    """For what slows all ranks alike, and for runs without timelines."""
    pace = run["timing_s/update"].over(run["perf/tflop"]).after(2)  # the first step compiles
    limit = 1.5 * pace.early
    if run.has_several_ranks and len(pace) >= WINDOW and pace.late > limit and pace.rose:
        yield Finding(
            "Updates have become slower",
            pace.since_above(limit),
            f"They take {pace.late / pace.early:.1f} times as long as at first for the same arithmetic.",
            "Set trainer.profile_steps, and look in the traces for a slow link, or a rank that the others wait for.",
            TIMELINE,
        )


def _waits(run: Run) -> Iterator[Finding]:
    tools, rewards = run["timing_s/tools"], run["timing_s/reward"]
    waiting = rewards.plus(tools)
    share = waiting.over(run["timing_s/step"])
    # On a CPU the rewards use the same cores, and a small model's step is mostly overhead.
    if run.is_on_gpus or waiting.late > 1:
        who, limit = ("All GPUs", 0.3) if run.is_on_gpus else ("The ranks", 0.5)
        if tools.late > rewards.late:
            cause, remedy = "tools", "Raise rollout.workers, lower rollout.tool_timeout_s"
        else:
            cause = "rewards" if run.records_tools else "rewards or tools"
            remedy = "Raise reward.workers or rollout.workers"
        yield from _wait(run, f"{who} wait for {cause}", share, limit, remedy)
    # Otherwise the same GPUs sample and train, and one side's wait is the other's work.
    if run.is_on_gpus and _has_servers(run) and not _servers_share_gpus(run):
        yield from _wait(
            run,
            "The trainer's GPUs are idle",
            run["perf/trainer_idle"],
            0.5,
            "Raise rollout.servers.replicas",
        )
        yield from _wait(
            run,
            "The samplers' GPUs are idle",
            run["perf/sampler_idle"],
            0.5,
            "Lower rollout.servers.replicas",
        )


def _has_servers(run: Run) -> bool:
    return bool(run.config.get("rollout.backend", "builtin") != "builtin")


def _servers_share_gpus(run: Run) -> bool:
    is_shared = run.config.get("rollout.servers.placement", "shared") == "shared"
    return run.is_on_gpus and _has_servers(run) and is_shared and not run.config.get("rollout.servers.urls")


def _long_tail(run: Run, timelines: dict[int, JsonObject]) -> Iterator[Finding]:
    if run.is_on_gpus and not _has_servers(run):
        share = Series(list(timelines), list(map(_wait_for_other_samplers, timelines.values())))
        yield from _wait(
            run, "GPUs wait for the last samplers to finish", share, 0.3, "Raise trainer.prompts_per_step"
        )


def _wait_for_other_samplers(timeline: JsonObject) -> float:
    """The mean rank's, as a share of the step."""
    edges = [rank["busy"].get("sample", []) for rank in _by("group", timeline["lanes"])["actor"]]
    shares = [(sum(own[1::2]) - sum(own[::2])) / timeline["parts"] for own in edges]
    return float(max(shares) - fmean(shares))


def _wait(run: Run, what: str, share: Series, limit: float, remedy: str) -> Iterator[Finding]:
    if share.late > limit:
        overlap = "raise rollout.max_staleness"
        if _servers_share_gpus(run):  # which cannot sample ahead
            overlap = f"set rollout.servers.placement=separate and {overlap}"
        yield Finding(
            what,
            share.since_above(limit),
            f"That is {share.late:.0%} of the latest steps.",
            f"{remedy}, or {overlap} so that sampling and training overlap.",
            TIMELINE,
        )
