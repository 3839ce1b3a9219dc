"""8,192 requests to 8 replicas under a limit of 1,024 open files. `serve` and `ask` are two processes."""

import asyncio
import json
import resource
import socket
import sys
from pathlib import Path

from aiohttp import web

REPLICAS, REQUESTS, OPEN_FILES = 8, 8192, 1024
CROWD = 700  # nobody is answered until so many have connected


async def serve():
    """Prints its ports, and at the end of its input how the crowd was spread."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    event = json.loads(sys.argv[2])
    crowd, is_crowded = [0] * REPLICAS, asyncio.Event()

    async def generate(request):
        await request.read()
        if not is_crowded.is_set():
            crowd[ports.index(request.url.port)] += 1
            if sum(crowd) == CROWD:
                is_crowded.set()
        await is_crowded.wait()
        return web.Response(text=f"data: {json.dumps(event)}\n\n", content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/generate", generate)
    runner = web.AppRunner(app)
    await runner.setup()
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(REPLICAS)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        await web.SockSite(runner, listener, backlog=2048).start()
    print(json.dumps(ports), flush=True)
    await asyncio.to_thread(sys.stdin.read)
    print(json.dumps(crowd), flush=True)


async def ask():
    """Prints how many tokens came."""
    from archspan.batch.episode import Prompt
    from archspan.rollout.request import Request, Sampling
    from archspan.rollout.servers.client import Client
    from archspan.rollout.servers.endpoint import Endpoint
    from archspan.rollout.servers.routing import Routing

    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES // 4, OPEN_FILES))  # the client must raise it
    client = Client("sglang", [])
    endpoints = [Endpoint(f"http://127.0.0.1:{port}", "", 60) for port in json.loads(sys.argv[2])]
    client.route(Routing(tuple((endpoint, 0) for endpoint in endpoints), is_open=True))
    requests = [Request(Prompt([0]), Sampling(), 1, group=(index // 8,)) for index in range(REQUESTS)]

    async def play(request):
        completion = await client.generate(request)
        with Path(__file__).open():  # as a tool or a reward would
            return len(completion.ids)

    print(sum(await asyncio.gather(*map(play, requests))))
    assert not client.meter.take().failures
    await client.close()


if __name__ == "__main__":
    asyncio.run({"serve": serve, "ask": ask}[sys.argv[1]]())
