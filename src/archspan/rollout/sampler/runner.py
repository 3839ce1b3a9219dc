"""The model runner: it computes a scheduled step, and waits for the device once, for the tokens that were drawn."""

import numpy
import torch
from torch import Tensor

from archspan.device import to_device
from archspan.errors import RunError
from archspan.ops.attention.paged import PagedBatch
from archspan.rollout.sampler.cache import PagedCache, Survey
from archspan.rollout.sampler.drawing import Drawing
from archspan.rollout.sampler.graphs import Graphs
from archspan.rollout.sampler.model import SamplingModel
from archspan.rollout.sampler.scheduler import Chunk, Step
from archspan.rollout.sampler.settings import SamplerSettings

# The rows of a step's inputs. Positions have one for each of their axes.
TOKEN, SLOT, INDEX, POSITION = range(4)


class ModelRunner:
    """Build it once the model has weights."""

    def __init__(self, model: SamplingModel, settings: SamplerSettings, block_size: int) -> None:
        self.model, self.device, self.block_size = model, model.device, block_size
        self.never = tuple(
            dict.fromkeys([*(model.vision.reserved_ids if model.vision else ()), *settings.spare_ids])
        )
        self.position_axes = model.vision.position_axes if model.vision else 1
        survey = model.state = Survey(block_size)
        inputs = torch.zeros(POSITION + self.position_axes, 2, dtype=torch.long, device=self.device)
        self.vocab_size = model.logits(inputs[TOKEN], self._positions(inputs)).shape[1]
        self.cache = model.state = PagedCache(survey.layers, self.device)
        # Whether the device can go from one decoding step to the next without the host.
        self.runs_ahead = all(form.is_static for form in self.cache.forms.values())
        self.graphs = None
        if settings.cuda_graphs and self.runs_ahead and not model.waits_for_device:
            self.graphs = Graphs(self._forward, model.parallel)

    def _upload(self, values: numpy.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), self.device)

    def _positions(self, inputs: Tensor) -> Tensor:
        return inputs[POSITION:] if self.position_axes > 1 else inputs[POSITION]

    def _forward(self, inputs: Tensor, **options: Tensor) -> Tensor:
        self.cache.place(inputs[SLOT], inputs[INDEX])
        return self.model.logits(inputs[TOKEN], self._positions(inputs), **options)

    def run(self, step: Step) -> tuple[list[list[int]], list[list[float]]]:
        """For each of `step.drawing`: its new ids, and their log-probs."""
        if step.copies:
            self.cache.copy_blocks(*self._upload(numpy.array(step.copies).T.copy()))
        batch, drawing = self._batch(step), step.drawing
        draw = Drawing(drawing, step.repeats, self.never, self.vocab_size, self.device) if drawing else None
        drawn = self._run_chunks(step, batch, draw) if step.chunks else self._decode(step, batch, draw)
        if not drawn:
            return [], []
        tokens, logprobs = (torch.stack(columns, dim=1) for columns in zip(*drawn, strict=True))
        results = torch.stack([tokens.double(), logprobs.double()]).cpu().numpy()  # one copy, so one wait
        if not numpy.isfinite(results).all():
            raise RunError(
                "The model's logits are not finite. Its weights are damaged, or the learning rate is too high."
            )
        return results[0].astype(numpy.int64).tolist(), results[1].tolist()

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
        for repeat in range(step.repeats):
            if drawn:
                inputs[repeat, TOKEN, :count] = drawn[-1][0]
            logits = (self.graphs or self._forward)(inputs[repeat])
            drawn.append(self._draw(draw, logits, repeat))
        return drawn

    def _run_chunks(self, step: Step, batch: PagedBatch, draw: Drawing | None) -> list[tuple[Tensor, Tensor]]:
        tokens = int(batch.query_starts[-1])
        self.cache.plan(batch, tokens)
        is_drawing = [True] * batch.decoding + [chunk.is_last for chunk in step.chunks]
        last_tokens = batch.query_starts[1:] - 1
        options = {"logits_to_keep": self._upload(last_tokens[is_drawing] if draw else last_tokens[:1])}
        for chunk in step.chunks:
            if chunk.has_images:
                images = chunk.sequence.request.prompt.images
                options |= {name: to_device(tensor, self.device) for name, tensor in images.items()}
        logits = self._forward(self._inputs(step, batch, tokens)[0], **options)
        return [self._draw(draw, logits, 0)] if draw else []


def _fill_chunk(inputs: numpy.ndarray, chunk: Chunk) -> None:
    sequence = chunk.sequence
    inputs[TOKEN] = sequence.ids[chunk.start : chunk.stop]
    if sequence.prompt_positions is not None:
        inputs[POSITION:] += sequence.position_offset
        in_prompt = sequence.prompt_positions[:, chunk.start : chunk.stop]
        inputs[POSITION:, : in_prompt.shape[1]] = in_prompt
