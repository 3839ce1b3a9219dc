"""A replica's generation route on the caller's event loop, with the faults that real ones have."""

import asyncio
import socket

import torch
from aiohttp import web

from archspan.rollout.servers.endpoint import Endpoint
from rollout import wire

VOCABULARY = 16


def counting(ids):
    """Each token is the one after the last, so a token that is lost or repeated shows."""
    return 50.0 * torch.nn.functional.one_hot(torch.tensor((ids[-1] + 1) % VOCABULARY), VOCABULARY)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class MockReplica:
    def __init__(self, backend, logits=counting, timeout_s=30.0, **wire_options):
        self.backend, self.logits, self.wire_options = backend, logits, wire_options
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.endpoint = Endpoint(f"http://127.0.0.1:{self.socket.getsockname()[1]}", "key", timeout_s)
        self.label = "0"
        self.bodies = []
        self.open_streams = 0
        self.status = 200
        self.only_event = None  # in place of any tokens
        self.admits = lambda body: True  # until then, a request is in the queue
        self.stalls_after = None  # so many events
        self.dies_after = None
        self.is_aborted = lambda: False

    async def __aenter__(self):
        app = web.Application()
        app.router.add_post(wire.PATHS[self.backend], self.generate)
        self.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self.runner.setup()
        await web.SockSite(self.runner, self.socket, backlog=2048).start()
        return self

    async def __aexit__(self, *_):
        await self.runner.cleanup()

    async def generate(self, request):
        assert request.headers["Authorization"] == "Bearer key"
        body = await request.json()
        self.bodies.append(body)
        if self.status != 200:
            return web.json_response(wire.error_event(self.status, "No."), status=self.status)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        self.open_streams += 1
        try:
            await until(lambda: self.admits(body))
            for sent, event in enumerate(self._events(body), 1):
                await response.write(wire.sse(event))
                if sent == self.dies_after:
                    await asyncio.sleep(0.05)  # a reset could overtake what was sent
                    request.transport.close()
                    return response
                await until(lambda sent=sent: sent != self.stalls_after)
            await response.write(wire.DONE)
        finally:
            self.open_streams -= 1
        return response

    def _events(self, body):
        if self.only_event:
            return [self.only_event]
        return wire.events(
            self.backend,
            body,
            self.logits,
            lambda: self.label,
            lambda: self.is_aborted(),
            **self.wire_options,
        )
