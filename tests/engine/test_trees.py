"""Deep prefix trees on every layout, against transformers on each sequence alone."""

import random

import numpy
import oracle
import pytest
import torch
import torch.distributed as dist
from branching import contexts
from support import CP2, DP2, ONE, PP2, TP2

from archspan.batch.episode import Branch, Episode, Prompt
from archspan.batch.pack import pack
from archspan.batch.size import MIN_SHARED
from archspan.bridge import AutoBridge
from archspan.bridge.state_dict_adapter import Stored
from archspan.config.engine import EngineConfig
from archspan.config.schema import OptimConfig
from archspan.engine.fsdp import FsdpEngine
from archspan.engine.megatron import MegatronEngine
from archspan.engine.microbatch import LossInputs
from archspan.engine.protocol import Head
from archspan.megatron import ranks
from archspan.workers.flops import FlopCounter


def deep_episodes(vision=None):
    """A system prompt, a tool list that two of three prompts have, groups, and branches of every kind."""
    rng = random.Random(0)

    def words(count):
        return rng.choices(range(7, 60), k=count)

    system, tools = words(MIN_SHARED + 3), words(MIN_SHARED)
    prompts = [
        Prompt(system + tools + words(5)),
        Prompt(system + words(9)),
        Prompt(system + tools + words(2)),
    ]
    if vision:
        marks, images = vision.example(2)
        others = images | {"pixel_values": -images["pixel_values"]}
        opening = system + tools + marks
        prompts[0], prompts[2] = Prompt(opening + words(5), images), Prompt(opening + words(2), images)
        prompts.append(Prompt(prompts[0].ids, others))

    episodes = []
    for prompt in prompts:
        end = len(prompt.ids)
        # From the response, from that branch, from the prompt's last words, from its start, and from nothing.
        branches = [
            Branch(8, end + 3),
            Branch(14, end + 10),
            Branch(18, end - 2),
            Branch(22, 2),
            Branch(26, -1),
        ]
        mask = [index not in (8, 9, 26) for index in range(30)]
        for episode in (Episode(prompt, words(7)), Episode(prompt, words(30), mask, branches=branches)):
            weights = [rng.gauss() for _ in episode.response_ids]
            episode.per_token["weights"] = numpy.array(weights, numpy.float32)
            episodes.append(episode)
    return episodes


def forks(tree):
    """The most that any sequence passes."""
    below = max(map(forks, tree.children), default=0)
    return below + 1 if len(tree.children) > 1 else below


def weighted_sum(batch):
    return batch["logprobs"] @ batch["weights"], {}


def on_a_rank(folder, layout, backend, like):
    ranks.initialize(layout)
    bridge = AutoBridge.from_pretrained(folder)
    kind = FsdpEngine if backend == "fsdp" else MegatronEngine
    engine = kind(bridge, torch.float32, EngineConfig(backend=backend), OptimConfig())
    episodes = deep_episodes(bridge.blueprint.vision)
    if layout.dp_index(dist.get_rank()) > 0:
        episodes = []
    result = engine.forward_backward([episodes], Head(), weighted_sum)
    return result.outputs, {name: tensor.cpu().clone() for name, tensor in engine.export_gradients(like)}


def reference_logprobs(model, episode, vision):
    """One pass for each run, on its whole context."""
    before, ids, parts = contexts(episode), episode.response_ids.tolist(), []
    starts = [0, *(branch.start for branch in episode.branches)]
    for start, stop in zip(starts, [*starts[1:], len(ids)], strict=True):
        if not before[start]:
            parts.append(torch.zeros(1))
            start += 1
        images = episode.prompt.images if vision and vision.placeholder in before[start] else {}
        sequence = {"prompt_ids": before[start], "response_ids": ids[start:stop]}
        parts.append(oracle.logprobs(model, sequence, **images))
    return torch.cat(parts) * torch.tensor(episode.response_mask)


@pytest.mark.parametrize(
    ("name", "layout", "backend"),
    [
        *(("qwen2", layout, "megatron") for layout in (ONE, TP2, PP2, CP2)),  # with full and windowed layers
        ("qwen2", DP2, "fsdp"),
        ("qwen3-vl", ONE, "megatron"),
        ("qwen3-vl", ONE, "fsdp"),
        ("qwen3-vl", CP2, "megatron"),
        *(pytest.param(name, ONE, "fsdp", marks=pytest.mark.slow) for name in ("idefics3", "smolvlm")),
    ],
    ids=str,
)
def test_deep_trees_give_transformers_gradient(model, shared_ranks, name, layout, backend):
    theirs, vision = oracle.load(model(name)), AutoBridge.from_pretrained(model(name)).blueprint.vision
    episodes = deep_episodes(vision)
    assert forks(pack(episodes, vision=vision).trees[0]) >= 6

    expected = [reference_logprobs(theirs, episode, vision) for episode in episodes]
    weights = torch.tensor(numpy.concatenate([episode.per_token["weights"] for episode in episodes]))
    gradients = oracle.gradients(theirs, lambda _: torch.cat(expected) @ weights)
    like = {key: Stored(tuple(gradient.shape), torch.float32) for key, gradient in gradients.items()}
    arguments = (model(name), layout, backend, like)
    results = [on_a_rank(*arguments)] if layout == ONE else shared_ranks.run(layout, on_a_rank, *arguments)

    (outputs,) = [outputs for outputs, _ in results if outputs]
    for output, logprobs in zip(outputs, expected, strict=True):
        torch.testing.assert_close(output["logprobs"], logprobs, atol=1e-4, rtol=0)
    found = results[0][1]
    assert found.keys() == gradients.keys()
    for key, gradient in gradients.items():
        assert (found[key] - gradient).abs().max() < 1e-6 + 2e-4 * gradient.abs().max(), key


def test_flops_are_those_of_the_distinct_contexts(model):
    counter, episodes = FlopCounter(AutoBridge.from_pretrained(model("llama")).architecture), deep_episodes()
    counter.per_token, counter.mixers, counter.per_output = 1, {}, 0
    computed = set()
    for episode in episodes:
        for context in contexts(episode):
            computed.update(tuple(context[:length]) for length in range(1, len(context) + 1))
    # Short runs that agree by chance are repeated.
    assert len(computed) <= counter(episodes) == len(pack(episodes).tokens) <= len(computed) + 5


def test_the_loss_gets_the_columns_that_it_reads():
    experts = numpy.arange(12, dtype=numpy.int16).reshape(3, 2, 2)
    columns = {"experts": experts, "notes": numpy.array(["no", "tensor", "fits"])}
    episodes = [
        Episode(Prompt([1]), [2, 3, 4], [1, 0, 1], branches=[Branch(2, 0)], per_token=columns),
        Episode(Prompt([1]), [5, 6, 7], per_token=columns | {"rare": numpy.ones(3)}),
    ]
    batch = LossInputs(episodes, [3, 3], {"logprobs": torch.zeros(6)})
    assert batch["experts"].dtype == torch.int16 and batch["experts"].tolist() == experts.tolist() * 2
    assert batch["sequence"].tolist() == [0, 0, 0, 1, 1, 1] and batch["mask"].tolist() == [1, 0, 1, 1, 1, 1]
    assert "notes" in batch and batch.get("absent") is None
    with pytest.raises(ValueError, match="only some of the episodes"):
        batch.get("rare")
