"""What a run's numbers say is going wrong, in plain words, with the setting to change."""

from collections.abc import Sequence
from statistics import fmean

from archspan.types import JsonObject

WINDOW = 10  # steps


def findings(metrics: Sequence[JsonObject]) -> list[dict[str, str]]:
    def values(key: str) -> list[float]:
        return [row[key] for row in metrics if isinstance(row.get(key), int | float)]

    def ends(key: str) -> tuple[float, float]:
        """The means over the first and the last steps."""
        series = values(key) or [0.0]
        size = max(1, min(WINDOW, len(series) // 3))
        return fmean(series[:size]), fmean(series[-size:])

    found = []

    def add(what: str, remedy: str) -> None:
        found.append({"what": what, "remedy": remedy})

    _, share = ends("response/cut_off")
    if share > 0.5:
        add(f"Most responses are cut off: {share:.0%} lately.", "Raise rollout.max_new_tokens.")
    _, share = ends("reward/equal_groups")
    if share > 0.5:
        add(
            f"Most groups have equal rewards, and teach nothing: {share:.0%} lately.",
            "The prompts are too easy or too hard. Change them, raise rollout.samples_per_prompt, "
            "or set algorithm.dynamic_sampling=score.",
        )
    first, last = ends("rollout/entropy")
    if last < first / 4:
        add(
            f"Entropy is collapsing: it fell from {first:.2f} to {last:.2f}.",
            "If the task is not yet solved, lower optim.lr, "
            "or raise algorithm.entropy_coef or algorithm.clip_high.",
        )
    if failed := sum(values("reward/failed")):
        add(
            f"Rewards are failing: {failed:,.0f} episodes were left out.",
            "Each one's reward_error is in rollouts/. Mend reward.function, or raise reward.timeout_s.",
        )
    first, last = ends("rollout/logprob_gap")
    if last > max(3 * first, 0.05):
        add(
            f"The gap between the sampler and the trainer is growing: from {first:.3f} to {last:.3f} a token.",
            "Set algorithm.importance=token, or lower rollout.max_staleness or optim.lr.",
        )
    if skipped := sum(values("actor/skipped_updates")):
        add(f"{skipped:,.0f} updates were skipped for a gradient that was not finite.", "Lower optim.lr.")
    return found
