"""Samples responses from the replicas, and sees each through deaths, weight updates and banned tokens."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import cached_property, partial

import aiohttp

from archspan.batch.routes import join_routes
from archspan.errors import RunError
from archspan.rollout.event_loop import EventLoop
from archspan.rollout.request import Completion, Request, Sampling
from archspan.rollout.servers.codec import Tokens, check_answer, checked_routes, versioned
from archspan.rollout.servers.endpoint import Endpoint, ReplicaFailed
from archspan.rollout.servers.generation import GENERATIONS, Answer, Context, Query
from archspan.rollout.servers.pictures import PictureUrls
from archspan.rollout.servers.router import Router
from archspan.rollout.servers.routing import Routing
from archspan.rollout.servers.stream import TryAgain, open_session, read_stream
from archspan.rollout.servers.traffic import Meter, Traffic
from archspan.rollout.servers.watch import Watch

RETRY_S = 0.05  # doubles while a replica says to try again
LONGEST_RETRY_S = 1.0
PROBE_POLL_S = 0.05
MAX_EMPTY_ANSWERS = 20  # in a row, with no pause to explain them
MAX_REDRAWS = 20
MAX_LOGIT_BIASES = 1024  # in one request to vLLM


class Client:
    """`generate` and `close` run on one event loop. All else may be called from any thread."""

    count = 1  # as `Clients`

    def __init__(self, backend_name: str, banned_ids: list[int], worker_index: int = 0) -> None:
        self.dialect = GENERATIONS[backend_name]
        self.banned_ids = frozenset(banned_ids)
        self.waiting = 0  # requests without their completion
        self.meter = Meter(worker_index)
        self.router = Router(worker_index, self.meter)
        self.picture_urls = PictureUrls()

    @cached_property
    def session(self) -> aiohttp.ClientSession:
        """Made at first use, since that must be on the event loop."""
        return open_session()

    def route(self, routing: Routing) -> None:
        self.router.route(routing)

    def take_traffic(self) -> list[Traffic]:
        return [self.meter.take()]

    async def close(self) -> None:
        self.picture_urls.close()
        await self.session.close()

    async def generate(self, request: Request) -> Completion:
        """A response that an update or a death cuts short goes on from where it was."""
        self.waiting += 1
        try:
            response = await self._respond(request)
        finally:
            self.waiting -= 1
        sampling = request.sampling
        has_stopped = bool(response) and response.ids[-1] in sampling.stop_ids
        return Completion(
            response.ids,
            response.logprobs,
            "stop" if has_stopped else "length",
            response.version_runs(),
            response.padded_kept_ids(sampling.top_k) if sampling.with_kept_ids else None,
            response.routes,
        )

    async def _respond(self, request: Request) -> Tokens:
        """A server's log-probs would include a ban, so it is told to stop at a banned token instead."""
        stop_ids = request.sampling.stop_ids
        sampling = replace(request.sampling, stop_ids=stop_ids | self.banned_ids)
        response = Tokens()
        while len(response) < request.max_new_tokens:
            query = Query(sampling, request.max_new_tokens - len(response), (*request.seed, len(response)))
            tokens = await self._ask(request, response, query)
            if not tokens:
                break
            end = next((i for i, token in enumerate(tokens.ids) if token in sampling.stop_ids), len(tokens))
            if tokens.routes:  # the token at `end` may be replaced
                routes = tokens.routes.before(len(request.prompt.ids) + len(response) + end)
                response.routes = join_routes(response.routes, routes)
            if end == len(tokens):
                response.extend(tokens, end)
            elif tokens.ids[end] not in self._bans(request, len(response) + end):
                response.extend(tokens, end + 1)
            else:
                response.extend(tokens, end)
                response.extend(await self._redraw(request, response, tokens.ids[end]), 1)
            if response and response.ids[-1] in stop_ids:
                break
        return response

    def _bans(self, request: Request, position: int) -> frozenset[int]:
        if position < request.min_new_tokens:
            return self.banned_ids | request.sampling.stop_ids
        return self.banned_ids

    async def _redraw(self, request: Request, response: Tokens, rejected: int) -> Tokens:
        """Draws the next token under the ban, and then asks for its log-prob without the ban."""
        bans = self._bans(request, len(response))
        sampling, rejections = replace(request.sampling, with_routes=False), {rejected}
        for attempt in range(MAX_REDRAWS):
            # If the server cannot take all bans, it gets those that the model has shown to matter.
            biased = [*sorted(rejections), *sorted(bans - rejections)][:MAX_LOGIT_BIASES]
            seed = (*request.seed, len(response), attempt)
            drawn = await self._ask(request, response, Query(sampling, 1, seed, tuple(biased)))
            if not drawn:
                return drawn
            (token,) = drawn.ids
            if token in bans:
                rejections.add(token)
                continue
            if self.router.routing.is_masking:  # it is scored within its mask, which has the ban
                return drawn
            untruncated = Sampling(request.sampling.temperature)
            scored = await self._ask(request, response, Query(untruncated, 1, seed, scored_id=token))
            if scored.versions == drawn.versions:  # or an update came between the two
                return Tokens([token], [scored.scores[token]], drawn.versions)
        raise RunError(
            f"The server keeps drawing the banned tokens {sorted(rejections)} for row {request.prompt.row}."
        )

    async def _ask(self, request: Request, response: Tokens, query: Query) -> Tokens:
        """Tries until a replica gives tokens that follow `response`. Gives none if the context is full."""
        prompt = request.prompt
        prompt_tokens = len(prompt.ids) + len(response)
        images = await self.picture_urls.of(prompt.pictures)
        routes_from = prompt_tokens
        if query.sampling.with_routes:
            routes_from = response.routes.stop if response.routes else request.routes_from
        empty_answers = 0
        while True:
            answer = Answer()
            async with self.router.lease(request.group) as (endpoint, routing):
                if routing.max_tokens is not None:
                    room = routing.max_tokens - prompt_tokens
                    if room <= 0:
                        return Tokens()
                    query = replace(query, max_tokens=min(query.max_tokens, room))
                context = Context(
                    prompt.ids_with_marks() + response.ids,
                    images,
                    routing.adapter,
                    routes_from if routing.expert_layers else None,
                    routing.is_masking,
                )
                await self._stream(endpoint, routing, context, query, answer)
            if answer.ids:
                check_answer(endpoint, query, answer, prompt.row, prompt_tokens)
                if tokens := self._versioned(endpoint, routing, answer):
                    if query.sampling.with_routes:
                        assert routing.expert_layers is not None
                        tokens.routes = checked_routes(
                            endpoint, answer, routing.expert_layers, routes_from, prompt_tokens
                        )
                    return tokens
            elif answer.is_finished and self.router.routing is routing:
                empty_answers += 1
                if empty_answers > MAX_EMPTY_ANSWERS:
                    raise RunError(f"The server keeps giving up on row {prompt.row}. See its log.")
                await asyncio.sleep(RETRY_S)

    async def _stream(
        self, endpoint: Endpoint, routing: Routing, context: Context, query: Query, answer: Answer
    ) -> None:
        """Keeps its lease between tries, so that a replica which only ever says to try again counts as silent."""
        call = self.dialect.call(context, query)
        on_tokens = partial(self.meter.note_tokens, endpoint)
        delay_s = RETRY_S
        while True:
            try:
                return await read_stream(self.session, endpoint, self.dialect, call, answer, on_tokens)
            except TryAgain:
                answer.is_finished = False
                if answer.ids:
                    return
            except ReplicaFailed:
                raise
            except RunError:
                # An update may have unloaded the adapter that it named.
                if self.router.routing.adapter != routing.adapter:
                    return
                raise
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, LONGEST_RETRY_S)
            if self.router.routing_if_usable(endpoint) is not routing:
                return

    def _versioned(self, endpoint: Endpoint, routing_when_asked: Routing, answer: Answer) -> Tokens:
        version, routing = routing_when_asked.version_of(endpoint), self.router.routing
        assert version is not None
        try:
            return versioned(endpoint, answer, version, max(version, routing.newest_version))
        except RunError:
            if endpoint in routing.endpoints:
                raise
            return Tokens()  # its successor at the same URL answered, before it had the weights


def probe(
    backend_name: str, banned_ids: list[int], routing: Routing, requests: Sequence[Request]
) -> list[Completion]:
    """Asks the routing's one replica, and raises `ReplicaFailed` if it fails or is silent for its timeout."""
    (endpoint,) = routing.endpoints
    client = Client(backend_name, banned_ids)
    client.route(replace(routing, is_open=True, client_count=1))
    watch = Watch(client, endpoint.timeout_s)
    events = EventLoop()
    try:
        completions = [events.start(client.generate(request)) for request in requests]
        while True:
            done, pending = wait(completions, PROBE_POLL_S)
            for completion in done:
                completion.result()
            if failures := watch.failures():
                raise ReplicaFailed(failures[endpoint])
            if not pending:
                return [completion.result() for completion in completions]
    finally:
        events.close(client.close)
        if not events.loop.is_running():
            events.loop.close()  # or each probe would leave files open
