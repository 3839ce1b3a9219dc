"""The gateway's CPU time for a request, with many episodes at once and a real tokenizer and template.

The clients are another process, and the model is a script that answers once every episode is waiting. So this
process's CPU time is the gateway's: HTTP, JSON, matching, rendering, encoding and parsing.

Usage: gateway.py [EPISODES] [CONTEXT_TOKENS] [GROUP_SIZE] [MODEL]
"""

import asyncio
import json
import random
import sys
import time

import aiohttp

ROUNDS = 5
HISTORY_MESSAGES = 41
TEMPLATE_TOKENS = 700  # about what the tools and the roles take
TEXT = "the test fails when a file has no name so we read its first line and try again with more"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": "Where it is."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": f"tool_{n}", "description": "Reads a file.", "parameters": SCHEMA},
    }
    for n in range(8)
]


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(TEXT.split(), k=count))


async def client(http: aiohttp.ClientSession, url: str, key: str, group: int, tokens: int) -> None:
    rng = random.Random(group)
    roles = ["system", *(["user", "assistant"] * HISTORY_MESSAGES)[:HISTORY_MESSAGES]]
    share = (tokens - TEMPLATE_TOKENS) // len(roles)
    messages = [{"role": role, "content": words(rng, share)} for role in roles]
    for _ in range(ROUNDS):
        body = {"model": "policy", "messages": messages, "tools": TOOLS}
        async with http.post(f"{url}/chat/completions", json=body, headers={"x-api-key": key}) as response:
            assert response.status == 200, await response.text()
            message = (await response.json())["choices"][0]["message"]
        (call,) = message["tool_calls"]
        messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": words(rng, 100)}]


async def clients(url: str, keys: list[str], tokens: int, group_size: int) -> None:
    timeout = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as http:
        await asyncio.gather(*(client(http, url, key, n // group_size, tokens) for n, key in enumerate(keys)))


async def measure(episodes: int, tokens: int, group_size: int, model: str) -> None:
    # Imported here, so that the clients' process does without them.
    from pathlib import Path

    from huggingface_hub import snapshot_download

    from archspan.batch.episode import Prompt
    from archspan.config.gateway import GatewayConfig
    from archspan.config.schema import DataConfig
    from archspan.data.encoder import Encoder
    from archspan.rollout.conversation import Conversation
    from archspan.rollout.gateway import Gateway
    from archspan.rollout.request import Completion, Request, Sampling

    folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.txt"]))
    encoder = Encoder(folder, DataConfig(train="unused", max_prompt_tokens=2 * tokens))
    call = {"function": {"name": "tool_0", "arguments": {"path": "a.py"}}}
    turn = {"role": "assistant", "content": words(random.Random(0), 50), "tool_calls": [call]}
    chat = encoder.chat.chat([{"role": "user", "content": "Go."}, turn], {"tools": TOOLS})
    ((start, stop),) = chat.trained
    ids = encoder.tokenize([chat.text[start:stop]])[0]
    everyone, lengths, cpu_s = asyncio.Barrier(episodes), [], []

    class Script:
        async def generate(self, request: Request) -> Completion:
            lengths.append(len(request.prompt.ids))
            if await everyone.wait() == 0:
                cpu_s.append(time.process_time())
            return Completion(ids, [-1.0] * len(ids))

    gateway = Gateway(GatewayConfig())
    rows = [Prompt([0], row=row) for row in range(episodes)]
    openings = [Request(rows[n // group_size], Sampling(), 4000, seed=(n,)) for n in range(episodes)]
    conversations = [Conversation(opening, Script(), encoder, ROUNDS, gateway) for opening in openings]
    job = [gateway.base_url, [conversation.api_key for conversation in conversations], tokens, group_size]
    started = time.process_time()
    child = await asyncio.create_subprocess_exec(sys.executable, __file__, "-", stdin=asyncio.subprocess.PIPE)
    await child.communicate(json.dumps(job).encode())
    total_s = time.process_time() - started
    gateway.close()

    assert child.returncode == 0 and len(lengths) == ROUNDS * episodes
    assert not any(conversation.episode().branches for conversation in conversations)
    result = {
        "episodes_at_once": episodes,
        "context_tokens": [min(lengths), max(lengths)],
        "cpu_ms_a_request": round(1000 * total_s / len(lengths), 2),
        "first_request": round(1000 * (cpu_s[0] - started) / episodes, 2),
        "extension": round(1000 * (cpu_s[-1] - cpu_s[0]) / (len(lengths) - episodes), 2),
    }
    print(json.dumps(result))


def main(
    episodes: str = "1000",
    tokens: str = "8000",
    group_size: str = "8",
    model: str = "ibm-granite/granite-4.0-350m",
) -> None:
    if episodes == "-":
        asyncio.run(clients(*json.load(sys.stdin)))
    else:
        asyncio.run(measure(int(episodes), int(tokens), int(group_size), model))


if __name__ == "__main__":
    main(*sys.argv[1:])
