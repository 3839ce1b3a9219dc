"""Finds a job's fastest settings that fit.

Layouts are ranked by a time that none of them can beat: with no recomputation, and with all of a GPU left to its
sampler. In that order each is given to the memory planner, until the rest cannot win.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from archspan.config.engine import EngineConfig
from archspan.config.layout import Layout
from archspan.config.schema import Config, RunConfig
from archspan.engine.auto import AUTOMATIC, SATURATING
from archspan.engine.inventory import inventory
from archspan.engine.memory import KINDS, Device, MemoryModel, Workload
from archspan.engine.model_memory import FLOAT32
from archspan.errors import UserError
from archspan.planning import space
from archspan.planning.estimate import Phases, step_seconds
from archspan.planning.overrides import ROLE_SECTIONS, Settings, layout_settings
from archspan.planning.problem import Plan, Problem, Trial
from archspan.planning.update_time import UpdateTime
from archspan.workers.roles import ACTOR

PATIENCE = 24  # layouts in a row that improve nothing, after which the search ends
MISFIT = 0.2  # what one counts for that does not even fit
LIKELY_SPLITS, LIKELY_LAYOUTS, LIKELY_ATTEMPTS = 3, 200, 12  # that are tried for each count of GPUs
WORTHWHILE = 0.99  # a choice that takes more memory or more copying must cut the time to this share
NEARLY = 0.95  # of the speed of its fastest layout, at which another model gets a simpler one
OFFLOADS: tuple[list[str], ...] = ([], ["gradients", "optimizer"], list(KINDS))
ROLE_ROOMS = (1.0, 0.4)  # shares of a GPU, in each of which another model's fastest layout is tried
TRAINER_SHARES = (7 / 8, 3 / 4, 5 / 8, 1 / 2, 3 / 8, 1 / 4, 1 / 8)  # of the GPUs, beside separate servers


class Split(NamedTuple):
    """How the GPUs are divided."""

    ranks: int  # the actor's
    samplers: list[Settings]  # the choices, those that ask for least first
    is_separate: bool = False  # whether the samplers have GPUs of their own


class Search:
    def __init__(self, problem: Problem, gpus: int) -> None:
        self.problem, self.fixed, self.gpus = problem, problem.fixed, gpus
        self.config, self.gpu = problem.config, problem.machine.gpu
        self.refusal: UserError | None = None  # the latest, by a check of the product's
        # A section's first role stands for all of them.
        self.sections = {
            role.section: name
            for name, role in reversed(problem.roles.items())
            if role.section in ROLE_SECTIONS
        }
        self._alone = cache(self._alone_uncached)
        self._own_layout = cache(self._own_layout_uncached)
        self._configured: dict[tuple[object, ...], RunConfig] = {}

    def best(self, count: int) -> list[Plan]:
        """The best of each kind of layout, and of those the first `count`."""
        found: dict[object, tuple[Plan, Split]] = {}

        def ranked() -> list[tuple[Plan, Split]]:
            return sorted(found.values(), key=lambda entry: (entry[0].step_seconds, entry[0].peak))[:count]

        def improves(layout: Layout, split: Split) -> bool | None:
            """None if it does not fit."""
            plan, kind = self._fastest(layout, split), _kind(layout, split)
            if plan is None:
                return None
            if kind in found and plan.step_seconds >= found[kind][0].step_seconds:
                return False
            found[kind] = plan, split
            return any(plan is kept for kept, _ in ranked())

        def is_hopeless(bound: float) -> bool:
            kept = ranked()
            if len(kept) == count and bound >= kept[-1][0].step_seconds:
                return True
            return bool(kept) and in_vain >= PATIENCE

        in_vain = 0.0
        for bound, layout, split in self._candidates(is_hopeless):
            kind = _kind(layout, split)
            if kind not in found or bound < found[kind][0].step_seconds:
                has_improved = improves(layout, split)
                in_vain += MISFIT if has_improved is None else 1
                if has_improved:
                    in_vain = 0.0
        for plan, split in ranked():
            for layout in self._layouts(ACTOR).variants(plan.trial.config.parallel):
                if self._alone(ACTOR, layout, 1.0) is not None:
                    improves(layout, split)
        return [plan for plan, _ in ranked()]

    def has_samplers(self) -> bool:
        """False if the GPUs can be divided, and in no way that leaves a sampler room for an episode."""
        splits = list(self._splits())
        return not splits or any(self._samplers_by_time(split, resting=0.0) for split in splits)

    def any_fits(self) -> bool:
        """If so, `best` finds a plan. It tries only the likeliest: the most ranks, in the most divided layouts."""
        splits = (split for split in self._splits() if self._samplers_by_time(split, resting=0.0))
        usable = self.problem.machine.device.usable
        for split in itertools.islice(splits, LIKELY_SPLITS):
            least = {own: self._least_bytes(ACTOR, own) for own in self._layouts(ACTOR).of(split.ranks)}
            possible = [own for own in least if least[own] <= usable]
            possible.sort(key=lambda own: (-own.pp * own.tp * own.cp, least[own]))
            alone = (own for own in possible[:LIKELY_LAYOUTS] if self._alone(ACTOR, own, 1.0) is not None)
            if any(self._fastest(own, split) for own in itertools.islice(alone, LIKELY_ATTEMPTS)):
                return True
        return False

    def _candidates(self, is_hopeless: Callable[[float], bool]) -> Iterator[tuple[float, Layout, Split]]:
        """By their bounds. A split's layouts are listed only once its own bound is the lowest."""
        problem, serial = self.problem, itertools.count()
        flops = problem.estimator.sampling.token_flops * problem.lengths.tokens
        passes = 3 if problem.roles[ACTOR].lora is None else 2
        queue: list[tuple[float, int, Layout | None, Split, Phases]] = []
        for split in self._splits():
            if fastest := self._samplers_by_time(split, resting=0.0):
                sampling = {"sample": fastest[0][0].get("sample", 0.0), "sync": 0.0}
                ideal = passes * flops / self.gpu.matmul / split.ranks
                bound = step_seconds(self.config, sampling | {"update": ideal})
                heapq.heappush(queue, (bound, next(serial), None, split, sampling))
        while queue and not is_hopeless(queue[0][0]):
            bound, _, layout, split, sampling = heapq.heappop(queue)
            if layout:
                yield bound, layout, split
                continue
            timed = {own: self._alone(ACTOR, own, 1.0) for own in self._layouts(ACTOR).of(split.ranks)}
            fitting = {own: update for own, update in timed.items() if update is not None}
            # Under sampling ahead many have one bound, and then the fastest update goes first.
            for own in sorted(fitting, key=fitting.__getitem__):
                bound = step_seconds(self.config, sampling | {"update": fitting[own]})
                heapq.heappush(queue, (bound, next(serial), own, split, sampling))

    # One model, alone on its GPUs

    def _layouts(self, role: str) -> space.Layouts:
        problem, settings = self.problem, self.problem.roles[role]
        return space.Layouts(
            problem.models[role].architecture,
            settings.engine.backend,
            problem.longest_episode,
            self.gpu.per_node,
            self.fixed,
            f"{settings.section}." if settings.section else "",
        )

    def _alone_uncached(self, role: str, layout: Layout, room: float) -> float | None:
        """Seconds a step at best, or None if even the leanest settings need more than `room` of a device."""
        problem, settings, model = self.problem, self.problem.roles[role], self.problem.models[role]
        backend, device = settings.engine.backend, problem.machine.device
        shares = self.gpu.per_node / layout.ranks if self.gpu.is_cpu else 1
        device = Device(device.kind, round(room * shares * device.memory))
        if self._least_bytes(role, layout) > device.usable:
            return None
        try:
            memory = MemoryModel(
                Workload([model], layout, problem.dtype, problem.longest_episode), backend, device
            )
        except UserError as error:
            self.refusal = error
            return None
        leanest = EngineConfig(
            backend=backend,
            max_tokens_per_microbatch=1,
            recompute=memory.layers_per_chunk if backend == "megatron" else True,
            optimizer_on="host" if backend == "megatron" else "device",
        )
        if not memory.fits(leanest):
            return None

        times = UpdateTime(model, layout, problem.dtype, self.gpu)
        budget = max(problem.longest_episode, SATURATING * layout.cp // min(2, layout.pp))
        fastest = EngineConfig(
            backend=backend, max_tokens_per_microbatch=budget, recompute=False, optimizer_on="device"
        )
        if not settings.optim:
            return times.forward(problem.lengths.batch(), fastest).total
        trainer = self.config.trainer
        one = times.update(problem.lengths.batch(trainer.updates_per_step), fastest).total
        return one * trainer.updates_per_step * trainer.epochs_per_step

    def _least_bytes(self, role: str, layout: Layout) -> float:
        """The weights and gradients, divided perfectly. It spares the memory model most layouts of a large model."""
        model, total = self.problem.models[role], 0.0
        for weights in inventory(model.architecture):
            each = self.problem.dtype.itemsize + (0 if model.is_frozen(weights.key) else FLOAT32)
            shards = layout.ep * layout.etp if weights.experts else layout.tp
            if self.problem.roles[role].engine.backend == "fsdp":
                shards = layout.dp
            total += math.prod(weights.shape) * weights.count * each / shards
        return total / layout.pp

    # The other roles

    def _own_layout_uncached(self, role: str, most_ranks: int, room: float) -> Layout | None:
        layouts = self._layouts(role)
        counts = layouts.rank_counts(most_ranks)
        seconds = {own: self._alone(role, own, room) for ranks in counts for own in layouts.of(ranks)}
        fitting = {layout: taken for layout, taken in seconds.items() if taken is not None}
        enough = min(fitting.values(), default=0.0) / NEARLY
        return min(
            fitting, key=lambda own: (max(enough, fitting[own]), own.cp, own.pp, -own.dp), default=None
        )

    def _is_separate(self, role: str) -> bool:
        return self.fixed.get(f"{self.problem.roles[role].section}.placement") == "separate"

    def _separate_layout(self, role: str) -> Layout | None:
        """On the fewest GPUs that hold it, since they are idle for most of a step."""
        unit = self._layouts(role).fewest_ranks
        counts = (unit * 2**power for power in range((self.gpus // unit).bit_length()))
        return next(filter(None, (self._own_layout(role, ranks, 1.0) for ranks in counts)), None)

    def _role_choices(self, layout: Layout) -> list[Settings]:
        """All roles in the actor's layout, or each other model in the layout that suits it."""
        roles, choices = self.problem.roles, []
        for room in (None, *ROLE_ROOMS):
            settings: Settings = {}
            for section, name in self.sections.items():
                is_fixed = bool(self._layouts(name).fixed)
                is_alike = roles[name].path == roles[ACTOR].path
                is_alike &= roles[name].engine.backend == roles[ACTOR].engine.backend
                own: Layout | None = layout
                if self._is_separate(name):
                    own = self._separate_layout(name)
                elif is_fixed or (room and not is_alike and f"{section}.parallel" not in self.fixed):
                    own = self._own_layout(name, layout.ranks, room or 1.0)
                if own is None:
                    break
                follows = own == layout and not is_fixed
                settings |= {f"{section}.parallel": None} if follows else layout_settings(own, f"{section}.")
                settings[f"{section}.placement"] = "separate" if self._is_separate(name) else "shared"
            else:
                if settings not in choices:
                    choices.append(settings)
        return choices

    def _engine_choices(self, split: Split) -> Iterator[Settings]:
        config = self.config
        prefixes = ["", *(f"{section}." for section in self.sections if getattr(config, section).engine)]
        has_builtin = isinstance(config, Config) and config.rollout.backend == "builtin"
        # Servers that share the GPUs have everything offloaded, whatever is set.
        has_servers = any(choice.get("rollout.servers.placement") == "shared" for choice in split.samplers)
        takes_turns = (has_builtin or self.sections) and not has_servers and not self.gpu.is_cpu
        choices = []
        for offload in OFFLOADS if takes_turns else OFFLOADS[:1]:
            values = {**dict.fromkeys(AUTOMATIC, "auto"), "offload": offload}
            settings = {
                f"{prefix}engine.{name}": value for prefix in prefixes for name, value in values.items()
            }
            settings = {key: self.fixed.get(key, value) for key, value in settings.items()}
            if settings not in choices:
                choices.append(settings)
                yield settings

    # The samplers

    def _splits(self) -> Iterator[Split]:
        config, layouts, gpus = self.config, self._layouts(ACTOR), self.gpus
        for name, role in self.problem.roles.items():
            if name in self.sections.values():
                own = self._separate_layout(name) if self._is_separate(name) else None
                gpus -= own.ranks if own else 0
            elif role.is_separate and role.section:  # a teacher with a section of its own
                gpus -= role.layout.ranks
        if gpus < 1:
            return
        counts = layouts.rank_counts(gpus)
        if not isinstance(config, Config) or config.rollout.servers.urls:
            yield from (Split(ranks, [{}]) for ranks in counts)
        elif config.rollout.backend == "builtin":
            architecture = self.problem.models[ACTOR].architecture
            for ranks in counts:
                if sizes := space.builtin_sizes(architecture, ranks, self.gpu.per_node, self.fixed):
                    yield Split(ranks, [{"rollout.tp": tp} for tp in sizes])
        elif self.gpu.is_cpu:  # where servers take no device
            yield from (Split(ranks, [{}]) for ranks in counts)
        else:
            yield from filter(lambda split: split.samplers, self._server_splits(config, layouts, gpus))

    def _server_splits(self, config: Config, layouts: space.Layouts, gpus: int) -> Iterator[Split]:
        def choices(placement: str, held: range) -> list[Settings]:
            servers = config.rollout.servers.model_copy(update={"placement": placement})
            rollout = config.rollout.model_copy(update={"servers": servers})
            architecture = self.problem.models[ACTOR].architecture
            return list(space.server_settings(architecture, rollout, held, self.gpu.per_node, self.fixed))

        placement = self.fixed.get("rollout.servers.placement")
        if placement != "separate" and not config.rollout.max_staleness:
            for ranks in layouts.rank_counts(gpus):
                yield Split(ranks, choices("shared", range(ranks)))
        if placement == "shared":
            return
        fewest = self.fixed.get("rollout.servers.tp", 1) * (self.fixed.get("rollout.servers.replicas") or 1)
        # Large jobs are divided between whole nodes.
        unit = self.gpu.per_node if gpus >= 4 * self.gpu.per_node else 1
        targets = {min(gpus - fewest, max(1, int(share * gpus / unit)) * unit) for share in TRAINER_SHARES}
        counts = {ranks for target in targets for ranks in layouts.rank_counts(max(0, target))[:1]}
        counts |= set(layouts.rank_counts(max(0, gpus - fewest))[-1:])
        for ranks in sorted(counts, reverse=True):
            yield Split(ranks, choices("separate", range(ranks, gpus)), is_separate=True)

    def _samplers_by_time(self, split: Split, resting: float) -> list[tuple[Phases, Settings]]:
        """Those whose cache holds an episode. One that asks for more comes first only if that is worthwhile."""
        timed, problem = [], self.problem
        for settings in split.samplers:
            key = (split.ranks, *settings.items())
            if key not in self._configured:
                replicas = problem.one_rank | layout_settings(Layout(dp=split.ranks))
                self._configured[key] = problem.configured(replicas | settings)
            if problem.has_cache(config := self._configured[key], resting):
                timed.append((problem.estimator.sampling_seconds(config, resting, problem.lengths), settings))
        least = min((sum(phases.values()) for phases, _ in timed), default=0.0)
        return sorted(timed, key=lambda entry: max(least / WORTHWHILE, sum(entry[0].values())))

    # Everything together

    def _fastest(self, layout: Layout, split: Split) -> Plan | None:
        best: Plan | None = None
        for roles in self._role_choices(layout):
            for engines in self._engine_choices(split):
                try:
                    plan = self._complete(layout_settings(layout) | roles | engines, split)
                except UserError as error:
                    self.refusal = error
                    break
                if plan and (best is None or plan.step_seconds < WORTHWHILE * best.step_seconds):
                    best = plan
        return best

    def _complete(self, settings: Settings, split: Split) -> Plan | None:
        """The engines' settings are chosen beside the smallest sampler, and then the fastest that still fits."""
        problem = self.problem
        settings = settings | self._cluster(split)
        trial = problem.attempt(settings | split.samplers[-1])
        if not trial.memory.fits:
            return None
        settings |= self._pinned(trial)
        for _, sampler in self._samplers_by_time(split, trial.memory.resting):
            chosen = problem.attempt(settings | sampler)
            if chosen.memory.fits:
                plan = problem.plan(settings | sampler, chosen)
                if plan.shortfall is None and plan.gpus <= self.gpus:
                    return plan
        return None

    def _cluster(self, split: Split) -> Settings:
        cluster = self.config.cluster
        if self.gpu.is_cpu:
            return {"cluster.device": "cpu"}
        settings = {"cluster.device": "cuda"} if cluster.device == "cpu" else {}
        has_others = split.is_separate or any(map(self._is_separate, self.sections.values()))
        if not cluster.address and (self.gpus if has_others else split.ranks) > self.gpu.per_node:
            settings["cluster.address"] = "auto"
        return settings

    def _pinned(self, trial: Trial) -> Settings:
        """What `auto` chose, so that the run has the settings that were timed."""
        actor, *others = trial.memory.choices
        settings = {f"engine.{name}": value for name, value in actor.choice.settings.items()}
        roles = trial.planner.roles
        for chosen in (actor, *others):
            for name in chosen.role_set.roles:
                role = roles[name]
                if role.section is None or sum(other.section == role.section for other in roles.values()) > 1:
                    continue
                has_engine = getattr(self.config, role.section).engine is not None
                if not has_engine and chosen.choice.settings == actor.choice.settings:
                    continue
                values = chosen.choice.settings
                if not has_engine:  # a section of its own takes nothing from the actor's
                    values |= {"backend": role.engine.backend, "offload": role.engine.offload}
                    values |= {f"megatron.{key}": value for key, value in role.engine.megatron.items()}
                    if role.layout != trial.config.parallel:
                        settings |= layout_settings(role.layout, f"{role.section}.")
                settings |= {f"{role.section}.engine.{key}": value for key, value in values.items()}
        return settings


def _kind(layout: Layout, split: Split) -> object:
    """Plans of one kind differ too little to show more than one."""
    return layout.tp, layout.pp, layout.cp, split.is_separate and split.ranks


def fewest_gpus(problem: Problem, most: int) -> int | None:
    """More than the machine has, and in whole nodes above one. None if `most` are too few."""
    per_node, too_few = problem.machine.gpu.per_node, problem.machine.count
    enough = per_node
    while enough <= too_few or not Search(problem, enough).any_fits():
        if enough >= most:
            return None
        too_few, enough = max(too_few, enough), 2 * enough
    # Large counts go in quarters between two powers of two.
    step = 1 if enough == per_node else max(per_node, enough // 8)
    between = range(too_few - too_few % step + step, enough, step)
    return next((count for count in between if Search(problem, count).any_fits()), enough)
