"""Deals calls to reward processes, times them, and replaces a process that is stuck or dead."""

import contextlib
import mmap
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.reduction import send_handle

from archspan.children import POLL_S, Service
from archspan.config.reward import RewardConfig
from archspan.errors import UserError
from archspan.rewards.messages import NUMBER_BYTES, Answer, Cancel, Order, Setup, shared_number
from archspan.rewards.score import Score
from archspan.rewards.signature import Signature

LOAD_TIMEOUT_S = 300
GRACE_S = 1  # for a cancelled call to clean up


@dataclass(eq=False)
class Call:
    order: Order
    is_alone: bool  # it shares its process with no other call
    scores: Future[list[Score]] = field(default_factory=Future)
    spent_s: float = 0.0

    def fail(self, reason: str) -> None:
        self.scores.set_result([Score(None, {}, reason)] * self.order.episodes)


class Process:
    def __init__(self, config: RewardConfig) -> None:
        self.child = Service("archspan.rewards.process")
        with tempfile.TemporaryFile() as file:
            file.truncate(NUMBER_BYTES)
            self.running = shared_number(mmap.mmap(file.fileno(), NUMBER_BYTES))
            send_handle(self.child.connection, file.fileno(), self.child.pid)
        self.signatures: Future[list[Signature]] = Future()
        self.calls: dict[int, Call] = {}
        # Calls whose time is up. They may have left threads or children, so the process gets no new calls.
        self.overdue: dict[int, Call] = {}
        self.sender = ThreadPoolExecutor(1)  # a stuck process does not read
        self.send(Setup(list(config.functions), config.kwargs, config.concurrency))

    def send(self, message: Setup | Order | Cancel) -> None:
        self.sender.submit(self.child.connection.send, message)

    def load(self) -> None:
        try:
            answer = self.child.receive(LOAD_TIMEOUT_S)
        except TimeoutError:
            answer = UserError(f"The reward could not be loaded within {LOAD_TIMEOUT_S} s.")
        except (EOFError, OSError):
            answer = UserError(f"The reward could not be loaded. {self.last_words()}")
        if isinstance(answer, UserError):
            self.signatures.set_exception(answer)
            raise answer
        self.signatures.set_result(answer)

    def last_words(self) -> str:
        return f"The reward's process died with status {self.child.poll()}."

    def can_take(self, call: Call) -> bool:
        other = next(iter(self.calls.values()), None)
        return not self.overdue and (other is None or not (call.is_alone or other.is_alone))

    def culprit(self) -> Call | None:
        number = self.running[0]
        return self.calls.get(number) or self.overdue.get(number)

    def charge(self, seconds: float) -> None:
        """While one call holds the event loop, the others' clocks stand still."""
        culprit = self.culprit()
        for call in [culprit] if culprit else self.calls.values():
            call.spent_s += seconds


class Processes:
    """reward.workers of them, for plain calls or for async ones. A thread watches each."""

    def __init__(self, config: RewardConfig) -> None:
        self.config = config
        self.lock = threading.RLock()
        self.members: list[Process] = []
        self.waiting: deque[Call] = deque()
        self.is_closed = False

    def load(self) -> list[Signature]:
        with self.lock:
            self._replenish()
            members = list(self.members)
        return [process.signatures.result() for process in members][-1]

    def submit(self, call: Call) -> None:
        with self.lock:
            self.waiting.append(call)
            self._deal()

    def _replenish(self) -> None:
        for _ in range(self.config.workers - sum(not process.overdue for process in self.members)):
            process = Process(self.config)
            self.members.append(process)
            threading.Thread(target=self._watch, args=[process], daemon=True).start()

    def _deal(self) -> None:
        while self.waiting and not self.is_closed:
            try:
                self._replenish()
            except OSError as error:
                self.waiting.popleft().fail(f"The reward's process could not be started: {error}")
                continue
            call = self.waiting[0]
            free = [process for process in self.members if process.can_take(call)]
            in_flight = sum(len(process.calls) for process in self.members)
            if not free or (not call.is_alone and in_flight >= self.config.concurrency):
                return
            process = min(free, key=lambda process: (len(process.calls), not process.signatures.done()))
            process.calls[call.order.number] = self.waiting.popleft()
            process.send(call.order)

    def _watch(self, process: Process) -> None:
        try:
            process.load()
            self._follow(process)
        except UserError as error:
            self._retire(process, str(error), list(process.calls.values()))
        except (EOFError, OSError):
            culprit = process.culprit()
            self._retire(process, process.last_words(), [culprit] if culprit else None)
        else:
            self._retire(process, "", [])

    def _follow(self, process: Process) -> None:
        """Until the process has to go, because of a call whose time is up."""
        charged = time.monotonic()
        while True:
            answer: Answer | None = None
            with contextlib.suppress(TimeoutError):
                answer = process.child.receive(0)
            with self.lock:
                now = time.monotonic()
                if now - charged >= POLL_S:
                    # A longer gap is ours, as when the run was suspended.
                    process.charge(min(now - charged, GRACE_S))
                    charged = now
                if answer and (call := process.calls.pop(answer.number, None)):
                    call.scores.set_result(answer.scores)
                if not answer or not process.child.connection.poll():
                    self._expire(process)
                limit = self.config.timeout_s + GRACE_S
                is_stuck = any(call.spent_s > limit for call in process.overdue.values())
                if process.overdue and (is_stuck or not process.calls):
                    return
                self._deal()

    def _expire(self, process: Process) -> None:
        timeout_s = self.config.timeout_s
        for number in [number for number, call in process.calls.items() if call.spent_s > timeout_s]:
            call = process.overdue[number] = process.calls.pop(number)
            call.fail(f"The reward gave no answer within {timeout_s:g} s (reward.timeout_s).")
            if process.calls:
                process.send(Cancel(number))

    def _retire(self, process: Process, reason: str, guilty: list[Call] | None) -> None:
        """Its other calls start again. If nobody is known to be guilty, each gets a process to itself."""
        with self.lock:
            self.members.remove(process)
            process.child.end()
            process.sender.shutdown(wait=False, cancel_futures=True)
            for call in reversed(process.calls.values()):
                if call.is_alone or call in (guilty or []):
                    call.fail(reason)
                else:
                    call.spent_s, call.is_alone = 0.0, guilty is None
                    self.waiting.appendleft(call)
            self._deal()

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
            for process in self.members:
                process.calls.clear()
                process.child.end()
