"""What `archspan plan` answers: the best plans, as records and as text, or why there is none."""

import shlex
from dataclasses import dataclass

from archspan.config.schema import Config, SftConfig
from archspan.device import dtype_name
from archspan.engine.memory import GIB
from archspan.errors import UserError
from archspan.planning.overrides import as_overrides
from archspan.planning.problem import Plan, Problem
from archspan.planning.search import Search, best_plans, fewest_gpus
from archspan.types import JsonObject
from archspan.workers.roles import ACTOR

MOST_NEEDED = 4096  # GPUs, up to which a job that does not fit is tried
LARGE_HOST = 450 * GIB  # which not every node has to spare
WORTH_STALENESS = 0.9  # of the step's time


def solve(problem: Problem, count: int) -> "Outcome":
    if type(count) is not int or count < 1:
        raise UserError(f"--top is {count!r}. Give a whole number, 1 or more.")
    problem.check_fixed()
    search = Search(problem, problem.machine.count)
    if plans := best_plans(search, count):
        return Outcome(problem, plans)
    raise UserError(_why_none(problem, search))


def _why_none(problem: Problem, search: Search) -> str:
    machine = problem.machine
    fixed = " ".join(as_overrides(problem.fixed, set(problem.fixed)))
    start = f"This job does not fit on {machine.describe()}{f' with {fixed}' if fixed else ''}."
    remedies = "shorten the episodes, or set model.lora.rank"
    if fixed:
        remedies = f"leave those settings to the plan, {remedies}"
    if not machine.gpu.is_cpu and (needed := fewest_gpus(problem, MOST_NEEDED)):
        advice = f"{start} It needs {needed:,} GPUs: plan again with --gpus {needed}. Or {remedies}."
        if machine.is_host_assumed:
            return " ".join([advice, *_host_warning(Search(problem, needed).best(1)[0])])
        return advice
    if not machine.gpu.is_cpu and not Search(problem, MOST_NEEDED).splits.has_samplers():
        reason = "No sampler that it can have holds the weights and the longest episode."
        if isinstance(problem.config, Config) and problem.config.rollout.cache_gib:
            remedies = f"raise rollout.cache_gib, {remedies}"
        return f"{start} {reason} Choose a larger GPU, or {remedies}."
    if fixed and search.refusal:
        return f"{start} {search.refusal}"
    if machine.gpu.is_cpu:
        memory = machine.host_memory / GIB
        return f"{start} This machine has {memory:,.1f} GiB. Plan for GPUs with --gpu h100, or {remedies}."
    return (
        f"{start} No layout was found for up to {MOST_NEEDED:,} of them, with {machine.host_memory / GIB:,.0f} GiB "
        f"of host memory a node. Choose a larger GPU, or {remedies}."
    )


def _host_warning(plan: Plan) -> list[str]:
    if plan.host <= LARGE_HOST:
        return []
    return [
        f"The fastest plan takes {plan.host / GIB:,.0f} GiB of a node's host memory. If your nodes have less to "
        "spare, give their size with --host-gib."
    ]


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    plans: list[Plan]

    def records(self) -> list[JsonObject]:
        return [
            {
                "overrides": as_overrides(plan.settings, self.problem.given),
                "peak_gib": round(plan.peak / GIB, 2),
                "step_s": _rounded(plan.step_seconds),
                "gpus": plan.gpus,
                "phase_gib": {phase: round(size / GIB, 2) for phase, size in plan.memory.items()},
                "phase_s": {phase: _rounded(seconds) for phase, seconds in plan.seconds.items()},
                "host_gib": round(plan.host / GIB, 2),
            }
            for plan in self.plans
        ]

    def text(self, command: list[str]) -> str:
        """`command` is what the overrides follow."""
        problem, machine = self.problem, self.problem.machine
        architecture = problem.models[ACTOR].architecture
        lines = [
            f"{architecture.name}, {architecture.parameters / 1e9:,.2f}B parameters in {dtype_name(problem.dtype)}, on "
            f"{machine.describe()} of {machine.device.memory / GIB:.1f} GiB. Every figure is modelled.",
            f"Memory allows for episodes of {problem.longest_episode:,} tokens. {problem.lengths.origin}",
            self._as_it_stands(),
        ]
        for number, plan in enumerate(self.plans, start=1):
            pasted = shlex.join([*command, *as_overrides(plan.settings, problem.given)])
            lines += ["", f"{number}. {self._headline(plan)}", *self._table(plan), f"   {pasted}"]
        if notes := self._notes():
            lines += ["", *notes]
        return "\n".join(lines)

    def _as_it_stands(self) -> str:
        problem, start = self.problem, "The config as it stands"
        try:
            plan = problem.plan({}, problem.attempt({}))
        except UserError as error:
            return f"{start} would be refused: {error}"
        start += f" ({plan.trial.config.parallel})"
        if plan.gpus > problem.machine.count:
            return f"{start} does not fit: it takes {problem.machine.describe(plan.gpus)}."
        if plan.shortfall:
            return f"{start} does not fit: {plan.shortfall}."
        return f"{start} fits: {_duration(plan.step_seconds)} a step, peak {plan.peak / GIB:.1f} GiB."

    def _headline(self, plan: Plan) -> str:
        config = plan.trial.config
        parts = [str(config.parallel)]
        for chosen in plan.trial.memory.choices[1:]:
            if (group := chosen.role_set.group).name == chosen.role_set.name:
                parts.append(f"{group.name} at {group.layout}{', separate' if group.is_separate else ''}")
        samplers = self.problem.estimator.samplers(config, plan.trial.memory.resting)
        if samplers and isinstance(config, Config):
            kind = (
                "built-in"
                if samplers.is_builtin
                else f"{config.rollout.servers.placement} {config.rollout.backend}"
            )
            parts.append(f"{kind} samplers {samplers.replicas} x tp={samplers.tp}")
        if idle := self.problem.machine.count - plan.gpus:
            parts.append(f"{idle} left idle")
        return f"{_duration(plan.step_seconds)} a step, peak {plan.peak / GIB:.1f} GiB: {'; '.join(parts)}"

    def _table(self, plan: Plan) -> list[str]:
        host = "all ranks" if self.problem.machine.gpu.is_cpu else "host, a node"
        memory = [f"{phase} {size / GIB:.1f}" for phase, size in plan.memory.items()]
        seconds = [f"{phase} {_duration(spent)}" for phase, spent in plan.seconds.items()]
        return [
            f"   time: {', '.join(seconds)}",
            f"   GiB:  {', '.join(memory)}; {host} {plan.host / GIB:,.1f}",
        ]

    def _sampler_tp(self, plan: Plan) -> int:
        samplers = self.problem.estimator.samplers(plan.trial.config, plan.trial.memory.resting)
        return samplers.tp if samplers else 1

    def _notes(self) -> list[str]:
        config, notes = self.problem.config, []
        if self.problem.machine.gpu.is_cpu:
            notes.append(
                "Memory is a process's resident memory. A CPU's times are rough, and only rank the plans."
            )
        elif "sample" in self.plans[0].memory:
            notes.append(
                "The sampler's cache fills what room it has. The peak counts only the least that it needs."
            )
        if self.problem.machine.is_host_assumed:
            notes += _host_warning(self.plans[0])
        if (limit := self.problem.row_limit) < config.data.max_prompt_tokens:
            notes.append(
                f"The model's positions leave room for rows of {limit:,} tokens, and a run refuses longer ones. "
                f"data.max_prompt_tokens={limit} skips them."
            )
        if type(config) is SftConfig:
            notes.append("This is planned as SFT. For RL, add a reward, or --for train.")
        if not isinstance(config, Config):
            return notes
        left_out = ["rewards", "tools"]
        if config.algorithm.dynamic_sampling:
            left_out.append("the further rounds of dynamic sampling")
        if config.rollout.servers.urls:
            left_out.append("the attached servers' sampling")
        notes.append(f"Times leave out {', '.join(left_out)} and validation.")
        if self._sampler_tp(self.plans[0]) > self.problem.machine.gpu.per_node:
            notes.append(
                "The first plan's samplers each span nodes, so they need a fast network between them."
            )
        ahead = self.problem.sampling_ahead()
        faster = best_plans(Search(ahead, ahead.machine.count), 1) if ahead else []
        if faster and faster[0].step_seconds < WORTH_STALENESS * self.plans[0].step_seconds:
            notes.append(
                f"Sampling a step ahead would take {_duration(faster[0].step_seconds)} a step. That changes what is "
                "trained, since episodes come from older weights. To see its plans, add rollout.max_staleness=1."
            )
        return notes


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")


def _duration(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"
