"""The model runner: it computes a scheduled step, and waits for the device once, for the tokens that were drawn."""

import numpy
import torch
from torch import Tensor

from archspan.batch.routes import Routes, join_routes
from archspan.bridge.state_dict_adapter import Stored
from archspan.device import to_device
from archspan.errors import RunError
from archspan.ops.attention.paged import PagedBatch
from archspan.ops.attention.paged.images import WholeImages
from archspan.ops.delta_rule import Lengths
from archspan.rollout.sampler.cache import PagedCache, StateSlots, Survey
from archspan.rollout.sampler.drawing import Drawing
from archspan.rollout.sampler.graphs import Graphs
from archspan.rollout.sampler.model import SamplingModel
from archspan.rollout.sampler.scheduler import Chunk, Step
from archspan.rollout.sampler.sequence import Sequence
from archspan.rollout.sampler.settings import SamplerSettings
from archspan.rollout.sampler.states import ZERO_SLOT

# The rows of a step's inputs. A recurrent state is read from its source and written to its target.
# Positions have a row for each of their axes.
TOKEN, SLOT, INDEX, SOURCE, TARGET, POSITION = range(6)


class ModelRunner:
    """Build it once the model has weights."""

    def __init__(self, model: SamplingModel, settings: SamplerSettings, block_size: int) -> None:
        self.model, self.device, self.block_size = model, model.device, block_size
        self.never = tuple(
            dict.fromkeys([*(model.vision.reserved_ids if model.vision else ()), *settings.spare_ids])
        )
        self.position_axes = model.vision.position_axes if model.vision else 1
        inputs = torch.zeros(POSITION + self.position_axes, 2, dtype=torch.long, device=self.device)
        survey = model.state = Survey(block_size, StateSlots(inputs[SOURCE], inputs[TARGET]))
        self.choices = model.record_choices() if settings.router_replay else []
        self.vocab_size = model.logits(inputs[TOKEN], self._positions(inputs)).shape[1]
        if self.choices:
            survey.routes = Stored((len(self.choices), self.choices[0].shape[1]), model.routes_dtype)
        self.cache = model.state = PagedCache(survey, self.device)
        # Whether the device can go from one decoding step to the next without the host.
        self.runs_ahead = self.device.type == "cuda" and all(form.is_static for form in self.cache.planned)
        self.graphs = None
        if settings.cuda_graphs and self.runs_ahead and not model.waits_for_device:
            self.graphs = Graphs(self._forward, _keeping_states, model.parallel)

    def _upload(self, values: numpy.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), self.device)

    def _positions(self, inputs: Tensor) -> Tensor:
        return inputs[POSITION:] if self.position_axes > 1 else inputs[POSITION]

    def _forward(self, inputs: Tensor, states: StateSlots | None = None, **options: Tensor) -> Tensor:
        """Without `states`, every token decodes."""
        self.cache.place(inputs[SLOT], inputs[INDEX], states or StateSlots(inputs[SOURCE], inputs[TARGET]))
        self.choices.clear()
        logits = self.model.logits(inputs[TOKEN], self._positions(inputs), **options)
        if self.choices:
            self.cache.keep_routes(torch.stack(self.choices, dim=1))
        return logits

    def read_routes(self, sequences: list[Sequence]) -> None:
        """Give them the routes that they lack, of all that their blocks hold, whoever computed it."""
        reads = []
        for sequence in sequences:
            start = sequence.routes.stop if sequence.routes else sequence.request.routes_from
            if sequence.request.sampling.with_routes and start < sequence.computed:
                blocks, offsets = numpy.divmod(numpy.arange(start, sequence.computed), self.block_size)
                reads.append(
                    (sequence, start, numpy.array(sequence.blocks)[blocks] * self.block_size + offsets)
                )
        if not reads:
            return
        choices = self.cache.routes_at(self._upload(numpy.concatenate([slots for *_, slots in reads])))
        for sequence, start, slots in reads:
            own, choices = numpy.split(choices, [len(slots)])
            sequence.routes = join_routes(sequence.routes, Routes(start, own))

    def run(self, step: Step) -> tuple[list[list[int]], list[list[float]], numpy.ndarray | None]:
        """For each of `step.drawing`: its new ids, their log-probs, and the ids that each was drawn from."""
        if step.copies:
            self.cache.copy_blocks(*self._upload(numpy.array(step.copies).T.copy()))
        if step.state_copies:
            self.cache.copy_states(*self._upload(numpy.array(step.state_copies).T.copy()))
        batch, drawing = self._batch(step), step.drawing
        draw = Drawing(drawing, step.repeats, self.never, self.vocab_size, self.device) if drawing else None
        drawn = self._run_chunks(step, batch, draw) if step.chunks else self._decode(step, batch, draw)
        if draw is None:
            return [], [], None
        tokens, logprobs = (torch.stack(columns, dim=1) for columns in zip(*drawn, strict=True))
        parts = tokens.unsqueeze(2), logprobs.unsqueeze(2), draw.kept_ids
        results = torch.cat([part.double() for part in parts], dim=2).cpu().numpy()  # one copy, so one wait
        if not numpy.isfinite(results).all():
            raise RunError(
                "The model's logits are not finite. Its weights are damaged, or the learning rate is too high."
            )
        return results[..., 0].astype(numpy.int64).tolist(), results[..., 1].tolist(), results[..., 2:]

    def _batch(self, step: Step) -> PagedBatch:
        sequences = step.decoding + [chunk.sequence for chunk in step.chunks]
        lengths = [sequence.length for sequence in step.decoding] + [chunk.stop for chunk in step.chunks]
        counts = [1] * len(step.decoding) + [chunk.stop - chunk.start for chunk in step.chunks]
        tables = [sequence.blocks for sequence in sequences]
        return PagedBatch(
            self.block_size,
            tables,
            numpy.array(lengths),
            numpy.array(counts),
            len(step.decoding),
            step.repeats,
        )

    def _inputs(self, step: Step, batch: PagedBatch, tokens: int) -> Tensor:
        """[repeats, rows, tokens]. Padding is zeros, so it writes to the padding block."""
        sequences, indices = batch.queries()
        indices = indices + numpy.arange(step.repeats)[:, None]
        inputs = numpy.zeros((step.repeats, POSITION + self.position_axes, tokens), dtype=numpy.int64)
        own = inputs[..., : len(sequences)]
        own[:, SLOT], own[:, INDEX] = batch.slots(sequences, indices), indices
        own[:, POSITION:] = indices[:, None]
        own[0, TOKEN, : batch.decoding] = [sequence.ids[-1] for sequence in step.decoding]
        if self.cache.kept:
            own[:, SOURCE, : batch.decoding] = own[:, TARGET, : batch.decoding] = _state_slots(step)
        if self.position_axes > 1:
            own[:, POSITION:, : batch.decoding] += [
                sequence.position_offset for sequence in step.decoding
            ] or 0
        for chunk, first in zip(step.chunks, batch.query_starts[batch.decoding :], strict=False):
            _fill_chunk(own[0, :, first : first + chunk.stop - chunk.start], chunk)
        return self._upload(inputs)

    def _draw(self, draw: Drawing, logits: Tensor, repeat: int) -> tuple[Tensor, Tensor]:
        tokens, logprobs = draw(logits, repeat)
        self.model.parallel.take_first_(tokens)  # a rounding difference must not part the ranks' schedulers
        return tokens, logprobs

    def _decode(self, step: Step, batch: PagedBatch, draw: Drawing | None) -> list[tuple[Tensor, Tensor]]:
        assert draw is not None
        count = len(step.decoding)
        tokens = Graphs.size_for(count) if self.graphs else count
        inputs = self._inputs(step, batch, tokens)
        self.cache.plan(batch, tokens)
        if self.graphs:
            self.graphs.keep_if_at((self.model.weights.storage.data_ptr(), *self.cache.addresses()))
        drawn: list[tuple[Tensor, Tensor]] = []
        stop_ids = self._upload(_stop_ids(step)) if self.cache.kept and step.repeats > 1 else None
        for repeat in range(step.repeats):
            if drawn:
                inputs[repeat, TOKEN, :count] = drawn[-1][0]
                if stop_ids is not None:  # a state must stay where its sequence ended, for the next turn
                    has_stopped = (drawn[-1][0].unsqueeze(1) == stop_ids).any(1)
                    inputs[repeat:, SOURCE : TARGET + 1, :count].masked_fill_(has_stopped, ZERO_SLOT)
            logits = (self.graphs or self._forward)(inputs[repeat])
            drawn.append(self._draw(draw, logits, repeat))
        return drawn

    def _run_chunks(self, step: Step, batch: PagedBatch, draw: Drawing | None) -> list[tuple[Tensor, Tensor]]:
        tokens = int(batch.query_starts[-1])
        self.cache.plan(batch, tokens)
        is_drawing = [True] * batch.decoding + [chunk.is_last for chunk in step.chunks]
        last_tokens = batch.query_starts[1:] - 1
        options = {"logits_to_keep": self._upload(last_tokens[is_drawing] if draw else last_tokens[:1])}
        vision = self.model.vision
        for number, chunk in enumerate(step.chunks, batch.decoding):
            if vision and chunk.images:
                (image,) = chunk.images
                content = image.content
                options |= {name: to_device(tensor, self.device) for name, tensor in content.images.items()}
                is_image = numpy.pad(content.ids == vision.placeholder, (image.start, 0))
                self.cache.images = WholeImages(
                    batch, number, is_image, vision.sees_whole_images, self.device
                )
        inputs, states = self._inputs(step, batch, tokens)[0], None
        if self.cache.kept:
            states = StateSlots(
                inputs[SOURCE, : batch.decoding],
                inputs[TARGET, : batch.decoding],
                self._upload(numpy.array([chunk.sequence.state for chunk in step.chunks])),
                Lengths([chunk.stop - chunk.start for chunk in step.chunks], self.device),
            )
        logits = self._forward(inputs, states, **options)
        return [self._draw(draw, logits, 0)] if draw else []


def _state_slots(step: Step) -> numpy.ndarray:
    """[repeats, decoding sequences]. One that has reached its limit has none."""
    room = numpy.array([sequence.max_length - sequence.length for sequence in step.decoding])
    slots = [sequence.state for sequence in step.decoding]
    return numpy.where(numpy.arange(step.repeats)[:, None] < room, slots, ZERO_SLOT)


def _stop_ids(step: Step) -> numpy.ndarray:
    """A row for each decoding sequence, padded with -1."""
    stop_sets = [sequence.request.sampling.stop_ids for sequence in step.decoding]
    width = max(1, *map(len, stop_sets))
    rows = {stop_ids: [*stop_ids, *[-1] * (width - len(stop_ids))] for stop_ids in set(stop_sets)}
    return numpy.array([rows[stop_ids] for stop_ids in stop_sets])


def _keeping_states(inputs: Tensor) -> Tensor:
    """Inputs that give the same logits, and leave the recurrent states as they are."""
    inputs = inputs.clone()
    inputs[TARGET].fill_(ZERO_SLOT)
    return inputs


def _fill_chunk(inputs: numpy.ndarray, chunk: Chunk) -> None:
    sequence = chunk.sequence
    inputs[TOKEN] = sequence.ids[chunk.start : chunk.stop]
    if sequence.prompt_positions is not None:
        inputs[POSITION:] += sequence.position_offset
        in_prompt = sequence.prompt_positions[:, chunk.start : chunk.stop]
        inputs[POSITION:, : in_prompt.shape[1]] = in_prompt
