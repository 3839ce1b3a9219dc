"""Counts one rank of full-size models on the simulated H100. Every figure is modelled, and none is measured.

A training row's time is that of its forward and backward passes. What happens once an update, however many
micro-batches it has, is printed apart: zeroing and reducing the gradient buffer, and the optimizer's step.
"""

import argparse
import gc
import json
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from archspan.quiet import silence_libraries

silence_libraries()
ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

import simulated

simulated.install(dry=True)  # before Megatron is imported

import torch
import torch.distributed as dist
from simulated import Entry, Kind, Ledger
from simulated_sampling import count_decoding, count_grpo
from simulated_sync import SYNC_ROWS, count_sync
from torch.testing._internal.distributed.fake_pg import FakeStore

from archspan.cli.output import print_table
from archspan.engine.memory import GIB
from archspan.gpu_check.benchmark import Benchmark
from archspan.gpu_check.rows import DECODING_ROWS, GRPO_ROWS, MODELLED, ROWS
from archspan.ops import forms
from archspan.planning.gpus import H100

NAMES = [*ROWS, *DECODING_ROWS, *GRPO_ROWS, *SYNC_ROWS]
SLOW_FORMS = (forms.DEFINITION, "matmuls", "chunked matmuls")
ONCE_AN_UPDATE = ("distributed/param_and_grad_buffer.py", "distributed/finalize_model_grads.py")


def is_once_an_update(entry: Entry) -> bool:
    return entry.place.startswith(ONCE_AN_UPDATE)


def in_a_process[T](function: Callable[..., T], *arguments: object) -> T:
    """Each count needs a process group of its own size, and an empty device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def become_rank(rank: int, ranks: int) -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    forms._run_apart = lambda check, device: None  # a check needs values, which a dry run lacks
    forms.require_close = lambda found, expected, dtype: None  # as does that of a graph


def require_fast_forms(name: str) -> None:
    if slow := [choice.operation for choice in forms.choices if choice.form in SLOW_FORMS]:
        raise RuntimeError(f"{name} has no fast form for {', '.join(slow)}.")


class Update(NamedTuple):
    passes: Ledger
    gradient_buffer: Ledger
    optimizer: Ledger
    static: int  # bytes
    peak: int


def count_update(benchmark: Benchmark) -> Update:
    benchmark.forward_backward()  # compiles
    benchmark.engine.drop_gradients()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    static = torch.cuda.memory_allocated()
    with simulated.record() as everything:
        benchmark.forward_backward()
    with simulated.record() as optimizer:
        benchmark.engine.step(1e-6)
    passes = everything.where(lambda entry: not is_once_an_update(entry))
    return Update(
        passes, everything.where(is_once_an_update), optimizer, static, torch.cuda.max_memory_allocated()
    )


def count(name: str, top: int) -> dict[str, Any]:
    if name in SYNC_ROWS:
        return count_sync(name)
    become_rank(0, ROWS[name].layout.ranks if name in ROWS else 1)
    if name in DECODING_ROWS:
        figures = count_decoding(name, top)
    elif name in GRPO_ROWS:
        figures = count_grpo(name, H100.memory)
    else:
        figures = count_training(name, top)
    require_fast_forms(name)
    return figures


def count_training(name: str, top: int) -> dict[str, Any]:
    row = ROWS[name]
    benchmark = Benchmark(row, H100.memory)
    passes, gradient_buffer, optimizer, static, peak = count_update(benchmark)
    tokens = max(len(benchmark.engine.chunks[0].pack(batch).tokens) for batch in benchmark.microbatches)
    at_that_size = benchmark.choice.engine.model_copy(update={"max_tokens_per_microbatch": tokens})
    figures = {
        "mfu": round(benchmark.flops / passes.seconds / simulated.PEAK_FLOPS, 4),
        "peak_gib": round(peak / GIB, 1),
        "static_gib": round(static / GIB, 1),
        "planned_gib": round(benchmark.memory.peak(at_that_size) / GIB, 1),
        "device_ms": milliseconds(passes.seconds),
        "host_ms": milliseconds(passes.host_seconds),
        "syncs": len(passes.syncs),
        "gradient_buffer_ms": milliseconds(gradient_buffer.seconds),
        "optimizer_ms": milliseconds(optimizer.seconds),
        "settings": benchmark.choice.settings,
    }
    print(f"\n{name}: {row.layout}, {len(benchmark.microbatches)} x up to {tokens:,} tokens")
    print(f"  {json.dumps(benchmark.choice.settings)}")
    print(f"  forms: {', '.join(sorted({choice.form for choice in forms.choices}))}")
    print_ledger(passes, top)
    sys.stdout.flush()
    return figures


def milliseconds(seconds: float) -> float:
    return round(1e3 * seconds, 1)


def print_ledger(passes: Ledger, top: int) -> None:
    elementwise = passes.where(lambda entry: entry.kind is Kind.ELEMENTWISE)
    largest = list(elementwise.group_by(lambda entry: f"  {entry.name[-48:]} at {entry.place}").items())[:top]
    lines = [("", "modelled", "calls", "GB", "ms")]
    for kind, of_kind in passes.by_kind().items():
        for label, part in [(kind, of_kind), *(largest if kind == Kind.ELEMENTWISE else [])]:
            lines.append(
                ("", label, len(part.entries), f"{part.nbytes / 1e9:.1f}", milliseconds(part.seconds))
            )
    print_table(lines)


def print_summary(results: dict[str, dict[str, Any]]) -> None:
    tables = [
        (ROWS, "The last two columns come once an update, and are not in the MFU."),
        (DECODING_ROWS, "For one decoding step, which takes the longer of host and device."),
        (GRPO_ROWS, "Each phase takes the longer of host and device."),
        (
            SYNC_ROWS,
            "A weight update from 32 trainer GPUs to 8 replicas: the transport alone, and with each loader.",
        ),
    ]
    for rows, remark in tables:
        if names := [name for name in results if name in rows]:
            print(f"\nModelled on an H100. {remark}")
            columns = [key for key in results[names[0]] if key != "settings"]
            lines = [(name, *(cell(key, results[name][key]) for key in columns)) for name in names]
            print_table([("row", *columns), *lines])


def cell(column: str, value: object) -> object:
    return f"{value:.1%}" if column == "mfu" else value


def merge_into(path: Path, results: dict[str, dict[str, Any]]) -> None:
    """Rows that were not counted this time keep their figures."""
    known = (json.loads(path.read_text()) if path.exists() else {}) | results
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({name: known[name] for name in NAMES if name in known}, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ROW", help=f"by default all: {', '.join(NAMES)}")
    parser.add_argument("--out", type=Path, default=Path("runs/bench-sim.json"))
    parser.add_argument("--top", type=int, default=8, help="how many kernels to list")
    parser.add_argument("--publish", action="store_true", help="also update the figures that gpu-check shows")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"there is no row {unknown[0]}. The rows are {', '.join(NAMES)}.")

    results = {}
    for name in options.names or NAMES:
        results[name] = in_a_process(count, name, options.top)
        merge_into(options.out, results)
    if options.publish:
        merge_into(MODELLED, {name: figures for name, figures in results.items() if name not in SYNC_ROWS})
    print_summary(results)


if __name__ == "__main__":
    main()
