"""Where a rollout worker's requests wait for the built-in samplers, which come and fetch them."""

import asyncio
import contextlib
import itertools
import threading
from collections import defaultdict
from dataclasses import replace

from archspan.batch.episode import Prompt
from archspan.rollout.request import Completion, Request

Requests = list[tuple[int, Request]]  # each under its id
Completions = list[tuple[int, Completion]]


class Mailbox:
    """Agents call `generate` from the event loop. `exchange` is called from other threads."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.request_ids = itertools.count()
        self.queued: dict[int, Requests] = defaultdict(list)  # for each sampler
        self.answers: dict[int, asyncio.Future[Completion]] = {}

    @property
    def waiting(self) -> int:
        return len(self.answers)

    async def generate(self, request: Request) -> Completion:
        request_id, answer = next(self.request_ids), asyncio.get_running_loop().create_future()
        with self.lock:
            self.answers[request_id] = answer
            self.queued[request.sampler].append((request_id, request))
        return await answer

    def exchange(self, sampler: int, completions: Completions) -> Requests:
        """Take what a sampler has finished, and give it its new requests."""
        with self.lock:
            answers = [(self.answers.pop(request_id), completion) for request_id, completion in completions]
            requests = self.queued.pop(sampler, [])
        if answers:
            with contextlib.suppress(RuntimeError):  # the loop is closed, as the run ends
                answers[0][0].get_loop().call_soon_threadsafe(_deliver, answers)
        return _only_model_inputs(requests)


def _deliver(answers: list[tuple[asyncio.Future[Completion], Completion]]) -> None:
    for answer, completion in answers:
        if not answer.cancelled():
            answer.set_result(completion)


def _only_model_inputs(requests: Requests) -> Requests:
    """Requests that shared a prompt still do."""
    prompts: dict[Prompt, Prompt] = {request.prompt: request.prompt.model_inputs() for _, request in requests}
    return [
        (request_id, replace(request, prompt=prompts[request.prompt])) for request_id, request in requests
    ]
