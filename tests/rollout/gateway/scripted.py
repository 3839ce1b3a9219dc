"""Episodes on a gateway whose model says given turns, in Qwen3's template."""

import asyncio
import json

import anthropic
import openai

from archspan.batch.episode import Prompt
from archspan.config.gateway import GatewayConfig
from archspan.rollout.conversation import Conversation
from archspan.rollout.gateway import Gateway
from archspan.rollout.request import Completion, Request, Sampling

ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 6 times 7?"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "multiply", "description": "a*b", "parameters": SCHEMA}}]
ANTHROPIC_TOOLS = [{"name": "multiply", "description": "a*b", "input_schema": SCHEMA}]
# No template or client would write the call in this way, so it stays only if its ids do.
CALL = '<think>\nhm\n</think>\n\nLet me see.\n<tool_call>\n{"arguments":{"b":7,   "a":6},"name":"multiply"}\n</tool_call>'


class Script:
    """A turn that is asked for in pieces goes on where it was cut."""

    def __init__(self, encoder, turns):
        self.encoder, self.turns = encoder, iter(turns)
        self.requests, self.completions = [], []
        self.left, self.expected = [], None
        self.delay_s = 0

    async def generate(self, request):
        context = request.prompt.ids.tolist()
        if not self.left or context != self.expected:
            self.left = self.encoder.tokenize([next(self.turns) + "<|im_end|>"])[0]
        ids, self.left = self.left[: request.max_new_tokens], self.left[request.max_new_tokens :]
        self.expected = context + ids
        self.requests.append(request)
        self.completions.append(Completion(ids, [-1.0] * len(ids), "length" if self.left else "stop"))
        completion = self.completions[-1]
        await asyncio.sleep(self.delay_s)
        return completion

    def context(self, index):
        return self.encoder.decode(self.requests[index].prompt.ids, special=True)


class Played:
    def __init__(self, encoder, gateway, turns, room, max_turns):
        self.encoder, self.script = encoder, Script(encoder, turns)
        opening = Request(Prompt([1, 2, 3]), Sampling(0.7), room)
        self.conversation = Conversation(opening, self.script, encoder, max_turns, gateway)
        self.address = {"base_url": self.conversation.base_url, "api_key": self.conversation.api_key}
        self.openai = openai.AsyncOpenAI(**self.address)
        self.anthropic = anthropic.AsyncAnthropic(**self.address)

    def ask(self, messages=ASKED, **options):
        return self.openai.chat.completions.create(model="any", messages=messages, **options)

    def ask_anthropic(self, messages=ASKED[1:], **options):
        return self.anthropic.messages.create(model="any", messages=messages, **{"max_tokens": 999} | options)

    def trained(self):
        """Each run of trained tokens with all that comes before it, read from the episode's arrays alone."""
        episode = self.conversation.episode()
        start = len(episode.prompt.ids)
        ids = [*episode.prompt.ids.tolist(), *episode.response_ids.tolist()]
        parents = {start + branch.start: branch.parent for branch in episode.branches}
        runs = []
        for place in range(start, len(ids)):
            if not episode.response_mask[place - start]:
                continue
            if place in parents or place == start or not episode.response_mask[place - start - 1]:
                context, before = [], place
                while (before := parents.get(before, before - 1)) >= 0:
                    context.append(ids[before])
                runs.append((context[::-1], []))
            runs[-1][1].append(ids[place])
        return sorted(runs)

    def sampled(self):
        pairs = zip(self.script.requests, self.script.completions, strict=True)
        return sorted((request.prompt.ids.tolist(), completion.ids.tolist()) for request, completion in pairs)


def play(encoder, agent, turns, room=2000, max_turns=8, **settings):
    gateway = Gateway(GatewayConfig(**settings))

    async def episode():
        played = Played(encoder, gateway, turns, room, max_turns)
        async with played.openai, played.anthropic:
            await agent(played)
        played.conversation.close()
        return played

    try:
        return asyncio.run(episode())
    finally:
        gateway.close()


def result_of(call):
    return {"role": "tool", "tool_call_id": call.id, "content": str(len(json.loads(call.function.arguments)))}
