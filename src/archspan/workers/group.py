"""The controller's handle on all ranks. It divides the work among them and puts the results together."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Self

from archspan.algorithms.estimation import Advantages
from archspan.algorithms.measures import Numbers
from archspan.algorithms.stored import ScoredBatch
from archspan.batch.episode import Episode
from archspan.batch.handles import Handle, LocalRef, Put, Ref, add_column
from archspan.batch.planning import CPU_FILL, plan
from archspan.batch.size import Size
from archspan.bridge import AutoBridge
from archspan.config.schema import ClusterConfig, Config, RunConfig
from archspan.engine.protocol import Loss
from archspan.errors import RunError, UserError
from archspan.rollout.request import Completion, Request
from archspan.rollout.servers.replica import Site
from archspan.rollout.servers.teacher import TeacherServer
from archspan.rollout.serving import Served
from archspan.weights.transport import Failures, Parcel, Receiver, Transport
from archspan.workers import ray_store
from archspan.workers.diagnosis import NotFinite
from archspan.workers.executor import Call
from archspan.workers.launcher import Launcher
from archspan.workers.memory import MemoryPlan, MemoryPlanner
from archspan.workers.passes import Pass, PassResult, Share
from archspan.workers.placement import server_sites
from archspan.workers.rank_groups import RankGroups, warn_of_failures
from archspan.workers.roles import ACTOR, REWARD_MODEL, Role, group_roles
from archspan.workers.rollout_hosts import Caller, exchange
from archspan.workers.stopwatch import RankTimes
from archspan.workers.updates import Update, Watcher, write_part
from archspan.workers.user_files import UserFiles
from archspan.workers.worker import Worker


@dataclass(frozen=True)
class RankStep:
    """What a rank did in a step."""

    group: str  # of ranks, by the name of its first role
    rank: int
    stage: int
    replica: int
    times: RankTimes
    replica_flops: float  # of its replica's forward passes
    matmul_rate: float | None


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
        user_files: UserFiles | None = None,
    ) -> None:
        """Every rank must see the file `shared`. `cluster` and `user_files` stand in for the config's.

        Without a `planner`, memory is planned for the longest prompt that the config allows. `on_choice`
        is called before the models are built, which is when a job that is too large fails.
        """
        self.planner = planner or MemoryPlanner(config, roles, bridges, config.data.max_prompt_tokens)
        self.config, self.roles = config, roles
        self.cluster = cluster or config.cluster
        self.architectures = {role: bridge.architecture for role, bridge in bridges.items()}
        self.unreachable: set[int] = set()  # the serials of rollout workers that a sampler has lost
        self.flops = 0.0  # since these ranks started
        self.replica_flops: dict[tuple[str, int], float] = defaultdict(float)  # of each role, in this step
        self.actor_version = 0  # its updates since these ranks started
        self.user_files = user_files or UserFiles.of(config)
        self.watcher: Watcher | None = None

        groups = group_roles(roles)
        asks_for_workers = isinstance(config, Config) and config.rollout.workers != "auto"
        self.launcher = Launcher(
            self.cluster,
            config.trainer.worker_timeout_s,
            devices=sum(group.layout.ranks for group in groups if group.reserves_devices),
            needs_ray=len(groups) > 1 or asks_for_workers,
        )
        self.ray = self.launcher.ray  # None if nothing uses Ray
        self.put: Put = ray_store.put if self.ray else LocalRef
        try:
            self.groups = RankGroups(self.launcher, groups)
            device, self.dtype = self.groups.probe(
                config.model.dtype, shared if self.cluster.address else None
            )
            self.choice = self.planner.choose(device, self.dtype)
            on_choice(self.choice)
            self.hardware = self.groups.build(config, self.user_files, self.choice, self.dtype, self.put)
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

    def store(self, episodes: Sequence[Episode]) -> list[Handle]:
        """For episodes that the controller has made. Each is stored apart, so that a rank fetches only its own."""
        return [
            Handle(self.put([replace(episode, prompt=episode.prompt.model_inputs())]), 0, episode.size())
            for episode in episodes
        ]

    def forward(self, role: str, handles: Sequence[Handle], request: Pass) -> list[Numbers]:
        """Gives what was measured, in the order of `handles`. A column that is kept is added to them."""
        if role == REWARD_MODEL:  # it has its own template and tokenizer, so only now are its lengths known
            longest = max((handle.size.longest_sequence for handle in handles), default=0)
            limit = self.architectures[role].max_positions
            if longest > limit:
                raise UserError(
                    f"An episode is {longest} tokens to the reward model, which has {limit:.0f} "
                    "positions. Lower rollout.max_new_tokens or data.max_prompt_tokens."
                )
        result = self._spread(
            role, handles, request, lambda share: Call(Worker.forward, role, share, request)
        )
        self.flops += result.forward_flops
        return result.numbers

    def update(
        self, role: str, handles: Sequence[Handle], request: Pass, loss: Loss, lr: float
    ) -> PassResult:
        if role == ACTOR:
            self.actor_version += 1
        update = Update(role, [handle.with_columns(request.reads) for handle in handles], request, loss, lr)
        if self.watcher:
            self.watcher.before_update(update)
        result = self._spread(
            role, handles, request, lambda share: Call(Worker.update, role, share, request, loss, lr)
        )
        # The backward pass has a matmul for the inputs' gradient, and one for the weights' if they are trained.
        self.flops += (2 if self.roles[role].lora else 3) * result.forward_flops
        update.result = result
        if self.watcher:
            self.watcher.after_update(update)
        return result

    def diagnose(self, role: str, handles: Sequence[Handle], request: Pass, loss: Loss) -> NotFinite:
        """What is not finite in that update, which is not applied. Episodes are in the order of `handles`."""
        layout = self.roles[role].layout
        planned = self._plan(role, [handle.size for handle in handles])
        shares = [self.put([[handles[index] for index in batch] for batch in batches]) for batches in planned]
        replicas = [layout.dp_index(rank) for rank in range(layout.ranks)]
        calls = [Call(Worker.diagnose, role, shares[replica], request, loss) for replica in replicas]
        results = self.groups.use(role).call_each(calls)
        episodes: dict[int, list[str]] = {}
        for replica, result in zip(replicas, results, strict=True):
            if result.episodes:
                episodes.update(zip(chain.from_iterable(planned[replica]), result.episodes, strict=True))
        return NotFinite(
            [episodes[index] for index in range(len(handles))],
            sorted({name for result in results for name in result.weights}),
            sorted({name for result in results for name in result.gradients}),
        )

    def write_batch(self, handles: Sequence[Handle], stem: Path) -> tuple[list[Path], list[int]]:
        """The actor's ranks write a file each, or the controller does if they are stuck. Gives those, and the rows."""
        size = max(1, math.ceil(len(handles) / self.roles[ACTOR].layout.ranks))
        parts = {
            stem.with_name(f"{stem.name}_part_{number}.safetensors"): list(part)
            for number, part in enumerate(batched(handles, size))
        }
        if self.broken:
            results = [write_part(path, part) for path, part in parts.items()]
        else:
            calls = [Call(Worker.write_part, path, part) for path, part in parts.items()]
            results = self.groups.workers[ACTOR].call_each(calls, collective=False)
        for result in results:
            if result.error:
                raise RunError(result.error)
        return list(parts), [row for result in results for row in result.rows]

    def read_batch(self, paths: Sequence[Path]) -> list[Handle]:
        """What `write_batch` wrote, on any number of ranks."""
        handles = []
        for some_paths in batched(paths, self.roles[ACTOR].layout.ranks):
            calls = [Call(Worker.read_part, path) for path in some_paths]
            for part in self.groups.workers[ACTOR].call_each(calls, collective=False):
                handles += part
        return handles

    def _spread(
        self,
        role: str,
        handles: Sequence[Handle],
        request: Pass,
        call: Callable[[Ref[Share]], Call[Worker, PassResult]],
    ) -> PassResult:
        layout = self.roles[role].layout
        planned = self._plan(role, [handle.size for handle in handles])
        sent = [handle.with_columns(request.reads) for handle in handles]
        shares = [self.put([[sent[index] for index in batch] for batch in batches]) for batches in planned]
        ranks = self.groups.use(role)
        results = ranks.call_each([call(shares[layout.dp_index(rank)]) for rank in range(layout.ranks)])
        warn_of_failures(ranks)

        total = PassResult(grad_norm=results[0].grad_norm)
        measured: dict[int, Numbers] = {}
        for rank, result in enumerate(results):
            indices = list(chain.from_iterable(planned[layout.dp_index(rank)]))
            if result.numbers:
                measured.update(zip(indices, result.numbers, strict=True))
            result.add_columns_to([handles[index] for index in indices])
            for name, value in result.sums.items():
                total.sums[name] = total.sums.get(name, 0.0) + value
            total.forward_flops += result.forward_flops
            self.replica_flops[role, layout.dp_index(rank)] += result.forward_flops
        total.numbers = [measured[index] for index in sorted(measured)]
        return total

    def ask_teacher(self, server: TeacherServer, handles: Sequence[Handle], top_k: int) -> None:
        """The actor's ranks share the requests, and its scores are added to the handles as columns."""
        count, server = self.roles[ACTOR].layout.ranks, replace(server, top_k=top_k)
        parts = [handles[rank::count] for rank in range(count)]
        shares = [self.put([[handle.with_columns(()) for handle in part]]) for part in parts]
        calls = [Call(Worker.ask_teacher, server, share) for share in shares]
        for part, result in zip(
            parts, self.groups.workers[ACTOR].call_each(calls, collective=False), strict=True
        ):
            result.add_columns_to(part)

    def _plan(self, role: str, sizes: list[Size]) -> list[list[list[int]]]:
        layout = self.roles[role].layout
        budget = int(self.choice.engine(role).max_tokens_per_microbatch)
        fill = CPU_FILL * layout.tp * layout.cp if self.hardware[0].device == "cpu" else None
        return plan(
            sizes, layout.dp, budget, layout.microbatch_multiple, fill, self.architectures[role].fixed_up_to
        )

    def add_advantages(self, batch: ScoredBatch) -> Advantages:
        """To the batch's handles, and value targets if it has values. One rank sees the whole batch."""
        assert isinstance(self.config, Config)
        ranks = self.groups.workers[ACTOR]
        advantages, columns = ranks.call_first(Worker.estimate_advantages, batch, self.config.algorithm)
        for name, stored in columns.items():
            add_column(batch.handles, name, stored)
        if advantages.per_episode is not None:
            for handle, advantage in zip(batch.handles, advantages.per_episode.tolist(), strict=True):
                handle.constants["advantages"] = advantage
        return advantages

    def refresh_sampler(self, version: int) -> None:
        self.groups.use(ACTOR).call(Worker.refresh_sampler, version)

    def release_sampler(self) -> None:
        self.groups.workers[ACTOR].call(Worker.release_sampler)

    def yield_to_servers(self, keep_weights: bool = False) -> None:
        self.groups.use(ACTOR).call(Worker.yield_to_servers, keep_weights)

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

    def start_timing(self) -> None:
        """Each rank counts from this call, so no two machines' clocks are compared."""
        self.replica_flops.clear()
        for ranks in self.groups.workers.values():
            ranks.call(Worker.start_timing)

    def stop_timing(self) -> list[RankStep]:
        """One group at a time, since groups may share the devices whose rate is measured."""
        steps = []
        for name, group in self.groups.groups.items():
            layout = group.layout
            for rank, (times, rate) in enumerate(self.groups.workers[name].call(Worker.stop_timing)):
                stage, replica = rank // (layout.ranks // layout.pp), layout.dp_index(rank)
                flops = sum(self.replica_flops[role, replica] for role in group.roles)
                steps.append(RankStep(name, rank, stage, replica, times, flops, rate))
        return steps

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

    @property
    def address(self) -> str:
        return self.groups.actor_places[0].address

    def server_sites(self) -> list[Site]:
        assert isinstance(self.config, Config)
        return server_sites(self.config.rollout, self.groups.actor_places, self.groups.places, self.cluster)

    def nccl_settings(self) -> dict[str, str]:
        return self.groups.workers[ACTOR].call_first(Worker.nccl_settings)

    def save_for_servers(self, folder: Path, with_weights: bool) -> None:
        self.groups.use(ACTOR).call(Worker.save_for_servers, folder, with_weights)

    def use_transport(self, transport: Transport) -> None:
        self.groups.workers[ACTOR].call(Worker.use_transport, transport)

    def send_weights(self, parcel: Parcel, receivers: Sequence[Receiver]) -> Failures:
        return self.groups.use(ACTOR).call(Worker.send_weights, parcel, list(receivers))[0]

    @property
    def samplers(self) -> int:
        """How many built-in ones there are, if the run has any."""
        return self.roles[ACTOR].layout.ranks // self._sampler_ranks

    @property
    def _sampler_ranks(self) -> int:
        assert isinstance(self.config, Config)
        return self.config.rollout.tp

    def connect_sampler(self, index: int, count: int, serial: int, caller: Caller) -> None:
        """To one of `count` rollout workers. Groups are dealt to both in turn, so only some ever meet."""
        period = math.gcd(count, self.samplers)
        calls = []
        for rank in range(self.roles[ACTOR].layout.ranks):
            sampler, place = divmod(rank, self._sampler_ranks)
            if place == 0 and (sampler - index) % period == 0:
                calls.append(Call(Worker.connect_sampler, index, serial, partial(exchange, caller, sampler)))
            else:
                calls.append(Call(Worker.ping))
        self.groups.workers[ACTOR].call_each(calls, collective=False)

    def sample(self, is_done: Callable[[], bool]) -> Iterator[bool]:
        """What a sampler has begun by then goes on at the next call, under whatever weights it then has."""
        ranks = self.groups.use(ACTOR)
        sampling: set[int] = set()

        def again(served: Served) -> bool:
            return not is_done()

        for rank, served in ranks.repeat(Worker.sample, again, together=self._sampler_ranks):
            self.flops += served.flops
            self.unreachable.update(served.unreachable)
            yield served.has_sampled or bool(sampling)
            if served.has_more:
                sampling.add(rank)
            else:
                sampling.discard(rank)
        warn_of_failures(ranks)

    def probe(self, requests: Sequence[Request]) -> list[Completion]:
        prompt = requests[0].prompt.model_inputs()
        sent = [replace(request, prompt=prompt) for request in requests]
        calls = [Call(Worker.probe, sent)] * self._sampler_ranks
        return self.groups.use(ACTOR).call_each(calls, collective=len(calls) > 1)[0]
