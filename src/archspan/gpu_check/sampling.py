"""Times the sampler's rows and a whole GRPO step, beside their modelled figures."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from archspan.engine.memory import GIB
from archspan.gpu_check import training
from archspan.gpu_check.decoding import (
    DecodingBenchmark,
    describe_graphs,
    uses_graphs,
    warm_up,
)
from archspan.gpu_check.grpo_step import PHASES, GrpoStep
from archspan.gpu_check.report import Result, is_simulated
from archspan.gpu_check.rows import DECODING_ROWS, GRPO_ROWS, MODELLED, DecodingRow, Group, Row
from archspan.gpu_check.timing import free_memory
from archspan.rollout.sampler import Sampler, SamplerSettings
from archspan.rollout.sampler.engine import WORKSPACE_BYTES
from archspan.types import JsonObject

CALLS = 4  # of the sampler, each of several decoding steps
SMALL_DECODING = DecodingRow(training.MODELS["dense"], context=70, rows=2, shared=64, group_size=2)
SMALL_GRPO = Row(training.MODELS["dense"], (Group(20, (3, 2)),))
SMALL_SETTINGS = SamplerSettings(cache_gib=0.01)


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    torch.cuda.synchronize()
    started = time.perf_counter()
    yield
    torch.cuda.synchronize()
    seconds[phase] = seconds.get(phase, 0) + time.perf_counter() - started


def _result(name: str, summary: str, figures: JsonObject, sampler: Sampler) -> Result:
    figures["cuda_graphs"] = uses_graphs(sampler)
    figures["peak_gib"] = round(torch.cuda.max_memory_allocated() / GIB, 1)
    summary += f"; {describe_graphs(sampler)}"
    if is_simulated():
        summary += " (a simulated device, so these times are not real)"
    return Result(name, "ok", summary, figures)


def _free_bytes() -> int:
    free_memory()
    torch.cuda.reset_peak_memory_stats()
    free, _ = torch.cuda.mem_get_info()
    return free


def _time_decoding(name: str, row: DecodingRow, calls: int, settings: SamplerSettings | None) -> Result:
    benchmark = DecodingBenchmark(row, settings)
    if benchmark.least_bytes + (0 if settings else WORKSPACE_BYTES) > _free_bytes():
        return Result(name, "skipped", "it would not fit this GPU")
    benchmark.start()
    if not benchmark.rows:
        return Result(name, "skipped", "it would not fit this GPU")
    seconds: dict[str, float] = {}
    with _timed(seconds, "prefill"):
        benchmark.prefill()
    with _timed(seconds, "first call"):  # which records the graph
        benchmark.decode()
    to_read = benchmark.weight_bytes_to_read() + benchmark.cache_bytes_to_read()
    with _timed(seconds, "decoding"):
        steps = sum(benchmark.decode() for _ in range(calls))
    step_seconds = seconds["decoding"] / steps
    modelled = json.loads(MODELLED.read_text()).get(name)
    figures = {
        "tokens_per_s": round(benchmark.rows / step_seconds),
        "rows": benchmark.rows,
        "step_ms": round(1e3 * step_seconds, 2),
        "needed_tb_per_s": round(to_read / step_seconds / 1e12, 2),
        "prefill_s": round(seconds["prefill"], 2),
        "first_call_s": round(seconds["first call"], 2),
        "modelled_h100": modelled,
    }
    summary = (
        f"{figures['tokens_per_s']:,} tokens a second on {benchmark.rows} rows, {figures['step_ms']} ms a step, "
        f"{figures['needed_tb_per_s']} TB a second; prefill {figures['prefill_s']} s"
    )
    if modelled:
        summary += f"; modelled {modelled['tokens_per_s']:,} on {modelled['rows']} rows"
    return _result(name, summary, figures, benchmark.sampler)


def _time_grpo(name: str, row: Row, settings: SamplerSettings | None) -> Result:
    step = GrpoStep(row, _free_bytes(), settings)
    if not step.trainer.choice.fits:
        return Result(name, "skipped", "it would not fit this GPU")
    step.warm_up_trainer()
    step.sync_weights()
    warm_up(step.sampler)
    step.sampler.release()

    seconds = dict.fromkeys(PHASES, 0.0)
    with _timed(seconds, "weight_sync"):
        step.sync_weights()
    step.sampler.take_computed()
    step.add_requests()
    while step.sampler.is_busy:
        started = time.perf_counter()
        ended = step.sampler.step()  # which waits for the device, if it draws
        has_chunks = len(step.sampler.take_computed()) > len(ended)
        seconds["prefill" if has_chunks else "decoding"] += time.perf_counter() - started
    with _timed(seconds, "update"):
        step.update()
    with _timed(seconds, "optimizer"):
        step.step_optimizer()

    total, modelled = sum(seconds.values()), json.loads(MODELLED.read_text()).get(name)
    figures = {
        "tokens_per_s": round(step.response_tokens / total),
        "step_s": round(total, 2),
        **{f"{phase}_s": round(value, 3) for phase, value in seconds.items()},
        "modelled_h100": modelled,
    }
    summary = f"{total:.1f} s: " + ", ".join(f"{phase} {value:.2f}" for phase, value in seconds.items())
    if modelled:
        summary += f"; modelled {modelled['step_s']:.1f} s"
    return _result(name, summary, figures, step.sampler)


def checks(small: bool) -> dict[str, Callable[[], Result]]:
    if small:
        return {
            "decode-small": partial(_time_decoding, "decode-small", SMALL_DECODING, 1, SMALL_SETTINGS),
            "grpo-small": partial(_time_grpo, "grpo-small", SMALL_GRPO, SMALL_SETTINGS),
        }
    return {
        **{name: partial(_time_decoding, name, row, CALLS, None) for name, row in DECODING_ROWS.items()},
        **{name: partial(_time_grpo, name, row, None) for name, row in GRPO_ROWS.items()},
    }
