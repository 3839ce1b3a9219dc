"""Low-rank adapters in Hugging Face's terms: which tensors they are, and PEFT's folder format."""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from archspan.bridge.folder import read_json, save_tensors
from archspan.bridge.mappings import Rows, Shape, Weight
from archspan.bridge.spelling import Part
from archspan.errors import UserError, suggest

ADAPTER_FOLDER = "adapter"
PEFT_PREFIX = "base_model.model."


def factor_name(name: str, letter: str) -> str:
    return f"{name.removesuffix('.weight')}.lora_{letter}.weight"


def _projection(name: str) -> str:
    return name.split(".")[-2]


@dataclass(frozen=True)
class Lora:
    """A targeted weight W acts as W + alpha / rank * B @ A."""

    rank: int
    alpha: float = 16
    targets: tuple[str, ...] = ()  # by default, every projection of attention and of the dense MLPs
    seed: int = 0

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapted(self, weights: Iterable[Weight]) -> dict[Weight, list[str]]:
        """The weights that get adapters, each with the targeted Hugging Face tensors in it."""
        linear = {weight: list(dict.fromkeys(rows.name for rows in weight.rows)) for weight in weights}
        known = sorted({_projection(name) for names in linear.values() for name in names})
        for target in set(self.targets) - set(known):
            raise UserError(
                f"model.lora.targets: no {target} here can take an adapter. {suggest(target, known)}"
            )
        chosen = {
            weight: [name for name in names if _projection(name) in (self.targets or known)]
            for weight, names in linear.items()
        }
        return {weight: names for weight, names in chosen.items() if names}

    def factors(self, weight: Weight, names: list[str]) -> Iterator[Weight]:
        """Fused projections keep an A each, stacked. B has the weight's own rows, so it shards as they do."""
        stem, stacked = (
            weight.key.removesuffix("weight"),
            [Rows(factor_name(n, "A"), 0, self.rank) for n in names],
        )
        yield Weight(f"{stem}lora_A", (len(names) * self.rank, weight.shape[1]), tuple(stacked))
        rows = tuple(replace(rows, name=factor_name(rows.name, "B")) for rows in weight.rows)
        yield Weight(f"{stem}lora_B", (weight.shape[0], self.rank), rows)

    def shapes(self, name: str, shape: Shape) -> dict[str, Shape]:
        return {factor_name(name, "A"): (self.rank, shape[1]), factor_name(name, "B"): (shape[0], self.rank)}

    def initial(self, name: str, shape: Shape) -> Tensor:
        """A whole A, as PEFT draws it. It depends on the seed and the name, not on the layout."""
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed}/{name}".encode()))
        return torch.empty(shape).uniform_(-1, 1, generator=generator) / shape[1] ** 0.5


@dataclass(frozen=True)
class Adapter:
    """Trained adapters, whole. They are small enough for every rank to hold."""

    rank: int
    alpha: float
    tensors: dict[str, Tensor]

    def merge_(self, parts: Sequence[Part], stored: Tensor) -> None:
        for part in parts:
            if factor_name(part.name, "A") in self.tensors:
                a, b = (
                    self.tensors[factor_name(part.name, letter)].to(stored.device).float() for letter in "AB"
                )
                weight = part.of(stored)
                weight.copy_(torch.addmm(weight.float(), b, a, alpha=self.alpha / self.rank))

    def save(self, folder: Path, base: str) -> None:
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": self.rank,
            "lora_alpha": self.alpha,
            # Full names, since PEFT would widen short ones to the experts and the vision tower.
            "target_modules": sorted({name.partition(".lora_")[0] for name in self.tensors}),
        }
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
        tensors = {PEFT_PREFIX + name: tensor.cpu() for name, tensor in self.tensors.items()}
        save_tensors(tensors, folder / "adapter_model.safetensors")

    @classmethod
    def read(cls, folder: Path) -> Self:
        config, tensors = (
            read_json(folder / "adapter_config.json"),
            load_file(folder / "adapter_model.safetensors"),
        )
        return cls(
            config["r"], config["lora_alpha"], {n.removeprefix(PEFT_PREFIX): t for n, t in tensors.items()}
        )
