"""What the transports to our plug-in share: the orders, and trying again without a replica that died."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

import torch.distributed as dist

from archspan.bridge.buckets import Bucket
from archspan.bridge.exchange import gather_objects, together
from archspan.bridge.export import Export
from archspan.bridge.peft_format import PREFIX
from archspan.device import dtype_name
from archspan.errors import RunError
from archspan.plugins.archspan_link import (
    ADAPTER_FOLDER,
    INTERRUPTED,
    PROTOCOL,
    Interrupted,
    Meeting,
    Update,
    in_background,
)
from archspan.stores import host_store
from archspan.types import JsonObject
from archspan.weights.transport import Actor, Failures, Parcel, Receiver, ReplicaFailed

MAX_INTERRUPTIONS = 3  # of one update, with no replica to blame
ANSWER_S = 30  # for a replica to notice that an update was given up

Post = Callable[[Sequence[JsonObject]], None]  # takes what each replica's order says of the transport


class Streaming(ABC):
    def __init__(self, address: str, timeout_s: float) -> None:
        """The replicas reach the first rank at `address`."""
        self.address, self.timeout_s = address, timeout_s
        self.store: dist.TCPStore | None = None
        self.buckets: dict[str, list[Bucket]] = {}  # by a parcel's contents

    @abstractmethod
    def plan(self, actor: Actor, export: Export) -> list[Bucket]: ...

    @abstractmethod
    def stream(
        self,
        update: Update,
        actor: Actor,
        export: Export,
        buckets: list[Bucket],
        receivers: Sequence[Receiver],
        post: Post,
    ) -> None:
        """Call `post` before anything waits for a replica. Fill every bucket, even if the update is interrupted."""

    def forget_replicas(self) -> None:  # noqa: B027
        """After an update has failed."""

    def send(self, actor: Actor, parcel: Parcel, receivers: Sequence[Receiver]) -> Failures:
        failures: Failures = {}
        remaining, interruptions = list(receivers), 0
        while remaining:
            lost, interrupted = self._attempt(actor, parcel, remaining)
            failures |= lost
            remaining = [receiver for receiver in remaining if receiver in interrupted]
            if lost or interrupted:
                self.forget_replicas()
            if interrupted and not lost:
                interruptions += 1
                if interruptions == MAX_INTERRUPTIONS:
                    raise RunError(f"The weights cannot be sent to the servers. {interrupted[remaining[0]]}")
        return failures

    def _meeting(self) -> Meeting:
        meeting = None
        if dist.get_rank() == 0:
            self.store = self.store or host_store(self.address)
            meeting = Meeting(self.address, self.store.port, uuid.uuid4().hex, self.timeout_s)
        first = gather_objects(meeting)[0]
        assert first is not None
        return first

    def _attempt(self, actor: Actor, parcel: Parcel, receivers: list[Receiver]) -> tuple[Failures, Failures]:
        """Gives the replicas that are lost, and those that were interrupted. The others have the parcel."""
        export, update = actor.export(parcel), Update(self._meeting())
        if parcel.contents not in self.buckets:
            self.buckets[parcel.contents] = self.plan(actor, export)
        buckets = self.buckets[parcel.contents]
        answers: dict[Receiver, Future[None]] = {}

        def post(particulars: Sequence[JsonObject]) -> None:
            if dist.get_rank() == 0:
                order = _order(update.meeting, actor, parcel, buckets)
                for receiver, own in zip(receivers, particulars, strict=True):
                    answers[receiver] = in_background(
                        partial(_deliver, receiver, order | own, parcel, update)
                    )

        is_interrupted = False
        try:
            self.stream(update, actor, export, buckets, receivers, post)
        except Interrupted:
            update.abort()
            is_interrupted = True
        patience_s = self.timeout_s
        if any(gather_objects(is_interrupted)):
            self.forget_replicas()
            patience_s = min(ANSWER_S, self.timeout_s)
        return gather_objects(together(lambda: _read_answers(answers, patience_s)))[0]


def _order(meeting: Meeting, actor: Actor, parcel: Parcel, buckets: list[Bucket]) -> JsonObject:
    aliases, prefix = actor.aliases(parcel), PREFIX if parcel.contents == "adapter" else ""
    leaders = sorted(set(actor.leaders))

    def listed(bucket: Bucket) -> JsonObject:
        tensors = []
        for name, stored, offset in bucket.entries:
            names = [name, aliases[name]] if name in aliases else [name]
            tensors += [[prefix + own, dtype_name(stored.dtype), stored.shape, offset] for own in names]
        return {"root": leaders.index(bucket.rank or 0), "nbytes": bucket.nbytes, "tensors": tensors}

    order = {"protocol": PROTOCOL, "do": "receive", "meeting": meeting, "buckets": list(map(listed, buckets))}
    if parcel.contents == "adapter":
        order["adapter"] = actor.adapter_config()
    return order


def _deliver(receiver: Receiver, order: JsonObject, parcel: Parcel, update: Update) -> None:
    folder = uuid.uuid4().hex  # an adapter's. Replicas may share a node.
    try:
        receiver.order(order | {"folder": folder})
    except RunError:
        update.abort()  # the others would wait for it
        raise
    if parcel.contents == "adapter":
        try:
            receiver.load_adapter(Path(ADAPTER_FOLDER.format(folder)), parcel.name)
        finally:
            receiver.order({"protocol": PROTOCOL, "do": "remove", "folder": folder})


def _read_answers(answers: dict[Receiver, Future[None]], patience_s: float) -> tuple[Failures, Failures]:
    """A refusal is raised."""
    wait(answers.values(), patience_s)
    lost: Failures = {}
    interrupted: Failures = {}
    for receiver, answer in answers.items():
        error = answer.exception() if answer.done() else ReplicaFailed("It fell silent in a weight update.")
        if isinstance(error, ReplicaFailed):
            lost[receiver] = str(error)
        elif error and INTERRUPTED in str(error):
            interrupted[receiver] = str(error)
        elif error:
            raise RunError(f"A server refused the weights. {error}")
    return lost, interrupted
