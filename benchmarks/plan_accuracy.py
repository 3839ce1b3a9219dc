"""Sets the memory and update time that `archspan plan` models beside what the simulated H100 counts.

A job is counted only if its count is not kept yet, which takes up to a few minutes. It exits with 1 if a held-out
job misses a bound.
"""

import argparse
import json
import sys
from pathlib import Path

import simulated_h100  # first: it installs the device, and puts the tests on the path

# isort: split
import counted
from counted.jobs import FITTING, HELD_OUT

from archspan.cli.output import print_table
from archspan.engine.memory import GIB
from archspan.gpu_check.benchmark import Benchmark
from archspan.gpu_check.rows import ROWS, Row
from archspan.planning.gpus import H100

JOBS = FITTING | HELD_OUT


def count_stage(name: str, stage: int) -> counted.Stage:
    job = JOBS[name]
    simulated_h100.become_rank(stage * job.layout.ranks // job.layout.pp, job.layout.ranks)
    update = simulated_h100.count_update(Benchmark(job, H100.memory))
    return {
        "peak_gib": round(update.peak / GIB, 2),
        "device_ms": simulated_h100.milliseconds(update.passes.seconds),
        "host_ms": simulated_h100.milliseconds(update.passes.host_seconds),
        "gradient_buffer_ms": simulated_h100.milliseconds(update.gradient_buffer.seconds),
        "optimizer_ms": simulated_h100.milliseconds(update.optimizer.seconds),
    }


def count(name: str, path: Path) -> list[counted.Stage]:
    print(f"Counting {name}.", flush=True)
    job = JOBS[name]
    # Of the stages between the ends, the first has the most layers and the most micro-batches in flight.
    last = job.layout.pp - 1
    stages = [
        simulated_h100.in_a_process(count_stage, name, stage) for stage in sorted({0, min(1, last), last})
    ]
    counts = counted.read_counts(path)
    counts[name] = {"job": counted.fingerprint(job), "stages": stages}
    path.write_text(json.dumps({name: counts[name] for name in JOBS if name in counts}, indent=2) + "\n")
    return stages


def report(title: str, jobs: dict[str, tuple[Row, list[counted.Stage]]]) -> bool:
    """Whether all are within the bounds."""
    lines = [("job", "GPUs", "longest", "GiB", "counted", "", "ms", "counted", "", "")]
    comparisons = {name: counted.compare(job, stages) for name, (job, stages) in jobs.items()}
    for name, found in comparisons.items():
        job, _ = jobs[name]
        longest = max(group.prompt + max(group.responses) for group in job.groups)
        memory = f"{found.planned_gib:.1f}", f"{found.counted_gib:.1f}", f"{found.memory_error:+.1%}"
        time = f"{found.planned_ms:.0f}", f"{found.counted_ms:.0f}", f"{found.time_error:+.1%}"
        verdict = "" if found.is_within_bounds else "MISSED"
        lines.append((name, str(job.layout.ranks), str(longest), *memory, *time, verdict))
    if jobs:
        print(f"\n{title}")
        print_table(lines)
    return all(found.is_within_bounds for found in comparisons.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="JOB", help=f"by default all: {', '.join([*ROWS, *JOBS])}"
    )
    parser.add_argument(
        "--recount", action="store_true", help="after a change to the engines or the operations"
    )
    parser.add_argument("--counts", type=Path, default=counted.COUNTS, help="where they are kept")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in ROWS | JOBS]:
        parser.error(f"there is no job {unknown[0]}.")

    jobs = {}
    for name in options.names or ROWS | JOBS:
        if name in ROWS:
            jobs[name] = counted.benchmark_row(name)
        else:
            kept = None if options.recount else counted.count_of(name, JOBS[name], options.counts)
            jobs[name] = JOBS[name], kept or count(name, options.counts)
    report("Jobs that the model was fitted to", {name: jobs[name] for name in jobs if name not in HELD_OUT})
    held_out = report("Held-out jobs", {name: jobs[name] for name in jobs if name in HELD_OUT})
    sys.exit(0 if held_out else 1)


if __name__ == "__main__":
    main()
