"""What a run prints: a progress bar, and one line a step."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from archspan.errors import printable

COLUMNS = {
    "reward/mean": "reward {:.3f}",
    "teacher/kl": "teacher kl {:.4f}",
    "response/length/mean": "length {:.1f}",
    "actor/accuracy": "accuracy {:.2f}",
    "actor/margin": "margin {:.3f}",
    "actor/grad_norm": "grad {:.3g}",
    "critic/loss": "critic {:.3g}",
    "rollout/logprob_gap": "gap {:.1e}",
    "perf/tokens_per_s": "{:,.0f} tok/s",
    "timing_s/step": "{:.1f} s",
    "val/reward/mean": "val reward {:.3f}",
    "val/teacher/kl": "val teacher kl {:.4f}",
    "val/loss": "val loss {:.4f}",
    "val/accuracy": "val accuracy {:.3f}",
}
ALARMS = {"reward/failed": "{:.0f} rewards failed", "actor/skipped_updates": "{:.0f} updates skipped"}

_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(text: str) -> None:
    _console.print(printable(text))


def step_line(metrics: Mapping[str, float], steps: int) -> str:
    columns = COLUMNS if "reward/mean" in metrics else {"actor/loss": "loss {:.4f}"} | COLUMNS
    parts = [
        form.format(metrics[key])
        for key, form in columns.items()
        if math.isfinite(metrics.get(key, math.nan))
    ]
    parts += [form.format(metrics[key]) for key, form in ALARMS.items() if metrics.get(key)]
    return "  ".join([f"step {metrics['step']:>{len(str(steps))}}/{steps}", *parts])


@contextmanager
def progress_bar(done: int, steps: int) -> Iterator[Callable[[int], None]]:
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    with Progress(
        *columns, console=_console, transient=True, disable=not _console.is_terminal, refresh_per_second=1
    ) as bar:
        task = bar.add_task("", total=steps, completed=done)
        yield lambda step: bar.update(task, completed=step)
