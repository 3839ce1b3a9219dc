"""Adapters on routed experts. As in PEFT, one is on a whole stack, so an expert's gate and up share their A.

A stack's factors are [experts, rank, inputs] and [experts, outputs, rank], whichever way the stack itself lies.
Like the stack, each is made of the families' tensors, which name the experts one by one.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from archspan.bridge.exchange import Values
from archspan.bridge.lora import EXPERTS, STACKS, Adapter, factor_name
from archspan.bridge.mappings import Rows, Shape, Weight
from archspan.bridge.shards import Shard
from archspan.bridge.state_dict_adapter import Part


@dataclass(frozen=True)
class Stack:
    name: str  # of transformers' parameter
    parts: list[Part]

    @property
    def targets(self) -> tuple[str, str]:
        """What `model.lora.targets` can call it."""
        return EXPERTS, f"{EXPERTS}.{self.name.rpartition('.')[2]}"

    @cached_property
    def a_names(self) -> dict[str, str]:
        """For each part, the name of its expert's A, which is that of the expert's first part."""
        first: dict[int, str] = {}
        return {
            part.name: first.setdefault(_expert(part), factor_name(part.name, "A")) for part in self.parts
        }

    def factor_shapes(self, rank: int) -> dict[str, Shape]:
        experts = _expert(self.parts[-1]) + 1
        outputs = sum(part.shape[0] for part in self.parts) // experts
        return {
            factor_name(self.name, "A"): (experts, rank, self.parts[0].shape[1]),
            factor_name(self.name, "B"): (experts, outputs, rank),
        }

    def factor_parts(self, rank: int) -> dict[str, list[Part]]:
        """Under both names of each factor."""
        a_parts = {
            _expert(part): Part(self.a_names[part.name], (rank, part.shape[1]), (_expert(part), slice(None)))
            for part in self.parts
        }
        b_parts = [
            Part(factor_name(part.name, "B"), (part.shape[0], rank), part.index) for part in self.parts
        ]
        by_letter = {"A": list(a_parts.values()), "B": b_parts}
        return {
            named(self.name, letter): parts
            for letter, parts in by_letter.items()
            for named in (factor_name, parameter_name)
        }

    def factors(self, weight: Weight, rank: int) -> Iterator[Weight]:
        """Those of one expert's weight. B has the weight's own rows, so it shards as they do."""
        stem = weight.key.removesuffix("weight")
        for rows in weight.rows:
            if (name := factor_name(rows.name, "A")) == self.a_names[rows.name]:
                a_rows = (Rows(name, 0, rank),)
                yield replace(weight, key=f"{stem}lora_A", shape=(rank, weight.shape[1]), rows=a_rows)
        b_rows = tuple(replace(rows, name=factor_name(rows.name, "B")) for rows in weight.rows)
        yield replace(weight, key=f"{stem}lora_B", shape=(weight.shape[0], rank), rows=b_rows)

    def unstacked(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        """Views of the factors, as if each part had an adapter of its own."""
        tensors = {}
        for part in self.parts:
            tensors[factor_name(part.name, "A")] = a[_expert(part)]
            tensors[factor_name(part.name, "B")] = b[part.index]
        return tensors


def parameter_name(stack: str, letter: str) -> str:
    """A factor's name in transformers' model, where a stack is no module and can hold nothing."""
    return f"{stack}_lora_{letter}"


def _expert(part: Part) -> int:
    assert part.index and part.index[0] is not None
    return part.index[0]


def find_stacks(language_model: nn.Module, prefix: str, parts_of: dict[str, list[Part]]) -> dict[str, Stack]:
    """Those that can take an adapter: of gated experts that say how they compute, as transformers' shared ones do."""
    stacks: dict[str, Stack] = {}
    for path, module in language_model.named_modules(prefix=prefix.rstrip(".")):
        if not getattr(module, "has_gate", False) or getattr(module, "has_post_expert_norm", False):
            continue
        # PEFT tells a module's stacks apart by their order.
        own = tuple(name for name, tensor in module.named_parameters(recurse=False) if tensor.dim() == 3)
        names = [f"{path}.{name}" for name in own]
        if own == STACKS and all(parts_of[name][0].index for name in names):
            stacks |= {name: Stack(name, parts_of[name]) for name in names}
    return stacks


def unstack(adapter: Adapter, stacks: dict[str, Stack]) -> Adapter:
    tensors = dict(adapter.tensors)
    for name, stack in stacks.items():
        if adapter.adapts(name):
            tensors |= stack.unstacked(*(tensors.pop(factor_name(name, letter)) for letter in "AB"))
    return replace(adapter, tensors=tensors)


def merged_values(
    values: Values,
    stacks: Collection[Stack],
    scale: float,
    local: dict[str, Shard],
    dtypes: dict[str, torch.dtype],
) -> Values:
    """`values`, with these stacks' adapters merged in by the rank that holds each piece, so that none is gathered.

    On every layout, a rank that has a block of an expert has just those rows of its B and those columns of its A.
    `local` has this rank's pieces by name, and `dtypes` the dtype in which each part is wanted.
    """
    a_names = {part: name for stack in stacks for part, name in stack.a_names.items()}

    def merged(shard: Shard) -> Tensor:
        (piece,) = shard.pieces()
        if piece.name not in a_names:
            return values(shard)
        a, b = (values(local[name]).float() for name in (a_names[piece.name], factor_name(piece.name, "B")))
        return torch.addmm(values(shard).float(), b, a, alpha=scale).to(dtypes[piece.name])

    return merged
