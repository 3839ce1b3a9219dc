"""FSDP trains whatever causal model transformers has, or refuses it. Run the sweep with -rP for its report."""

import gc
import random
import shutil
from collections import defaultdict

import miniatures
import oracle
import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from archspan.batch.episode import Episode, Prompt
from archspan.bridge.base import Bridge
from archspan.config.engine import EngineConfig
from archspan.config.schema import OptimConfig
from archspan.distributed import init_distributed
from archspan.engine.fsdp import FsdpEngine
from archspan.engine.protocol import Head
from archspan.errors import UserError
from archspan.rollout.own_cache import OwnCacheSampler
from archspan.rollout.request import Request, Sampling
from archspan.rollout.sampler import SamplerSettings
from archspan.workers.samplers import build_sampler

ARCHITECTURES = sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()))
TEMPERATURE = 0.7
# Adam's first update is then the raw gradient.
DESCENT = OptimConfig(lr=1e9, eps=1e9, weight_decay=0, clip_grad=0)


def some_episodes():
    """Not those of the start-up check, and longer."""
    rng = random.Random(1)
    prompts = [Prompt(rng.choices(range(7, 200), k=length)) for length in (53, 9)]
    episodes = []
    for prompt, length in zip([*prompts, *prompts], (5, 11, 3, 7), strict=True):
        weights = torch.tensor([rng.uniform(-1, 1) for _ in range(length)]).numpy()
        episodes.append(Episode(prompt, rng.choices(range(7, 200), k=length), per_token={"weights": weights}))
    return episodes


def logprobs(model, prompt, response):
    ids = torch.tensor([[*prompt.ids.tolist(), *response.tolist()]])
    logits = model(input_ids=ids, use_cache=False).logits[0, -len(response) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(response)), response.tolist()]


def in_transformers(folder, episodes):
    """The model with its gradient, and each episode's log-probs."""
    model, outputs = oracle.load(folder), []
    for episode in episodes:
        outputs.append(logprobs(model, episode.prompt, episode.response_ids))
        (outputs[-1] @ torch.from_numpy(episode.per_token["weights"])).backward()
    assert all(own.grad is None or own.grad.isfinite().all() for own in model.parameters())
    return model, outputs


def assert_step(folder, theirs, expected, episodes):
    """Sampling, log-probs, and the gradient as transformers reads it from the export. Gives how it ran."""
    init_distributed()
    bridge = Bridge.from_pretrained(folder, any_family=True)
    engine = FsdpEngine(bridge, torch.float32, EngineConfig(backend="fsdp"), DESCENT)

    sampler = build_sampler(bridge.architecture, engine, SamplerSettings(cache_gib=0.01, max_tokens=64))
    sampler.load_weights(engine.export_weights(sampler.model.wanted()))
    prompt = episodes[1].prompt
    requests = [Request(prompt, Sampling(TEMPERATURE), 4, seed=(seed,)) for seed in range(2)]
    for ended in sampler.generate(requests):
        for _, completion in ended:
            with torch.no_grad():
                own = logprobs(theirs, prompt, completion.ids)
            torch.testing.assert_close(torch.from_numpy(completion.logprobs), own, atol=1e-3, rtol=0)

    # The largest entry of the gradient becomes 1, which the weights can hold beside their own values.
    scale = 1 / max(own.grad.abs().max() for own in theirs.parameters() if own.grad is not None)
    assert scale < 100
    result = engine.forward_backward(
        [episodes],
        Head(temperature=TEMPERATURE),
        lambda batch: (scale * batch["logprobs"] @ batch["weights"], {}),
    )
    torch.testing.assert_close([own["logprobs"] for own in result.outputs], expected, atol=1e-4, rtol=1e-5)
    engine.step(DESCENT.lr)
    engine.save_pretrained(folder / "after", torch.float32)
    after = dict(oracle.load(folder / "after").named_parameters())
    for name, before in theirs.named_parameters():
        gradient = torch.zeros_like(before) if before.grad is None else scale * before.grad
        error = (before - after[name] - gradient).abs().max()
        assert error < 2e-6 + 2e-4 * gradient.abs().max(), (name, error)

    mode = engine.model.mode
    trained = "packed" if mode.is_packed else "padded" if mode.padded else "one at a time"
    if not isinstance(sampler, OwnCacheSampler):
        return f"{trained}, paged"
    return f"{trained}, {'own' if sampler.decode == sampler.model.decode else 'no'} cache"


def outcome_of(architecture, folder):
    """Its kind, and what there is to say. A model that is wrong raises."""
    episodes = some_episodes()
    try:
        miniatures.build(architecture).save_pretrained(folder)
        theirs, expected = in_transformers(folder, episodes)
    except Exception as error:
        return "no miniature", repr(error)
    try:
        return "agrees", assert_step(folder, theirs, expected, episodes)
    except UserError as error:
        return "refused", str(error)


@pytest.mark.parametrize(
    ("architecture", "how"),
    [
        ("NemotronHForCausalLM", "padded, own cache"),
        ("GPT2LMHeadModel", "packed, paged"),
        ("BertLMHeadModel", "packed, own cache"),
    ],
)
def test_a_model_that_nobody_wrote_code_for(tmp_path, architecture, how):
    assert outcome_of(architecture, tmp_path) == ("agrees", how)


@pytest.mark.slow
def test_every_causal_model_agrees_or_is_refused(tmp_path):
    outcomes = defaultdict(dict)
    for architecture in ARCHITECTURES:
        gc.freeze()  # or each engine's collection would walk every model class that was ever imported
        try:
            kind, detail = outcome_of(architecture, tmp_path / architecture)
        except Exception as error:
            kind, detail = "wrong", repr(error)
        shutil.rmtree(tmp_path / architecture, ignore_errors=True)
        outcomes[kind][architecture] = detail
        print(f"{architecture}: {kind}: {detail:.300}", flush=True)
    gc.unfreeze()
    print({kind: len(names) for kind, names in outcomes.items()})
    assert not outcomes["wrong"]
    assert "NemotronHForCausalLM" in outcomes["agrees"]
    assert len(outcomes["agrees"]) >= 9 * len(outcomes["refused"])
    assert len(outcomes["no miniature"]) <= 0.15 * len(ARCHITECTURES)


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    miniatures.build("BertLMHeadModel", is_decoder=False).save_pretrained(tmp_path)
    init_distributed()
    with pytest.raises(UserError, match="BertLMHeadModel is not causal"):
        FsdpEngine(Bridge.from_pretrained(tmp_path, any_family=True), torch.float32, EngineConfig(), None)
