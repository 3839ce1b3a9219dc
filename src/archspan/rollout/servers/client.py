"""Sends requests to whichever replicas are live, and sees them through deaths and weight updates."""

import asyncio
import base64
import io
import threading
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from archspan.batch.episode import Prompt
from archspan.errors import RunError
from archspan.rollout.request import Completion, Request
from archspan.rollout.servers.dialects import Answer, Call, Dialect
from archspan.rollout.servers.replica import Endpoint, Replica, ReplicaFailed, missed_update

POLL_S = 0.05
MAX_FRUITLESS = 20  # answers in a row without a token


class Client:
    def __init__(self, dialect: Dialect, replicas: Sequence[Replica], banned: list[int]) -> None:
        self.dialect, self.replicas, self.banned = dialect, replicas, banned
        self.open = threading.Event()  # cleared while weights change or the replicas sleep
        self.homes: dict[Hashable, Replica] = {}  # a group stays on one replica, which has its prefix
        self.waiting = 0

    async def generate(self, request: Request) -> Completion:
        """A response that an update cuts short goes on from where it was, under the new weights."""
        ids: list[int] = []
        logprobs: list[float] = []
        fruitless, stop_ids = 0, request.sampling.stop_ids
        self.waiting += 1
        try:
            while len(ids) < request.max_new_tokens and not (ids and ids[-1] in stop_ids):
                answer = await self._continue(request, ids)
                ids, logprobs = ids + answer.ids, logprobs + answer.logprobs
                if (fruitless := 0 if answer.ids else fruitless + 1) > MAX_FRUITLESS:
                    raise RunError(f"The server keeps giving up on row {request.prompt.row}. See its log.")
        finally:
            self.waiting -= 1
        return Completion(ids, logprobs, "stop" if ids[-1] in stop_ids else "length")

    async def _continue(self, request: Request, drawn: list[int]) -> Answer:
        done = len(drawn)
        rest = replace(
            request,
            max_new_tokens=request.max_new_tokens - done,
            min_new_tokens=max(0, request.min_new_tokens - done),
            seed=(*request.seed, done),
        )
        call = self._ask(rest, drawn)
        while True:
            replica = await self._home(request.group)
            endpoint, version = replica.endpoint, replica.version
            try:
                reply = await replica.post(call)
                break
            except ReplicaFailed as error:
                replica.mark_dead(endpoint, error)
        answer = self._read(endpoint, reply, rest, done)
        # An update may have come since we asked. Until the first, a server has a label of its own.
        if version and answer.version is not None and endpoint is replica.endpoint:
            if answer.version not in map(str, range(version, replica.version + 1)):
                raise missed_update(endpoint, answer.version, replica.version)
        return answer

    def probe(self, replica: Replica, request: Request) -> Completion | None:
        """Blocks, and passes the requests that are queued for the replica. None if it gives no token."""
        endpoint = replica.endpoint
        try:
            answer = self._read(endpoint, endpoint.post(self._ask(request, [])), request, 0)
        except ReplicaFailed as error:
            replica.mark_dead(endpoint, error)
            return None
        return Completion(answer.ids, answer.logprobs, "length") if answer.ids else None

    def _ask(self, request: Request, drawn: list[int]) -> Call:
        prompt = request.prompt
        return self.dialect.ask(request, prompt.ids_with_marks() + drawn, _data_urls(prompt), self.banned)

    def _read(self, endpoint: Endpoint, reply: Any, request: Request, done: int) -> Answer:
        prompt = request.prompt
        try:
            answer = self.dialect.read(reply)
        except (KeyError, TypeError, ValueError, IndexError):
            raise RunError(f"{endpoint.url} gave an answer that cannot be read: {reply!r:.300}") from None
        if len(answer.ids) != len(answer.logprobs) or len(answer.ids) > request.max_new_tokens:
            raise RunError(
                f"{endpoint.url} gave {len(answer.ids)} tokens with {len(answer.logprobs)} log-probs."
            )
        if answer.ids and answer.prompt_tokens != len(prompt.ids) + done:
            raise RunError(
                f"The server made {answer.prompt_tokens} tokens of row {prompt.row}, and we made "
                f"{len(prompt.ids) + done}. Give it the image settings of data.processor_kwargs."
            )
        return answer

    async def _home(self, group: Hashable) -> Replica:
        while not (self.open.is_set() and (live := [one for one in self.replicas if one.state == "live"])):
            await asyncio.sleep(POLL_S)
        homes = self.homes
        if homes.get(group) not in live:
            homes[group] = min(live, key=lambda replica: replica.outstanding)
        return homes[group]


@lru_cache(maxsize=8)  # a group's requests follow one another
def _data_urls(prompt: Prompt) -> list[str]:
    urls = []
    for picture in prompt.pictures:
        picture.save(encoded := io.BytesIO(), "PNG", compress_level=1)
        urls.append(f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}")
    return urls
