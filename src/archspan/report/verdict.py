"""Whether a run learned, which the page says before anything else."""

from typing import Literal, NamedTuple

from archspan.report.run import Run
from archspan.report.series import Series


class Verdict(NamedTuple):
    outcome: Literal["learned", "worse", "flat", "unknown"]
    text: str


class Measure(NamedTuple):
    name: str
    series: Series
    higher_is_better: bool

    def __str__(self) -> str:
        return f"{self.name} went from {self.series.early:.3g} to {self.series.late:.3g}"


def verdict(run: Run) -> Verdict:
    """Validation decides. Training does only where there is none."""
    measures = [measure for measure in _measures(run) if len(measure.series) >= 2]
    if not measures:
        return Verdict("unknown", "It is too early to say whether it learns.")
    evidence, deciding = ", and ".join(map(str, measures[:2])), measures[0]
    if not deciding.series.rose and not deciding.series.fell:
        return Verdict("flat", f"No clear change: {evidence}.")
    if deciding.series.rose == deciding.higher_is_better:
        return Verdict("learned", f"It learned: {evidence}.")
    return Verdict("worse", f"It got worse: {evidence}.")


def _measures(run: Run) -> list[Measure]:
    if run.is_supervised:
        held_out = Measure("validation loss", run.validation("val/loss"), False)
        training = Measure("the training loss", run["actor/loss"], False)
    elif run["reward/mean"]:
        held_out = Measure("validation reward", run.validation("val/reward/mean"), True)
        training = Measure("the training reward", run["reward/mean"], True)
    else:
        held_out = Measure("validation KL from the teacher", run.validation("val/teacher/kl"), False)
        training = Measure("the training KL from the teacher", run["teacher/kl"], False)
    # With fewer steps, the noise of a batch cannot be told from a trend.
    return [held_out, training] if len(training.series) >= 6 else [held_out]
