"""The plan's memory and update time against the simulated device's counts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import counted
from archspan.gpu_check.rows import ROWS
from counted.jobs import FITTING, HELD_OUT

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "plan_accuracy.py"
JOBS = FITTING | HELD_OUT
# It misses the bound on memory, as docs/plan.md says: the plan has room for a fuller micro-batch.
OVERESTIMATED = {"qwen2.5-0.5b-1k"}


@pytest.mark.parametrize(
    "name", [*HELD_OUT, *(pytest.param(name, marks=pytest.mark.slow) for name in FITTING)]
)
def test_a_job_is_within_its_bounds(name):
    stages = counted.count_of(name, JOBS[name])
    assert stages, f"Run `python benchmarks/plan_accuracy.py {name}`."
    found = counted.compare(JOBS[name], stages)
    if name in OVERESTIMATED:
        assert 0 < found.memory_error < 0.3 and abs(found.time_error) <= counted.TIME_OFF, found
    else:
        assert found.is_within_bounds, found


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_a_row_of_the_benchmark_is_within_its_bounds(name):
    found = counted.compare(*counted.benchmark_row(name))
    assert found.is_within_bounds, found


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1.7b-pipeline", "1.7b-fsdp", "30b-lora", "vl-2b"])
def test_the_kept_counts_are_current(tmp_path, name):
    fresh = tmp_path / "counts.json"
    subprocess.run([sys.executable, SCRIPT, name, "--counts", fresh], check=True)
    kept = counted.count_of(name, JOBS[name])
    for found, expected in zip(json.loads(fresh.read_text())[name]["stages"], kept, strict=True):
        assert found == pytest.approx(expected, rel=0.01), (
            "Run `python benchmarks/plan_accuracy.py --recount`."
        )
