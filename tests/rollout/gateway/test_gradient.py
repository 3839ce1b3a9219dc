"""Agents that use the gateway are trained on the sequences that were really sampled."""

import json
import threading
from collections import defaultdict
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import oracle
import pytest
import tiny
from PIL import Image

from archspan.rollout.mailbox import Mailbox
from archspan.rollout.servers.client import Client
from rollout.test_backends import SERVERS, SHAPE, choose

AGENTS = Path(__file__).with_name("user_agents.py")
CLIENTS = ("openai", "anthropic", "framework")


def record_turns(monkeypatch, generator):
    """What went to the back end and what came back, by group and sample."""
    turns, generate = defaultdict(list), generator.generate

    async def watched(self, request):
        completion = await generate(self, request)
        if len(request.seed) > 5:  # not a probe
            turns[request.seed[2], request.seed[4]].append((request.prompt, completion))
        return completion

    monkeypatch.setattr(generator, "generate", watched)
    return turns


def assert_trained_on(turns, run, source):
    model, episodes = oracle.load(source), run.episodes()
    tokens = sum(len(completion.ids) for played in turns.values() for _, completion in played)
    assert [episode["reward_error"] for episode in episodes] == [None] * 9
    assert tokens == sum(sum(episode["response_mask"]) for episode in episodes)
    for episode, advantage in zip(episodes, oracle.grpo_advantages(episodes), strict=True):
        for prompt, completion in turns[episode["group"], episode["sample"]]:
            turn = {"prompt_ids": prompt.ids.tolist(), "response_ids": completion.ids.tolist()}
            images = prompt.later_images[0].content.images if prompt.later_images else prompt.images
            logprobs = oracle.logprobs(model, turn, **images)
            (-advantage * logprobs.sum() / tokens).backward()
    oracle.assert_descended(run, model)


def write_caller(folder):
    """A random model that often calls a tool and soon stops, since many of its tokens do one or the other."""
    tokenizer = tiny.tokenizer()
    calls = [json.dumps({"name": "double", "arguments": {"n": n}}, separators=",:") for n in range(600)]
    tokenizer.add_tokens([f"<tool_call>{call}</tool_call>" for call in calls])
    tiny.write("LlamaForCausalLM", folder, **SHAPE, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, *range(200, 260)]}))
    return folder, tokenizer


@pytest.mark.parametrize("backend", ["builtin", *SERVERS])
def test_the_gradient_is_that_of_what_was_sampled(job, tmp_path, monkeypatch, backend):
    source, tokenizer = write_caller(tmp_path / "source")
    job.rows([{"prompt": f"Double {n}.", "answer": client} for n, client in enumerate(CLIENTS)])
    turns = record_turns(monkeypatch, Mailbox if backend == "builtin" else Client)
    options = [f"model.path={source}", f"rollout.agent={AGENTS}:agent", "rollout.max_new_tokens=1000"]
    if backend != "builtin":
        options += choose(backend)
    run = job.train(*options, *oracle.PLAIN_DESCENT)
    assert_trained_on(turns, run, source)

    with_results = set()
    for episode in run.episodes():
        played = turns[episode["group"], episode["sample"]]
        assert len(played) >= 5 and len(episode["branches"]) >= 3
        sampled = [prompt.ids.tolist() + completion.ids.tolist() for prompt, completion in played]
        for prompt, _ in played:
            if "[doubled]" in tokenizer.decode(prompt.ids):
                with_results.add(CLIENTS[episode["row"]])
                assert any(prompt.ids[: len(ids)].tolist() == ids for ids in sampled)
    assert with_results == set(CLIENTS)


@pytest.mark.slow
def test_images_in_requests_are_trained_with(job, tmp_path, monkeypatch):
    source, turns = tiny.write("qwen2.5-vl", tmp_path / "source"), record_turns(monkeypatch, Mailbox)
    Image.effect_noise((56, 56), 60).convert("RGB").save(tmp_path / "noise.png")
    options = [f"model.path={source}", f"rollout.agent={AGENTS}:with_images", "rollout.max_new_tokens=400"]
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{files.server_port}/noise.png"
        job.rows([{"prompt": f"<image> {n}", "images": ["noise.png"], "answer": url} for n in range(3)])
        run = job.train(*options, "data.fetch_urls=true", *oracle.PLAIN_DESCENT)
        files.shutdown()
    assert_trained_on(turns, run, source)
    for played in turns.values():
        assert [prompt.has_images for prompt, _ in played] == [False, True, True, True, True]
