"""Starts each group of roles on its ranks, and lets the groups that share devices take turns on them."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import torch

from archspan.batch.handles import Put
from archspan.config.schema import RunConfig
from archspan.engine.memory import Device
from archspan.errors import UserError
from archspan.ops import forms
from archspan.workers.executor import Call, Executor, Place, Ranks
from archspan.workers.hardware import Hardware, Probe
from archspan.workers.launcher import Launcher
from archspan.workers.memory import MemoryPlan
from archspan.workers.roles import RoleGroup, require_room_on_gpus
from archspan.workers.user_files import UserFiles
from archspan.workers.worker import Worker

_logger = logging.getLogger(__name__)


class RankGroups:
    """Each group is a torch.distributed world of its own. They go by the name of their first role."""

    def __init__(self, launcher: Launcher, groups: list[RoleGroup]) -> None:
        self.groups = {group.name: group for group in groups}
        actor, *others = groups
        self.executors: dict[str, Executor] = {actor.name: launcher.start(actor.layout)}
        self.actor_places = self.executors[actor.name].places
        if self.actor_places[0].gpus:
            require_room_on_gpus({name: role for group in groups for name, role in group.roles.items()})
        for group in others:
            beside = None
            if not group.is_separate:  # on a CPU, more ranks than the actor has go round again
                beside = list(islice(cycle(self.actor_places), group.layout.ranks))
            self.executors[group.name] = launcher.start(group.layout, group.name, beside)
        self.workers: dict[str, Ranks[Worker]] = {}
        self.holder: str | None = None  # the group that last worked on the actor's devices
        self.resting: dict[str, list[int]] = {}  # bytes that each rank kept there when its group last left

    @property
    def places(self) -> list[Place]:
        """Of every rank in every group."""
        return [place for executor in self.executors.values() for place in executor.places]

    @property
    def broken(self) -> bool:
        return any(executor.broken for executor in self.executors.values())

    def probe(self, dtype_name: str, shared_file: Path | None) -> tuple[Device, torch.dtype]:
        """The smallest of the ranks' devices, and a dtype that suits them all."""
        ranks_on_node = Counter(place.node for place in self.places)
        devices, dtypes = [], []
        for name, executor in self.executors.items():
            probes = Ranks(executor, Probe)
            if shared_file:
                _require_visible(probes, shared_file, name)
            devices += probes.call_each(
                [Call(Probe.device, ranks_on_node[node]) for node, *_ in executor.places]
            )
            dtypes += probes.call(Probe.dtype, dtype_name)
        return min(devices, key=lambda device: device.memory), max(dtypes, key=lambda dtype: dtype.itemsize)

    def build(
        self, config: RunConfig, files: UserFiles, plan: MemoryPlan, dtype: torch.dtype, put: Put
    ) -> list[Hardware]:
        """Loads the models. Gives each reserved device's hardware, the actor's first."""
        hardware = []
        for name, group in self.groups.items():
            roles = {key: replace(role, engine=plan.engine(key)) for key, role in group.roles.items()}
            self._hand_over(name)
            ranks = self.workers[name] = Ranks(self.executors[name], Worker, config, files, roles, dtype, put)
            for note in ranks.call_first(Worker.notes):
                _logger.warning(note)
            if group.reserves_devices:
                hardware += ranks.call(Worker.describe)
            # A CPU compiles only for large tensors, so its checks come with those.
            if plan.device.kind == "cuda":
                ranks.call(Worker.warm_up)
            warn_of_failures(ranks)
        return hardware

    def use(self, role: str) -> Ranks[Worker]:
        """A role's ranks, for work on their devices. A group that was using those makes room first."""
        name = next(name for name, group in self.groups.items() if role in group.roles)
        self._hand_over(name)
        return self.workers[name]

    def use_trained(self) -> Iterator[Ranks[Worker]]:
        """The same for each group that trains a model, in turn."""
        for name, group in self.groups.items():
            if group.is_trained:
                yield self.use(name)

    def _hand_over(self, name: str) -> None:
        if self.groups[name].is_separate or self.holder == name:
            return
        if self.holder is not None:
            self.resting[self.holder] = self.workers[self.holder].call(Worker.release_device)
        self.holder = name

    def peak_memory(self) -> int:
        """Bytes on the fullest device: a rank's own peak, and what other groups kept there meanwhile."""
        peaks = []
        for name, ranks in self.workers.items():
            for rank, peak in enumerate(ranks.call(Worker.peak_memory)):
                if not self.groups[name].is_separate:
                    peak += sum(
                        kept[rank]
                        for other, kept in self.resting.items()
                        if other != name and rank < len(kept)
                    )
                peaks.append(peak)
        return max(peaks)


def warn_of_failures(ranks: Ranks[Worker]) -> None:
    """Of fast forms that gave way on any rank. Nobody reads a rank's own log."""
    for lines in ranks.call(Worker.new_failures):
        forms.warn(lines)


def _require_visible(probes: Ranks[Probe], path: Path, group: str) -> None:
    for rank, is_visible in enumerate(probes.call(Probe.sees, path)):
        if not is_visible:
            raise UserError(
                f"Rank {rank} of the {group} cannot see {path.parent}. Every rank writes its part of each "
                "checkpoint, so put trainer.output_dir on a file system that all nodes share."
            )
