"""Where a model's weights come from, checked against what its config says it has."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from archspan.bridge import manifest
from archspan.bridge.folder import Safetensors, locate, read_json
from archspan.bridge.lora import ADAPTER_FOLDER
from archspan.bridge.mappings import Shape
from archspan.bridge.spelling import Part, Stored
from archspan.errors import UserError, some

COMPANIONS_FOLDER = "hf"  # in a checkpoint: the config, tokenizer and so on, and the carried tensors
TENSOR_LIST = "tensors.json"  # in a checkpoint: the Hugging Face names, shapes and dtypes to export


class Source:
    """A Hugging Face folder, or a checkpoint of ours."""

    def __init__(self, name: str | Path, weights: bool = True) -> None:
        self.name, self.root = str(name), locate(name, weights)
        folder = self.root
        if (folder / TENSOR_LIST).exists() and manifest.is_checkpoint(folder.parent):  # one role of a run
            self.root = folder.parent
        if manifest.is_checkpoint(self.root):
            manifest.read_manifest(self.root)
            folder = folder / "actor" if (folder / "actor").is_dir() else folder
            self.checkpoint: Path | None = folder
            self.folder = folder / COMPANIONS_FOLDER
        elif not (folder / "config.json").exists() and (steps := sorted(folder.glob("checkpoints/step_*"))):
            raise UserError(f"{folder} is a run folder. Name one of its checkpoints, such as {steps[-1]}.")
        else:
            self.checkpoint, self.folder = None, folder
        self.stored: dict[str, Stored] = {}

    def open(self, config: Any) -> None:
        if self.checkpoint is None:
            quantization = getattr(config, "quantization_config", None) or {}
            self.tensors = Safetensors(self.folder, quantization.get("weight_block_size"))
            self.stored = dict(self.tensors.stored)
            return
        listed = read_json(self.checkpoint / TENSOR_LIST)
        self.stored = {
            name: Stored(tuple(shape), getattr(torch, dtype)) for name, (shape, dtype) in listed.items()
        }
        if any(self.folder.glob("*.safetensors")):
            self.tensors = Safetensors(self.folder)

    def read(self, name: str) -> Tensor:
        return self.tensors.read(name)

    @property
    def adapter(self) -> Path | None:
        """Where a checkpoint of a LoRA run keeps its adapters in PEFT's format."""
        return (
            self.checkpoint / ADAPTER_FOLDER
            if self.checkpoint and (self.checkpoint / ADAPTER_FOLDER).is_dir()
            else None
        )

    def refuse_unmerged(self) -> None:
        if self.adapter:
            raise UserError(
                f"{self.name} holds LoRA adapters. Merge them with `archspan export`, and use that folder."
            )

    def check(self) -> None:
        """Read a checkpoint through, and refuse it if it is damaged."""
        if self.checkpoint:
            manifest.check(self.root)

    def fingerprint(self) -> str:
        """Tells one model from another wherever it is kept, without reading all of it."""
        if self.checkpoint:
            return f"{zlib.crc32(json.dumps(manifest.read_manifest(self.root)['files']).encode()):08x}"
        value = 0
        for name in sorted(self.tensors.stored):
            middle = self.tensors.map(name).flatten()
            middle = middle[len(middle) // 2 :][:1024]
            value = zlib.crc32(name.encode() + middle.view(torch.uint8).numpy().tobytes(), value)
        self.tensors.close()
        return f"{value:08x}"


def is_carried(name: str, config: Any) -> bool:
    """Tensors that are not trained here, and go into the export as they came."""
    layer = re.search(r"\blayers\.(\d+)\.", name)
    predictors = getattr(config, "num_nextn_predict_layers", 0) or 0
    is_predictor = layer is not None and 0 <= int(layer[1]) - config.num_hidden_layers < predictors
    return is_predictor or name.startswith("mtp.") or name.endswith("rotary_emb.inv_freq")


def check_tensors(where: str, spelling: dict[str, list[Part]], expected: dict[str, Shape]) -> None:
    found = {part.name: (stored, part.shape) for stored, parts in spelling.items() for part in parts}
    if unknown := {stored: None for name, (stored, _) in found.items() if name not in expected}:
        raise UserError(f"{where} has tensors that its architecture has no place for: {some(unknown)}.")
    if missing := [name for name in expected if name not in found]:
        raise UserError(f"{where} lacks tensors that its config calls for: {some(missing)}.")
    for name, (stored, shape) in found.items():
        if shape != expected[name]:
            raise UserError(
                f"{stored} in {where} is {list(shape)}, but the config makes it {list(expected[name])}."
            )
