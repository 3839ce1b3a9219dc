"""What a run's records say is going wrong: the step, the evidence and the setting to try."""

from collections import Counter
from collections.abc import Callable, Iterator
from statistics import fmean

from archspan.report.devices import device_findings
from archspan.report.finding import Finding
from archspan.report.run import Run
from archspan.report.series import WINDOW, Series
from archspan.report.verdict import verdict
from archspan.types import JsonObject

Groups = dict[int, list[JsonObject]]  # the page's sample of training episodes, by step


def findings(run: Run, groups: Groups) -> list[Finding]:
    """The gravest come first."""
    return [
        *_divergence(run),
        *_reward_collapse(run),
        *_falling_validation(run),
        *_skipped_updates(run),
        *_failing_rewards(run),
        *_failing_tools(run, groups),
        *_entropy_collapse(run),
        *_growing_gap(run),
        *_staleness(run),
        *_no_signal(run),
        *_out_of_turns(run, groups),
        *_cut_off(run, groups),
        *_length_drift(run),
        *device_findings(run),
    ]


def _divergence(run: Run) -> Iterator[Finding]:
    name, loss = (
        ("loss", run["actor/loss"]) if run.is_supervised else ("KL from the teacher", run["teacher/kl"])
    )
    limit = max(2 * loss.early, loss.early + 0.5)
    if loss.late > limit:
        yield Finding(
            "Training is diverging",
            loss.since_above(limit),
            f"The {name} rose from {loss.early:.3g} to {loss.values[-1]:.3g}.",
            "Lower optim.lr or set optim.warmup_steps, and start again from before this step.",
        )


def _reward_collapse(run: Run) -> Iterator[Finding]:
    reward = run["reward/mean"]
    if len(reward) < 2 * WINDOW:
        return
    _, peak = reward.peak()
    halfway = (peak + min(reward.early, reward.late)) / 2
    # The best of many windows is high by chance, so the fall must be twice what noise allows.
    if reward.late < halfway and reward.differ(peak, (peak + reward.late) / 2):
        yield Finding(
            "The reward has collapsed",
            reward.since(lambda value: value < halfway),
            f"It fell from {peak:.3g} to {reward.late:.3g}.",
            "Lower optim.lr or raise algorithm.kl_coef, and start again from before this step.",
        )


def _falling_validation(run: Run) -> Iterator[Finding]:
    sources = run.matching(r"val/(.+)/reward/mean")
    scores = {source: run.validation(f"val/{source}/reward/mean", len(sources)) for source in sources}
    for source, score in (scores or {"": run.validation("val/reward/mean")}).items():
        if len(score) < 2:
            continue
        step, peak = score.peak()
        reward = run["reward/mean"].after(step)
        if score.differ(peak, score.late) and reward.rose:
            yield Finding(
                "The reward rises while validation falls",
                step,
                f"Validation{source and f' on {source}'} fell from {peak:.3g} to {score.late:.3g}, "
                f"while the training reward rose from {reward.early:.3g} to {reward.late:.3g}.",
                "Read the best episodes for a way around reward.function. "
                "Raise algorithm.kl_coef, add data, or set trainer.keep_best.",
                {"kind": "validation", "source": source},
            )


def _first_nonzero(series: Series) -> int:
    return next(step for step, value in series.by_step().items() if value)


def _skipped_updates(run: Run) -> Iterator[Finding]:
    skipped = run["actor/skipped_updates"]
    if count := sum(skipped.values):
        yield Finding(
            "Updates were skipped",
            _first_nonzero(skipped),
            f"The gradient was not finite in {count:,.0f} of them.",
            "Lower optim.lr.",
        )


def _failing_rewards(run: Run) -> Iterator[Finding]:
    failed = run["reward/failed"]
    if count := sum(failed.values):
        yield Finding(
            "Rewards are failing",
            _first_nonzero(failed),
            f"Episodes left out: {count:,.0f}.",
            "Each shows its error. Mend reward.function, or raise reward.timeout_s.",
            {"only": "reward_error"},
        )


def _responses(groups: list[JsonObject]) -> list[JsonObject]:
    return [response for group in groups for response in group["responses"]]


def _share(groups: Groups, holds: Callable[[JsonObject], bool]) -> Series:
    """Of each step's episodes."""
    steps = sorted(groups)
    return Series(steps, [fmean(map(holds, _responses(groups[step]))) for step in steps])


def _failing_tools(run: Run, groups: Groups) -> Iterator[Finding]:
    share, counted = run["tools/failed"], "calls"
    if not run.records_tools:
        share, counted = _share(groups, lambda response: bool(response["tool_errors"])), "saved episodes"
    elif max(run["tools/calls"].values, default=0) < 0.1:  # a stray call
        return
    if share.late <= 0.3:
        return
    step = share.since_above(0.3)
    lately = [response for later in groups if later >= step for response in _responses(groups[later])]
    errors = Counter(error for response in lately for error in response["tool_errors"])
    example = f", most often “{errors.most_common(1)[0][0]}”" if errors else ""
    yield Finding(
        "Tools are failing",
        step,
        f"{share.late:.0%} of the latest {counted} got an error{example}.",
        "Mend the tool or its description in rollout.tools, or raise rollout.tool_timeout_s.",
        {"only": "tool_error"},
    )


def _is_solved(run: Run) -> bool:
    """Whether the reward is near the best that any episode got."""
    lowest, highest = min(run["reward/min"].values, default=0), max(run["reward/max"].values, default=0)
    return highest > lowest and run["reward/mean"].late > lowest + 0.8 * (highest - lowest)


def _did_not_learn(run: Run) -> bool:
    return verdict(run).outcome in ("flat", "worse")


def _entropy_collapse(run: Run) -> Iterator[Finding]:
    """Entropy also falls as a task is learned. It is a fault only once the learning has stopped short."""
    entropy = run["rollout/entropy"]
    limit = entropy.early / 4
    if entropy.late >= limit or _is_solved(run):
        return
    step = entropy.since(lambda value: value < limit)
    reward = run["reward/mean"].after(step)
    has_stalled = len(reward) >= 3 * WINDOW and not reward.rose
    if has_stalled or _did_not_learn(run):
        yield Finding(
            "Entropy has collapsed",
            step,
            f"It fell from {entropy.early:.2g} to {entropy.late:.2g}, and the run is not improving.",
            "Lower optim.lr, or raise algorithm.entropy_coef or algorithm.clip_high.",
        )


def _growing_gap(run: Run) -> Iterator[Finding]:
    gap = run["rollout/logprob_gap"]
    limit = max(3 * gap.early, 0.05)
    if gap.late > limit:
        yield Finding(
            "The gap between the sampler and the trainer is growing",
            gap.since_above(limit),
            f"Their log-probs differed by {gap.early:.3f} a token, and now by {gap.late:.3f}.",
            "Set algorithm.importance=token, or lower optim.lr. With experts, set rollout.router_replay.",
            {"shade": "gaps"},
        )


def _staleness(run: Run) -> Iterator[Finding]:
    """A lag is asked for, and is a fault only if the weights move far in that time."""
    lag, gap = run["rollout/staleness"], run["rollout/logprob_gap"]
    if lag.late >= 1 and gap.late > 0.1:
        yield Finding(
            "Episodes are too stale",
            max(lag.since(lambda value: value >= 1), gap.since_above(0.1)),
            f"Their lag in steps reaches {lag.late:.2g}, and their log-probs are {gap.late:.2f} a token "
            "from the trainer's.",
            "Lower rollout.max_staleness or optim.lr.",
            {"shade": "gaps"},
        )


def _no_signal(run: Run) -> Iterator[Finding]:
    equal = run["reward/equal_groups"]
    learns_otherwise = (
        run.config.get("rollout.samples_per_prompt") == 1 or run["teacher/kl"] or run["critic/loss"]
    )
    if equal.late <= 0.75 or learns_otherwise:
        return
    remedy = (
        "Use harder prompts" if _is_solved(run) else "Use easier prompts or raise rollout.samples_per_prompt"
    )
    if not run.config.get("algorithm.dynamic_sampling"):
        remedy += ", or set algorithm.dynamic_sampling=score"
    yield Finding(
        "Most groups teach nothing",
        equal.since_above(0.75),
        f"In {equal.late:.0%} of the latest, every reward is the same. The mean is {run['reward/mean'].late:.3g}.",
        f"{remedy}.",
    )


def _ending_share(groups: Groups, ending: str) -> Series:
    return _share(groups, lambda response: response["ending"] == ending)


def _out_of_turns(run: Run, groups: Groups) -> Iterator[Finding]:
    share = run["response/out_of_turns"] or _ending_share(groups, "max_turns")
    if share.late > 0.5:
        yield Finding(
            "Episodes run out of turns",
            share.since_above(0.5),
            f"{share.late:.0%} of the latest ended at their last turn, with tokens to spare.",
            "Raise rollout.max_turns, or reward the model for finishing.",
            {"only": "max_turns"},
        )


def _cut_off(run: Run, groups: Groups) -> Iterator[Finding]:
    share = run["response/cut_off"]
    # The first release counted these in the metric.
    if not run.records_tools and _ending_share(groups, "max_turns").late:
        share = _ending_share(groups, "length")
    limit = share.early + 0.25
    if run["reward/mean"]:  # a teacher can score half a response, but a reward seldom can
        limit = min(limit, 0.5)
    if share.late > limit:
        yield Finding(
            "Responses are cut off",
            share.since_above(limit),
            f"{share.late:.0%} of the latest reach the limit on tokens, against {share.early:.0%} at first.",
            "Raise rollout.max_new_tokens, or set algorithm.overlong_buffer to discourage long ones.",
            {"only": "length"},
        )


def _length_drift(run: Run) -> Iterator[Finding]:
    length = run["response/length/mean"]

    def has_drifted(value: float) -> bool:
        return not length.early / 2 <= value <= 2 * length.early

    if has_drifted(length.late) and _did_not_learn(run):
        yield Finding(
            f"Responses are {'growing' if length.late > length.early else 'shrinking'} for no gain",
            length.since(has_drifted),
            f"They went from {length.early:,.0f} to {length.late:,.0f} tokens, and the run did not improve.",
            "See whether reward.function favours a length. Raise algorithm.kl_coef, "
            "or set algorithm.overlong_buffer against growth.",
        )
