"""The phases of a GRPO step on one GPU, in a worker's order. Responses have the row's lengths, and rewards are free."""

from archspan.gpu_check.benchmark import Benchmark, episodes_of
from archspan.gpu_check.decoding import build_sampler
from archspan.gpu_check.rows import Row
from archspan.rollout.request import Request, Sampling
from archspan.rollout.sampler import SamplerSettings

PHASES = ("weight_sync", "prefill", "decoding", "update", "optimizer")
LR = 1e-6


class GrpoStep:
    def __init__(self, row: Row, device_bytes: int, settings: SamplerSettings | None = None) -> None:
        self.row, self.trainer = row, Benchmark(row, device_bytes)
        self.sampler = build_sampler(self.trainer.bridge.architecture, settings)
        self.response_tokens = sum(sum(group.responses) for group in row.groups)

    def warm_up_trainer(self) -> None:
        """So that the optimizer's state is there, as in any step but the first."""
        self.trainer.forward_backward(microbatches=1)
        self.step_optimizer()

    def sync_weights(self) -> None:
        self.sampler.load_weights(self.trainer.engine.export_weights(self.sampler.model.wanted()))

    def add_requests(self) -> None:
        groups = [number for number, group in enumerate(self.row.groups) for _ in group.responses]
        for index, (group, episode) in enumerate(zip(groups, episodes_of(self.row), strict=True)):
            length = len(episode.response_ids)
            self.sampler.add(Request(episode.prompt, Sampling(), length, seed=(index,), group=(group,)))

    def update(self) -> None:
        """On random tokens in place of the sampled ones, which cost the same."""
        self.sampler.release()
        self.trainer.forward_backward()

    def step_optimizer(self) -> None:
        self.trainer.engine.step(LR)
