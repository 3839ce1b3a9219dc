"""Holds the models behind `archspan plan` to what the simulated device counted.

That device runs one rank, and prices every collective as if it were within a node. So the model is asked about one
large node, and its pipeline bubble is left out. A pipeline's first, second and last stage are counted, and the
largest figure stands. `benchmarks/plan_accuracy.py` makes the counts.
"""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from archspan.batch.planning import plan
from archspan.config.engine import EngineConfig
from archspan.engine.memory import GIB, Device, MemoryModel
from archspan.gpu_check.benchmark import episodes_of, workload_of
from archspan.gpu_check.rows import MODELLED, ROWS, Row
from archspan.planning.gpus import H100
from archspan.planning.lengths import Batch
from archspan.planning.update_time import UpdateTime

COUNTS = Path(__file__).with_name("counts.json")
MEMORY_UNDER, MEMORY_OVER, TIME_OFF = 0.03, 0.10, 0.15

Stage = dict[str, float]  # under the names that the benchmark's rows have


class Comparison(NamedTuple):
    planned_gib: float
    counted_gib: float
    planned_ms: float
    counted_ms: float

    @property
    def memory_error(self) -> float:
        return self.planned_gib / self.counted_gib - 1

    @property
    def time_error(self) -> float:
        return self.planned_ms / self.counted_ms - 1

    @property
    def is_within_bounds(self) -> bool:
        return -MEMORY_UNDER <= self.memory_error <= MEMORY_OVER and abs(self.time_error) <= TIME_OFF


def compare(job: Row, stages: list[Stage]) -> Comparison:
    workload = workload_of(job)
    memory = MemoryModel(workload, job.engine.backend, Device("cuda", H100.memory))
    one_node = replace(H100, per_node=job.layout.ranks)
    times = UpdateTime(workload.models[0], job.layout, workload.dtype, one_node)
    seconds = times.update(Batch(job.groups, repeats=job.layout.dp), job.engine)

    def most(*names: str) -> float:
        return max(stage[name] for stage in stages for name in names)

    counted_ms = most("device_ms", "host_ms") + most("gradient_buffer_ms") + most("optimizer_ms")
    planned_ms = 1e3 * (seconds.total - seconds.bubble)
    return Comparison(memory.peak(job.engine) / GIB, most("peak_gib"), planned_ms, counted_ms)


def fingerprint(job: Row) -> str:
    lengths = [(group.prompt, group.responses, group.image_tokens) for group in job.groups]
    lora = job.lora and (job.lora.rank, job.lora.targets)
    settings = job.engine.model_dump(exclude_defaults=True)
    text = json.dumps(
        [job.config, lengths, str(job.layout), settings, lora, job.trains_tower], sort_keys=True
    )
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def read_counts(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def count_of(name: str, job: Row, path: Path = COUNTS) -> list[Stage] | None:
    """None unless this very job has been counted."""
    count = read_counts(path).get(name)
    return count["stages"] if count and count["job"] == fingerprint(job) else None


def benchmark_row(name: str) -> tuple[Row, list[Stage]]:
    """With its published count. Its budget is cut to its fullest micro-batch, since most rows do not fill theirs."""
    row, count = ROWS[name], json.loads(MODELLED.read_text())[name]
    engine = EngineConfig(**count["settings"])
    sizes = [episode.size() for episode in episodes_of(row)]
    (microbatches,) = plan(sizes, 1, int(engine.max_tokens_per_microbatch))

    def tokens(indices: list[int]) -> int:
        prompts = {sizes[index].prompt_hash: sizes[index].prompt_tokens for index in indices}
        return sum(prompts.values()) + sum(sizes[index].response_tokens for index in indices)

    engine = engine.model_copy(update={"max_tokens_per_microbatch": max(map(tokens, microbatches))})
    return replace(row, engine=engine), [count]
