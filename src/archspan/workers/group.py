"""The controller's handle on all ranks. It divides the work among them and puts the results together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Self

from archspan.batch.episode import Episode, Prompt
from archspan.batch.planning import CPU_FILL, plan
from archspan.bridge import AutoBridge
from archspan.config.schema import ClusterConfig, Config, RunConfig
from archspan.engine.protocol import Head, Loss, Microbatches, Result, Tensors
from archspan.errors import UserError
from archspan.rollout.request import Completion, Request
from archspan.rollout.servers.endpoint import Endpoint
from archspan.rollout.servers.host import Host
from archspan.workers.executor import Call
from archspan.workers.flops import FlopCounter
from archspan.workers.launcher import Launcher
from archspan.workers.memory import MemoryPlan, MemoryPlanner
from archspan.workers.placement import RemoteHost, server_hosts
from archspan.workers.rank_groups import RankGroups, warn_of_failures
from archspan.workers.roles import ACTOR, REWARD_MODEL, Role, group_roles
from archspan.workers.user_files import UserFiles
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
        on_choice: Callable[[MemoryPlan], None] = lambda choice: None,
        rollout_workers: int = 0,
    ) -> None:
        """Every rank must see the file `shared`. `cluster` stands in for the config's.

        Without a `planner`, memory is planned for the longest prompt that the config allows. `on_choice`
        is called before the models are built, which is when a job that is too large fails. With
        `rollout_workers`, even a lone rank runs on Ray, and a private Ray has a CPU for each of them.
        """
        planner = planner or MemoryPlanner(config, roles, bridges, config.data.max_prompt_tokens)
        self.config, self.roles = config, roles
        self.cluster = cluster or config.cluster
        self.counters = {role: FlopCounter(bridge.architecture) for role, bridge in bridges.items()}
        self.max_positions = {role: bridge.architecture.max_positions for role, bridge in bridges.items()}
        self.flops = 0.0
        self.actor_version = 0  # its updates since these ranks started
        self.user_files = UserFiles.of(config)

        groups = group_roles(roles)
        self.launcher = Launcher(
            self.cluster,
            config.trainer.worker_timeout_s,
            devices=sum(group.layout.ranks for group in groups if group.reserves_devices),
            needs_ray=len(groups) > 1 or rollout_workers > 0,
            spare_cpus=rollout_workers,
        )
        self.ray = self.launcher.ray  # None if nothing uses Ray
        try:
            self.groups = RankGroups(self.launcher, groups)
            device, self.dtype = self.groups.probe(
                config.model.dtype, shared if self.cluster.address else None
            )
            self.choice = planner.choose(device, self.dtype)
            on_choice(self.choice)
            self.hardware = self.groups.build(config, self.user_files, self.choice, self.dtype)
        except BaseException:
            self.launcher.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.launcher.close()

    @property
    def broken(self) -> bool:
        """After a failure, some ranks may be stuck in a collective."""
        return self.groups.broken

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
        layout, sent = self.roles[role].layout, _essentials(episodes)
        budget = int(self.choice.engine(role).max_tokens_per_microbatch)
        fill = CPU_FILL * layout.tp * layout.cp if self.hardware[0].device == "cpu" else None
        sizes, shared_up_to = [episode.size() for episode in sent], self.counters[role].shared_up_to
        planned = plan(sizes, layout.dp, budget, layout.microbatch_multiple, fill, shared_up_to)
        shares = [[[sent[index] for index in batch] for batch in share] for share in planned]
        rank_shares = [shares[layout.dp_index(rank)] for rank in range(layout.ranks)]
        ranks = self.groups.use(role)
        results = ranks.call_each([call(share) for share in rank_shares])
        warn_of_failures(ranks)

        total = Result(grad_norm=results[0].grad_norm)
        outputs: dict[Episode, Tensors] = {}
        for share, result in zip(rank_shares, results, strict=True):
            if result.outputs:
                outputs.update(zip(chain.from_iterable(share), result.outputs, strict=True))
            for name, value in result.sums.items():
                total.sums[name] = total.sums.get(name, 0.0) + value
        total.outputs = [outputs[episode] for episode in sent]
        self.flops += passes * sum(self.counters[role](batch) for share in shares for batch in share)
        return total

    def refresh_sampler(self) -> None:
        self.groups.use(ACTOR).call(Worker.refresh_sampler)

    def yield_to_servers(self) -> None:
        self.groups.use(ACTOR).call(Worker.yield_to_servers)

    def export(self, folder: Path) -> None:
        self.groups.use(ACTOR).call(Worker.export, folder)

    def start_save(self, draft: Path) -> list[str]:
        """Gives the names of the writers that are now at work in the background."""
        writers = []
        for ranks in self.groups.use_trained():
            for names in ranks.call(Worker.start_save, draft):
                writers += names
        return writers

    def ping(self) -> None:
        for ranks in self.groups.workers.values():
            ranks.call(Worker.ping)

    def load(self, folder: Path) -> None:
        for ranks in self.groups.use_trained():
            ranks.call(Worker.load, folder)

    def start_profile(self) -> None:
        for ranks in self.groups.workers.values():
            ranks.call(Worker.start_profile)

    def stop_profile(self, stem: Path) -> None:
        """The ranks of other groups than the actor's add their group's name to the stem."""
        for name, ranks in self.groups.workers.items():
            suffix = "" if name == ACTOR else f"_{name.replace(' ', '_')}"
            ranks.call(Worker.stop_profile, stem.with_name(stem.name + suffix))

    def peak_memory(self) -> int:
        """Bytes on the fullest device."""
        return self.groups.peak_memory()

    def save_pretrained(self, folder: Path) -> None:
        self.groups.use(ACTOR).call(Worker.save_pretrained, folder)

    def broadcast_weights(self, endpoints: Sequence[Endpoint]) -> dict[Endpoint, str]:
        assert isinstance(self.config, Config)
        address = self.groups.actor_places[0].address
        return self.groups.use(ACTOR).call(
            Worker.broadcast_weights, list(endpoints), address, self.config.rollout.servers.tp
        )[0]

    def server_hosts(self) -> list[Host | RemoteHost]:
        assert isinstance(self.config, Config)
        return server_hosts(self.config.rollout, self.groups.actor_places, self.groups.places, self.cluster)

    def generate(self, requests: Sequence[Request]) -> Iterator[list[tuple[int, Completion]]]:
        """Groups are dealt to the ranks in turn. Completions come with their requests' indices."""
        ranks = self.groups.use(ACTOR)
        shares: list[list[int]] = [[] for _ in range(ranks.executor.size)]
        for _, group in groupby(range(len(requests)), lambda index: requests[index].prompt):
            min(shares, key=len).extend(group)
        sent = _essentials(requests)
        calls = [Call(Worker.start_sampling, [sent[index] for index in share]) for share in shares]
        ranks.call_each(calls, collective=False)
        done: dict[int, Episode] = {}
        for rank, completions in ranks.drain(Worker.sample):
            ended = [(shares[rank][place], completion) for place, completion in completions]
            done |= {index: Episode(requests[index].prompt, completion.ids) for index, completion in ended}
            yield ended
        warn_of_failures(ranks)
        self.flops += self.counters[ACTOR]([done[index] for index in sorted(done)])


def _essentials[T: (Episode, Request)](items: Sequence[T]) -> list[T]:
    """Copies whose prompts hold only what a model reads."""
    prompts = {item.prompt: Prompt(item.prompt.ids, item.prompt.images, item.prompt.row) for item in items}
    return [replace(item, prompt=prompts[item.prompt]) for item in items]
