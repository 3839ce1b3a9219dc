"""Run folders as one HTML page that needs no network."""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from plotly.offline import get_plotlyjs

from archspan.errors import UserError
from archspan.files import write_text
from archspan.report.episodes import sample_episodes
from archspan.report.findings import findings
from archspan.trainer.run_files import METRICS, read_metrics
from archspan.types import JsonObject

HERE = Path(__file__).parent
EPISODE_BYTES = 9_000_000  # for all runs together
PHASES = (
    "sample",
    "reward",
    "reward_model",
    "teacher",
    "reference",
    "values",
    "old_logprobs",
    "score_norms",
    "covariance",
    "update_critic",
    "update",
    "sync",
)
CURVES = {
    "reward/mean": "Reward",
    "val/reward/mean": "Validation reward",
    "actor/loss": "Loss",
    "val/loss": "Validation loss",
    "response/length/mean": "Response length, in tokens",
    "rollout/entropy": "Entropy of the samples",
    "actor/kl": "KL from the reference",
    "teacher/kl": "KL from the teacher",
    "val/teacher/kl": "Validation KL from the teacher",
    "actor/grad_norm": "Gradient norm",
    "rollout/logprob_gap": "Sampler-trainer log-prob gap",
    "critic/loss": "Critic's loss",
}


def write_report(folders: Sequence[Path]) -> Path:
    """The page goes into the first folder."""
    folders = [folder.expanduser().resolve() for folder in folders]
    for folder in folders:
        if not (folder / METRICS).is_file():
            raise UserError(f"{folder} is not a run folder: it has no {METRICS}.")
    names = [folder.name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    runs = [
        _run(folder, name, EPISODE_BYTES // len(folders)) for folder, name in zip(folders, names, strict=True)
    ]
    data = json.dumps({"titles": CURVES, "runs": runs}, separators=(",", ":")).replace("<", "\\u003c")
    scripts = [get_plotlyjs(), (HERE / "page.js").read_text("utf-8")]
    hashes = " ".join(map(_script_hash, scripts))
    page = (HERE / "page.html").read_text("utf-8").replace("SCRIPT_HASHES", hashes)
    page += f'<script id="data" type="application/json">{data}</script>\n'
    page += "".join(f"<script>{script}</script>\n" for script in scripts)
    path = folders[0] / "report.html"
    write_text(path, page)
    return path


def _script_hash(script: str) -> str:
    """As the page's Content-Security-Policy names a script that may run."""
    digest = hashlib.sha256(script.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


def _run(folder: Path, name: str, budget: int) -> JsonObject:
    metrics = list(read_metrics(folder))
    curves = {}
    for key in (*CURVES, *(f"timing_s/{phase}" for phase in PHASES)):
        points = [(row["step"], row[key]) for row in metrics if isinstance(row.get(key), int | float)]
        if points:
            curves[key] = {
                "x": [step for step, _ in points],
                "y": [float(f"{value:.4g}") for _, value in points],
            }
    return {"name": name, "curves": curves, "findings": findings(metrics), **sample_episodes(folder, budget)}
