"""An operator, and one call of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from simulated.memory import tensors_in


class Operator:
    def __init__(self, overload: torch._ops.OpOverload) -> None:
        self.overload, self.schema = overload, overload._schema
        self.namespace, self.name = self.schema.name.split("::")

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {argument.name: argument.default_value for argument in self.schema.arguments}

    @cached_property
    def written_names(self) -> list[str]:
        arguments = self.schema.arguments
        return [
            argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write
        ]

    @cached_property
    def tensor_positions(self) -> set[int]:
        """Where the dispatcher may hand over a number that the operator would not take back."""
        if torch._C._should_allow_numbers_as_tensors(self.name):
            return set()
        return {
            index for index, argument in enumerate(self.schema.arguments) if str(argument.type) == "Tensor"
        }


@dataclass
class Call:
    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        self.name = self.operator.name
        defaults = self.operator.defaults
        self.named = defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs
        self.tensors: list[Tensor] = list(tensors_in((self.args, self.kwargs)))
        self.written: list[Tensor] = list(tensors_in([self[name] for name in self.operator.written_names]))

    def __getitem__(self, name: str) -> Any:
        """An argument, by its name in the schema."""
        return self.named[name]

    @property
    def indices(self) -> list[Tensor]:
        """Those of advanced indexing, which may be masks or lie on the host."""
        return list(tensors_in(self["indices"])) if self.name in ("index", "_index_put_impl_") else []
