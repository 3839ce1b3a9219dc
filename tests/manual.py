"""Reads the manual, so that tests can hold it to the product."""

import re
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
PLACEHOLDERS = {"SOURCE": ".*", "KEY": ".*", "@N": r"@\d+"}


def spans(text):
    return re.findall(r"`([^`\n]+)`", text)


def first_column(page, header):
    """The code spans in the first column of the page's tables with this header."""
    found = []
    for block in (ROOT / "docs" / page).read_text().split("\n\n"):
        if block.startswith(f"| {header} |"):
            for row in block.splitlines()[2:]:
                found += spans(row.split(" | ")[0])
    return found


def metric_names():
    return first_column("metrics.md", "Metric")


@cache
def _metric_pattern():
    pattern = "|".join(map(re.escape, metric_names()))
    for placeholder, anything in PLACEHOLDERS.items():
        pattern = pattern.replace(placeholder, anything)
    return re.compile(pattern, re.DOTALL)


def unlisted_metrics(names):
    return sorted(name for name in names if not _metric_pattern().fullmatch(name))


@contextmanager
def requiring_listed_metrics():
    """Every metric that a run in this process writes must be in the reference, unless a callback logged it."""
    from archspan.trainer.events import Event
    from archspan.trainer.run_folder import RunFolder

    written, from_callbacks = set(), set()
    add_metrics, log = RunFolder.add_metrics, Event.log

    def adding(folder, metrics):
        written.update(metrics)
        add_metrics(folder, metrics)

    def logging(event, metrics=None, /, **more):
        log(event, metrics, **more)
        from_callbacks.update(event.logged)

    with mock.patch.object(RunFolder, "add_metrics", adding), mock.patch.object(Event, "log", logging):
        yield
    unlisted = unlisted_metrics(written - from_callbacks)
    assert not unlisted, f"docs/metrics.md lacks {unlisted}"
