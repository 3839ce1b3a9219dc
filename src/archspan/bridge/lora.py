"""Low-rank adapters in Hugging Face's terms: which tensors they are, how they start, and how they merge."""

import zlib
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from archspan.bridge.mappings import Rows, Shape, Weight
from archspan.bridge.shards import Box
from archspan.bridge.state_dict_adapter import Part
from archspan.errors import UserError, suggest

ADAPTER_FOLDER = "adapter"
EXPERTS = "experts"  # the target that means all routed experts
STACKS = ("gate_up_proj", "down_proj")  # the parameters of transformers' experts, in their order


def factor_name(name: str, letter: str) -> str:
    return f"{name.removesuffix('.weight')}.lora_{letter}.weight"


def _projection(name: str) -> str:
    return name.split(".")[-2]


@dataclass(frozen=True)
class Lora:
    """A targeted weight W acts as W + alpha / rank * B @ A."""

    rank: int
    alpha: float = 16
    targets: tuple[str, ...] | None = None  # by default, every projection of attention and of the dense MLPs
    seed: int = 0
    init: Literal["kaiming", "xavier"] = "kaiming"  # how A is drawn: as by PEFT, or by Megatron-Bridge

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapted(
        self, weights: Iterable[Weight], also: Container[str] = (), expert_targets: Collection[str] = ()
    ) -> dict[Weight, list[str]]:
        """The weights that get adapters, each with the Hugging Face tensors in it that are targeted or in `also`.

        `expert_targets` are the model's other valid targets, which name none of these weights.
        """
        fused = {weight: list(dict.fromkeys(rows.name for rows in weight.rows)) for weight in weights}
        known = sorted({_projection(name) for names in fused.values() for name in names})
        targets = known if self.targets is None else self.targets
        valid = [*known, *expert_targets]
        for target in targets:
            if target not in valid:
                raise UserError(
                    f"model.lora.targets: no {target} here can take an adapter. {suggest(target, valid)}"
                )
        adapted = {}
        for weight, names in fused.items():
            if chosen := [name for name in names if _projection(name) in targets or name in also]:
                adapted[weight] = chosen
        return adapted

    def factors(self, weight: Weight, names: list[str]) -> Iterator[Weight]:
        """Fused projections keep an A each, stacked. B has the weight's own rows, so it shards as they do."""
        stem = weight.key.removesuffix("weight")
        a_rows = tuple(Rows(factor_name(name, "A"), 0, self.rank) for name in names)
        yield Weight(f"{stem}lora_A", (len(names) * self.rank, weight.shape[1]), a_rows)
        b_rows = tuple(replace(rows, name=factor_name(rows.name, "B")) for rows in weight.rows)
        yield Weight(f"{stem}lora_B", (weight.shape[0], self.rank), b_rows)

    def shapes(self, name: str, shape: Shape) -> dict[str, Shape]:
        return {factor_name(name, "A"): (self.rank, shape[1]), factor_name(name, "B"): (shape[0], self.rank)}

    def initial(self, name: str, shape: Shape, start: "Adapter | None") -> Tensor:
        """A whole factor. A is drawn by the seed and the name and not the layout, and B is zero.

        The ranks that `start` has come first, so that at any rank and alpha the model computes what it did.
        """
        is_a = ".lora_A." in name
        factor = torch.zeros(shape)
        if is_a:
            generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed}/{name}".encode()))
            if self.init == "xavier":
                factor.normal_(std=(2 / (self.rank + shape[1])) ** 0.5, generator=generator)
            else:
                factor = factor.uniform_(-1, 1, generator=generator) / shape[1] ** 0.5
        if start and name in start.tensors:
            trained = start.tensors[name]
            if not is_a:
                trained = trained * (start.scale / self.scale)
            Box.whole(trained.shape).of(factor).copy_(trained)
        return factor


@dataclass(frozen=True)
class Adapter:
    """Trained adapters, whole."""

    rank: int
    alpha: float
    tensors: dict[str, Tensor]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapts(self, name: str) -> bool:
        return factor_name(name, "A") in self.tensors

    def factors(self, name: str) -> tuple[Tensor, Tensor]:
        """A and B of the weight `name`."""
        return self.tensors[factor_name(name, "A")], self.tensors[factor_name(name, "B")]

    def merge_(self, parts: Sequence[Part], stored: Tensor) -> None:
        for part in parts:
            self.add_to_(part.name, Box.whole(part.shape), part.of(stored))

    def add_to_(self, name: str, box: Box, values: Tensor) -> None:
        """Merge into `values`, which are one box of the weight `name`."""
        if self.adapts(name):
            a, b = (factor.to(values.device).float() for factor in self.factors(name))
            rows = b.narrow(0, box.start[0], box.size[0])
            columns = a.narrow(1, box.start[1], box.size[1])
            values.copy_(torch.addmm(values.float(), rows, columns, alpha=self.scale))

    @property
    def weight_names(self) -> list[str]:
        return [name.replace(".lora_A.", ".") for name in self.tensors if ".lora_A." in name]

    def renamed(self, names: dict[str, str]) -> Self:
        """`names` has the new name of each adapted weight."""
        tensors = {
            factor_name(new, letter): self.tensors[factor_name(old, letter)]
            for old, new in names.items()
            for letter in "AB"
        }
        return replace(self, tensors=tensors)
