"""Trains a small random model to repeat its own first responses, and samples again after each update."""

import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy
import torch

from archspan.algorithms.objectives import likelihood_objective
from archspan.batch.episode import Episode, Prompt
from archspan.bridge import AutoBridge
from archspan.config.engine import EngineConfig
from archspan.config.layout import Layout
from archspan.config.schema import OptimConfig
from archspan.device import resolve_dtype
from archspan.engine.megatron import MegatronEngine
from archspan.engine.protocol import Head
from archspan.gpu_check import configs
from archspan.gpu_check.configs import ModelConfig, architecture_of
from archspan.gpu_check.decoding import describe_graphs, uses_graphs
from archspan.gpu_check.report import Result
from archspan.megatron import ranks
from archspan.rollout.request import Request, Sampling
from archspan.rollout.sampler import Sampler, SamplerSettings, SamplingModel
from archspan.verify.miniature import randomize

LR = 1e-3
GAP_LIMIT = 0.1  # for the mean token. Rounding gives a tenth of this, and stale weights give more
SAMPLINGS = (Sampling(), Sampling(top_k=50, top_p=0.95))
SMALL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SMALL_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
MODELS = {"dense": configs.QWEN3_1_7B | SMALL, "MoE": configs.QWEN3_30B_A3B | SMALL | SMALL_EXPERTS}


def _sample(sampler: Sampler, prompts: list[Prompt], tokens: int, step: int) -> list[Episode]:
    requests = [
        Request(prompt, SAMPLINGS[index % 2], tokens - index, seed=(step, prompt.row, index))
        for prompt in prompts
        for index in range(4)
    ]
    completions = dict(pair for ended in sampler.generate(requests) for pair in ended)
    episodes = [Episode(request.prompt, completions[index].ids) for index, request in enumerate(requests)]
    total = sum(len(episode.response_ids) for episode in episodes)
    for index, episode in enumerate(episodes):
        logprobs = completions[index].logprobs
        episode.per_token = {
            "rollout_logprobs": logprobs,
            "loss_weights": numpy.full_like(logprobs, 1 / total),
        }
    return episodes


def _gap(engine: MegatronEngine, episodes: list[Episode]) -> float:
    ours = torch.cat([output["logprobs"] for output in engine.forward([episodes], Head()).outputs])
    sampled = torch.cat([torch.tensor(episode.per_token["rollout_logprobs"]) for episode in episodes])
    return (ours - sampled).abs().mean().item()


def _train(name: str, config: ModelConfig, steps: int, tokens: int) -> Result:
    ranks.initialize(Layout())
    architecture, dtype = architecture_of(config), resolve_dtype("auto")
    rng, words = random.Random(0), range(config["vocab_size"])
    prompts = [Prompt(rng.choices(words, k=length), row=row) for row, length in enumerate((37, 12))]
    losses, gaps = [], []
    with tempfile.TemporaryDirectory() as folder:
        randomize(type(architecture.skeleton)._from_config(architecture.config)).save_pretrained(folder)
        engine = MegatronEngine(
            AutoBridge.from_pretrained(Path(folder)), dtype, EngineConfig(), OptimConfig()
        )
    model = SamplingModel(architecture.skeleton, None, dtype)
    sampler = Sampler(model, SamplerSettings(cache_gib=0.1))
    for step in range(steps):
        sampler.load_weights(engine.export_weights(model.wanted()))
        episodes = _sample(sampler, prompts, tokens, step)
        sampler.release()  # so the next step's graphs must cope with memory that has moved
        gaps.append(_gap(engine, episodes))
        if step == 0:
            microbatches = [episodes[:4], episodes[4:]]
        losses.append(engine.forward_backward(microbatches, Head(), likelihood_objective).sums["loss"])
        engine.step(LR)
    passed = losses[-1] < 0.9 * losses[0] and all(gap <= GAP_LIMIT for gap in gaps)
    summary = f"loss from {losses[0]:.2f} to {losses[-1]:.2f}, log-prob gap at most {max(gaps):.3f}"
    summary += f", {describe_graphs(sampler)}"
    figures = {
        "loss": losses,
        "logprob_gap": gaps,
        "logprob_gap_limit": GAP_LIMIT,
        "cuda_graphs": uses_graphs(sampler),
    }
    return Result(name, "ok" if passed else "FAILED", summary, figures)


def checks(small: bool) -> dict[str, Callable[[], Result]]:
    steps, tokens = (2, 5) if small else (6, 32)
    return {name: partial(_train, name, config, steps, tokens) for name, config in MODELS.items()}
