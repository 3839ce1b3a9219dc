"""Where a rollout worker runs: in this process, or as a Ray actor. Calls to it never block."""

import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from archspan.batch.handles import LocalRef, Ref
from archspan.errors import RunError, UserError
from archspan.quiet import silence_libraries
from archspan.rollout.mailbox import Completions, Requests
from archspan.rollout.worker import RolloutWorker, WorkerLost
from archspan.workers.executor import Call
from archspan.workers.ray_rank import send_tensors_as_arrays
from archspan.workers.ray_store import RayRef

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

THREADS = 8  # a report that waits, a submission, records and several samplers at once

Factory = Callable[[ExitStack], RolloutWorker]  # what it leaves on the stack is closed with the worker


class Caller(Protocol):
    """What a rank needs to call a rollout worker."""

    def call[R](self, call: Call[RolloutWorker, R]) -> Future[R]:
        """It fails with WorkerLost if the worker is dead or stuck."""


def exchange(caller: Caller, sampler: int, completions: Completions) -> Future[Requests]:
    return caller.call(Call(RolloutWorker.exchange, sampler, completions))


class RolloutHost(Protocol):
    ready: Future[None]  # no call may be made before this is done

    @property
    def caller(self) -> Caller: ...

    def keep[R](self, call: Call[RolloutWorker, R]) -> Future[Ref[R]]:
        """The result does not come to this process, and outlives the worker."""

    def close(self) -> Future[None]: ...

    def kill(self) -> None: ...


def _completed[R](action: Callable[[], R]) -> Future[R]:
    future: Future[R] = Future()
    try:
        future.set_result(action())
    except Exception as error:
        future.set_exception(error)
    return future


class LocalHost:
    def __init__(self, worker: RolloutWorker) -> None:
        self.worker, self.ready = worker, _completed(lambda: None)
        self.caller = self

    def call[R](self, call: Call[RolloutWorker, R]) -> Future[R]:
        return _completed(lambda: call.run(self.worker))

    def keep[R](self, call: Call[RolloutWorker, R]) -> Future[Ref[R]]:
        return _completed(lambda: LocalRef(call.run(self.worker)))

    def close(self) -> Future[None]:
        return _completed(self.worker.close)

    def kill(self) -> None:
        self.worker.close()


@dataclass(frozen=True)
class _Failure:
    error: UserError | RunError


def _guarded[R](action: Callable[[], R]) -> R | _Failure:
    """A user's own kinds of exception could not be read in another process."""
    try:
        return action()
    except WorkerLost as error:
        return _Failure(WorkerLost(str(error)))
    except UserError as error:
        return _Failure(UserError(str(error)))
    except RunError as error:
        return _Failure(RunError(str(error)))
    except Exception:
        return _Failure(RunError(f"A rollout worker failed.\n{traceback.format_exc()}"))


class RolloutActor:
    def __init__(self) -> None:
        silence_libraries()
        send_tensors_as_arrays()
        self.stack = ExitStack()
        self.worker: RolloutWorker | None = None
        self.output: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._capture_output()

    def _capture_output(self) -> None:
        """Nobody reads an actor's log. By file descriptor, so that rewards' and tools' processes are included."""
        reading, writing = os.pipe()
        for stream in (sys.stdout, sys.stderr):
            os.dup2(writing, stream.fileno())

        def read() -> None:
            with os.fdopen(reading, errors="replace") as lines:
                for line in lines:
                    self.output.put(line)

        threading.Thread(target=read, daemon=True).start()

    def build(self, factory: Factory) -> _Failure | None:
        built = _guarded(lambda: factory(self.stack))
        if isinstance(built, _Failure):
            return built
        built.output = self.output
        self.stack.callback(built.close)
        self.worker = built
        return None

    def run[R](self, call: Call[RolloutWorker, R]) -> R | _Failure:
        worker = self.worker
        if worker is None:
            return _Failure(WorkerLost("It is closed."))
        return _guarded(lambda: call.run(worker))

    def keep[R](self, call: Call[RolloutWorker, R]) -> tuple[_Failure | None, R | None]:
        result = self.run(call)
        return (result, None) if isinstance(result, _Failure) else (None, result)

    def close(self) -> None:
        self.worker = None
        self.stack.close()


def start_actor() -> "ActorHandle":
    """It reserves nothing, so it never waits for room, and a new node need not be free to replace it."""
    import ray

    options = {"num_cpus": 0, "max_concurrency": THREADS, "scheduling_strategy": "SPREAD"}
    return ray.remote(**options)(RolloutActor).remote()


@dataclass(frozen=True)
class RayCaller:
    actor: "ActorHandle"

    def call[R](self, call: Call[RolloutWorker, R]) -> Future[R]:
        return _outcome(self.actor.run.remote(call), lambda result: result)


class RayHost:
    def __init__(self, factory: Factory) -> None:
        self.actor = start_actor()
        self.caller = RayCaller(self.actor)
        self.ready: Future[None] = _outcome(self.actor.build.remote(factory), lambda _: None)

    def keep[R](self, call: Call[RolloutWorker, R]) -> Future[Ref[R]]:
        # A call's result belongs to its caller. A value that the worker had put would die with it.
        status, value = self.actor.keep.options(num_returns=2).remote(call)
        return _outcome(status, lambda _: RayRef(value))

    def close(self) -> Future[None]:
        """Ends what its agents started. The process itself ends with the session."""
        return self.actor.close.remote().future()

    def kill(self) -> None:
        import ray

        ray.kill(self.actor)


def _outcome[T, R](answer: "ObjectRef[T]", convert: Callable[[T], R]) -> Future[R]:
    outcome: Future[R] = Future()

    def settle(done: Future[T]) -> None:
        if error := done.exception():
            outcome.set_exception(WorkerLost(f"Its process died ({type(error).__name__})."))
        elif isinstance(result := done.result(), _Failure):
            outcome.set_exception(result.error)
        else:
            outcome.set_result(convert(result))

    answer.future().add_done_callback(settle)
    return outcome
