"""Times the benchmark's rows for one GPU, beside their modelled figures and a plain transformers step."""

import gc
import json
import time
from collections.abc import Callable
from functools import partial
from itertools import batched, groupby

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from archspan.device import current_device
from archspan.engine.memory import GIB
from archspan.gpu_check import training
from archspan.gpu_check.benchmark import DTYPE, Benchmark, episodes_of
from archspan.gpu_check.configs import architecture_of
from archspan.gpu_check.report import Result, is_simulated
from archspan.gpu_check.rows import MODELLED, ROWS, Group, Row
from archspan.types import JsonObject

H100_FLOPS = 989e12
REPEATS = 4  # in one call, as in an update, so that zeroing the gradient buffer counts for little
PLAIN_BATCH_TOKENS = 8192
IGNORED = -100
SMALL_ROWS = {"small": Row(training.MODELS["dense"], (Group(20, (30, 9)),))}


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _measure(passes: Callable[[int], None], flops: float) -> JsonObject:
    passes(1)  # compiles, and checks the fast forms
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    passes(REPEATS)
    torch.cuda.synchronize()
    seconds = (time.perf_counter() - started) / REPEATS
    return {
        "ms": round(1e3 * seconds, 1),
        "tflops": round(flops / seconds / 1e12, 1),
        "mfu_of_h100": round(flops / seconds / H100_FLOPS, 4),
        "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 1),
    }


def _plain_passes(row: Row) -> Callable[[int], None]:
    """transformers as it comes, in bfloat16 and with no optimizer, on padded batches that repeat the prompt."""
    architecture, device = architecture_of(row.config), current_device()
    with device:
        model = type(architecture.skeleton)._from_config(architecture.config, dtype=DTYPE).train()
    batches = []
    for prompt, group in groupby(episodes_of(row), lambda episode: episode.prompt):
        responses = [torch.tensor(episode.response_ids).long() for episode in group]
        longest = len(prompt.ids) + max(map(len, responses))
        for batch in batched(responses, max(1, PLAIN_BATCH_TOKENS // longest)):
            targets = pad_sequence(list(batch), batch_first=True, padding_value=IGNORED)
            prompts = torch.tensor(prompt.ids).long().expand(len(batch), -1)
            ids = torch.cat([prompts, targets[:, :-1].clamp(min=0)], dim=1)
            batches.append((ids.to(device), targets.to(device)))

    def passes(repeats: int) -> None:
        for ids, targets in batches * repeats:
            logits = model(ids, use_cache=False, logits_to_keep=targets.shape[1]).logits
            functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten()).backward()

    return passes


def _time(name: str, row: Row) -> Result:
    free_memory()
    benchmark = Benchmark(row, torch.cuda.get_device_properties(current_device()).total_memory)
    if not benchmark.choice.fits:
        return Result(name, "skipped", "it would not fit this GPU")
    flops, settings = benchmark.flops, benchmark.choice.settings
    ours = _measure(benchmark.forward_backward, flops)
    del benchmark
    free_memory()
    summary = f"{ours['ms']} ms, {ours['mfu_of_h100']:.1%} of an H100's peak, {ours['peak_gib']} GiB"
    if modelled := json.loads(MODELLED.read_text()).get(name):
        summary += f"; modelled {modelled['device_ms']} ms, {modelled['mfu']:.1%}, {modelled['peak_gib']} GiB"
    try:
        plain = _measure(_plain_passes(row), flops)
        summary += f"; transformers {plain['ms']} ms, {plain['peak_gib']} GiB"
    except Exception as error:  # the comparison's failure is not ours, and must not lose our figures
        reason = "out of memory" if isinstance(error, torch.OutOfMemoryError) else repr(error)[:200]
        plain = {"error": reason}
        summary += f"; transformers: {reason}"
    if is_simulated():
        summary += " (a simulated device, so these times are not real)"
    figures = {"settings": settings, "archspan": ours, "modelled_h100": modelled, "transformers": plain}
    return Result(name, "ok", summary, figures)


def checks(small: bool) -> dict[str, Callable[[], Result]]:
    rows = SMALL_ROWS if small else ROWS
    return {name: partial(_time, name, row) for name, row in rows.items() if row.layout.ranks == 1}
