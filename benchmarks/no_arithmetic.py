"""Takes the model's arithmetic out of a rank. `controller.py` names it in `model.families`, so every rank runs it."""

import numpy

from archspan.megatron.model import PackedModel
from archspan.rollout.request import Completion
from archspan.rollout.sampler import Sampler

FIRST_WORD, WORDS = 1000, 40_000  # ids of ordinary tokens
STOP = 2


def logprobs_of(ids):
    return -(ids % 7 + 1) / 8


def generate(sampler, requests):
    """A response takes between nothing and all of its room, which is half of it on average."""
    for index, request in enumerate(requests):
        rng = numpy.random.default_rng(request.seed)
        ids = rng.integers(FIRST_WORD, FIRST_WORD + WORDS, rng.integers(1, request.max_new_tokens + 1))
        ids[-1] = STOP
        yield [(index, Completion(ids, logprobs_of(ids), "stop"))]


def forward(model, pack, output="logits", temperature=1.0):
    """The pack is laid out, and its attention planned, as ever. One weight gets a gradient."""
    model.view(pack)
    weight = model.decoder.final_layernorm.weight.float().mean()
    logprobs = logprobs_of(pack.targets) + (weight - weight.detach())
    if output == "values":
        return {"values": logprobs[:, None]}
    return {"logprobs": logprobs, "entropy": -logprobs.detach()}


Sampler.generate = generate
PackedModel.forward = forward
