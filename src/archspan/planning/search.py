"""Finds a job's fastest settings that fit.

Layouts are ranked by a time that none of them can beat: with no recomputation, and with all of a GPU left to its
sampler. In that order each is given to the memory planner, until the rest cannot win.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator

from archspan.config.layout import Layout
from archspan.errors import UserError
from archspan.planning.alone import Alone
from archspan.planning.estimate import Phases, step_seconds
from archspan.planning.overrides import Settings, layout_settings
from archspan.planning.problem import Plan, Problem
from archspan.planning.role_settings import RoleSettings
from archspan.planning.splits import WORTHWHILE, Split, Splits
from archspan.workers.roles import ACTOR

PATIENCE = 24  # layouts in a row that improve nothing, after which the search ends
MISFIT = 0.2  # what one counts for that does not even fit
LIKELY_SPLITS, LIKELY_LAYOUTS, LIKELY_ATTEMPTS = 3, 200, 12  # that are tried for each count of GPUs


class Search:
    def __init__(self, problem: Problem, gpus: int, spread: int = 1) -> None:
        self.problem, self.gpus = problem, gpus
        self.config, self.gpu = problem.config, problem.machine.gpu
        self.actor, self.roles = Alone(problem, ACTOR), RoleSettings(problem, gpus, spread)
        self.separate_gpus = self.roles.separate_gpus()
        self.splits = Splits(problem, self.actor.layouts, gpus - self.separate_gpus)
        self._refusal: UserError | None = None

    @property
    def refusal(self) -> UserError | None:
        """One that a check of the product's has given."""
        alone = (model.refusal for model in (self.actor, *self.roles.sections.values()))
        return self._refusal or next(filter(None, alone), None)

    def best(self, count: int) -> list[Plan]:
        """The best of each kind of layout, and of those the first `count`."""
        found: dict[object, tuple[Plan, Split]] = {}

        def ranked() -> list[tuple[Plan, Split]]:
            return sorted(found.values(), key=lambda entry: (entry[0].step_seconds, entry[0].peak))[:count]

        def improves(layout: Layout, split: Split, share: float = 1.0) -> bool | None:
            """To that `share` of its kind's time. None if it does not fit."""
            plan, kind = self._fastest(layout, split), _kind(layout, split)
            if plan is None:
                return None
            if kind in found and plan.step_seconds >= share * found[kind][0].step_seconds:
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
            for layout in self.actor.layouts.variants(plan.trial.config.parallel):
                if self.actor.seconds(layout) is not None:
                    improves(layout, split, WORTHWHILE)
        return [plan for plan, _ in ranked()]

    def any_fits(self) -> bool:
        """If so, `best` finds a plan. It tries only the likeliest: the most ranks, in the most divided layouts."""
        actor, usable = self.actor, self.problem.machine.device.usable
        for split in itertools.islice(filter(self.splits.samplers_by_time, self.splits), LIKELY_SPLITS):
            least = {layout: actor.least_bytes(layout) for layout in actor.layouts.of(split.ranks)}
            possible = [layout for layout in least if least[layout] <= usable]
            possible.sort(key=lambda layout: (-layout.pp * layout.tp * layout.cp, least[layout]))
            fitting = (layout for layout in possible[:LIKELY_LAYOUTS] if actor.seconds(layout) is not None)
            if any(self._fastest(layout, split) for layout in itertools.islice(fitting, LIKELY_ATTEMPTS)):
                return True
        return False

    def _candidates(self, is_hopeless: Callable[[float], bool]) -> Iterator[tuple[float, Layout, Split]]:
        """By their bounds. A split's layouts are listed only once its own bound is the lowest."""
        problem, serial = self.problem, itertools.count()
        flops = problem.estimator.sampling.token_flops * problem.lengths.tokens
        passes = 3 if problem.roles[ACTOR].lora is None else 2
        queue: list[tuple[float, int, Layout | None, Split, Phases]] = []
        for split in self.splits:
            if fastest := self.splits.samplers_by_time(split):
                sampling = {"sample": fastest[0][0].get("sample", 0.0), "sync": 0.0}
                ideal = passes * flops / self.gpu.matmul / split.ranks
                bound = step_seconds(self.config, sampling | {"update": ideal})
                heapq.heappush(queue, (bound, next(serial), None, split, sampling))
        while queue and not is_hopeless(queue[0][0]):
            bound, _, layout, split, sampling = heapq.heappop(queue)
            if layout:
                yield bound, layout, split
                continue
            fitting = self.actor.fitting(split.ranks)
            # Under sampling ahead many have one bound, and then the fastest update goes first.
            for layout in sorted(fitting, key=fitting.__getitem__):
                bound = step_seconds(self.config, sampling | {"update": fitting[layout]})
                heapq.heappush(queue, (bound, next(serial), layout, split, sampling))

    def _fastest(self, layout: Layout, split: Split) -> Plan | None:
        best: Plan | None = None
        for roles in self.roles.layout_choices(layout):
            for engines in self.roles.engine_choices(has_shared_servers=split.servers == "shared"):
                try:
                    plan = self._complete(layout_settings(layout) | roles | engines, split)
                except UserError as error:
                    self._refusal = error
                    break
                if plan and (best is None or plan.step_seconds < WORTHWHILE * best.step_seconds):
                    best = plan
        return best

    def _complete(self, settings: Settings, split: Split) -> Plan | None:
        """The engines' settings are chosen beside the smallest sampler, and then the fastest that still fits."""
        problem = self.problem
        settings = settings | self._cluster(split)
        trial = problem.attempt(settings | split.samplers[-1])
        if not problem.may_fit(trial):
            return None
        settings |= self.roles.pinned(trial)
        for _, sampler in self.splits.samplers_by_time(split, trial.memory.resting):
            chosen = problem.attempt(settings | sampler)
            if problem.may_fit(chosen):
                plan = problem.plan(settings | sampler, chosen)
                if plan.shortfall is None and plan.gpus <= self.gpus:
                    return plan
        return None

    def _cluster(self, split: Split) -> Settings:
        cluster = self.config.cluster
        if self.gpu.is_cpu:
            return {"cluster.device": "cpu"}
        settings: Settings = {"cluster.device": "cuda"} if cluster.device == "cpu" else {}
        has_others = split.servers == "separate" or self.separate_gpus
        spans_nodes = (self.gpus if has_others else split.ranks) > self.gpu.per_node
        if spans_nodes and not cluster.address:
            settings["cluster.address"] = "auto"
        elif cluster.address and self.gpus <= self.gpu.per_node and not self.problem.keeps_cluster:
            settings["cluster.address"] = None
        return settings


def _kind(layout: Layout, split: Split) -> object:
    """Plans of one kind differ too little to show more than one."""
    return layout.tp, layout.pp, layout.cp, split.servers == "separate" and split.ranks


def best_plans(first: Search, count: int) -> list[Plan]:
    """Roles with GPUs of their own get twice as many for as long as that shortens the step."""
    plans, search = first.best(count), first
    while plans and search.separate_gpus:
        wider = Search(first.problem, first.gpus, spread=2 * search.roles.spread)
        found = wider.best(count) if wider.separate_gpus > search.separate_gpus else []
        if not found or found[0].step_seconds >= WORTHWHILE * plans[0].step_seconds:
            break
        plans, search = found, wider
    return plans


def fewest_gpus(problem: Problem, most: int) -> int | None:
    """More than the machine has, and in whole nodes above one. None if `most` are too few."""
    per_node, too_few = problem.machine.gpu.per_node, problem.machine.count
    enough = per_node
    while enough <= too_few or not Search(problem, enough).any_fits():
        if enough >= most:
            return None
        too_few, enough = max(too_few, enough), 2 * enough
    # Large counts go in eighths between two powers of two.
    step = 1 if enough == per_node else max(per_node, enough // 16)
    between = range(too_few - too_few % step + step, enough, step)
    return next((count for count in between if Search(problem, count).any_fits()), enough)
