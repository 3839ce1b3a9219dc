"""What samples the responses. Agents call it from the event loop; the rest is called from the main thread."""

import asyncio
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Protocol

from archspan.rollout.request import Completion, Request


class Backend(Protocol):
    async def generate(self, request: Request) -> Completion: ...

    @property
    def busy(self) -> bool:
        """Whether any request is waiting for its answer."""

    def work(self) -> Iterator[None]:
        """Do what needs the main thread, yielding often."""

    def probe(self, requests: Sequence[Request]) -> list[Completion]:
        """Sample now, ahead of all that is waiting, so that the answers come from the current weights."""

    def make_room(self) -> None:
        """The trainer is about to use the devices."""

    def resume(self) -> None:
        """The trainer is done with them, and has not changed the weights."""

    def load_weights(self) -> None:
        """Take the actor's current weights. Nothing computed with the old ones is used again."""

    def close(self) -> None: ...


class Ranks(Protocol):
    """What a back end needs of the trainer's ranks."""

    def generate(self, requests: Sequence[Request]) -> Iterator[list[tuple[int, Completion]]]: ...

    def refresh_sampler(self) -> None: ...


class Builtin:
    """The trainer's own ranks sample, whenever the main thread is waiting for episodes."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.waiting: queue.SimpleQueue[tuple[Request, Future[Completion]]] = queue.SimpleQueue()

    async def generate(self, request: Request) -> Completion:
        answer: Future[Completion] = Future()
        answer.set_running_or_notify_cancel()
        self.waiting.put((request, answer))
        return await asyncio.wrap_future(answer)

    @property
    def busy(self) -> bool:
        return not self.waiting.empty()

    def work(self) -> Iterator[None]:
        if taken := [self.waiting.get() for _ in range(self.waiting.qsize())]:
            for ended in self.ranks.generate([request for request, _ in taken]):
                for index, completion in ended:
                    taken[index][1].set_result(completion)
                yield

    def probe(self, requests: Sequence[Request]) -> list[Completion]:
        return [completion for ended in self.ranks.generate(requests) for _, completion in ended]

    def make_room(self) -> None:
        pass

    def resume(self) -> None:
        pass

    def load_weights(self) -> None:
        self.ranks.refresh_sampler()

    def close(self) -> None:
        pass
