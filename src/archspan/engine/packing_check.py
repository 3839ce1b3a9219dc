"""Nobody has read the code of a model without a family, so our forward is compared with transformers' own."""

import random

import torch

from archspan.batch.episode import Episode, Prompt
from archspan.bridge.architecture import Architecture
from archspan.engine.hugging_face import PackedTransformer
from archspan.engine.protocol import Head
from archspan.errors import UserError

AGREEMENT = 1e-3  # the mean difference of a token's log-prob, in float32
WINDOW = 8  # the model's windows are cut to this, so that short episodes go past them
LONGEST = 64
RESPONSE = 8


@torch.no_grad()
def check_packing(model: PackedTransformer, architecture: Architecture) -> None:
    rng, words = random.Random(0), range(architecture.blueprint.vocab_size)
    positions = getattr(architecture.text_config, "max_position_embeddings", None) or LONGEST
    longest = int(min(LONGEST, positions, architecture.fixed_up_to))
    prompts = [Prompt(rng.choices(words, k=length)) for length in (max(1, longest - RESPONSE), 5)]
    episodes = [Episode(prompt, rng.choices(words, k=RESPONSE)) for prompt in prompts for _ in range(2)]
    ours = model(episodes, Head())["logprobs"]
    theirs = model(episodes, Head(), unpacked=True)["logprobs"]
    gap = (ours - theirs).abs().mean().item()
    if not gap <= AGREEMENT:  # NaN fails too
        raise UserError(
            f"{architecture.name} cannot be trained here: packed, its log-probs differ from transformers' by "
            f"{gap:.2g} a token. It must scale its logits or mix tokens in a way of its own."
        )
