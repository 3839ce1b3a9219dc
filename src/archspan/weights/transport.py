"""What every transport is given, and what it does."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from archspan.bridge.architecture import HEAD
from archspan.bridge.base import Bridge
from archspan.bridge.export import Export
from archspan.bridge.state_dict_adapter import Stored
from archspan.engine.protocol import Engine
from archspan.errors import RunError
from archspan.types import JsonObject

BUCKET_BYTES = 512 << 20


class ReplicaFailed(RunError):
    """It is dead, silent or broken. Another replica, or a restarted one, may do better."""


class Receiver(Protocol):
    """One replica. A call raises ReplicaFailed if it gives no answer, and RunError if it refuses."""

    @property
    def processes(self) -> int: ...

    @property
    def neighbours(self) -> tuple[int, ...]:
        """The trainer's ranks whose GPUs it shares."""

    def order(self, order: JsonObject) -> None:
        """Returns once our plug-in has carried it out in each process."""

    def load_model(self, folder: Path) -> None: ...

    def load_adapter(self, folder: Path, name: str) -> None: ...


Failures = dict[Receiver, str]  # the replicas that were lost, and why


@dataclass(frozen=True)
class Parcel:
    """What an update holds."""

    contents: Literal["merged", "base", "adapter"]  # without LoRA, the first two are the same
    name: str  # an adapter's, in requests
    repeats_head: bool  # a tied model's embedding is also sent as its head


@dataclass(frozen=True)
class Actor:
    """This rank's share of the weights."""

    engine: Engine
    bridge: Bridge
    leaders: list[int]  # for each rank, the first rank of its pipeline stage

    def export(self, parcel: Parcel, with_aliases: bool = False) -> Export:
        if parcel.contents == "adapter":
            shapes = self.bridge.architecture.adapter_shapes
            wanted = {name: Stored(shape, self.engine.dtype) for name, shape in shapes.items()}
        else:
            wanted = self.bridge.served(self.engine.dtype)
        if with_aliases:
            wanted |= {alias: wanted[name] for name, alias in self.aliases(parcel).items()}
        return self.engine.export(wanted, merge=parcel.contents == "merged")

    def aliases(self, parcel: Parcel) -> dict[str, str]:
        """A second name for some tensors."""
        architecture = self.bridge.architecture
        if parcel.repeats_head and parcel.contents != "adapter" and architecture.head_is_embedding:
            return {architecture.family.served_name(architecture.embedding): HEAD}
        return {}

    def adapter_config(self) -> JsonObject:
        """PEFT's, with the short names that the servers want."""
        architecture = self.bridge.architecture
        assert architecture.lora is not None
        return {
            "peft_type": "LORA",
            "r": architecture.lora.rank,
            "lora_alpha": architecture.lora.alpha,
            "target_modules": architecture.adapted_projections,
        }


class Transport(Protocol):
    """The controller builds one, and every rank gets a copy."""

    def send(self, actor: Actor, parcel: Parcel, receivers: Sequence[Receiver]) -> Failures:
        """Every rank calls it, and gets the same answer. Each replica that is not in it has the whole parcel."""
