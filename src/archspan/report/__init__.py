"""Run folders as one HTML page that needs no network."""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from plotly.offline import get_plotlyjs

from archspan.files import write_text
from archspan.report.charts import charts
from archspan.report.episodes import sample_episodes
from archspan.report.findings import findings
from archspan.report.run import Run
from archspan.report.timelines import sample_timelines
from archspan.report.verdict import verdict
from archspan.types import JsonObject

PAGE = Path(__file__).parent / "page"
SCRIPTS = ("common.js", "summary.js", "charts.js", "timeline.js", "episodes.js", "main.js")
EPISODE_BYTES = 8_000_000  # for all runs together
TIMELINE_BYTES = 1_500_000


def write_report(folders: Sequence[Path]) -> Path:
    """The page goes into the first folder."""
    folders = list(dict.fromkeys(folder.expanduser().resolve() for folder in folders))
    names_differ = len({folder.name for folder in folders}) == len(folders)
    runs = [Run(folder, folder.name if names_differ else str(folder)) for folder in folders]
    content = {
        "runs": [_described(run, len(runs)) for run in runs],
        "charts": charts(runs),
        "differences": _differences(runs),
    }
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    scripts = [get_plotlyjs(), *((PAGE / name).read_text("utf-8") for name in SCRIPTS)]
    hashes = " ".join(map(_script_hash, scripts))
    page = (PAGE / "page.html").read_text("utf-8").replace("SCRIPT_HASHES", hashes)
    page += f'<script id="data" type="application/json">{data}</script>\n'
    page += "".join(f"<script>{script}</script>\n" for script in scripts)
    path = folders[0] / "report.html"
    write_text(path, page)
    return path


def _script_hash(script: str) -> str:
    """As the page's Content-Security-Policy names a script that may run."""
    digest = hashlib.sha256(script.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


def _described(run: Run, runs: int) -> JsonObject:
    episodes = sample_episodes(run.folder, EPISODE_BYTES // runs)
    found = findings(run, episodes["steps"])
    played = run["rollout/episodes"].by_step()
    return {
        "name": run.name,
        "last_step": run.last_step,
        "planned_steps": run.config.get("trainer.steps"),
        "verdict": verdict(run)._asdict(),
        "findings": [finding._asdict() for finding in found],
        "timelines": sample_timelines(run, TIMELINE_BYTES // runs, [finding.step for finding in found]),
        "groups": {"training": episodes["steps"], "validation": episodes["validation"]},
        "saved": episodes["saved"],
        "played": {step: played.get(step) for step in episodes["steps"]},
        "images": episodes["images"],
    }


def _differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each setting on which the runs differ, with its value in each."""
    keys = dict.fromkeys(key for run in runs for key in run.config if key != "trainer.output_dir")
    table = {
        key: [json.dumps(run.config[key], default=str) if key in run.config else "not set" for run in runs]
        for key in keys
    }
    return {key: values for key, values in table.items() if len(set(values)) > 1}
