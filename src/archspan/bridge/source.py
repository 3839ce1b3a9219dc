"""Where a model's weights come from, checked against what its config says it has."""

from __future__ import annotations

import json
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from archspan.bridge import hub, mxfp4
from archspan.bridge.chat_defaults import has_template, remove_templates
from archspan.bridge.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Safetensors,
    copy_tokenizer_files,
    has_weights,
    locate,
    read_json,
)
from archspan.bridge.lora import ADAPTER_FOLDER, Adapter
from archspan.bridge.mappings import Shape
from archspan.bridge.peft_format import read_adapter
from archspan.bridge.state_dict_adapter import Part, Stored
from archspan.checkpoint import manifest
from archspan.errors import UserError, some
from archspan.files import checksum

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

HF_FOLDER = "hf"  # in a checkpoint: the config, tokenizer and so on, and the carried tensors
TENSOR_LIST = "tensors.json"  # in a checkpoint: the Hugging Face names, shapes and dtypes to export
UNUSED_PARTS = ("mtp.", "model.audio_tower.", "model.embed_audio.")


class Source:
    """A Hugging Face folder, or a checkpoint of ours, either perhaps with a PEFT adapter on top."""

    def __init__(self, name: str | Path, weights: bool = True) -> None:
        self.name = str(name)
        self.root = locate(name, weights)
        # What an adapter that is trained from here applies to.
        self.base, self.revision = self.name, hub.commit_of(self.name)
        self.adapter_folder = self.root if (self.root / ADAPTER_CONFIG).exists() else None
        is_model = has_weights(self.root) if weights else (self.root / "config.json").exists()
        if self.adapter_folder and not is_model:
            self._read_base(self.adapter_folder)
            self.root = self._locate_base(weights)
            self.revision = hub.commit_of(self.base, self.revision) or self.revision
        self.folder = self.root  # with the config and the tokenizer
        self.checkpoint: Path | None = None  # one role's folder in a checkpoint
        self.stored: dict[str, Stored] = {}

        is_role = (self.root / TENSOR_LIST).exists() and manifest.is_checkpoint(self.root.parent)
        if is_role:
            self._use_checkpoint(self.root.parent, role_folder=self.root)
        elif manifest.is_checkpoint(self.root):
            actor = self.root / "actor"  # a converted model has no roles
            self._use_checkpoint(self.root, role_folder=actor if actor.is_dir() else self.root)
        elif not (self.root / "config.json").exists():
            if steps := sorted(self.root.glob("checkpoints/step_*")):
                raise UserError(
                    f"{self.root} is a run folder. Name one of its checkpoints, such as {steps[-1]}."
                )

    def _use_checkpoint(self, root: Path, role_folder: Path) -> None:
        manifest.read_manifest(root)
        self.root = root
        self.checkpoint = role_folder
        self.folder = role_folder / HF_FOLDER
        if self.adapter_folder is None and (role_folder / ADAPTER_FOLDER).is_dir():
            self.adapter_folder = role_folder / ADAPTER_FOLDER
            self._read_base(self.adapter_folder)

    def _read_base(self, adapter_folder: Path) -> None:
        config = read_json(adapter_folder / ADAPTER_CONFIG)
        if not config.get("base_model_name_or_path"):
            raise UserError(
                f"{adapter_folder / ADAPTER_CONFIG} names no model. Set its base_model_name_or_path."
            )
        self.base, self.revision = str(config["base_model_name_or_path"]), config.get("revision")

    def _locate_base(self, weights: bool) -> Path:
        try:
            return locate(self.base, weights, self.revision)
        except UserError as error:
            raise UserError(
                f"{self.name} is an adapter, and its base model was not found. {error}\n"
                f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
            ) from error

    def open(self, config: PreTrainedConfig) -> None:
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

    @cached_property
    def adapter(self) -> Adapter | None:
        return read_adapter(self.adapter_folder) if self.adapter_folder else None

    @property
    def _separate_adapter(self) -> Path | None:
        """The folder of an adapter that is kept apart from its base model."""
        if self.adapter_folder == self.folder:
            return None
        if self.checkpoint and self.adapter_folder == self.checkpoint / ADAPTER_FOLDER:
            return None
        return self.adapter_folder

    def copy_tokenizer_files(self, target: Path) -> None:
        """An adapter's own tokenizer, template and generation config replace its base model's."""
        copy_tokenizer_files(self.folder, target)
        if adapter := self._separate_adapter:
            if has_template(adapter):
                remove_templates(target)
            copy_tokenizer_files(adapter, target, but=("config.json", "trainer_state.json"))

    @contextmanager
    def tokenizer_folder(self) -> Iterator[Path]:
        """One folder from which transformers can load the config and the tokenizer."""
        if self._separate_adapter is None:
            yield self.folder
            return
        with tempfile.TemporaryDirectory() as scratch:
            self.copy_tokenizer_files(Path(scratch))
            yield Path(scratch)

    def check(self) -> None:
        """Read a checkpoint through, and refuse it if it is damaged."""
        if self.checkpoint:
            manifest.check(self.root)

    def fingerprint(self) -> str:
        """Tells one model from another wherever it is kept, without reading all of it."""
        value = self._weights_fingerprint()
        if self.adapter and (folder := self.adapter_folder):
            value += f"+{checksum(folder / ADAPTER_WEIGHTS):08x}/{self.adapter.alpha:g}"
        return value

    def _weights_fingerprint(self) -> str:
        if self.checkpoint:
            return f"{zlib.crc32(json.dumps(manifest.read_manifest(self.root)['files']).encode()):08x}"
        value = 0
        for name in sorted(self.tensors.stored):
            flat = self.tensors.map(name + mxfp4.BLOCKS if name in self.tensors.mxfp4 else name).flatten()
            middle = flat[len(flat) // 2 :][:1024]
            value = zlib.crc32(name.encode() + middle.view(torch.uint8).numpy().tobytes(), value)
        self.tensors.close()
        return f"{value:08x}"


def is_carried(name: str, config: PreTrainedConfig) -> bool:
    """Tensors that are not trained here, and go into the export as they came."""
    if name.startswith(UNUSED_PARTS) or name.endswith("rotary_emb.inv_freq"):
        return True
    layer = re.search(r"\blayers\.(\d+)\.", name)
    if layer is None:
        return False
    past_the_last = int(layer[1]) - config.num_hidden_layers
    if past_the_last >= 0:
        predictors = getattr(config, "num_nextn_predict_layers", 0) or getattr(config, "num_mtp_modules", 0)
        return past_the_last < (predictors or 0)
    # The last layers may take an earlier one's keys and values, and still be stored with projections for them.
    shares_keys = -past_the_last <= (getattr(config, "num_kv_shared_layers", 0) or 0)
    return shares_keys and re.search(r"self_attn\.(k_proj|v_proj|k_norm)\.", name) is not None


def check_tensors(where: str, parts_of: dict[str, list[Part]], expected: dict[str, Shape]) -> None:
    found = {part.name: (stored, part.shape) for stored, parts in parts_of.items() for part in parts}
    if unknown := dict.fromkeys(stored for name, (stored, _) in found.items() if name not in expected):
        raise UserError(f"{where} has tensors that its architecture has no place for: {some(unknown)}.")
    if missing := [name for name in expected if name not in found]:
        raise UserError(f"{where} lacks tensors that its config calls for: {some(missing)}.")
    for name, (stored, shape) in found.items():
        if shape != expected[name]:
            raise UserError(
                f"{stored} in {where} is {list(shape)}, but the config makes it {list(expected[name])}."
            )
