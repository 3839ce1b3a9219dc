"""A run's agents, tools and rewards, with the processes that the last two run in."""

from contextlib import ExitStack

from archspan.config.schema import Config
from archspan.rewards.pool import RewardPool
from archspan.rollout.agents import Agents


class UserCode:
    def __init__(self, config: Config) -> None:
        with ExitStack() as stack:
            self.rewards = stack.enter_context(RewardPool(config.reward))
            self.agents = Agents(config.rollout)
            stack.callback(self.agents.toolbox.close)
            self.processes = stack.pop_all()

    def close(self) -> None:
        self.processes.close()
