"""Writes a Hugging Face folder's weights, one bucket-sized file at a time."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from archspan.bridge.buckets import runs_within
from archspan.bridge.exchange import gather_objects, together
from archspan.bridge.folder import INDEX, SINGLE, save_tensors
from archspan.bridge.state_dict_adapter import Stored
from archspan.files import new_folder, wait_until_visible

BUCKET_BYTES = 256 << 20


@contextmanager
def shared_new_folder(folder: Path) -> Iterator[Path]:
    """`new_folder`, for all ranks together."""
    with ExitStack() as stack:
        draft = together(lambda: stack.enter_context(new_folder(folder)) if dist.get_rank() == 0 else folder)
        shared = gather_objects(draft)[0]
        yield together(lambda: wait_until_visible(shared))
        together(lambda: None)  # every rank has finished writing
        together(stack.close)


def write_weights(
    folder: Path, stored: dict[str, Stored], fetch: Callable[[list[str], int], dict[str, Tensor]], limit: int
) -> None:
    """The ranks take turns at files. `fetch(names, rank)` gives that rank the tensors, and others none."""
    contents = runs_within(stored, limit)
    files = _file_names(len(contents))
    rank, world_size = dist.get_rank(), dist.get_world_size()
    for first in range(0, len(files), world_size):
        tensors: dict[str, Tensor] = {}
        for writer, names in enumerate(contents[first : first + world_size]):
            tensors |= fetch(names, writer)
        together(partial(_save, tensors, folder, files, first + rank))
        tensors.clear()
    if len(files) > 1 and rank == 0:
        _write_index(folder, stored, contents, files)


def write_weights_alone(
    folder: Path, stored: dict[str, Stored], read: Callable[[str], Tensor], limit: int
) -> None:
    """The same files from one process, with no collective."""
    contents = runs_within(stored, limit)
    files = _file_names(len(contents))
    for names, file in zip(contents, files, strict=True):
        save_tensors({name: read(name).to(stored[name].dtype, copy=True) for name in names}, folder / file)
    if len(files) > 1:
        _write_index(folder, stored, contents, files)


def _write_index(
    folder: Path, stored: dict[str, Stored], contents: list[list[str]], files: list[str]
) -> None:
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in stored.values())},
        "weight_map": {name: file for names, file in zip(contents, files, strict=True) for name in names},
    }
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _file_names(count: int) -> list[str]:
    if count == 1:
        return [SINGLE]
    return [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]


def _save(tensors: dict[str, Tensor], folder: Path, files: list[str], file_index: int) -> None:
    if tensors:  # in the last round, some ranks have no file
        save_tensors(tensors, folder / files[file_index])
