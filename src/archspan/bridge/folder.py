"""A Hugging Face model folder: finding it, its config, its safetensors, and the files that travel with it."""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from archspan.bridge import hub, mxfp4
from archspan.bridge.state_dict_adapter import Part, Stored
from archspan.device import dtype_name
from archspan.errors import UserError, some
from archspan.model_config import load_model_config

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# With them travel the model's, the processor's and generation's configs, and the licence.
TOKENIZER_FILES = (
    "*.json",
    "*.jinja",
    "*.txt",
    "*.model",
    "*.tiktoken",
    "LICENSE*",
    "*chat_templates/*.jinja",
)
SCALE = "_scale_inv"
REOPEN_BYTES = 64 << 20
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    # For buffers, and for MXFP4's blocks and scales.
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def locate(name: str | Path, weights: bool = True, revision: str | None = None) -> Path:
    """A local folder as it is; a hub model's files from the cache, fetched if need be."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists() or str(name).startswith(("/", ".", "~")):
        raise UserError(f"There is no model folder {path}. Give a folder with a config.json, or a hub name.")
    patterns = list(TOKENIZER_FILES)
    if weights:
        patterns += ["model*.safetensors", ADAPTER_WEIGHTS]
    try:
        return hub.download(str(name), revision, patterns, weights)
    except (OSError, ValueError, huggingface_hub.errors.HfHubHTTPError) as error:
        reason = str(error).strip().splitlines()[0]
        commit = hub.commit_of(str(name), revision)
        wanted = f"its commit {commit}, which this run uses" if commit else "it"
        raise UserError(
            f"{name} is not a folder here, and the hub did not give {wanted}: {reason}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return values


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def architecture_of(folder: Path) -> tuple[str, bool]:
    """The architecture's name, and whether it sees images. Needs no support from transformers."""
    values = read_json(folder / "config.json")
    if not values.get("architectures"):
        raise UserError(f"{folder / 'config.json'} names no `architectures`.")
    return values["architectures"][0], values.get("vision_config") is not None


def read_config(folder: Path) -> transformers.PreTrainedConfig:
    try:
        config = load_model_config(folder)
    except Exception as error:  # transformers raises many kinds for a bad value
        raise UserError(f"transformers cannot read {folder / 'config.json'}: {error}") from error
    quantization = getattr(config, "quantization_config", None)
    if quantization and not _is_readable(quantization):
        raise UserError(
            f"The model is quantised with {quantization.get('quant_method')}. "
            "Use its full-precision release; block-scaled FP8 and MXFP4 are the only quantised forms that load."
        )
    return config


def _is_readable(quantization: dict[str, Any]) -> bool:
    method = quantization.get("quant_method")
    return method == "mxfp4" or (method == "fp8" and bool(quantization.get("weight_block_size")))


def copy_tokenizer_files(source: Path, target: Path, but: Container[str] = ()) -> None:
    """Config, tokenizer, template, generation and processor files."""
    for path in {path for pattern in TOKENIZER_FILES for path in source.glob(pattern)}:
        describes_weights = path.name.endswith(".index.json") or path.name == ADAPTER_CONFIG
        if path.is_file() and not describes_weights and path.name not in but:
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def update_config(folder: Path, **values: object) -> None:
    write_json(folder / "config.json", read_json(folder / "config.json") | values)


def record_dtype(target: Path, dtype: torch.dtype | None) -> None:
    """Make a copied config describe the weights that we write, which are never quantised."""
    config = read_json(target / "config.json")
    was_quantised = config.pop("quantization_config", None)
    if dtype:
        for section in (config, config.get("text_config"), config.get("vision_config")):
            if section:
                section.pop("torch_dtype", None)
                section["dtype"] = dtype_name(dtype)
    if was_quantised or dtype:
        write_json(target / "config.json", config)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it owner-only


class Safetensors:
    """A folder's tensors, mapped and not read: only the slices that are used come off the disk."""

    def __init__(self, folder: Path, fp8_block: list[int] | None = None) -> None:
        self.fp8_block = fp8_block
        self.paths: dict[str, Path] = {}
        self.stored: dict[str, Stored] = {}  # as they read: quantised ones as bfloat16, without their scales
        self._open: dict[Path, safe_open] = {}
        self._mapped_bytes = 0
        for path in _weight_files(folder):
            try:
                self._add(path)
            except (OSError, SafetensorError) as error:
                raise UserError(f"{path} cannot be read ({error}). Download or copy it again.") from error
        quantised = [name for name, stored in self.stored.items() if stored.dtype == torch.float8_e4m3fn]
        if unscaled := [name for name in quantised if name + SCALE not in self.stored or not fp8_block]:
            raise UserError(
                f"FP8 weights need a {SCALE} tensor, and weight_block_size in the config. "
                f"They are missing for {some(unscaled)}."
            )
        for name in quantised:
            self.stored[name] = Stored(self.stored[name].shape, torch.bfloat16)
            del self.stored[name + SCALE]
        self.mxfp4 = self._find_mxfp4()
        for name, stored in self.stored.items():
            if not stored.dtype.is_floating_point and name.endswith((".weight", "_proj", mxfp4.SCALES)):
                raise UserError(
                    f"{name} in {self.paths[name]} is {dtype_name(stored.dtype)}, which is not a weight format we read."
                )

    def _find_mxfp4(self) -> set[str]:
        """Lists each such stack in place of its blocks and scales."""
        names = [
            name.removesuffix(mxfp4.BLOCKS)
            for name, stored in self.stored.items()
            if stored.dtype == torch.uint8 and name.endswith(mxfp4.BLOCKS)
        ]
        for name in names:
            if name in self.stored:
                raise UserError(f"{self.paths[name].parent} has {name} both in MXFP4 and in full precision.")
            blocks, scales = self.stored.pop(name + mxfp4.BLOCKS), self.stored.pop(name + mxfp4.SCALES, None)
            self.stored[name] = mxfp4.as_read(name, blocks, scales)
        return set(names)

    def _add(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                view = file.get_slice(name)
                if view.get_dtype() not in DTYPES:
                    raise UserError(
                        f"{name} in {path} is {view.get_dtype()}, which is not a weight format we read."
                    )
                if name in self.paths:
                    raise UserError(f"{name} is in both {self.paths[name]} and {path}.")
                self.paths[name] = path
                self.stored[name] = Stored(tuple(view.get_shape()), DTYPES[view.get_dtype()])

    def reader(self, name: str) -> Callable[[Part], Tensor]:
        """Of the parts of a tensor. Of a stack in MXFP4, only the part that is asked for is dequantised."""
        if name not in self.mxfp4:
            stored = self.read(name)
            return lambda part: part.of(stored)
        blocks, scales = self.map(name + mxfp4.BLOCKS), self.map(name + mxfp4.SCALES)

        def read_part(part: Part) -> Tensor:
            if not part.transposed:
                return part.of(self.read(name))
            return mxfp4.dequantize_rows(blocks[part.index], scales[part.index])

        return read_part

    def read(self, name: str) -> Tensor:
        if name in self.mxfp4:
            return mxfp4.dequantize(self.map(name + mxfp4.BLOCKS), self.map(name + mxfp4.SCALES))
        tensor = self.map(name)
        if tensor.dtype != torch.float8_e4m3fn or self.fp8_block is None:
            return tensor
        scales = self.map(name + SCALE).float()
        height, width = self.fp8_block
        blocks = (
            *tensor.shape[:-2],
            math.ceil(tensor.shape[-2] / height),
            math.ceil(tensor.shape[-1] / width),
        )
        if scales.shape != blocks:
            raise UserError(f"{name + SCALE} is {list(scales.shape)}, but its blocks need {list(blocks)}.")
        result = tensor.float()
        for rows, scale in zip(result.split(height, dim=-2), scales.split(1, dim=-2), strict=True):
            rows *= scale.repeat_interleave(width, dim=-1)[..., : tensor.shape[-1]]
        return result

    def map(self, name: str) -> Tensor:
        # Pages that were read stay resident for as long as the map does.
        if self._mapped_bytes > REOPEN_BYTES:
            self.close()
        path = self.paths[name]
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        tensor = self._open[path].get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        return tensor

    def close(self) -> None:
        self._open, self._mapped_bytes = {}, 0


def has_weights(folder: Path) -> bool:
    """In any format, even one that we refuse."""
    return (folder / SINGLE).exists() or (folder / INDEX).exists() or any(folder.glob("pytorch_model*"))


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise UserError(
            f"{folder} has no {SINGLE} or {INDEX}. Pickled weights (.bin, .pt) can run code and are not "
            "read; load such a model in transformers and call save_pretrained."
        )
    names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    if outside := [name for name in names if Path(name).name != name]:
        raise UserError(f"{folder / INDEX} names files outside its folder: {some(outside)}.")
    return [folder / name for name in names]
