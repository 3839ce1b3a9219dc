"""Tiny passes at start-up, so that every fast form is built and checked before the first step.

They change no weight and no optimizer state, and draw from no generator but their own.
"""

from collections.abc import Mapping

from torch import Tensor

from archspan.batch.episode import Episode, Prompt
from archspan.config.layout import Layout
from archspan.engine.protocol import Engine, Head, Tensors
from archspan.modeling.blueprint import Blueprint
from archspan.rollout.request import Request, Sampling
from archspan.rollout.sampler import Sampler

TOKENS_A_RANK = 16  # enough that each rank holds response tokens, and most experts get some


def warm_up_engine(engine: Engine, blueprint: Blueprint, layout: Layout, is_trained: bool) -> None:
    """Every rank must call this. Some forms, such as the head's gradient, serve only a backward pass."""
    ids = [index % blueprint.vocab_size for index in range(TOKENS_A_RANK * layout.tp * layout.cp)]
    prompt = Prompt(ids[:4])
    microbatches = [[Episode(prompt, ids), Episode(prompt, ids[::-1])]] * layout.microbatch_multiple
    head = Head("values" if blueprint.labels else "logprobs")

    def loss(outputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensors]:
        return outputs[head.output].mean(), {}

    if is_trained:
        engine.forward_backward(microbatches, head, loss)
        engine.drop_gradients()
    else:
        engine.forward(microbatches, head)


def warm_up_sampler(sampler: Sampler, sampling: Sampling | None = None) -> None:
    """Chunks, decoding steps and a graph of one. Give it weights first: zeros would pass any check."""
    prompt = Prompt([0, 1, 2])
    requests = [Request(prompt, sampling or Sampling(), max_new_tokens=4, seed=(seed,)) for seed in range(2)]
    for _ in sampler.generate(requests):
        pass
    sampler.take_computed()
