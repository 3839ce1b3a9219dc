"""Each model alone on its GPUs: which layouts can hold it, and a time that none of their settings can beat."""

import math
from functools import cache

from archspan.config.engine import EngineConfig
from archspan.config.layout import Layout
from archspan.engine.auto import SATURATING
from archspan.engine.inventory import inventory
from archspan.engine.memory import Device, MemoryModel, Workload
from archspan.engine.model_memory import FLOAT32
from archspan.errors import UserError
from archspan.planning.problem import Problem
from archspan.planning.space import Layouts
from archspan.planning.update_time import UpdateTime

NEARLY = 0.95  # of the speed of its fastest layout, at which a model gets a simpler one


class Alone:
    """`room` is the share of a device that a model may take."""

    def __init__(self, problem: Problem, role: str) -> None:
        self.problem, self.role, self.model = problem, problem.roles[role], problem.models[role]
        self.backend = self.role.engine.backend
        self.layouts = Layouts(
            self.model.architecture,
            self.backend,
            problem.longest_episode,
            problem.machine.gpu.per_node,
            problem.fixed,
            f"{self.role.section}." if self.role.section else "",
        )
        self.refusal: UserError | None = None  # the latest, by a check of the product's
        self.seconds = cache(self._seconds)
        self.best_layout = cache(self._best_layout)

    def _seconds(self, layout: Layout, room: float = 1.0) -> float | None:
        """Of a step, with no recomputation. None if even the leanest settings do not fit."""
        if not self._fits(layout, room):
            return None
        problem = self.problem
        times = UpdateTime(self.model, layout, problem.dtype, problem.machine.gpu)
        budget = max(problem.longest_episode, SATURATING * layout.cp // min(2, layout.pp))
        fastest = EngineConfig(
            backend=self.backend, max_tokens_per_microbatch=budget, recompute=False, optimizer_on="device"
        )
        if not self.role.optim:
            return times.forward(problem.lengths.batch(), fastest).total
        trainer = problem.config.trainer
        one_update = times.update(problem.lengths.batch(trainer.updates_per_step), fastest).total
        return one_update * trainer.updates_per_step * trainer.epochs_per_step

    def _fits(self, layout: Layout, room: float) -> bool:
        problem, machine = self.problem, self.problem.machine
        shares = machine.gpu.per_node / layout.ranks if machine.gpu.is_cpu else 1
        device = Device(machine.device.kind, round(room * shares * machine.device.memory))
        if self.least_bytes(layout) > device.usable:
            return False
        workload = Workload([self.model], layout, problem.dtype, problem.longest_episode)
        try:
            memory = MemoryModel(workload, self.backend, device)
        except UserError as error:
            self.refusal = error
            return False
        is_megatron = self.backend == "megatron"
        leanest = EngineConfig(
            backend=self.backend,
            max_tokens_per_microbatch=1,
            recompute=memory.layers_per_chunk if is_megatron else True,
            optimizer_on="host" if is_megatron else "device",
        )
        return memory.fits(leanest)

    def least_bytes(self, layout: Layout) -> float:
        """The weights and gradients, divided perfectly. It spares the memory model most layouts of a large model."""
        total = 0.0
        for weights in inventory(self.model.architecture):
            each = self.problem.dtype.itemsize + (0 if self.model.is_frozen(weights.key) else FLOAT32)
            shards = layout.ep * layout.etp if weights.experts else layout.tp
            if self.backend == "fsdp":
                shards = layout.dp
            total += math.prod(weights.shape) * weights.count * each / shards
        return total / layout.pp

    def fitting(self, ranks: int, room: float = 1.0) -> dict[Layout, float]:
        """With their seconds."""
        timed = {layout: self.seconds(layout, room) for layout in self.layouts.of(ranks)}
        return {layout: seconds for layout, seconds in timed.items() if seconds is not None}

    def _best_layout(self, most_ranks: int, room: float = 1.0) -> Layout | None:
        fitting: dict[Layout, float] = {}
        for ranks in self.layouts.rank_counts(most_ranks):
            fitting |= self.fitting(ranks, room)
        enough = min(fitting.values(), default=0.0) / NEARLY

        def preference(layout: Layout) -> tuple[float, ...]:
            return max(enough, fitting[layout]), layout.cp, layout.pp, -layout.dp

        return min(fitting, key=preference, default=None)

    def smallest_layout(self, most_ranks: int) -> Layout | None:
        """On the fewest GPUs that hold the model."""
        unit = self.layouts.fewest_ranks
        counts = (unit * 2**power for power in range((most_ranks // unit).bit_length()))
        return next(filter(None, map(self.best_layout, counts)), None)
