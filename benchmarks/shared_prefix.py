"""Seconds for an update on episodes that share a long system prompt, and on the same ones with one for each prompt.

Usage: shared_prefix.py [SYSTEM_TOKENS] [PROMPTS]
"""

import json
import sys
import time

import numpy
import torch

from archspan.algorithms.objectives import likelihood_objective
from archspan.batch.episode import Episode, Prompt
from archspan.batch.pack import pack
from archspan.batch.planning import plan
from archspan.config.engine import EngineConfig
from archspan.config.layout import Layout
from archspan.config.schema import OptimConfig
from archspan.device import resolve_dtype
from archspan.engine.megatron import MegatronEngine
from archspan.engine.protocol import Head
from archspan.gpu_check.benchmark import RandomBridge
from archspan.gpu_check.configs import architecture_of
from archspan.megatron import ranks

# SmolLM2-135M's shapes, with random weights.
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
SAMPLES = 4
QUESTION_TOKENS = 32
RESPONSE_TOKENS = 24
BUDGET = 2048


def make_episodes(vocab_size, system_tokens, prompts, same_system):
    rng = numpy.random.default_rng(0)
    systems = rng.integers(vocab_size, size=(prompts, system_tokens))
    weights = numpy.full(RESPONSE_TOKENS, 1 / (prompts * SAMPLES * RESPONSE_TOKENS), numpy.float32)
    episodes = []
    for row in range(prompts):
        system = systems[0] if same_system else systems[row]
        prompt = Prompt(numpy.concatenate([system, rng.integers(vocab_size, size=QUESTION_TOKENS)]), row=row)
        for response in rng.integers(vocab_size, size=(SAMPLES, RESPONSE_TOKENS)):
            episodes.append(Episode(prompt, response, per_token={"loss_weights": weights}))
    return episodes


def update(engine, episodes, budget):
    """Its seconds, planning and packing included, and the tokens that it computed."""
    started = time.perf_counter()
    (planned,) = plan([episode.size() for episode in episodes], 1, budget)
    microbatches = [[episodes[index] for index in indices] for indices in planned]
    engine.forward_backward(microbatches, Head(), likelihood_objective)
    engine.step(1e-6)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    return seconds, sum(len(pack(microbatch).tokens) for microbatch in microbatches)


def measure(system_tokens=1024, prompts=6, budget=BUDGET, model=MODEL, repeats=2):
    ranks.initialize(Layout())
    bridge = RandomBridge(architecture_of(model))
    engine = MegatronEngine(bridge, resolve_dtype("auto"), EngineConfig(), OptimConfig())
    figures = {"system_tokens": system_tokens, "episodes": prompts * SAMPLES}
    update(engine, make_episodes(model["vocab_size"], 128, 2, same_system=True), budget)  # builds the kernels
    for name, same_system in (("shared", True), ("different", False)):
        episodes = make_episodes(model["vocab_size"], system_tokens, prompts, same_system)
        seconds, tokens = min(update(engine, episodes, budget) for _ in range(repeats))
        figures |= {f"{name}_s": round(seconds, 3), f"{name}_tokens": tokens}
    return figures | {"speedup": round(figures["different_s"] / figures["shared_s"], 2)}


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:])), indent=2))
