"""Runs rewards in processes that can be killed, so that no reward can hang or crash a run."""

import itertools
import pickle
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple, Self

from archspan.config.reward import RewardConfig
from archspan.rewards.messages import Order
from archspan.rewards.processes import Call, Processes
from archspan.rewards.score import NOT_APPLICABLE, Score, weighted_sum
from archspan.rewards.signature import Signature
from archspan.types import JsonObject


class Started(NamedTuple):
    episode: JsonObject  # as Signature describes it
    calls: dict[int, Call]  # by function, for those that take one episode
    functions: Sequence[int]  # all that apply to its row


class RewardPool:
    def __init__(self, config: RewardConfig) -> None:
        self.config = config
        self.numbers = itertools.count(1)
        self.signatures: list[Signature] = []
        self.for_plain = self.for_async = Processes(config)
        try:
            if config.functions:
                self.signatures = self.for_plain.load()
            # A plain function would hold up the async ones in its process.
            if len({signature.is_async for signature in self.signatures}) > 1:
                self.for_async = Processes(config)
                self.for_async.load()
        except BaseException:
            self.close()
            raise
        self.required = {name for signature in self.signatures for name in signature.required}
        self.needs = {name for signature in self.signatures for name in signature.needs}

    def start(self, episode: JsonObject, functions: Sequence[int] | None = None) -> Started:
        """Call those of the functions, by default all, that need not wait for the rest of the group."""
        if functions is None:
            functions = range(len(self.signatures))
        calls = {
            function: self._call(function, signature.of_episode(episode), 1)
            for function, signature in enumerate(self.signatures)
            if not signature.takes_group and function in functions
        }
        return Started(episode, calls, functions)

    def finish(self, group: Sequence[Started]) -> list[Future[Score]]:
        """Call the functions that take a whole group, and give each episode's weighted sum of all."""
        episodes = [started.episode for started in group]
        shared = {
            function: self._call(function, signature.of_group(episodes), len(group))
            for function, signature in enumerate(self.signatures)
            if signature.takes_group and group and function in group[0].functions
        }
        return [self._total(started.calls | shared, index) for index, started in enumerate(group)]

    def submit(self, episode: JsonObject) -> Future[Score]:
        """As a group of one."""
        return self.finish([self.start(episode)])[0]

    def _call(self, function: int, arguments: JsonObject, episodes: int) -> Call:
        signature = self.signatures[function]
        order = Order(next(self.numbers), function, episodes, b"")
        call = Call(order, is_alone=not signature.is_async)
        try:
            call.order = order._replace(arguments=pickle.dumps(arguments))
        except Exception as error:
            call.fail(f"The arguments of {signature.name} cannot be sent to its process: {error}")
            return call
        (self.for_async if signature.is_async else self.for_plain).submit(call)
        return call

    def _total(self, calls: dict[int, Call], index: int) -> Future[Score]:
        total: Future[Score] = Future()
        total.set_running_or_notify_cancel()
        finished = itertools.count(1)

        def add_up(_: object) -> None:
            if next(finished) < len(calls):
                return
            parts = []
            weights = list(self.config.functions.values())
            for function in sorted(calls):
                signature, scores = self.signatures[function], calls[function].scores.result()
                name = signature.name if len(weights) > 1 else None
                parts.append((name, weights[function], scores[index if signature.takes_group else 0]))
            total.set_result(weighted_sum(parts))

        for call in calls.values():
            call.scores.add_done_callback(add_up)
        if not calls:
            total.set_result(NOT_APPLICABLE)
        return total

    def close(self) -> None:
        self.for_plain.close()
        self.for_async.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
