"""Runs rewards in processes that can be killed, so that no reward can hang or crash a run."""

import queue
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

from archspan.children import Service
from archspan.config.reward import RewardConfig
from archspan.errors import UserError
from archspan.types import JsonObject

LOAD_TIMEOUT_S = 300


class Score(NamedTuple):
    value: float | None  # None if the reward failed
    metrics: dict[str, float]
    error: str | None


class _Process:
    def __init__(self, config: RewardConfig) -> None:
        self.child = Service("archspan.rewards.process")
        self.child.connection.send((config.functions, config.kwargs))
        self.required: set[str] | None = None

    def load(self) -> set[str]:
        """Wait until the functions are loaded, and give the arguments that they require."""
        if self.required is None:
            answer = self.receive(LOAD_TIMEOUT_S)
            if isinstance(answer, UserError):
                raise answer
            self.required = answer
        return self.required

    def receive(self, timeout_s: float) -> Any:
        """Whatever `rewards.process.serve` sends next."""
        try:
            return self.child.receive(timeout_s)
        except EOFError:
            raise ChildProcessError(f"The reward's process died with status {self.child.poll()}.") from None
        except TimeoutError:
            raise TimeoutError(
                f"The reward gave no answer within {timeout_s:g} s (reward.timeout_s)."
            ) from None


class RewardPool:
    def __init__(self, config: RewardConfig) -> None:
        self.config = config
        self.threads = ThreadPoolExecutor(config.workers)
        self.processes: set[_Process] = set()
        if config.functions:
            self.processes = {_Process(config) for _ in range(config.workers)}
        self.idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()
        self.closed = False
        self.required: set[str] = set()
        try:
            for process in self.processes:
                self.required = process.load()
                self.idle.put(process)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise UserError(f"The reward could not be loaded. {error}") from error
            raise

    def submit(self, arguments: JsonObject) -> Future[Score]:
        return self.threads.submit(self._score, arguments)

    def _score(self, arguments: JsonObject) -> Score:
        if not self.config.functions:  # a reward model gives the whole score
            return Score(0.0, {}, None)
        process = self.idle.get()
        try:
            process.load()
            if process.child.poll() is not None:  # a large message to it would wait for ever
                raise ChildProcessError("The reward's process died while it was idle.")
            process.child.connection.send(arguments)
            return Score(*process.receive(self.config.timeout_s))
        except (OSError, EOFError, UserError) as error:
            process.child.end()
            if not self.closed:
                self.processes.remove(process)
                process = _Process(self.config)
                self.processes.add(process)
            return Score(None, {}, str(error) or "The reward's process died.")
        finally:
            self.idle.put(process)

    def close(self) -> None:
        self.closed = True
        self.threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self.processes):
            process.child.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
