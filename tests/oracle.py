"""What transformers gives for a run's recorded episodes, one at a time and unpacked."""

import inspect
import json
from collections import defaultdict
from statistics import fmean, stdev

import torch
import transformers

# Adam's first update is lr * g / (|g| + eps). With these, the weights move by the raw gradient.
PLAIN_DESCENT = ("optim.lr=1e9", "optim.eps=1e9", "optim.weight_decay=0", "optim.clip_grad=0")


def load(folder, dtype=torch.float32):
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return kind.from_pretrained(folder, dtype=dtype, **options).eval()


def all_logprobs(model, episode, temperature=1.0, **inputs):
    ids = torch.tensor([episode["prompt_ids"] + episode["response_ids"]])
    if inputs:
        for name in {"mm_token_type_ids", "token_type_ids"} & inspect.signature(
            model.forward
        ).parameters.keys():
            inputs[name] = (ids == model.config.image_token_id).int()
    model.base_model.rope_deltas = None
    logits = model(input_ids=ids, use_cache=False, **inputs).logits[0, len(episode["prompt_ids"]) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)


def logprobs(model, episode, temperature=1.0, **inputs):
    every = all_logprobs(model, episode, temperature, **inputs)
    return every[range(len(every)), episode["response_ids"]]


def grpo_advantages(episodes):
    rewards = defaultdict(list)
    for episode in episodes:
        rewards[episode["group"]].append(episode["reward"])
    return [
        (e["reward"] - fmean(rewards[e["group"]])) / (stdev(rewards[e["group"]]) + 1e-6) for e in episodes
    ]


def assert_grpo_step(run, source, temperature=1.0, inputs=lambda episode: {}):
    """The run made one step of PLAIN_DESCENT from `source`."""
    model, episodes = load(source), [e for e in run.episodes() if e["reward"] is not None]
    tokens = sum(sum(episode["response_mask"]) for episode in episodes)
    for episode, advantage in zip(episodes, grpo_advantages(episodes), strict=True):
        own, kept = (
            logprobs(model, episode, temperature, **inputs(episode)),
            torch.tensor(episode["response_mask"]) > 0,
        )
        assert abs(episode["advantage"] - advantage) < 1e-4
        assert episode["logprobs"] or episode["advantage"] == 0
        for recorded in filter(None, (episode["logprobs"], episode["rollout_logprobs"])):
            torch.testing.assert_close(torch.tensor(recorded)[kept], own[kept], atol=1e-4, rtol=0)
        (-advantage * own[kept].sum() / tokens).backward()
    assert_descended(run, model)


def assert_descended(run, model):
    """The run's model is `model` less its gradient."""
    after, squared = dict(load(run.model).named_parameters()), 0.0
    for name, before in model.named_parameters():
        expected = torch.zeros_like(before) if before.grad is None else before.grad
        error = (before - after[name] - expected).abs().max()
        assert error < 1e-6 + 2e-4 * expected.abs().max(), name
        squared += expected.square().sum().item()
    assert squared > 1e-4
    assert abs(run.column("actor/grad_norm")[0] / squared**0.5 - 1) < 1e-4


def gradients(model, loss):
    loss(model).backward()
    named = model.named_parameters()
    return {name: torch.zeros(p.shape) if p.grad is None else p.grad.float() for name, p in named}


def policy_loss(episodes, inputs=lambda episode: {}):
    """As a function of the model, with the recorded advantages."""
    tokens = sum(len(episode["response_ids"]) for episode in episodes)
    return lambda model: (
        -sum(e["advantage"] * logprobs(model, e, **inputs(e)).sum() for e in episodes) / tokens
    )


def assert_within_rounding(found, exact, rounded):
    """Tensor by tensor. `rounded` is transformers' own result in bfloat16, which shows what rounding does."""
    assert exact and found.keys() == exact.keys()
    for name, expected in exact.items():
        error, rounding = ((own[name] - expected).norm().item() for own in (found, rounded))
        assert error <= 2 * rounding + 0.01 * expected.norm(), (name, error, rounding, expected.norm())
