"""AutoBridge: a Hugging Face model into Megatron, and out again.

Megatron takes seconds to import, so only the methods that need it do.
"""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from archspan.bridge.architecture import HEAD, Architecture
from archspan.bridge.chat_defaults import ChatDefaults
from archspan.bridge.exchange import Exchange, Values, current_values, together
from archspan.bridge.folder import copy_tokenizer_files, record_dtype
from archspan.bridge.layout import megatron_settings
from archspan.bridge.lora import ADAPTER_FOLDER, Adapter, Lora
from archspan.bridge.mappings import Weight
from archspan.bridge.peft_format import save_adapter
from archspan.bridge.shards import Box, Shard, find_shards
from archspan.bridge.source import HF_FOLDER, TENSOR_LIST, Source, check_tensors, is_carried
from archspan.bridge.state_dict_adapter import Part, Stored
from archspan.bridge.writer import BUCKET_BYTES, shared_new_folder, write_weights
from archspan.config.layout import Layout
from archspan.device import current_device, dtype_name
from archspan.errors import UserError

Chunks = Sequence[Any]  # a rank's PackedModels, one for each virtual pipeline stage


class AutoBridge:
    def __init__(self, source: Source, architecture: Architecture) -> None:
        self.source, self.architecture = source, architecture
        self.config, self.blueprint = architecture.config, architecture.blueprint
        source.open(self.config)
        # What an export holds: the source's own names, so that it comes out as it went in.
        self.stored = dict(source.stored)
        if architecture.new_head:
            self.stored = {
                name: stored for name, stored in self.stored.items() if not name.startswith("lm_head.")
            }
            self.stored |= {
                name: Stored(shape, torch.float32) for name, shape in architecture.new_head.items()
            }
        self.carried = {name for name in self.stored if self._is_carried(name)}
        self.parts_of = architecture.find_parts(
            {name: stored.shape for name, stored in self.stored.items() if name not in self.carried}
        )
        check_tensors(source.name, self.parts_of, architecture.shapes)
        self.location = {part.name: (name, part) for name, parts in self.parts_of.items() for part in parts}
        self._check_tied_head()
        self.chat_defaults: ChatDefaults | None = None  # a run's, for its exports and checkpoints
        self._exchanges: WeakKeyDictionary[Any, Exchange] = WeakKeyDictionary()

    @classmethod
    def from_pretrained(
        cls, name: str | Path, value_head: bool = False, lora: Lora | None = None, any_family: bool = False
    ) -> Self:
        """Open a hub model, a folder, a PEFT adapter or a checkpoint of ours. No weights are loaded yet."""
        source = Source(name)
        return cls(source, Architecture(source.folder, value_head, lora, any_family, source.adapter))

    def _is_carried(self, name: str) -> bool:
        unused_head = name == HEAD and self.architecture.is_classifier
        in_tower = name in self.architecture.shapes
        return unused_head or (is_carried(name, self.architecture.text_config) and not in_tower)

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

    # Into Megatron

    def megatron_config(
        self, layout: Layout | None = None, dtype: torch.dtype = torch.float32, **settings: Any
    ) -> Any:
        """Megatron's TransformerConfig. `settings` are passed on to it."""
        from archspan.megatron.spec import transformer_config

        return transformer_config(megatron_settings(self.blueprint, layout or Layout(), dtype, settings))

    def load_model(
        self, layout: Layout | None = None, dtype: torch.dtype = torch.float32, **settings: Any
    ) -> Chunks:
        """Join the ranks in a layout, build this rank's part of the model, and load its weights."""
        from archspan.megatron import ranks

        ranks.initialize(layout or Layout())
        chunks = self.build_model(dtype, **settings)
        self.load_weights(chunks)
        return chunks

    def build_model(self, dtype: torch.dtype = torch.float32, **settings: Any) -> Chunks:
        """This rank's part of the model in the layout that is in force, with its weights not yet set."""
        from archspan.megatron import compat, ranks
        from archspan.megatron.model import PackedModel

        layout = ranks.current_layout()
        config = self.megatron_config(layout, dtype, **settings)
        with compat.constructing():
            stages = range(layout.vpp) if layout.vpp > 1 else [None]
            return [PackedModel(self.blueprint, config, stage) for stage in stages]

    def shards(self, chunks: Chunks) -> Sequence[Shard]:
        return self._exchange(chunks).shards

    def adopt(self, chunks: Chunks, shards: Sequence[Shard]) -> None:
        """Serve a model that is not Megatron's, whose engine says what each rank holds."""
        self._exchanges[chunks[0]] = Exchange(shards)

    def _exchange(self, chunks: Chunks) -> Exchange:
        if chunks[0] not in self._exchanges:
            self._exchanges[chunks[0]] = Exchange(
                together(partial(find_shards, chunks, self.architecture.weights))
            )
        return self._exchanges[chunks[0]]

    @torch.no_grad()
    def load_weights(self, chunks: Chunks) -> None:
        """Each rank reads only its own slices."""
        in_source = self.location.keys() - self.architecture.new_head.keys()
        shards = [shard for shard in self.shards(chunks) if shard.weight.rows[0].name in in_source]
        covered: dict[Tensor, int] = {shard.tensor: 0 for shard in self.shards(chunks)}
        covered |= {
            parameter: 0 for chunk in chunks for parameter in chunk.parameters()
        }  # some have no shard
        for shard in shards:
            covered[shard.tensor] += prod(shard.box.size)
        for tensor, count in covered.items():
            if count < tensor.numel():  # padding, a new head or an adapter
                tensor.zero_()
        if self.source.checkpoint:
            from archspan.bridge import checkpoint

            blocks = (checkpoint.Block(shard.weight, shard.box, current_values(shard)) for shard in shards)
            checkpoint.load(blocks, self.source.checkpoint)
        else:
            self._read_into(shards)
            self.source.tensors.close()
        self._load_adapters(chunks)

    def _load_adapters(self, chunks: Chunks) -> None:
        lora, start = self.architecture.lora, self.architecture.source_adapter
        shapes = self.architecture.adapter_shapes
        for name, box, part in (piece for shard in self.shards(chunks) for piece in shard.pieces()):
            if lora and name in shapes:
                current_values(part).copy_(box.of(lora.initial(name, shapes[name], start)))
            elif start and not lora:
                start.add_to_(name, box, current_values(part))

    def _read_into(self, shards: Sequence[Shard]) -> None:
        pieces: dict[str, list[tuple[str, Box, Shard]]] = {}
        for shard in shards:
            for piece in shard.pieces():
                pieces.setdefault(self.location[piece[0]][0], []).append(piece)
        for stored_name, inside in pieces.items():
            stored = self.source.read(stored_name)
            for name, box, part in inside:
                current_values(part).copy_(box.of(self.location[name][1].of(stored)))

    def read_weight(self, weight: Weight) -> Tensor:
        """One whole Megatron tensor from a Hugging Face source."""
        box = Box.whole(weight.shape)
        tensor = torch.empty(weight.shape, dtype=self.stored_dtype(weight))
        self._read_into([Shard(weight, box, tensor, box)])
        return tensor

    def stored_dtype(self, weight: Weight) -> torch.dtype:
        dtypes = {self.stored[self.location[rows.name][0]].dtype for rows in weight.rows}
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    # Out of Megatron. Every rank calls these.

    def exported(self, dtype: torch.dtype | None = None) -> dict[str, Stored]:
        """The names, shapes and dtypes of an export. Buffers and carried tensors keep their dtypes."""
        buffers = {name for name, _ in self.architecture.skeleton.named_buffers()}
        return {
            name: stored
            if dtype is None or name in self.carried or name in buffers
            else Stored(stored.shape, dtype)
            for name, stored in self.stored.items()
        }

    @torch.no_grad()
    def export_adapter(self, chunks: Chunks, values: Values = current_values) -> Adapter | None:
        """The adapters, whole, on every rank."""
        if (lora := self.architecture.lora) is None:
            return None
        shapes = self.architecture.adapter_shapes
        tensors = {name: torch.empty(shape, device=current_device()) for name, shape in shapes.items()}
        for name, tensor in tensors.items():
            self._exchange(chunks).assemble([Part(name, shapes[name])], tensor, tensor.dtype, values, to=None)
        return Adapter(lora.rank, lora.alpha, tensors)

    @torch.no_grad()
    def export_weights(
        self,
        chunks: Chunks,
        dtype: torch.dtype | None = None,
        like: dict[str, Stored] | None = None,
    ) -> Iterator[tuple[str, Tensor]]:
        """Every Hugging Face tensor, whole, on every rank, one at a time, with any adapter merged in.

        Names and dtypes are the source's, unless `like` lists those of another form of the same model.
        If it lists the adapters' factors, they come as they are, and nothing is merged.
        """
        adapter, wanted = self.export_adapter(chunks), like or self.exported(dtype)
        if adapter and adapter.tensors.keys() <= wanted.keys():
            yield from ((name, factor.to(wanted[name].dtype)) for name, factor in adapter.tensors.items())
            wanted = {name: stored for name, stored in wanted.items() if name not in adapter.tensors}
            adapter = None
        for name, parts, tensor in self._stream(chunks, wanted, current_values):
            if adapter:
                adapter.merge_(parts, tensor)
            yield name, tensor

    @torch.no_grad()
    def export_gradients(
        self, chunks: Chunks, like: dict[str, Stored], gradient: Values
    ) -> Iterator[tuple[str, Tensor]]:
        """Under the names of `like`; or those of the adapters, if there are any."""
        if adapter := self.export_adapter(chunks, gradient):
            yield from adapter.tensors.items()
        else:
            yield from ((name, tensor) for name, _, tensor in self._stream(chunks, like, gradient))

    def _stream(
        self, chunks: Chunks, wanted: dict[str, Stored], values: Values
    ) -> Iterator[tuple[str, list[Part], Tensor]]:
        parts_of = self.architecture.find_parts(
            {name: stored.shape for name, stored in wanted.items() if name not in self.carried}
        )
        for name, stored in wanted.items():
            if name in self.carried:
                yield name, [], self.source.read(name).to(current_device(), stored.dtype)
                continue
            tensor = torch.empty(stored.shape, dtype=stored.dtype, device=current_device())
            self._exchange(chunks).assemble(parts_of[name], tensor, stored.dtype, values, to=None)
            yield name, parts_of[name], tensor

    @torch.no_grad()
    def save_pretrained(
        self,
        chunks: Chunks,
        folder: str | Path,
        dtype: torch.dtype | None = None,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> None:
        """Write a Hugging Face folder, which must be new or empty and visible to all ranks."""
        wanted, exchange, adapter = self.exported(dtype), self._exchange(chunks), self.export_adapter(chunks)

        def fetch(names: list[str], writer: int) -> dict[str, Tensor]:
            tensors = {}
            for name in names:
                stored = wanted[name]
                if dist.get_rank() == writer:
                    tensors[name] = torch.empty(stored.shape, dtype=stored.dtype)
                if name not in self.carried:
                    exchange.assemble(
                        self.parts_of[name], tensors.get(name), stored.dtype, current_values, to=writer
                    )
                    if adapter and name in tensors:
                        adapter.merge_(self.parts_of[name], tensors[name])
                elif name in tensors:
                    tensors[name].copy_(self.source.read(name))
            return tensors

        with shared_new_folder(Path(folder)) as draft:
            write_weights(draft, wanted, fetch, bucket_bytes)
            together(lambda: self.copy_tokenizer_files(draft, dtype) if dist.get_rank() == 0 else None)

    def copy_tokenizer_files(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        self.source.copy_tokenizer_files(folder)
        record_dtype(folder, dtype)
        if self.chat_defaults:
            self.chat_defaults.write(folder)

    def save_hf_files(
        self, checkpoint: Path, dtype: torch.dtype | None = None, adapter: Adapter | None = None
    ) -> None:
        """Add what lets a checkpoint be exported without its source."""
        wanted, folder = self.exported(dtype), checkpoint / HF_FOLDER

        def describe() -> None:
            if dist.get_rank() == 0:
                self.copy_tokenizer_files(folder, dtype)
                listed = {name: [stored.shape, dtype_name(stored.dtype)] for name, stored in wanted.items()}
                (checkpoint / TENSOR_LIST).write_text(json.dumps(listed))
                if adapter:
                    (checkpoint / ADAPTER_FOLDER).mkdir()
                    copy_tokenizer_files(folder, checkpoint / ADAPTER_FOLDER, but=("config.json",))
                    save_adapter(adapter, checkpoint / ADAPTER_FOLDER, self.source.base, self.source.revision)

        def fetch(names: list[str], writer: int) -> dict[str, Tensor]:
            mine = names if dist.get_rank() == writer else []
            return {name: self.source.read(name).to(wanted[name].dtype, copy=True) for name in mine}

        together(describe)
        write_weights(folder, {name: wanted[name] for name in sorted(self.carried)}, fetch, BUCKET_BYTES)
