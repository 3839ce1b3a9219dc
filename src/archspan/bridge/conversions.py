"""What transformers does to a checkpoint's tensors as it loads and saves them, for a model without a family.

Most only get a new name, or are experts to be stacked, and the bridge does both as it streams. transformers' own
converters run on the rest, a few tensors at a time.
"""

from __future__ import annotations

import copy
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from archspan.bridge.folder import INDEX, Safetensors, has_weights
from archspan.bridge.state_dict_adapter import Stored
from archspan.bridge.writer import BUCKET_BYTES, write_weights_alone
from archspan.errors import UserError, some

if TYPE_CHECKING:
    from transformers import PreTrainedModel

EXPERT = re.compile(r"\.experts\.(\d+)\.(\w+)\.weight$")
# The families' names for an expert's matrices, and the stack that transformers puts each in.
PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
STACKS = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "down_proj": "down_proj"}

Tensors = dict[str, Tensor]
Group = tuple[list[str], Callable[[Tensors], Tensors]]  # tensors that are converted together, and how


class Converted(Safetensors):
    """A folder's tensors, with each group replaced by what it converts to."""

    def __init__(self, files: Safetensors, groups: list[Group]) -> None:
        self.files, self.stored = files, dict(files.stored)
        self.mxfp4 = set()  # `files` dequantises them
        self.group_of: dict[str, Group] = {}
        self.latest: Tensors = {}
        for names, _ in groups:
            for name in names:
                del self.stored[name]
        for names, convert in groups:
            like = {name: _without_storage(files.stored[name]) for name in names}
            try:
                converted = convert(like)
            except Exception as error:  # transformers raises many kinds
                raise UserError(f"transformers cannot convert {some(names)}: {error}") from error
            for name, tensor in converted.items():
                self.stored[name] = Stored(tuple(tensor.shape), tensor.dtype)
                self.group_of[name] = names, convert

    def __copy__(self) -> Converted:
        other = Converted(copy.copy(self.files), [])
        other.stored, other.group_of = self.stored, self.group_of
        return other

    def read(self, name: str) -> Tensor:
        if name not in self.group_of:
            return self.files.read(name)
        if name not in self.latest:
            names, convert = self.group_of[name]
            self.latest = convert({own: self.files.read(own) for own in names})
        return self.latest[name].contiguous()

    def map(self, name: str) -> Tensor:
        return self.read(name)

    def close(self) -> None:
        self.files.close()
        self.latest = {}


def _without_storage(stored: Stored) -> Tensor:
    return torch.empty(stored.shape, dtype=stored.dtype, device="meta")


class Conversions:
    def __init__(self, skeleton: PreTrainedModel, hidden_size: int) -> None:
        self.skeleton, self.hidden_size = skeleton, hidden_size
        self.in_memory = skeleton.state_dict(keep_vars=True)
        self.first_name: dict[Tensor, str] = {}  # of tied tensors
        for name, tensor in self.in_memory.items():
            self.first_name.setdefault(tensor, name)
        self.transforms = get_model_conversion_mapping(skeleton)
        self.converters = [own for own in self.transforms if isinstance(own, loading.WeightConverter)]
        # Some remember the names that they have seen. Those run only on a whole folder, in order.
        stateless = (loading.WeightRenaming, getattr(loading, "PrefixChange", None))
        self.renamings = [own for own in self.transforms if type(own) in stateless]
        self.names: dict[str, str] = {}
        self.reverse = [converter.reverse_transform() for converter in self.converters]

    def todays_name(self, stored: str) -> str:
        """The name that a tensor has in the model, or among the families' experts."""
        if stored not in self.names:
            self.names[stored] = self._rename(stored)
        return self.names[stored]

    def _rename(self, stored: str) -> str:
        name = stored
        if stored not in self.in_memory:
            name, pattern = self._target(stored, self.renamings)
            if pattern and self._is_stack(name) and (expert := EXPERT.search(stored)):
                projection = PROJECTIONS.get(expert[2], expert[2])
                return f"{name.rpartition('.')[0]}.{expert[1]}.{projection}.weight"
            if pattern or name not in self.in_memory:
                return stored
        return self.first_name[self.in_memory[name]]

    def _target(self, stored: str, renamings: list[loading.WeightRenaming]) -> tuple[str, str | None]:
        """Where transformers loads a tensor, and the pattern of the converter that takes it there."""
        prefix = self.skeleton.base_model_prefix
        name, pattern = loading.rename_source_key(stored, renamings, self.converters, prefix, self.in_memory)
        if name not in self.in_memory and stored in self.in_memory:
            return stored, None
        return name, pattern

    def _is_stack(self, name: str) -> bool:
        """Of experts, laid out as the bridge lays them out."""
        prefix, _, last = name.rpartition(".")
        gate_up, down = (self.in_memory.get(f"{prefix}.{own}") for own in ("gate_up_proj", "down_proj"))
        if not prefix.endswith(".experts") or last not in STACKS.values() or gate_up is None or down is None:
            return False
        return gate_up.dim() == down.dim() == 3 and gate_up.shape[2] == down.shape[1] == self.hidden_size

    def _only_stacks(self, converter: loading.WeightConverter, target: str) -> bool:
        """Whether it stacks experts one by one, with each one's gate above its up projection."""
        if not self._is_stack(target):
            return False
        steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
        sources = [re.findall(r"\w+", pattern)[-2] for pattern in converter.source_patterns]
        sources = [PROJECTIONS.get(source, source) for source in sources]
        stacking = (loading.MergeModulelist, 0)
        if target.endswith("down_proj"):
            return steps == [stacking] and sources == ["down_proj"]
        return steps == [stacking, (loading.Concatenate, 1)] and sources == ["gate_proj", "up_proj"]

    def loaded(self, files: Safetensors) -> Safetensors:
        """A folder's tensors in a form that needs nothing more than `todays_name`."""
        renamings = copy.deepcopy([own for own in self.transforms if isinstance(own, loading.WeightRenaming)])
        converter_of = {pattern: own for own in self.converters for pattern in own.source_patterns}
        patterns_by_target: dict[str, dict[str, str]] = defaultdict(dict)
        groups: list[Group] = []
        for name in sorted(files.stored, key=loading.dot_natural_key):
            target, pattern = self._target(name, renamings)
            if target not in self.in_memory:
                continue
            if pattern and not self._only_stacks(converter_of[pattern], target):
                patterns_by_target[target][name] = pattern
            elif not pattern and self.todays_name(name) != self.first_name[self.in_memory[target]]:
                groups.append(([name], partial(_renamed, target)))
        for target, patterns in patterns_by_target.items():
            converter = converter_of[next(iter(patterns.values()))]
            groups.append((list(patterns), partial(self._convert, converter, target, patterns)))
        return Converted(files, groups) if groups else files

    def _convert(
        self, converter: loading.WeightConverter, target: str, patterns: dict[str, str], tensors: Tensors
    ) -> Tensors:
        converter = copy.deepcopy(converter)
        for name, tensor in tensors.items():
            converter.add_tensor(target, name, patterns[name], tensor)
        converted = converter.convert(target, model=self.skeleton, config=self.skeleton.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def _saved_with(self, name: str) -> str | None:
        """For a tensor of the model's that transformers converts as it saves: a name for its group."""
        for converter, reverse in zip(self.converters, self.reverse, strict=True):
            group, pattern = reverse.rename_source_key(name)
            if pattern and not self._only_stacks(converter, name):
                return group
        return None

    @property
    def converts_values(self) -> bool:
        """Whether a saved model differs from the one in memory by more than names and stacks of experts."""
        return any(map(self._saved_with, self.in_memory))

    def saved_name(self, name: str) -> str:
        """What transformers calls one of the families' tensors as it saves."""
        for renaming in reversed(self.renamings):
            if type(renaming) is loading.WeightRenaming:
                renamed, _ = renaming.reverse_transform().rename_source_key(name)
                if self.todays_name(renamed) == self.todays_name(name):
                    name = renamed
        return name

    def revert(self, folder: Path) -> None:
        """Rewrite a folder's weights as transformers saves them, if `loaded` would have changed those."""
        if not self.converts_values or not has_weights(folder):
            return
        files = Safetensors(folder)
        names_by_group = defaultdict(list)
        for name in sorted(files.stored.keys() & self.in_memory.keys()):
            if group := self._saved_with(name):
                names_by_group[group].append(name)
        revert = partial(loading.revert_weight_conversion, self.skeleton)
        saved = Converted(files, [(names, revert) for names in names_by_group.values()])
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            write_weights_alone(Path(scratch), saved.stored, saved.read, BUCKET_BYTES)
            saved.close()
            for path in {*files.paths.values(), folder / INDEX}:
                path.unlink(missing_ok=True)
            for path in Path(scratch).iterdir():
                path.rename(folder / path.name)


def _renamed(target: str, tensors: Tensors) -> Tensors:
    (tensor,) = tensors.values()
    return {target: tensor}
