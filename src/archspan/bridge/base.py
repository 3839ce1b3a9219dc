"""Moves weights between a Hugging Face model and the shards that an engine's ranks hold.

Both engines use it, and it imports nothing of Megatron's.
"""

import copy
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from archspan.bridge.architecture import HEAD, Architecture
from archspan.bridge.chat_defaults import ChatDefaults
from archspan.bridge.exchange import Exchange, Values, current_values, together
from archspan.bridge.export import Export
from archspan.bridge.family import FamilyError
from archspan.bridge.folder import copy_tokenizer_files, record_dtype, update_config
from archspan.bridge.lora import ADAPTER_FOLDER, Adapter, Lora, factor_name
from archspan.bridge.mappings import Weight
from archspan.bridge.peft_format import save_adapter
from archspan.bridge.shards import Box, Piece, Shard
from archspan.bridge.source import HF_FOLDER, TENSOR_LIST, Source, check_tensors, is_carried
from archspan.bridge.state_dict_adapter import Part, Stored
from archspan.bridge.unbridged import Unbridged
from archspan.bridge.writer import BUCKET_BYTES, shared_new_folder, write_weights_alone
from archspan.device import dtype_name
from archspan.errors import UserError

Chunks = Sequence[nn.Module]  # a rank's part of a model: one module for each virtual pipeline stage


class Location(NamedTuple):
    """Where a family's tensor is in the source."""

    stored_name: str
    part: Part


def first_without_family(checkpoints: Iterable[Path | None]) -> Path | None:
    for folder in filter(None, checkpoints):
        from archspan.bridge.checkpoint import is_without_family  # torch's checkpoints are slow to import

        if is_without_family(folder):
            return folder
    return None


def read_architecture(
    source: Source,
    value_head: bool = False,
    lora: Lora | None = None,
    any_family: bool = False,
    older: Path | None = None,
    as_classifier: bool = False,
) -> Architecture:
    """It needs no weights. `older` is a checkpoint without a family, which the model will go on from."""
    describe = partial(
        Architecture, source.folder, value_head, lora, any_family, source.adapter, as_classifier=as_classifier
    )
    if older := older or first_without_family([source.checkpoint]):
        if not any_family:
            raise UserError(
                f"{older} was trained without a family. Go on with engine.backend=fsdp, or start from what "
                "`archspan export` makes of it."
            )
        return describe(family=Unbridged)
    try:
        return describe()
    except FamilyError:
        if not any_family:
            raise
        return describe(family=Unbridged)


class Bridge:
    def __init__(self, source: Source, architecture: Architecture) -> None:
        self.source, self.architecture = source, architecture
        self.config, self.blueprint = architecture.config, architecture.blueprint
        source.open(self.config)
        architecture.family.convert_source(source)
        # What an export holds: the source's own names, so that it comes out as it went in.
        self.stored = dict(source.stored)
        if architecture.new_head:
            self.stored = {
                name: stored for name, stored in self.stored.items() if not architecture.is_in_head(name)
            }
            self.stored |= {
                name: Stored(shape, torch.float32) for name, shape in architecture.new_head.items()
            }
        self.carried = {name for name in self.stored if self._is_carried(name)}
        self.parts_of = architecture.find_parts(
            {name: stored.shape for name, stored in self.stored.items() if name not in self.carried}
        )
        check_tensors(source.name, self.parts_of, architecture.shapes)
        self.locations = {
            part.name: Location(name, part) for name, parts in self.parts_of.items() for part in parts
        }
        self._check_tied_head()
        self.chat_defaults: ChatDefaults | None = None  # a run's, for its exports and checkpoints
        self._exchanges: WeakKeyDictionary[nn.Module, Exchange] = WeakKeyDictionary()

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        value_head: bool = False,
        lora: Lora | None = None,
        any_family: bool = False,
        older: Path | None = None,
        as_classifier: bool = False,
    ) -> Self:
        """Open a hub model, a folder, a PEFT adapter or a checkpoint of ours. No weights are loaded yet."""
        source = Source(name)
        return cls(source, read_architecture(source, value_head, lora, any_family, older, as_classifier))

    def _is_carried(self, name: str) -> bool:
        unused_head = name == HEAD and self.architecture.is_classifier
        in_tower = name in self.architecture.shapes
        is_unused = is_carried(name, self.architecture.text_config) or self.architecture.family.carries(name)
        return unused_head or (is_unused and not in_tower)

    def _check_tied_head(self) -> None:
        copies = [
            name for name, (part, *_) in self.parts_of.items() if part.name == self.architecture.embedding
        ]
        if len(copies) > 1 and not self.source.checkpoint:
            first, second = (self.source.read(name) for name in copies)
            is_same = torch.equal(first, second)
            self.source.tensors.close()
            if not is_same:
                raise UserError(
                    f"{self.source.name} ties its embeddings, but its {HEAD} differs from them. "
                    "Set tie_word_embeddings to false in config.json to keep both."
                )

    def adopt(self, chunks: Chunks, shards: Sequence[Shard]) -> None:
        """Serve a model, of which this rank holds these shards. Every rank calls this."""
        self._exchanges[chunks[0]] = Exchange(shards)

    def shards(self, chunks: Chunks) -> Sequence[Shard]:
        return self._exchange(chunks).shards

    def _exchange(self, chunks: Chunks) -> Exchange:
        return self._exchanges[chunks[0]]

    # Loading

    @torch.no_grad()
    def load_weights(self, chunks: Chunks) -> None:
        """Each rank reads only its own slices."""
        in_source = self.locations.keys() - self.architecture.new_head.keys()
        shards = [shard for shard in self.shards(chunks) if shard.weight.rows[0].name in in_source]
        self._zero_unfilled(chunks, shards)
        if self.source.checkpoint:
            from archspan.bridge import checkpoint

            blocks = (checkpoint.Block(shard.weight, shard.box, current_values(shard)) for shard in shards)
            checkpoint.load(blocks, self.source.checkpoint)
        else:
            self._read_into(shards)
            self.source.tensors.close()
        self._load_adapters(chunks)
        if self.architecture.becomes_classifier:
            self._draw_head(chunks)

    def _draw_head(self, chunks: Chunks) -> None:
        """As transformers starts a classifier's, and the same on every layout."""
        deviation = getattr(self.architecture.text_config, "initializer_range", 0.02)
        generator = torch.Generator().manual_seed(0)
        weight = deviation * torch.randn(self.architecture.new_head["score.weight"], generator=generator)
        for shard in self.shards(chunks):
            for piece in shard.pieces():
                if piece.name == "score.weight":
                    current_values(piece.shard).copy_(piece.box.of(weight))

    def _zero_unfilled(self, chunks: Chunks, loaded: Sequence[Shard]) -> None:
        """Zero each tensor that `loaded` does not fill: it has padding, or is a new head or an adapter."""
        filled = {shard.tensor: 0 for shard in self.shards(chunks)}
        for chunk in chunks:
            filled |= dict.fromkeys(chunk.parameters(), 0)  # one that is all padding has no shard
        for shard in loaded:
            filled[shard.tensor] += prod(shard.box.size)
        for tensor, count in filled.items():
            if count < tensor.numel():
                tensor.zero_()

    def _load_adapters(self, chunks: Chunks) -> None:
        """With LoRA, set the factors. Without it, merge in any adapter that the source has."""
        lora, source_adapter = self.architecture.lora, self.architecture.source_adapter
        shapes = self.architecture.adapter_shapes
        for shard in self.shards(chunks):
            for piece in shard.pieces():
                if lora and piece.name in shapes:
                    factor = lora.initial(piece.name, shapes[piece.name], source_adapter)
                    current_values(piece.shard).copy_(piece.box.of(factor))
                elif source_adapter and not lora:
                    source_adapter.add_to_(piece.name, piece.box, current_values(piece.shard))

    def _read_into(self, shards: Sequence[Shard]) -> None:
        """Each stored tensor is opened once, however many shards take from it."""
        pieces_of: dict[str, list[Piece]] = {}
        for shard in shards:
            for piece in shard.pieces():
                pieces_of.setdefault(self.locations[piece.name].stored_name, []).append(piece)
        for stored_name, pieces in pieces_of.items():
            read = self.source.tensors.reader(stored_name)
            for piece in pieces:
                tensor = read(self.locations[piece.name].part)
                current_values(piece.shard).copy_(piece.box.of(tensor))

    def read_weight(self, weight: Weight) -> Tensor:
        """One whole Megatron tensor from a Hugging Face source."""
        box = Box.whole(weight.shape)
        tensor = torch.empty(weight.shape, dtype=self.stored_dtype(weight))
        self._read_into([Shard(weight, box, tensor, box)])
        return tensor

    def stored_dtype(self, weight: Weight) -> torch.dtype:
        dtypes = {self.stored[self.locations[rows.name].stored_name].dtype for rows in weight.rows}
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    # Exporting. Every rank calls these.

    def exported(self, dtype: torch.dtype | None = None) -> dict[str, Stored]:
        """The names, shapes and dtypes of an export. Buffers and carried tensors keep their dtypes."""
        buffers = {name for name, _ in self.architecture.skeleton.named_buffers()}
        buffers = {self.locations[name].stored_name for name in buffers if name in self.locations}
        exported = dict(self.stored)
        if dtype is not None:
            for name in self.stored.keys() - self.carried - buffers:
                exported[name] = Stored(self.stored[name].shape, dtype)
        return exported

    def served(self, dtype: torch.dtype) -> dict[str, Stored]:
        """The tensors as vLLM and SGLang read them: experts one by one, whatever the source does."""
        architecture = self.architecture
        buffers = {name for name, _ in architecture.skeleton.named_buffers()}
        shapes = architecture.shapes
        if architecture.family.interleaved_experts:  # these they read only as stacks
            shapes = {name: tuple(tensor.shape) for name, tensor in architecture.skeleton.named_parameters()}
        return {
            architecture.family.served_name(name): Stored(shape, torch.float32 if name in buffers else dtype)
            for name, shape in shapes.items()
        }

    def export(
        self, chunks: Chunks, wanted: dict[str, Stored], merge: bool = True, values: Values = current_values
    ) -> Export:
        """`wanted` may have any form of the model's names, and the adapters' factors.

        With `merge`, each adapter whose factors are not wanted is merged into its weight.
        """
        architecture = self.architecture
        carried = {name: partial(self.source.read, name) for name in self.carried if name in wanted}
        export = Export(wanted, architecture, self._exchange(chunks), values, None, carried)
        merged = [name for name in architecture.adapted if merge and factor_name(name, "A") not in wanted]
        if not merged or (lora := architecture.lora) is None:
            return export
        export.merge_experts(
            [architecture.stacks[name] for name in merged if name in architecture.stacks], lora
        )
        # The others are small enough for every rank to hold.
        dense = [name for name in merged if name not in architecture.stacks]
        if factors := [factor_name(name, letter) for name in dense for letter in "AB"]:
            tensors = self._export_factors(chunks, factors, current_values).tensors()
            export.adapter = Adapter(lora.rank, lora.alpha, dict(tensors))
        return export

    def _export_factors(self, chunks: Chunks, names: Iterable[str], values: Values) -> Export:
        wanted = {name: Stored(self.architecture.factor_shapes[name], torch.float32) for name in names}
        return self.export(chunks, wanted, merge=False, values=values)

    def export_adapter(self, chunks: Chunks, values: Values = current_values) -> Adapter | None:
        """The adapters, whole, in the host memory of rank 0. The other ranks get None."""
        if (lora := self.architecture.lora) is None:
            return None
        names = list(self.architecture.factor_shapes)
        tensors = self._export_factors(chunks, names, values).gather(names, rank=0)
        return Adapter(lora.rank, lora.alpha, tensors) if dist.get_rank() == 0 else None

    def export_weights(
        self,
        chunks: Chunks,
        dtype: torch.dtype | None = None,
        like: dict[str, Stored] | None = None,
    ) -> Iterator[tuple[str, Tensor]]:
        """Every Hugging Face tensor, whole, on every rank, one at a time, with any adapter merged in.

        Names and dtypes are the source's, unless `like` lists those of another form of the same model.
        An adapter whose factors it lists comes as it is, and is not merged.
        """
        return self.export(chunks, like or self.exported(dtype)).tensors()

    def export_gradients(
        self, chunks: Chunks, like: dict[str, Stored], gradient: Values
    ) -> Iterator[tuple[str, Tensor]]:
        """Under the names of `like`; or those of the adapters, if there are any."""
        if self.architecture.lora:
            return self._export_factors(chunks, self.architecture.factor_shapes, gradient).tensors()
        return self.export(chunks, like, merge=False, values=gradient).tensors()

    def save_pretrained(
        self,
        chunks: Chunks,
        folder: str | Path,
        dtype: torch.dtype | None = None,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> None:
        """Write a Hugging Face folder, which must be new or empty and visible to all ranks."""
        self.save(self.export(chunks, self.exported(dtype)), Path(folder), dtype, bucket_bytes)

    def save(
        self, export: Export, folder: Path, dtype: torch.dtype | None, file_bytes: int = BUCKET_BYTES
    ) -> None:
        with shared_new_folder(folder) as draft:
            export.write(draft, file_bytes)
            together(lambda: self.finish_export(draft, dtype) if dist.get_rank() == 0 else None)

    def finish_export(self, folder: Path, dtype: torch.dtype | None) -> None:
        """One rank calls it, once the weights are written."""
        self.architecture.family.revert_export(folder)
        self.copy_tokenizer_files(folder, dtype)

    def copy_tokenizer_files(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        self.source.copy_tokenizer_files(folder)
        record_dtype(folder, dtype)
        if self.architecture.becomes_classifier:
            labels = {"id2label": self.config.id2label, "label2id": self.config.label2id}
            update_config(folder, architectures=[self.architecture.name], **labels)
        if self.chat_defaults:
            self.chat_defaults.write(folder)

    def save_hf_files(
        self, checkpoint: Path, dtype: torch.dtype | None = None, adapter: Adapter | None = None
    ) -> None:
        """Add what lets a checkpoint be exported without its source. One rank calls it, from any thread."""
        wanted, folder = self.exported(dtype), checkpoint / HF_FOLDER
        self.copy_tokenizer_files(folder, dtype)
        listed = {name: [stored.shape, dtype_name(stored.dtype)] for name, stored in wanted.items()}
        (checkpoint / TENSOR_LIST).write_text(json.dumps(listed))
        if adapter:
            (checkpoint / ADAPTER_FOLDER).mkdir()
            copy_tokenizer_files(folder, checkpoint / ADAPTER_FOLDER, but=("config.json",))
            save_adapter(adapter, checkpoint / ADAPTER_FOLDER, self.source.base, self.source.revision)
        if self.carried:
            tensors = copy.copy(self.source.tensors)
            tensors.close()  # it now opens files of its own, which the training thread cannot close
            carried = {name: wanted[name] for name in sorted(self.carried)}
            write_weights_alone(folder, carried, tensors.read, BUCKET_BYTES)
