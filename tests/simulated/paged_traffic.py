"""The traffic of the paged attention kernel, added up over its whole task table.

Its tasks differ in length and many are empty padding, so a few sampled programs say little of the rest. As for
any Triton kernel, keys that two programs read count twice: nothing is credited to the L2 cache.
"""

import numpy as np

from simulated import memory
from simulated.triton_interpreter import Launch


def is_paged_attention(launch: Launch) -> bool:
    function = launch.function.fn
    return function.__name__ == "attend" and function.__module__.startswith("archspan.ops.attention.paged")


def programs_to_run(launch: Launch) -> list[tuple[int, int, int]]:
    """Thousands of empty tasks would take the interpreter seconds, and one shows what they all do."""
    is_wanted = memory.to_host(launch.arguments["tasks"]).numpy()[:, 4] > 0
    is_wanted[is_wanted.argmin()] = True
    programs = np.flatnonzero(is_wanted.repeat(launch.arguments["KEY_HEADS"])[: launch.grid[0]])
    return [(program, 0, 0) for program in programs.tolist()]


def bytes_and_flops(launch: Launch) -> tuple[float, float]:
    named = launch.arguments
    tasks = memory.to_host(named["tasks"]).numpy().astype(np.int64)
    _, key_start, key_stop, first_row, row_count, _ = tasks[tasks[:, 4] > 0].T
    places = np.minimum(np.arange(named["TILE_ROWS"]), row_count[:, None] - 1)
    indices = memory.to_host(named["indices"]).numpy()[(first_row[:, None] + places) // named["SHARING"]]
    seen = np.maximum(0, np.minimum(key_stop, indices.max(axis=1) + 1) - key_start)
    keys = int(np.ceil(seen / named["TILE_KEYS"]).sum()) * named["TILE_KEYS"]  # whole tiles are read

    row_bytes = named["KEY"] * named["query"].itemsize + named["VALUE"] * named["out"].itemsize
    if named["lse"] is not None:
        row_bytes += named["lse"].itemsize
    nbytes = keys * named["WIDTH"] * named["cache"].itemsize + int(row_count.sum()) * row_bytes
    flops = 2 * keys * named["TILE_ROWS"] * (named["KEY_HEAD"] + named["KEY_TAIL"] + named["VALUE_PADDED"])
    return named["KEY_HEADS"] * nbytes + named["tasks"].nbytes, named["KEY_HEADS"] * flops
