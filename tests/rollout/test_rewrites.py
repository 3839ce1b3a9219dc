"""An agent that rewrites its context is trained on the sequences that were really sampled."""

import json

import oracle
import pytest
import tiny
import torch
from PIL import Image

from archspan.rollout.mailbox import Mailbox

AGENT = """
async def agent(conversation):
    first = await conversation.generate(5)
    conversation.observe([{"role": "user", "content": "never read"}])
    assert conversation.rewrite([*conversation.messages, {"role": "assistant", "content": "in short"}, {"role": "user", "content": "more"}])
    await conversation.generate(4)
    assert conversation.observe([{"role": "user", "content": "and?"}])
    await conversation.generate(3)
    assert conversation.rewrite([{"role": "system", "content": f"anew {len(first.ids)}"}, {"role": "user", "content": "go"}])
    await conversation.generate(4)
    assert conversation.rewrite(conversation.messages)
    await conversation.generate(2)
    assert not conversation.rewrite([{"role": "user", "content": "x y" * 300}])
"""


@pytest.mark.parametrize("name", ["qwen3", "qwen2.5-vl"])
def test_the_gradient_is_that_of_each_turn_in_its_own_context(job, tmp_path, monkeypatch, name):
    source, turns, generate = tiny.write(name, tmp_path / "source"), {}, Mailbox.generate
    if name == "qwen2.5-vl":
        Image.effect_noise((56, 56), 60).convert("RGB").save(tmp_path / "noise.png")
        job.rows([{"prompt": f"<image> {n}", "images": ["noise.png"], "answer": str(n)} for n in range(3)])

    async def watched(mailbox, request):
        completion = await generate(mailbox, request)
        _, _, group, _, sample, _ = request.seed
        turns.setdefault((group, sample), []).append((request.prompt, completion))
        return completion

    monkeypatch.setattr(Mailbox, "generate", watched)
    agent = job.file("agent.py", AGENT)
    run = job.train(
        f"model.path={source}", f"rollout.agent={agent}", "rollout.max_new_tokens=400", *oracle.PLAIN_DESCENT
    )
    model, episodes = oracle.load(source), run.episodes()
    tokens = sum(len(completion.ids) for played in turns.values() for _, completion in played)
    assert tokens == sum(sum(episode["response_mask"]) for episode in episodes)
    for episode, advantage in zip(episodes, oracle.grpo_advantages(episodes), strict=True):
        assert len(episode["branches"]) == 3 and episode["finish_reason"] == "length"
        assert "never read" not in json.dumps(episode)
        for prompt, completion in turns[episode["group"], episode["sample"]]:
            turn = {"prompt_ids": prompt.ids.tolist(), "response_ids": completion.ids.tolist()}
            images = prompt.later_images[0].content.images if prompt.later_images else prompt.images
            logprobs = oracle.logprobs(model, turn, **images)
            torch.testing.assert_close(torch.tensor(completion.logprobs), logprobs, atol=1e-4, rtol=0)
            (-advantage * logprobs.sum() / tokens).backward()
    oracle.assert_descended(run, model)
