"""Takes the model's arithmetic out of a rank. `controller.py` names it in `model.families`, so every rank runs it."""

import zlib

import numpy

from archspan.megatron.model import PackedModel
from archspan.ops.attention.paged.gathered import GatheredAttention
from archspan.rollout.sampler.model import SamplingModel
from archspan.rollout.sampler.runner import ModelRunner
from archspan.rollout.sampler.settings import LIMITS

FIRST_WORD, WORDS = 1000, 40_000  # ids of ordinary tokens
STOP = 2
WORD_RNG = numpy.random.default_rng(0)


def logprobs_of(ids):
    return -(ids % 7 + 1) / 8


def run(runner, step):
    """The scheduler and the block manager do all that they would for a GPU, and the batch is laid out.

    A response takes between nothing and all of its room, which is half of it on average.
    """
    runner._batch(step).flat_table.sum()
    ids = WORD_RNG.integers(FIRST_WORD, FIRST_WORD + WORDS, (len(step.drawing), step.repeats))
    for row, sequence in enumerate(step.drawing):
        last = zlib.crc32(repr(sequence.request.seed).encode()) % sequence.request.max_new_tokens
        if last - sequence.drawn < step.repeats:
            ids[row, last - sequence.drawn] = STOP
    return ids.tolist(), logprobs_of(ids).tolist()


def forward(model, pack, output="logits", temperature=1.0):
    """The pack is laid out, and its attention planned, as ever. One weight gets a gradient."""
    model.view(pack)
    weight = model.decoder.final_layernorm.weight.float().mean()
    logprobs = logprobs_of(pack.targets) + (weight - weight.detach())
    if output == "values":
        return {"values": logprobs[:, None]}
    return {"logprobs": logprobs, "entropy": -logprobs.detach()}


ModelRunner.run = run
LIMITS["cpu"] = LIMITS["cuda"]
GatheredAttention.is_static = True  # so that it takes several tokens a step
SamplingModel.waits_for_device = True  # and records no graph
PackedModel.forward = forward
