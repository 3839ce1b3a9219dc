"""What a plan can choose for the roles: the layouts of those beside the actor, and every engine's settings."""

from archspan.config.layout import Layout
from archspan.config.schema import Config
from archspan.engine.auto import AUTOMATIC
from archspan.engine.memory import KINDS
from archspan.planning.alone import Alone
from archspan.planning.overrides import ROLE_SECTIONS, Settings, layout_settings
from archspan.planning.problem import Problem, Trial
from archspan.workers.roles import ACTOR, roles_of

OFFLOADS: tuple[list[str], ...] = ([], ["gradients", "optimizer"], list(KINDS))
ROOMS = (1.0, 0.4)  # shares of a GPU, in each of which another model's fastest layout is tried


class RoleSettings:
    def __init__(self, problem: Problem, gpus: int, spread: int) -> None:
        """A role that is to be separate gets `spread` times the fewest GPUs that hold it."""
        self.problem, self.fixed, self.gpus, self.spread = problem, problem.fixed, gpus, spread
        # A section's first role stands for all of them.
        self.sections: dict[str, Alone] = {}
        for name, role in problem.roles.items():
            if role.section in ROLE_SECTIONS and role.section not in self.sections:
                self.sections[role.section] = Alone(problem, name)

    def _is_separate(self, section: str) -> bool:
        return self.fixed.get(f"{section}.placement") == "separate"

    def _separate_layout(self, section: str) -> Layout | None:
        alone = self.sections[section]
        smallest = alone.smallest_layout(self.gpus)
        return smallest and alone.best_layout(self.spread * smallest.ranks)

    def separate_gpus(self) -> int:
        """That roles have to themselves. A teacher under `by_source` has its section's placement, or its own."""
        problem, settings = self.problem, dict(self.problem.one_rank)
        for section in self.sections:
            layout = self._separate_layout(section) if self._is_separate(section) else None
            settings[f"{section}.placement"] = "separate" if layout else "shared"
            if layout:
                settings |= layout_settings(layout, f"{section}.")
        roles = roles_of(problem.configured(settings), catalog=problem.catalog)
        return sum(role.layout.ranks for role in roles.values() if role.is_separate)

    def layout_choices(self, actor: Layout) -> list[Settings]:
        """All roles in the actor's layout, or each other model in the layout that suits it."""
        choices = []
        for room in (None, *ROOMS):
            settings = self._layout_settings(actor, room)
            if settings is not None and settings not in choices:
                choices.append(settings)
        return choices

    def _layout_settings(self, actor: Layout, room: float | None) -> Settings | None:
        """Without a `room`, every role that can takes the actor's layout. None if a model fits in no layout."""
        settings: Settings = {}
        for section, alone in self.sections.items():
            is_fixed = bool(alone.layouts.fixed)
            layout: Layout | None = actor
            if self._is_separate(section):
                layout = self._separate_layout(section)
            elif is_fixed or (room and not self._always_follows(section)):
                layout = alone.best_layout(actor.ranks, room or 1.0)
            if layout is None:
                return None
            if layout == actor and not is_fixed:
                settings[f"{section}.parallel"] = None
            else:
                settings |= layout_settings(layout, f"{section}.")
            settings[f"{section}.placement"] = "separate" if self._is_separate(section) else "shared"
        return settings

    def _always_follows(self, section: str) -> bool:
        """It is the actor's model on the actor's engine, or an override has set its `parallel` to null."""
        role, actor = self.sections[section].role, self.problem.roles[ACTOR]
        is_alike = role.path == actor.path and role.engine.backend == actor.engine.backend
        return is_alike or f"{section}.parallel" in self.fixed

    def engine_choices(self, has_shared_servers: bool) -> list[Settings]:
        """They differ in what is offloaded. The rest is left to `auto`."""
        config = self.problem.config
        prefixes = ["", *(f"{section}." for section in self.sections if getattr(config, section).engine)]
        has_builtin = isinstance(config, Config) and config.rollout.backend == "builtin"
        takes_turns = has_builtin or bool(self.sections)
        # Servers that share the GPUs have everything offloaded, whatever is set.
        may_offload = takes_turns and not has_shared_servers and not self.problem.machine.gpu.is_cpu
        choices = []
        for offload in OFFLOADS if may_offload else OFFLOADS[:1]:
            values = {**dict.fromkeys(AUTOMATIC, "auto"), "offload": offload}
            free = {f"{prefix}engine.{name}": value for prefix in prefixes for name, value in values.items()}
            settings = {key: self.fixed.get(key, value) for key, value in free.items()}
            if settings not in choices:
                choices.append(settings)
        return choices

    def pinned(self, trial: Trial) -> Settings:
        """What `auto` chose, so that the run has the settings that were timed."""
        actor, roles = trial.memory.choices[0].choice.settings, trial.planner.roles
        sections = [role.section for role in roles.values()]
        settings = {f"engine.{name}": value for name, value in actor.items()}
        for chosen in trial.memory.choices:
            for role in map(roles.__getitem__, chosen.role_set.roles):
                if role.section is None or sections.count(role.section) > 1:
                    continue
                values = chosen.choice.settings
                if getattr(self.problem.config, role.section).engine is None:
                    if values == actor:
                        continue
                    # A section of its own takes nothing from the actor's.
                    values |= {"backend": role.engine.backend, "offload": role.engine.offload}
                    values |= {f"megatron.{key}": value for key, value in role.engine.megatron.items()}
                    if role.layout != trial.config.parallel:
                        settings |= layout_settings(role.layout, f"{role.section}.")
                settings |= {f"{role.section}.engine.{key}": value for key, value in values.items()}
        return settings
