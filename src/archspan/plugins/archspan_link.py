"""What both ends of a weight update run: the trainer's ranks, and the servers' processes.

Nothing here waits without looking at the update's abort flag, so that one dead process holds up no other.
"""

import base64
import json
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

PROTOCOL = 1
INTERRUPTED = "The update was interrupted"  # the start of a message
INCOMPATIBLE = "The two sides cannot share NCCL"
ADAPTER_FOLDER = "/dev/shm/archspan_{}"  # in memory, on each of a replica's nodes
POLL_S, FLAG_S = 0.0005, 0.05


class Interrupted(RuntimeError):
    """Another process has failed, or the network has."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{INTERRUPTED}: {reason}")


class Meeting(NamedTuple):
    """Where an update's processes find each other."""

    address: str
    port: int
    name: str
    timeout_s: float

    def connect(self) -> dist.Store:
        store = dist.TCPStore(self.address, self.port, timeout=timedelta(seconds=self.timeout_s))
        return dist.PrefixStore(self.name, store)


class Update:
    def __init__(self, meeting: Meeting) -> None:
        self.meeting, self.store = meeting, meeting.connect()

    def abort(self) -> None:
        self.store.set("aborted", "")

    def wait_until(self, condition: Callable[[], bool]) -> None:
        started = looked = time.monotonic()
        while not condition():
            time.sleep(POLL_S)
            if (now := time.monotonic()) > looked + FLAG_S:
                looked = now
                if self.store.check(["aborted"]):
                    raise Interrupted("another process gave it up.")
                if now > started + self.meeting.timeout_s:
                    raise Interrupted(f"nothing moved for {self.meeting.timeout_s:g} s.")


def in_background[T](action: Callable[[], T]) -> Future[T]:
    """On a thread that may never end."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def nccl_settings(device: torch.device) -> dict[str, str]:
    """Those that all members of a group must share."""
    if device.type != "cuda":
        return {}
    version = ".".join(map(str, torch.cuda.nccl.version()))
    cumem = os.environ.get("NCCL_CUMEM_ENABLE", "-2")  # NCCL's own default
    return {"version": version, "NCCL_CUMEM_ENABLE": cumem}


class Group:
    """A process group that torch.distributed does not know of, so that it can be given up."""

    def __init__(self, update: Update, backend: str, rank: int, size: int, device: torch.device) -> None:
        self.name = update.meeting.name
        self.is_nccl = backend == "nccl"
        self.backends: list[dist.ProcessGroup] = []

        def join() -> None:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            self.backends.append(_backend(backend, update.meeting, rank, size))
            # NCCL's first collective blocks until all have joined.
            self.broadcast(torch.zeros(1, device=device), 0).wait()

        joining = in_background(join)
        try:
            update.wait_until(joining.done)
            if error := joining.exception():
                raise Interrupted(str(error))
        except Interrupted:
            self.close()
            raise

    def broadcast(self, buffer: Tensor, root: int) -> dist.Work:
        return self.backends[0].broadcast(buffer, root)

    def close(self) -> None:
        backends, self.backends = self.backends, []

        def end() -> None:
            if self.is_nccl and backends:
                backends[0].abort()
            backends.clear()  # gloo waits here for its pending collectives

        in_background(end)


def _backend(kind: str, meeting: Meeting, rank: int, size: int) -> dist.ProcessGroup:
    arguments = (meeting.connect(), rank, size, timedelta(seconds=meeting.timeout_s))
    if kind == "gloo":
        return dist.ProcessGroupGloo(*arguments)  # type: ignore[return-value]
    # A group reads this when it is built. By default its watchdog ends the process when a peer dies.
    variable = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    earlier = os.environ.get(variable)
    os.environ[variable] = "0"
    try:
        return dist.ProcessGroupNCCL(*arguments)  # type: ignore[arg-type, return-value]
    finally:
        if earlier is None:
            del os.environ[variable]
        else:
            os.environ[variable] = earlier


def finish(update: Update, work: dist.Work) -> None:
    """A stream that had been told to wait for a collective would hang with it, so the host looks first."""
    update.wait_until(work.is_completed)
    try:
        work.wait()
    except RuntimeError as error:
        raise Interrupted(str(error)) from None


def gpu_name(device: torch.device) -> str:
    """The same in every process, whatever its CUDA_VISIBLE_DEVICES."""
    return str(torch.cuda.get_device_properties(device).uuid)


def share(buffer: Tensor) -> str:
    """A handle by which one other process can open a GPU buffer. It is JSON, so opening it runs no code."""
    _, *fields = buffer.untyped_storage()._share_cuda_()
    return json.dumps(
        [base64.b64encode(field).decode() if isinstance(field, bytes) else field for field in fields]
    )


def open_shared(handle: str, device: torch.device) -> Tensor:
    fields = [base64.b64decode(field) if isinstance(field, str) else field for field in json.loads(handle)]
    storage = torch.UntypedStorage._new_shared_cuda(device.index, *fields)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
