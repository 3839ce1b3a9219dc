"""The gap between the sampler's and the trainer's log-probs in bfloat16, with and without router replay.

The model is a random Qwen3-MoE, and both figures are for the same samples.

Usage: router_replay.py [LAYERS]
"""

import sys
import tempfile
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from archspan.batch.episode import Episode, Prompt
from archspan.bridge import AutoBridge
from archspan.config.engine import EngineConfig
from archspan.config.layout import Layout
from archspan.config.schema import OptimConfig
from archspan.engine.megatron import MegatronEngine
from archspan.engine.protocol import Head, Tensors
from archspan.megatron import ranks
from archspan.rollout.request import Request, Sampling
from archspan.rollout.sampler import SamplerSettings
from archspan.rollout.trajectory import Trajectory
from archspan.verify.miniature import randomize
from archspan.workers.samplers import build_sampler

VOCABULARY, PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 512, 32, 16, 48


def write_model(folder: str, layers: int) -> None:
    config = Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=32,
        norm_topk_prob=True,
    )
    randomize(Qwen3MoeForCausalLM(config)).bfloat16().save_pretrained(folder)


def sample(engine: MegatronEngine) -> list[Episode]:
    settings = SamplerSettings(0.1, PROMPT_TOKENS + NEW_TOKENS, router_replay=True)
    sampler = build_sampler(engine.bridge.architecture, engine, settings)
    sampler.load_weights(engine.export_weights(sampler.model.wanted()))
    rows = torch.randint(VOCABULARY, (PROMPTS, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))
    requests = [
        Request(Prompt(ids), Sampling(with_routes=True), NEW_TOKENS, seed=(index,))
        for index, ids in enumerate(rows.tolist())
    ]
    episodes = []
    for ended in sampler.generate(requests):
        for index, completion in ended:
            trajectory = Trajectory(requests[index].prompt)
            trajectory.add(trajectory.prompt, completion)
            episodes.append(trajectory.episode())
    return episodes


def loss(batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensors]:
    return batch["logprobs"].mean(), {"tokens": batch["mask"].sum()}


def main(layers: int = 24) -> None:
    ranks.initialize(Layout())
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder, layers)
        bridge = AutoBridge.from_pretrained(folder)
        engine = MegatronEngine(bridge, torch.bfloat16, EngineConfig(), OptimConfig())
    episodes = sample(engine)
    sampled = torch.cat([torch.from_numpy(episode.per_token["rollout_logprobs"]) for episode in episodes])
    replayed = engine.forward_backward([episodes], Head(replay_routes=True), loss)
    for name, result in {"own routes": engine.forward([episodes], Head()), "replayed": replayed}.items():
        gaps = (torch.cat([output["logprobs"] for output in result.outputs]) - sampled).abs()
        print(
            f"{name}: mean {gaps.mean():.4f}, 99th percentile {gaps.quantile(0.99):.3f}, max {gaps.max():.3f}"
        )
    print(f"routes_differing: {replayed.sums['mean/routes_differing'] / replayed.sums['tokens']:.3f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
