"""What a reward function asks for, and how its arguments are picked from what is known of an episode."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from archspan.errors import UserError, some, suggest
from archspan.types import JsonObject

# verl's, which are all that **kwargs gets in a function of one episode.
ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
ON_REQUEST = (
    "prompt",
    "completion",
    "messages",
    "finish_reason",
    "prompt_ids",
    "response_ids",
    "completion_ids",
    "response_mask",
    "images",
    "reward_model",
    "trainer_state",
)
EPISODE_NAMES = (*ARGUMENTS, *ON_REQUEST)
TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state")
LOGGERS = ("log_metric", "log_extra")  # the reward's process adds these


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' that a reward reads to change in the course of a run."""

    global_step: int = 0  # the steps that had been trained when the episode began
    max_steps: int = 1


@dataclass(frozen=True)
class Signature:
    """It leaves out the parameters that reward.kwargs sets.

    An episode is described by a dict that has the names in `needs`, and `columns` for its row's.
    """

    name: str
    named: tuple[str, ...]
    required: tuple[str, ...]
    takes_any: bool  # it has **kwargs
    takes_group: bool  # TRL's form, in which each argument is a list
    takes_chats: bool  # its annotation says that a completion is a list of messages
    is_async: bool
    is_built_in: bool

    @property
    def _sources(self) -> dict[str, str]:
        """For each argument that is not a column, its name in an episode's description."""
        known = {name: name for name in EPISODE_NAMES}
        if self.is_built_in:  # what a tool or a user said earns nothing
            known["solution_str"] = "own_text"
        if self.takes_group and self.takes_chats:
            known |= {"prompts": "prompt_messages", "completions": "completion_messages"}
        elif self.takes_group:
            known |= {"prompts": "prompt", "completions": "trl_completion"}
        names = set(self.named)
        if self.takes_any and self.takes_group:
            names.update(TRL_ARGUMENTS, ["data_source", "extra_info"])
        elif self.takes_any:
            names.update(ARGUMENTS)
        return {name: source for name, source in known.items() if name in names}

    @property
    def needs(self) -> set[str]:
        return set(self._sources.values())

    @property
    def required_columns(self) -> list[str]:
        sources = self._sources
        return [name for name in self.required if name not in sources]

    def check_columns(self, columns: Collection[str]) -> None:
        if missing := [name for name in self.required_columns if name not in columns]:
            raise UserError(
                f"The reward {self.name} needs {some(missing)}, which is not a column, and nothing else "
                f"supplies. {suggest(missing[0], [*columns, *EPISODE_NAMES])} reward.kwargs can set it, and a "
                "column that only some rows have takes the default None."
            )

    def of_episode(self, episode: JsonObject) -> JsonObject:
        columns = episode.get("columns", {})
        arguments = {name: columns[name] for name in self.named if name in columns}
        return arguments | {name: episode[key] for name, key in self._sources.items() if key in episode}

    def of_group(self, group: Sequence[JsonObject]) -> JsonObject:
        """A group's episodes share their row. As in TRL, only TRL's own arguments hide a column."""
        columns = group[0].get("columns", {})
        arguments: JsonObject = {
            name: [episode[key] for episode in group]
            for name, key in self._sources.items()
            if key in group[0]
        }
        for name, value in columns.items():
            is_hidden = name in (*TRL_ARGUMENTS, "prompt", "completion", "ground_truth") and name in arguments
            if (self.takes_any or name in self.named) and not is_hidden:
                arguments[name] = [value] * len(group)
        for name in self.required_columns:  # a Dataset has None where a row lacks a column
            arguments.setdefault(name, [None] * len(group))
        if "trainer_state" in arguments:
            arguments["trainer_state"] = arguments["trainer_state"][0]
        return arguments
