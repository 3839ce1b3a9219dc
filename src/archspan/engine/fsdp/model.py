"""A micro-batch through transformers' own model: as a pack with our attention, or as plain sequences."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy
import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from archspan.batch.episode import Episode
from archspan.batch.pack import MASKED, Pack, pack
from archspan.batch.plain import Row, into_batches, rows_of
from archspan.bridge.architecture import Architecture
from archspan.device import current_device, to_device
from archspan.engine.fsdp.mode import PACKED, Mode
from archspan.engine.hugging_face import HuggingFaceModel
from archspan.engine.protocol import Head, Tensors
from archspan.errors import UserError
from archspan.modeling.own_inputs import joined_images, own_inputs
from archspan.ops.attention import Plan, attention
from archspan.ops.attention.transformers_layers import settings_of
from archspan.ops.head import Scores, scores, scores_of_logits
from archspan.ops.head_outputs import Extras, head_outputs
from archspan.ops.transformers_layers import fuse_layers

CHUNK_LOGITS = 1 << 26  # of a model's own, in float32 at a time
NO_OUTPUTS = numpy.zeros(0, numpy.int64)
# For a rank that has fewer forwards to make than another.
FILLER = Row(numpy.zeros(8, numpy.int32), None, NO_OUTPUTS, NO_OUTPUTS.astype(numpy.int32), NO_OUTPUTS)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if mask is not None:
        raise NotImplementedError("its attention makes a mask of its own")
    scoring, window = settings_of(module, query, options)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    owner: FsdpModel = vars(module)["packed"]
    return attention(query, key, value, owner.plan(window), scoring, options.get("s_aux"))[None], None


transformers.AttentionInterface.register(PACKED, _attention)


class FsdpModel(HuggingFaceModel):
    def __init__(
        self, architecture: Architecture, dtype: torch.dtype, budget: int, max_window: int | None = None
    ) -> None:
        """A padded batch has up to `budget` tokens."""
        super().__init__(architecture, dtype, max_window)
        self.largest_budget = budget
        self.fused: list[nn.Module] = []  # the layers whose forward is ours
        self.mode = Mode()
        for module in self.decoder.modules():
            vars(module)["packed"] = self

    def use(self, mode: Mode) -> None:
        self.mode = mode
        self.set_attention(mode.attention)
        for module in self.fused:
            del module.forward
        self.fused = fuse_layers(self.decoder) if mode.is_packed else []

    @property
    def budget(self) -> int:
        """Tokens in a batch of plain sequences. With 0, each is alone."""
        if not self.mode.padded:
            return 0
        if self.mode.fused_head:
            return self.largest_budget
        return min(self.largest_budget, 4 * CHUNK_LOGITS // self.blueprint.vocab_size)

    def plan(self, window: int | None) -> Plan:
        """For the pack in hand, which stays until its backward pass is done."""
        if window not in self.plans:
            self.plans[window] = Plan(self.trees, window, current_device())
        return self.plans[window]

    def forward(self, episodes: Sequence[Episode], head: Head, forwards: int = 1) -> Tensors:
        """With plain sequences, the model runs at least `forwards` times."""
        self.adapters_on = head.adapters
        if self.mode.is_packed:
            return self._packed_forward(episodes, head)
        return self._plain_forward(episodes, head, forwards)

    def _packed_forward(self, episodes: Sequence[Episode], head: Head) -> Tensors:
        device = current_device()
        packed = pack(episodes, vision=self.blueprint.vision, score_last=head.last_token_only)
        self.trees = packed.trees
        self.plans: dict[int | None, Plan] = {}
        inputs = {
            "input_ids": to_device(packed.tokens[None], device),
            "position_ids": to_device(packed.positions.unsqueeze(-2), device),
        }
        hidden = self.hidden_states(inputs | _images(packed))[0]
        sources = packed.sources
        is_kept = sources != MASKED
        rows = to_device(sources[is_kept], device)
        extras = head.extras(episodes).of_tokens(is_kept, device)
        outputs = self._head(hidden[rows], to_device(packed.targets[is_kept], device), head, extras)
        return _scattered(outputs, torch.arange(len(sources))[is_kept], len(sources))

    def batches(self, episodes: Sequence[Episode], head: Head) -> list[list[tuple[Row, int]]]:
        """The rows of each forward, each with the index of its episode's first output."""
        vision, rows, first = self.blueprint.vision, [], 0
        for episode in episodes:
            if vision is None and episode.has_images:
                raise UserError("Images were given to a text model.")
            own = rows_of(episode, vision.placeholder if vision else None, head.last_token_only)
            rows += [(row, first) for row in own]
            first += _output_count(episode, head)
        batches = into_batches([row for row, _ in rows], self.budget)
        return [[rows[index] for index in batch] for batch in batches]

    def _plain_forward(self, episodes: Sequence[Episode], head: Head, forwards: int) -> Tensors:
        batches = self.batches(episodes, head)
        batches += [[(FILLER, 0)]] * (forwards - len(batches))
        extras, parts, places = head.extras(episodes), [], []
        for batch in batches:
            places.append(torch.from_numpy(numpy.concatenate([first + row.outputs for row, first in batch])))
            own = extras.of_tokens(places[-1], current_device())
            parts.append(self._batch_forward([row for row, _ in batch], head, own))
        outputs = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        total = sum(_output_count(episode, head) for episode in episodes)
        return _scattered(outputs, torch.cat(places), total)

    def _batch_forward(self, rows: list[Row], head: Head, extras: Extras) -> Tensors:
        """No token of a causal model sees the padding after it, so there is no mask."""
        device, length = current_device(), max(len(row.ids) for row in rows)
        ids = numpy.stack([numpy.pad(row.ids, (0, length - len(row.ids)), mode="edge") for row in rows])
        inputs = own_inputs(self.model, torch.from_numpy(ids).long(), rows[0].images, device)
        # Counted from the end, since some models put tokens of their own in front.
        places = [
            (numpy.full(len(row.sources), index), row.sources - length) for index, row in enumerate(rows)
        ]
        sources = tuple(to_device(torch.from_numpy(numpy.concatenate(places, axis=1)), device))
        targets = to_device(torch.from_numpy(numpy.concatenate([row.targets for row in rows])).long(), device)
        if self.mode.fused_head or head.output == "values":
            return self._head(self.hidden_states(inputs)[sources], targets, head, extras)
        logits = self.model(**inputs, use_cache=False).logits[sources]
        return head_outputs(partial(_in_chunks, logits), targets, head.output, head.temperature, extras)

    def _head(self, hidden: Tensor, targets: Tensor, head: Head, extras: Extras) -> Tensors:
        if head.output == "values":
            return {"values": self.model.score(hidden.to(self.model.score.weight.dtype)).float()}
        config, output = self.model.config.get_text_config(), self.head
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        weight, hidden = output.weight, hidden.to(output.weight.dtype) * scale
        if output.bias is not None:  # as one more column
            weight = torch.cat([weight, output.bias[:, None]], dim=1)
            hidden = nn.functional.pad(hidden, (0, 1), value=scale)
        cap = getattr(config, "final_logit_softcapping", None)
        score = partial(scores, hidden, weight, vocab_size=len(weight), cap=cap)
        return head_outputs(score, targets, head.output, head.temperature, extras)


def _output_count(episode: Episode, head: Head) -> int:
    return 1 if head.last_token_only else len(episode.response_ids)


def _in_chunks(logits: Tensor, ids: Tensor, temperature: float, top_k: int) -> Scores:
    size = max(1, CHUNK_LOGITS // logits.shape[1])
    chunks = [
        recomputed(scores_of_logits, *chunk, temperature, top_k, use_reentrant=False)
        for chunk in zip(logits.split(size), ids.split(size), strict=True)
    ]
    return Scores(*map(torch.cat, zip(*chunks, strict=True)))


def _scattered(outputs: Tensors, places: Tensor, total: int) -> Tensors:
    """Tokens outside the loss get 0."""
    places = to_device(places, current_device())
    return {
        name: output.new_zeros(total, *output.shape[1:]).index_copy(0, places, output)
        for name, output in outputs.items()
    }


def _images(packed: Pack) -> Tensors:
    """The pack's images as those of one long prompt."""
    inputs = joined_images([image.images for image in packed.images])
    return {name: to_device(tensor, current_device()) for name, tensor in inputs.items()}
