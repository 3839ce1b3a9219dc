"""The order of the parts, and their share of ten minutes."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from archspan.errors import UserError
from archspan.gpu_check.parts import results_apart, results_here
from archspan.gpu_check.report import Report, describe_machine


class Round(NamedTuple):
    parts: tuple[str, ...]
    deadline_s: float  # from the command's start, so a round has what earlier ones leave


# The parts of a round run side by side, since they mostly compile. Timing needs the GPU to itself.
ROUNDS = (
    Round(("forms", "verify", "training"), deadline_s=250),
    Round(("timing",), deadline_s=400),
    Round(("sampling",), deadline_s=575),
)
PARTS = [part for parts, _ in ROUNDS for part in parts]


def check_gpu(path: Path, wanted: Sequence[str] = (), small: bool = False, in_process: bool = False) -> bool:
    """Whether nothing failed. A fast form that gives way is reported, and is no failure."""
    if unknown := [part for part in wanted if part not in PARTS]:
        raise UserError(f"There is no part {unknown[0]}. The parts are {', '.join(PARTS)}.")
    if not torch.cuda.is_available():
        raise UserError(f"torch {torch.__version__} finds no GPU on this machine.")
    started = time.monotonic()
    report = Report(path, describe_machine() | {"small": small})

    def run(part: str, limit_s: float) -> None:
        module = f"{__package__}.{part}"
        results = results_here(module, small) if in_process else results_apart(module, small, limit_s)
        for result in results:
            report.add(part, result)

    for parts, deadline_s in ROUNDS:
        limit_s = deadline_s - (time.monotonic() - started)
        chosen = [part for part in parts if part in (wanted or PARTS)]
        if in_process:
            for part in chosen:
                run(part, limit_s)
            continue
        with ThreadPoolExecutor() as threads:
            futures = [threads.submit(run, part, limit_s) for part in chosen]
            for future in futures:
                future.result()
    report.finish(time.monotonic() - started)
    return report.passed
