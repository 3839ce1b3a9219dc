"""Between a Hugging Face folder and a Megatron checkpoint, in one process that never holds the model."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from archspan.bridge import checkpoint
from archspan.bridge.base import Bridge
from archspan.bridge.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from archspan.bridge.lora import ADAPTER_FOLDER
from archspan.bridge.mappings import Weight
from archspan.bridge.shards import weight_runs
from archspan.bridge.state_dict_adapter import Part
from archspan.bridge.writer import BUCKET_BYTES, write_weights
from archspan.checkpoint import manifest
from archspan.distributed import init_distributed
from archspan.errors import UserError
from archspan.files import new_folder


def to_checkpoint(bridge: Bridge, out: Path) -> None:
    if bridge.source.checkpoint:
        raise UserError(
            f"{bridge.source.name} is already a checkpoint. `archspan export` goes the other way."
        )
    with new_folder(out) as draft:
        weights = [(weight, bridge.stored_dtype(weight)) for weight in bridge.architecture.weights]
        checkpoint.save_lazily(weights, bridge.read_weight, draft)
        bridge.save_hf_files(draft)
        if adapter := bridge.source.adapter_folder:
            _copy_adapter(adapter, draft / ADAPTER_FOLDER)
        manifest.seal(draft)


def _copy_adapter(source: Path, target: Path) -> None:
    target.mkdir()
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        shutil.copyfile(source / name, target / name)


def _whole_checkpoint(bridge: Bridge) -> Path:
    if bridge.source.checkpoint is None:
        raise UserError(f"{bridge.source.name} is not a checkpoint: it has no {manifest.MANIFEST}.")
    bridge.source.check()
    return bridge.source.checkpoint


def to_peft(bridge: Bridge, out: Path) -> None:
    _whole_checkpoint(bridge)
    if bridge.source.adapter_folder is None:
        raise UserError(f"{bridge.source.name} has no adapters: its run did not set model.lora.rank.")
    if bridge.architecture.is_classifier:
        raise UserError(
            f"{bridge.source.name} is a classifier, whose adapters lack its trained head. Export the whole model."
        )
    with new_folder(out) as draft:
        shutil.copytree(bridge.source.adapter_folder, draft, dirs_exist_ok=True)


def _blocks(weight: Weight, part: Part, stored: Tensor) -> Iterator[checkpoint.Block]:
    """The boxes of `weight` that make up `part`, each to be loaded into its place in `stored`."""
    for rows, in_weight in weight_runs(weight):
        if rows.name == part.name:
            yield checkpoint.Block(weight, in_weight, part.of(stored).narrow(0, rows.start, rows.count))


def to_hugging_face(
    bridge: Bridge, out: Path, dtype: torch.dtype | None = None, bucket_bytes: int = BUCKET_BYTES
) -> None:
    """A LoRA run's adapters are merged in, by default in float32: a shorter type would round most of them away."""
    source = _whole_checkpoint(bridge)
    adapter = bridge.architecture.source_adapter
    if adapter and dtype is None:
        dtype = torch.float32
    init_distributed()
    wanted = bridge.exported(dtype)
    weight_of = {rows.name: weight for weight in bridge.architecture.weights for rows in weight.rows}

    def fetch(names: list[str], writer: int) -> dict[str, Tensor]:
        tensors = {name: torch.empty(wanted[name].shape, dtype=wanted[name].dtype) for name in names}
        blocks: list[checkpoint.Block] = []
        for name, tensor in tensors.items():
            if name in bridge.carried:
                tensor.copy_(bridge.source.read(name))
            for part in bridge.parts_of.get(name, ()):
                blocks += _blocks(weight_of[part.name], part, tensor)
        checkpoint.load(blocks, source)
        if adapter:
            for name, tensor in tensors.items():
                adapter.merge_(bridge.parts_of.get(name, ()), tensor)
        return tensors

    with new_folder(out) as draft:
        write_weights(draft, wanted, fetch, bucket_bytes)
        bridge.finish_export(draft, dtype)
