"""How many rollout workers a job gets, and how one is built in a process of its own."""

import math
from contextlib import ExitStack
from dataclasses import dataclass

from archspan.bridge.source import Source
from archspan.config.schema import Config
from archspan.data.encoder import Encoder
from archspan.rollout.reward_model_inputs import RewardModelInputs
from archspan.rollout.user_code import UserCode
from archspan.rollout.worker import RolloutWorker
from archspan.workers.user_files import UserFiles

EPISODES_A_WORKER = 512
CORES_A_WORKER = 8  # with its rewards' and tools' processes, and leaving some for the ranks


def worker_count(config: Config, samplers: int, cores: int) -> int:
    """`auto` divides the number of samplers or is a multiple of it, so that each hears from few workers."""
    if config.rollout.workers != "auto":
        return config.rollout.workers
    episodes = config.trainer.prompts_per_step * config.rollout.samples_per_prompt
    most = min(math.ceil(episodes / EPISODES_A_WORKER), max(1, cores // CORES_A_WORKER))
    return max(count for count in range(1, most + 1) if samplers % count == 0 or count % samplers == 0)


@dataclass(frozen=True)
class RolloutSetup:
    """A worker's node needs the models' tokenizer files, and neither their weights nor the data."""

    config: Config
    files: UserFiles
    sees_images: bool
    banned_ids: list[int]
    index: int

    def build(self, stack: ExitStack) -> RolloutWorker:
        config = self.files.install(self.config)
        user_code = UserCode(config)
        stack.callback(user_code.close)
        with Source(config.model.path, weights=False).tokenizer_folder() as folder:
            encoder = Encoder(folder, config.data, self.sees_images, config.rollout.stop_tokens)
        return RolloutWorker(
            config, encoder, user_code, self.banned_ids, reward_model_inputs(config), self.index
        )


def reward_model_inputs(config: Config) -> RewardModelInputs | None:
    if config.reward.model is None:
        return None
    return RewardModelInputs(Source(config.reward.model, weights=False).folder, config.data)
