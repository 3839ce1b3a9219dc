"""A run's agents, tools and rewards, with the processes that the last two run in."""

from contextlib import ExitStack

from archspan.chat.messages import Options
from archspan.config.schema import Config
from archspan.errors import UserError
from archspan.rewards.pool import RewardPool
from archspan.rewards.signature import Signature
from archspan.rollout.agents import Agents
from archspan.types import JsonObject


class UserCode:
    def __init__(self, config: Config) -> None:
        self.columns = {config.data.prompt_key}  # of all rows so far
        self.prompt_key = config.data.prompt_key
        has_reward = bool(config.reward.function or config.reward.model)
        self.needs_reward = not config.is_teacher_alone
        with ExitStack() as stack:
            self.rewards = stack.enter_context(RewardPool(config.reward))
            self.agents = Agents(config.rollout, has_reward or not self.needs_reward)
            stack.callback(self.agents.toolbox.close)
            is_built_in = self.agents.default in self.agents.builtin.values()
            if self.needs_reward and is_built_in and not has_reward and not config.rollout.environments:
                raise UserError(
                    "reward.function is not set. Give file.py:function or a built-in's name, or a "
                    "rollout.agent that returns its reward. Or distill from a teacher.path."
                )
            self.processes = stack.pop_all()

    def functions_for(self, task: JsonObject) -> list[int]:
        """The indices of the reward functions that score this row. An environment's row may lack what one needs."""
        signatures = self.rewards.signatures
        if not self.agents.environments.of(task):
            return list(range(len(signatures)))
        return [index for index, signature in enumerate(signatures) if self._supplies(task, signature)]

    def has_functions(self, task: JsonObject) -> bool:
        """Whether there are reward functions, and all of them score this row."""
        return 0 < len(self.functions_for(task)) == len(self.rewards.signatures)

    def _supplies(self, task: JsonObject, signature: Signature) -> bool:
        if task["ground_truth"] is None and "ground_truth" in signature.required:
            return False
        needed = set(signature.required_columns) - {self.prompt_key}
        return all(task["extra_info"].get(name) is not None for name in needed)

    def admit(self, task: JsonObject) -> Options:
        """Check a row at start-up, and give what its agent adds to the chat template's variables."""
        self.columns.update(task["extra_info"])
        for index in self.functions_for(task):
            signature = self.rewards.signatures[index]
            if not signature.takes_group:
                signature.check_columns([self.prompt_key, *task["extra_info"]])
        return self.agents.template_kwargs(task)

    def check_columns(self) -> None:
        """After all rows. For a function of a group, it is enough that some row has each column."""
        for signature in self.rewards.signatures:
            signature.check_columns(self.columns)

    def close(self) -> None:
        self.processes.close()
