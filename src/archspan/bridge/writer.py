"""Writes a Hugging Face folder's weights, one bucket-sized file at a time."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from archspan.bridge.exchange import gather_objects, together
from archspan.bridge.folder import INDEX, SINGLE, save_tensors
from archspan.bridge.state_dict_adapter import Stored
from archspan.files import new_folder

BUCKET_BYTES = 256 << 20


def buckets(stored: dict[str, Stored], limit: int) -> list[list[str]]:
    """Runs of names whose tensors fit the limit together. A larger tensor goes alone."""
    runs: list[list[str]] = [[]]
    size = 0
    for name, tensor in stored.items():
        if runs[-1] and size + tensor.nbytes > limit:
            runs.append([])
            size = 0
        runs[-1].append(name)
        size += tensor.nbytes
    return runs


@contextmanager
def shared_new_folder(folder: Path) -> Iterator[Path]:
    """`new_folder`, for all ranks together."""
    with ExitStack() as stack:
        draft = together(lambda: stack.enter_context(new_folder(folder)) if dist.get_rank() == 0 else folder)
        yield gather_objects(draft)[0]
        together(lambda: None)
        together(stack.close)


def write_weights(
    folder: Path, stored: dict[str, Stored], fetch: Callable[[list[str], int], dict[str, Tensor]], limit: int
) -> None:
    """The ranks take turns at files. `fetch(names, rank)` gives that rank the tensors, and others none."""
    runs, ranks = buckets(stored, limit), dist.get_world_size()
    files = [f"model-{number + 1:05d}-of-{len(runs):05d}.safetensors" for number in range(len(runs))]
    files = files if len(files) > 1 else [SINGLE]
    for first in range(0, len(runs), ranks):
        mine: dict[str, Tensor] = {}
        for writer, names in enumerate(runs[first : first + ranks]):
            mine |= fetch(names, writer)
        together(partial(_save, mine, folder, files[first + dist.get_rank() :]))
        mine.clear()
    if len(files) > 1 and dist.get_rank() == 0:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in stored.values())},
            "weight_map": {name: file for names, file in zip(runs, files, strict=True) for name in names},
        }
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _save(tensors: dict[str, Tensor], folder: Path, files: list[str]) -> None:
    if tensors:
        save_tensors(tensors, folder / files[0])
