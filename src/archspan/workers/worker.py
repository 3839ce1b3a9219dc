"""One rank: its share of every model, and a sampler. The controller calls these methods.

The controller imports this module to name them, so Megatron is imported only by a worker that uses it.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from archspan.algorithms.stored import ScoredBatch
from archspan.batch.archive import read_episodes
from archspan.batch.handles import Handle, Put, Ref, handles_of
from archspan.config.algorithm import AlgorithmConfig
from archspan.config.schema import Config, RunConfig
from archspan.device import current_device, dtype_name
from archspan.engine.fsdp import FsdpEngine
from archspan.engine.protocol import Engine, Head, Loss
from archspan.errors import RunError
from archspan.files import import_file, make_shared_folder, wait_until_visible
from archspan.ops import forms
from archspan.plugins.archspan_link import nccl_settings
from archspan.rollout.own_cache import OwnCacheSampler
from archspan.rollout.request import Completion, Request, Sampling
from archspan.rollout.sampler import Sampler, SamplerSettings
from archspan.rollout.servers.teacher import TeacherServer
from archspan.rollout.serving import Exchange, SamplingLoop, Served
from archspan.weights.transport import Actor, Failures, Parcel, Receiver, Transport
from archspan.workers import hardware
from archspan.workers.diagnosis import NotFinite, diagnose
from archspan.workers.engines import build_engine, init_process_groups
from archspan.workers.executor import explaining_memory
from archspan.workers.flops import FlopCounter
from archspan.workers.passes import (
    Pass,
    PassResult,
    Share,
    StoredAdvantages,
    estimate_advantages,
    fetch_share,
    reduce_result,
)
from archspan.workers.roles import ACTOR, Role
from archspan.workers.samplers import build_sampler
from archspan.workers.stopwatch import RankTimes, Stopwatch
from archspan.workers.updates import WrittenPart, write_part
from archspan.workers.user_files import UserFiles
from archspan.workers.warm_up import warm_up_engine, warm_up_sampler

SAMPLING_ADVICE = "Lower rollout.cache_gib, raise rollout.tp, or set engine.offload."
CALLS_A_SECOND = 1000  # from all idle samplers together, which the controller must keep up with
PATIENCE_S = 30  # of an idle sampler with a rollout worker that does not answer


class Worker:
    def __init__(
        self, config: RunConfig, files: UserFiles, roles: dict[str, Role], dtype: torch.dtype, put: Put
    ) -> None:
        """The roles have one layout, and no `auto` left in their engines' settings."""
        hardware.keep_freed_memory()
        for path in files.install(config).model.families:
            import_file(Path(path))
        self.dtype, self.layout = dtype, next(iter(roles.values())).layout
        backends = {role.engine.backend for role in roles.values()}
        init_process_groups(backends, self.layout, config.trainer.worker_timeout_s)
        self.bridges = {name: role.open() for name, role in roles.items()}
        self.put = put
        self.count_flops = {name: FlopCounter(bridge.architecture) for name, bridge in self.bridges.items()}
        self.shares_gpu = (
            isinstance(config, Config) and config.rollout.shares_gpus and torch.cuda.is_available()
        )
        self.engines: dict[str, Engine] = {}
        for name, role in roles.items():
            self._offload_engines()
            self.engines[name] = build_engine(
                self.bridges[name], dtype, role.engine, role.optim, role.is_frozen
            )
        self.stopwatch = Stopwatch()
        for engine in self.engines.values():
            for chunk in engine.chunks:
                self.stopwatch.time_passes(chunk)
        self.trained = [name for name, role in roles.items() if role.optim]
        self.replays_routes = isinstance(config, Config) and config.rollout.router_replay
        self.actor_version = 0  # its updates since this rank started
        self.sampler_version: int | None = None
        self.has_sampler = False
        if ACTOR in roles and isinstance(config, Config) and config.rollout.backend == "builtin":
            self.has_sampler = True
            self.sampler = self._build_sampler(config, roles[ACTOR])
            patience_s = min(PATIENCE_S, config.rollout.agent_timeout_s)
            self.sampling = SamplingLoop(self.sampler, self.count_flops[ACTOR].of_sampler, patience_s)
            self.warm_up_sampling = Sampling(top_p=min(config.rollout.top_p, config.rollout.val_top_p))

    def _build_sampler(self, config: Config, actor: Role) -> Sampler:
        rollout = config.rollout
        max_tokens = config.data.max_prompt_tokens + rollout.max_new_tokens
        settings = SamplerSettings(
            rollout.cache_gib,
            max_tokens,
            rollout.cuda_graphs,
            actor.spare_ids,
            router_replay=rollout.router_replay,
        )
        return build_sampler(self.bridges[ACTOR].architecture, self._switch_to(ACTOR), settings, rollout.tp)

    def describe(self) -> hardware.Hardware:
        kind = current_device().type
        name = torch.cuda.get_device_name() if kind == "cuda" else ""
        return hardware.Hardware(kind, dtype_name(self.dtype), hardware.matrix_rate(self.dtype), name)

    def notes(self) -> list[str]:
        """On what runs more slowly than it might."""
        notes = []
        for role, engine in self.engines.items():
            if isinstance(engine, FsdpEngine) and not engine.model.mode.is_packed:
                notes.append(f"The {role} ({self.bridges[role].architecture.name}) {engine.model.mode}")
        if self.has_sampler and isinstance(self.sampler, OwnCacheSampler):
            notes.append("The sampler uses the model's own cache, and batches only prompts of equal length.")
        return notes

    def warm_up(self) -> None:
        for role, bridge in self.bridges.items():
            warm_up_engine(self._switch_to(role), bridge.blueprint, self.layout, role in self.trained)
        if self.has_sampler:
            self.refresh_sampler(0)
            self._offload_engines()
            warm_up_sampler(self.sampler, self.warm_up_sampling)
            self.release_sampler()
        torch.cuda.empty_cache()

    def new_failures(self) -> list[str]:
        return forms.new_failures()

    def peak_memory(self) -> int:
        return hardware.peak_memory()

    def start_timing(self) -> None:
        self.stopwatch.start()

    def stop_timing(self) -> tuple[RankTimes, float | None]:
        """And the device's matmul rate just now, if there are other ranks to compare it with."""
        times = self.stopwatch.stop()
        return times, hardware.present_rate(self.dtype) if self.layout.ranks > 1 else None

    def _offload_engines(self, keep: str | None = None) -> None:
        for role, engine in self.engines.items():
            if role != keep:
                engine.offload()

    def _switch_to(self, role: str) -> Engine:
        """The other roles leave the device. This one stays until something else needs the room."""
        self._offload_engines(keep=role)
        return self.engines[role]

    def release_device(self) -> int:
        """For another process, which cannot use memory that torch has cached. Gives the bytes that stay."""
        self._offload_engines()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated()

    def yield_to_servers(self, keep_weights: bool) -> None:
        """Servers that share the GPU are about to wake. The actor's weights may stay, to be sent."""
        if not self.shares_gpu:
            return
        for role, engine in self.engines.items():
            engine.offload(keep_weights and role == ACTOR)
        torch.cuda.ipc_collect()  # an update's buffers, which servers still had open when they were dropped
        torch.cuda.empty_cache()

    def _head(self, role: str, request: Pass) -> Head:
        """Routes are the policy's, so no other model replays them."""
        is_policy = role == ACTOR and request.head.adapters
        replays = self.replays_routes or request.head.replay_routes
        return replace(request.head, replay_routes=replays and is_policy)

    @explaining_memory("forward", "Lower engine.max_tokens_per_microbatch.")
    def forward(self, role: str, share: Ref[Share], request: Pass) -> PassResult:
        microbatches = fetch_share(share.get())
        with self.stopwatch("forward"):
            result = self._switch_to(role).forward(microbatches, self._head(role, request))
        return reduce_result(result, microbatches, request, self.count_flops[role], self.put)

    @explaining_memory("update", "Lower engine.max_tokens_per_microbatch, or set engine.recompute=true.")
    def update(self, role: str, share: Ref[Share], request: Pass, loss: Loss, lr: float) -> PassResult:
        engine, microbatches = self._switch_to(role), fetch_share(share.get())
        with self.stopwatch("update"):
            result = engine.forward_backward(microbatches, self._head(role, request), loss)
            result.grad_norm = engine.step(lr)
        if role == ACTOR:
            self.actor_version += 1
        return reduce_result(result, microbatches, request, self.count_flops[role], self.put)

    def diagnose(self, role: str, share: Ref[Share], request: Pass, loss: Loss) -> NotFinite:
        head, like = self._head(role, request), self.bridges[role].exported(torch.float32)
        return diagnose(self._switch_to(role), fetch_share(share.get()), head, loss, like)

    def write_part(self, path: Path, handles: list[Handle]) -> WrittenPart:
        return write_part(path, handles)

    def read_part(self, path: Path) -> list[Handle]:
        episodes = read_episodes(path)
        return handles_of(self.put(episodes), [episode.size() for episode in episodes])

    def ask_teacher(self, server: TeacherServer, share: Ref[Share]) -> PassResult:
        [episodes] = fetch_share(share.get())
        if not episodes:
            return PassResult()
        columns = server.columns(episodes)
        return PassResult(columns=self.put(columns), column_names=tuple(columns))

    def estimate_advantages(self, batch: ScoredBatch, config: AlgorithmConfig) -> StoredAdvantages:
        return estimate_advantages(batch, config, self.put)

    def refresh_sampler(self, version: int) -> None:
        self.sampler.version = version
        self.sampler.drop_cache()  # before the actor needs the room
        actor = self._switch_to(ACTOR)
        actor.start_offload()  # the step's updates are done, and the copies overlap the export
        with self.stopwatch("sync"):
            self.sampler.load_weights(self._versioned(actor.export_weights(self.sampler.model.wanted())))

    def release_sampler(self) -> None:
        self.sampler.release()

    def _versioned[T](self, weights: Iterator[T]) -> Iterator[T]:
        """The sampler has the actor's version once it has taken the last tensor."""
        yield from weights
        self.sampler_version = self.actor_version

    def nccl_settings(self) -> dict[str, str]:
        return nccl_settings(current_device())

    def save_for_servers(self, folder: Path, with_weights: bool) -> None:
        """What they start from."""
        bridge = self.bridges[ACTOR]
        wanted = bridge.served(self.dtype) if with_weights else {}
        bridge.save(self._switch_to(ACTOR).export(wanted, merge=True), folder, self.dtype)

    def use_transport(self, transport: Transport) -> None:
        self.transport = transport

    @explaining_memory("a weight update", "Lower rollout.servers.memory_fraction, or set engine.offload.")
    def send_weights(self, parcel: Parcel, receivers: list[Receiver]) -> Failures:
        leaders = [self.layout.stage_leader(rank) for rank in range(self.layout.ranks)]
        actor = Actor(self._switch_to(ACTOR), self.bridges[ACTOR], leaders)
        with self.stopwatch("sync"):
            return self.transport.send(actor, parcel, receivers)

    def connect_sampler(self, index: int, serial: int, exchange: Exchange) -> None:
        self.sampling.connect(index, serial, exchange)

    @explaining_memory("sample", SAMPLING_ADVICE)
    def sample(self) -> Served:
        start = self.stopwatch.mark()
        served = self.sampling.serve(self._prepare_to_sample, self.layout.ranks / CALLS_A_SECOND)
        if served.has_sampled:
            self.stopwatch.add("sample", start)
        return served

    @explaining_memory("sample", SAMPLING_ADVICE)
    def probe(self, requests: list[Request]) -> list[Completion]:
        self._prepare_to_sample()
        with self.stopwatch("probe"):
            completions = [completion for ended in self.sampler.generate(requests) for _, completion in ended]
        self.sampler.drop_cache()  # the trainer scores them next
        return completions

    def _prepare_to_sample(self) -> None:
        if self.sampler_version != self.actor_version:
            raise RunError(
                f"The sampler missed a weight update: it has version {self.sampler_version}, and the "
                f"trainer has version {self.actor_version}."
            )
        self._offload_engines()

    def start_save(self, draft: Path) -> list[str]:
        return [self._switch_to(role).start_save(draft / role) for role in self.trained]

    def ping(self) -> None:
        """An answer shows that this rank is alive."""

    def load(self, folder: Path) -> None:
        for role in self.trained:
            self._switch_to(role).load(wait_until_visible(folder / role))
        self.sampler_version = None

    def export(self, folder: Path) -> None:
        """The run's final model. Only float32 holds all of a merged adapter."""
        dtype = torch.float32 if self.bridges[ACTOR].architecture.lora else self.dtype
        self._switch_to(ACTOR).save_pretrained(folder, dtype)

    def start_profile(self) -> None:
        self.profiler = torch.profiler.profile(activities=torch.profiler.supported_activities())
        self.profiler.start()

    def stop_profile(self, stem: Path) -> None:
        self.profiler.stop()
        make_shared_folder(stem.parent)
        self.profiler.export_chrome_trace(f"{stem}_rank_{dist.get_rank()}.json.gz")
        del self.profiler
