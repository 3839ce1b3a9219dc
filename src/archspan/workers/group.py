"""The controller's handle on all ranks. It divides the work among them and puts the results together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import torch

from archspan.batch.episode import Episode, Prompt
from archspan.batch.planning import CPU_FILL, plan
from archspan.bridge import AutoBridge
from archspan.config.schema import ClusterConfig, Config, RunConfig
from archspan.engine.auto import Choice
from archspan.engine.memory import Device
from archspan.engine.protocol import Head, Loss, Microbatches, Result, Tensors
from archspan.errors import UserError
from archspan.files import split_function
from archspan.ops import forms
from archspan.rollout.request import Completion, Request
from archspan.rollout.servers.endpoint import Endpoint
from archspan.workers.executor import Call, Ranks
from archspan.workers.flops import FlopCounter
from archspan.workers.hardware import Hardware, Probe
from archspan.workers.launcher import Launcher
from archspan.workers.memory import MemoryPlanner
from archspan.workers.placement import server_hosts
from archspan.workers.roles import ACTOR, REWARD_MODEL, Role
from archspan.workers.worker import Worker


class Workers:
    def __init__(
        self,
        config: RunConfig,
        roles: dict[str, Role],
        bridges: dict[str, AutoBridge],
        shared: Path | None = None,
        cluster: ClusterConfig | None = None,
        planner: MemoryPlanner | None = None,
        on_choice: Callable[[Choice], None] = lambda choice: None,
        rollout_workers: int = 0,
    ) -> None:
        """Every rank must see the file `shared`. `cluster` stands in for the config's.

        Without a `planner`, memory is planned for the longest prompt that the config allows. `on_choice`
        is called before the models are built, which is when a job that is too large fails. With
        `rollout_workers`, even a lone rank runs on Ray, and a private Ray has a CPU for each of them.
        """
        planner = planner or MemoryPlanner(config, roles, bridges, config.data.max_prompt_tokens)
        self.config, self.layout = config, config.parallel
        self.counters = {role: FlopCounter(bridge.architecture) for role, bridge in bridges.items()}
        self.max_positions = {role: bridge.architecture.max_positions for role, bridge in bridges.items()}
        self.roles, self.flops = roles, 0.0
        self.actor_version = 0  # its updates since these ranks started
        self.cluster, timeout_s = cluster or config.cluster, config.trainer.worker_timeout_s
        self.launcher = Launcher(
            self.cluster, timeout_s, self.layout.ranks, rollout_workers > 0, spare_cpus=rollout_workers
        )
        self.ray = self.launcher.ray  # None if nothing uses Ray
        try:
            self.executor = self.launcher.start(self.layout)
            probes = Ranks(self.executor, Probe)
            if shared and config.cluster.address:
                self._require_shared(probes, shared)
            device, self.dtype = self._probe(probes)
            self.choice = planner.choose(device, self.dtype)
            on_choice(self.choice)
            sources = _user_sources(config)
            self.ranks = Ranks(self.executor, Worker, config, self.choice.engine, self.dtype, roles, sources)
            self.hardware: list[Hardware] = self.ranks.call(Worker.describe)
            if device.kind == "cuda":  # a CPU compiles only for large tensors, so its checks come with those
                self.ranks.call(Worker.warm_up)
            self._warn_of_failures()
        except BaseException:
            self.launcher.close()
            raise

    def _probe(self, probes: Ranks[Probe]) -> tuple[Device, torch.dtype]:
        """The smallest of the ranks' devices, and a dtype that suits them all."""
        nodes = [place.node for place in self.executor.places]
        devices = probes.call_each([Call(Probe.device, nodes.count(node)) for node in nodes])
        dtypes = probes.call(Probe.dtype, self.config.model.dtype)
        return min(devices, key=lambda device: device.memory), max(dtypes, key=lambda dtype: dtype.itemsize)

    def _require_shared(self, probes: Ranks[Probe], path: Path) -> None:
        if blind := [rank for rank, found in enumerate(probes.call(Probe.sees, path)) if not found]:
            raise UserError(
                f"Rank {blind[0]} cannot see {path.parent}. Every rank writes its part of each checkpoint, "
                "so put trainer.output_dir on a file system that all nodes share."
            )

    def _warn_of_failures(self) -> None:
        """Of fast forms that gave way on any rank. Nobody reads a rank's own log."""
        for lines in self.ranks.call(Worker.new_failures):
            forms.warn(lines)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.launcher.close()

    @property
    def broken(self) -> bool:
        """After a failure, some ranks may be stuck in a collective."""
        return self.executor.broken

    def forward(self, role: str, episodes: Sequence[Episode], head: Head) -> list[Tensors]:
        if role == REWARD_MODEL:  # it has its own template and tokenizer, so only now are its lengths known
            longest = max((len(e.prompt.ids) + len(e.response_ids) for e in episodes), default=0)
            if longest > self.max_positions[role]:
                raise UserError(
                    f"An episode is {longest} tokens to the reward model, which has {self.max_positions[role]:.0f} "
                    "positions. Lower rollout.max_new_tokens or data.max_prompt_tokens."
                )
        return self._spread(role, episodes, lambda share: Call(Worker.forward, role, share, head), 1).outputs

    def update(self, role: str, episodes: Sequence[Episode], head: Head, loss: Loss, lr: float) -> Result:
        if role == ACTOR:
            self.actor_version += 1
        passes = 2 if self.roles[role].lora else 3
        return self._spread(
            role, episodes, lambda share: Call(Worker.update, role, share, head, loss, lr), passes
        )

    def _spread(
        self,
        role: str,
        episodes: Sequence[Episode],
        call: Callable[[Microbatches], Call[Worker, Result]],
        passes: int,
    ) -> Result:
        """The outputs come in the order of `episodes`."""
        layout, sent = self.layout, _essentials(episodes)
        budget = int(self.choice.engine.max_tokens_per_microbatch)
        fill = CPU_FILL * layout.tp * layout.cp if self.hardware[0].device == "cpu" else None
        planned = plan(
            [episode.size() for episode in sent], layout.dp, budget, layout.microbatch_multiple, fill
        )
        shares = [[[sent[index] for index in batch] for batch in share] for share in planned]
        own = [shares[layout.dp_index(rank)] for rank in range(layout.ranks)]
        results = self.ranks.call_each([call(share) for share in own])
        self._warn_of_failures()

        total, outputs = Result(grad_norm=results[0].grad_norm), dict[Episode, Tensors]()
        for share, result in zip(own, results, strict=True):
            if result.outputs:
                outputs |= dict(zip((e for batch in share for e in batch), result.outputs, strict=True))
            for name, value in result.sums.items():
                total.sums[name] = total.sums.get(name, 0.0) + value
        total.outputs = [outputs[episode] for episode in sent]
        self.flops += passes * sum(self.counters[role](batch) for share in shares for batch in share)
        return total

    def refresh_sampler(self) -> None:
        self.ranks.call(Worker.refresh_sampler)

    def yield_to_servers(self) -> None:
        self.ranks.call(Worker.yield_to_servers)

    def export(self, folder: Path) -> None:
        self.ranks.call(Worker.export, folder)

    def start_save(self, draft: Path) -> list[str]:
        """Gives the names of the writers that are now at work in the background."""
        return [name for names in self.ranks.call(Worker.start_save, draft) for name in names]

    def ping(self) -> None:
        self.ranks.call(Worker.ping)

    def load(self, folder: Path) -> None:
        self.ranks.call(Worker.load, folder)

    def start_profile(self) -> None:
        self.ranks.call(Worker.start_profile)

    def stop_profile(self, stem: Path) -> None:
        self.ranks.call(Worker.stop_profile, stem)

    def peak_memory(self) -> int:
        """Bytes on the fullest device."""
        return max(self.ranks.call(Worker.peak_memory))

    def save_pretrained(self, folder: Path) -> None:
        self.ranks.call(Worker.save_pretrained, folder)

    def broadcast_weights(self, endpoints: Sequence[Endpoint]) -> dict[Endpoint, str]:
        assert isinstance(self.config, Config)
        address = self.executor.places[0].address
        return self.ranks.call(
            Worker.broadcast_weights, list(endpoints), address, self.config.rollout.servers.tp
        )[0]

    def server_hosts(self) -> list[Any]:
        assert isinstance(self.config, Config)
        return server_hosts(self.config.rollout, self.executor.places, self.cluster)

    def generate(self, requests: Sequence[Request]) -> Iterator[list[tuple[int, Completion]]]:
        """Groups are dealt to the ranks in turn. Completions come with their requests' indices."""
        shares: list[list[int]] = [[] for _ in range(self.executor.size)]
        for _, group in groupby(range(len(requests)), lambda index: requests[index].prompt):
            min(shares, key=len).extend(group)
        sent = _essentials(requests)
        calls = [Call(Worker.start_sampling, [sent[index] for index in share]) for share in shares]
        self.ranks.call_each(calls, collective=False)
        done: dict[int, Episode] = {}
        for rank, completions in self.ranks.drain(Worker.sample):
            ended = [(shares[rank][place], completion) for place, completion in completions]
            done |= {index: Episode(requests[index].prompt, completion.ids) for index, completion in ended}
            yield ended
        self._warn_of_failures()
        self.flops += self.counters[ACTOR]([done[index] for index in sorted(done)])


def _essentials[T: (Episode, Request)](items: Sequence[T]) -> list[T]:
    """Copies whose prompts hold only what a model reads."""
    prompts = {item.prompt: Prompt(item.prompt.ids, item.prompt.images, item.prompt.row) for item in items}
    return [replace(item, prompt=prompts[item.prompt]) for item in items]


def _user_sources(config: RunConfig) -> dict[str, bytes]:
    paths = [
        *config.model.families,
        *([split_function(config.algorithm.loss)[0]] if isinstance(config, Config) else []),
    ]
    return {path: Path(path).read_bytes() for path in paths if path.endswith(".py")}
