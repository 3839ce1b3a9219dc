"""The sampler's rows of `simulated_h100.py`, which installs the device. Every figure is modelled.

The real scheduler runs every step. The model runner computes only those that are counted.
"""

import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy
import simulated
import torch
from simulated import Kind, Ledger, cost

from archspan.cli.output import print_table
from archspan.engine.memory import GIB
from archspan.gpu_check.decoding import DecodingBenchmark, uses_graphs, warm_up
from archspan.gpu_check.grpo_step import PHASES, GrpoStep
from archspan.gpu_check.rows import DECODING_ROWS, GRPO_ROWS
from archspan.rollout.sampler import Sampler
from archspan.rollout.sampler.runner import ModelRunner
from archspan.rollout.sampler.scheduler import Step

COUNTED_EVERY = 48  # calls of the sampler, in a GRPO step
ROUTING_NOISE = 0.97  # of the experts that are expected to have a token, the least that random choices give

Drawn = tuple[list[list[int]], list[list[float]]]


def skip_model(runner: ModelRunner, step: Step) -> Drawn:
    rows = len(step.drawing)
    return [[1] * step.repeats] * rows, [[-1.0] * step.repeats] * rows


def seconds_of(ledger: Ledger) -> float:
    return max(ledger.seconds, ledger.host_seconds)


def count_decoding(name: str, top: int) -> dict[str, Any]:
    benchmark = DecodingBenchmark(DECODING_ROWS[name])
    benchmark.start()
    with mock.patch.object(ModelRunner, "run", skip_model):
        benchmark.prefill()
    benchmark.decode()  # records the graph
    require_graphs(benchmark.sampler)
    cache_bytes, rows = benchmark.cache_bytes_to_read(), benchmark.rows
    context = sum(sequence.length for sequence in benchmark.running) / rows
    with simulated.record() as ledger:
        steps = benchmark.decode()

    attention = ledger.where(lambda entry: entry.name == "attend")
    experts = ledger.where(lambda entry: entry.kind is Kind.GROUPED_MATMUL)
    bound_bytes = cache_bytes + benchmark.weight_bytes_to_read()
    require_charged(f"{name}'s attention", attention.nbytes / steps, cache_bytes)
    require_charged(
        f"{name}'s experts", experts.nbytes / steps, ROUTING_NOISE * benchmark.expert_bytes_to_read()
    )
    require_charged(name, ledger.nbytes / steps, bound_bytes)

    print(f"\n{name}: one decoding step of {rows} rows, with {context:,.0f} tokens of context each")
    print_largest(ledger, steps, top)
    return {
        "tokens_per_s": round(rows * steps / seconds_of(ledger)),
        "bound_tokens_per_s": round(rows * cost.MEMORY_BANDWIDTH / bound_bytes),
        "rows": rows,
        "device_ms": round(1e3 * ledger.seconds / steps, 2),
        "host_ms": round(1e3 * ledger.host_seconds / steps, 2),
        "launches": round(ledger.launches / steps, 1),
        "syncs": round(len(ledger.syncs) / steps, 3),
        "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 1),
    }


def require_graphs(sampler: Sampler) -> None:
    if not uses_graphs(sampler):
        raise RuntimeError("The sampler does not use CUDA graphs.")


def require_charged(what: str, charged: float, needed: float) -> None:
    if charged < needed:
        raise RuntimeError(
            f"The model charges {what} {charged:,.0f} bytes a step, but it must read {needed:,.0f}."
        )


def print_largest(ledger: Ledger, steps: int, top: int) -> None:
    lines = [("", "modelled", "calls", "GB", "ms")]
    for name, part in list(ledger.by_name().items())[:top]:
        calls, gigabytes, ms = (
            len(part.entries) / steps,
            part.nbytes / steps / 1e9,
            1e3 * part.seconds / steps,
        )
        lines.append(("", name[-60:], f"{calls:.0f}", f"{gigabytes:.2f}", f"{ms:.2f}"))
    print_table(lines)
    sys.stdout.flush()


def modelled_seconds(action: Callable[[], object]) -> float:
    with simulated.record() as ledger:
        action()
    return seconds_of(ledger)


def count_sampling(grpo: GrpoStep) -> dict[str, float]:
    """Counts every prefill, and interpolates between some of the decoding calls. Recording graphs is left out."""
    sampler, run_model = grpo.sampler, ModelRunner.run
    prefill = 0.0
    repeats: list[int] = []  # of each decoding call
    step_seconds: dict[int, float] = {}  # by call

    def run(runner: ModelRunner, step: Step) -> Drawn:
        nonlocal prefill
        if step.chunks:
            prefill += modelled_seconds(lambda: run_model(runner, step))
            return skip_model(runner, step)
        is_last = all(sequence.length + step.repeats >= sequence.max_length for sequence in step.decoding)
        if len(repeats) % COUNTED_EVERY == 0 or is_last:
            recordings = runner.graphs.recordings
            seconds = modelled_seconds(lambda: run_model(runner, step))
            if runner.graphs.recordings > recordings:  # a step does the same when it is run again
                seconds = modelled_seconds(lambda: run_model(runner, step))
            step_seconds[len(repeats)] = seconds / step.repeats
        repeats.append(step.repeats)
        return skip_model(runner, step)

    grpo.add_requests()
    with mock.patch.object(ModelRunner, "run", run):
        while sampler.is_busy:
            sampler.step()
    per_step = numpy.interp(range(len(repeats)), list(step_seconds), list(step_seconds.values()))
    print(f"  Decoding is interpolated from {len(step_seconds)} of the sampler's {len(repeats)} calls.")
    return {"prefill": prefill, "decoding": float(per_step @ repeats)}


def count_grpo(name: str, device_bytes: int) -> dict[str, Any]:
    row = GRPO_ROWS[name]
    grpo = GrpoStep(row, device_bytes)
    episodes = sum(len(group.responses) for group in row.groups)
    print(
        f"\n{name}: {episodes} episodes in {len(row.groups)} groups, {grpo.response_tokens:,} response tokens"
    )
    grpo.warm_up_trainer()
    grpo.sync_weights()
    warm_up(grpo.sampler)
    require_graphs(grpo.sampler)
    grpo.sampler.release()

    seconds = {"weight_sync": modelled_seconds(grpo.sync_weights), **count_sampling(grpo)}
    seconds["update"] = modelled_seconds(grpo.update)
    seconds["optimizer"] = modelled_seconds(grpo.step_optimizer)
    sys.stdout.flush()
    total = sum(seconds.values())
    return {
        "tokens_per_s": round(grpo.response_tokens / total),
        "step_s": round(total, 2),
        **{f"{phase}_s": round(seconds[phase], 3) for phase in PHASES},
    }
