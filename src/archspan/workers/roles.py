"""Which models a run needs, and on which ranks each one lives."""

from dataclasses import dataclass, replace
from pathlib import Path

from archspan.bridge import AutoBridge, hub
from archspan.bridge.base import first_without_family, read_architecture
from archspan.bridge.chat_defaults import ChatDefaults
from archspan.bridge.folder import ADAPTER_WEIGHTS, locate, read_json
from archspan.bridge.lora import Lora
from archspan.bridge.source import Source
from archspan.config.engine import EngineConfig, RoleConfig
from archspan.config.layout import Layout
from archspan.config.preferences import DpoConfig, RewardModelConfig
from archspan.config.schema import Config, OptimConfig, ReferenceConfig, RunConfig
from archspan.engine.memory import Model
from archspan.errors import UserError

ACTOR, REFERENCE, CRITIC, REWARD_MODEL = "actor", "reference", "critic", "reward model"
TEACHER = "teacher"  # the section of every teacher's role
HUB_COMMITS = "hub_commits.json"  # in a run folder
ROUTERS = (".router.", ".gate.")  # parts of their keys


@dataclass(frozen=True)
class Role:
    path: str
    layout: Layout
    engine: EngineConfig
    section: str | None = None  # of the config, which has its `parallel`, `engine` and `placement`
    is_separate: bool = False  # it has devices of its own
    optim: OptimConfig | None = None  # None if it is not trained
    value_head: bool = False
    as_classifier: bool = False  # a language model becomes a sequence classifier
    lora: Lora | None = None
    frozen: tuple[str, ...] = ()  # parts of the keys of tensors that are not trained
    spare_ids: tuple[int, ...] = ()  # embeddings that the tokenizer has no token for
    chat_defaults: ChatDefaults | None = None
    older: Path | None = None  # a checkpoint in the run folder from before its model had a family

    @property
    def form(self) -> tuple[bool, Lora | None, bool, Path | None, bool]:
        """The arguments with which its architecture is read."""
        any_family = self.engine.backend == "fsdp"
        return self.value_head, self.lora, any_family, self.older, self.as_classifier

    def open(self) -> AutoBridge:
        bridge = AutoBridge.from_pretrained(self.path, *self.form)
        bridge.chat_defaults = self.chat_defaults
        if ROUTERS[0] in self.frozen:
            keys = "\n".join(weight.key for weight in bridge.architecture.weights)
            if ".experts." in keys and not any(part in keys for part in ROUTERS):
                raise UserError(
                    f"model.freeze_router: {self.path} has no module named router or gate to freeze."
                )
        return bridge

    def is_frozen(self, key: str) -> bool:
        if self.optim is None or any(part in key for part in self.frozen):
            return True
        return self.lora is not None and ".lora_" not in key and not key.startswith("score.")


class Catalog:
    """The roles' models, each read once, and without its weights."""

    def __init__(self) -> None:
        self._sources: dict[str, Source] = {}
        self._models: dict[tuple[object, ...], Model] = {}

    def source(self, path: str) -> Source:
        if path not in self._sources:
            source = self._sources[path] = Source(path, weights=False)
            if source.adapter_folder and not (source.adapter_folder / ADAPTER_WEIGHTS).exists():
                locate(path)  # only its tensors say what a hub adapter adapts
        return self._sources[path]

    def adapter_of(self, path: str) -> Lora | None:
        """An adapter that a model comes with stays apart from its weights, which in bfloat16 could not hold it."""
        adapter = self.source(path).adapter
        return Lora(adapter.rank, adapter.alpha, targets=()) if adapter else None

    def model(self, role: Role) -> Model:
        key = (role.path, role.form, role.optim is None, role.frozen)
        if key not in self._models:
            self._models[key] = Model(read_architecture(self.source(role.path), *role.form), role.is_frozen)
        return self._models[key]


def roles_of(config: RunConfig, training: bool = True, catalog: Catalog | None = None) -> dict[str, Role]:
    """The actor comes first. Without a `catalog` a run begins, and a resumed one keeps its hub commits."""
    if catalog is None:
        began_with = Path(config.trainer.output_dir, HUB_COMMITS)
        hub.begin_run(read_json(began_with) if training and began_with.is_file() else {})
        catalog = Catalog()

    def older_of(name: str) -> Path | None:
        checkpoints = Path(config.trainer.output_dir).glob(f"checkpoints/step_*/{name}")
        return first_without_family(checkpoints) if training else None

    actor = replace(_actor(config, training, catalog), older=older_of(ACTOR))
    roles = {ACTOR: actor}
    if isinstance(config, RewardModelConfig):
        return {ACTOR: replace(actor, as_classifier=True)}
    if not isinstance(config, Config | DpoConfig):
        return roles

    def role(path: str, section: str, settings: RoleConfig) -> Role:
        layout, engine = settings.parallel or config.parallel, settings.engine or config.engine
        return Role(path, layout, engine, section, is_separate=settings.placement == "separate")

    needs_reference = isinstance(config, DpoConfig) or config.algorithm.kl_coef
    if training and needs_reference and not _actor_is_its_own_reference(config, catalog):
        path = config.reference.path or config.model.path
        roles[REFERENCE] = replace(role(path, "reference", config.reference), lora=catalog.adapter_of(path))
    if isinstance(config, DpoConfig):
        return roles
    if training and config.has_critic:
        critic = role(config.critic.path or config.model.path, "critic", config.critic)
        roles[CRITIC] = replace(
            critic,
            optim=config.critic.optim,
            value_head=True,
            frozen=actor.frozen,
            older=older_of(CRITIC),
        )
    if config.reward.model:
        roles[REWARD_MODEL] = role(config.reward.model, "reward", config.reward)
    for name, teacher in config.teacher.teachers.items():
        if training and teacher.path:
            roles[name] = replace(role(teacher.path, TEACHER, teacher), lora=catalog.adapter_of(teacher.path))
            if teacher.engine is None:
                roles[name] = _on_an_engine_that_runs_it(
                    roles[name], catalog, keeps_layout=teacher.parallel is not None
                )
    return roles


def _on_an_engine_that_runs_it(teacher: Role, catalog: Catalog, keeps_layout: bool) -> Role:
    """The actor's Megatron settings describe another model. A teacher without a family goes to FSDP."""
    teacher = replace(teacher, engine=teacher.engine.model_copy(update={"megatron": {}}))
    replicas = Layout(dp=teacher.layout.ranks)
    if keeps_layout and teacher.layout != replicas:
        return teacher
    try:
        has_experts = any(catalog.model(teacher).architecture.blueprint.sparse)
    except UserError:
        engine = teacher.engine.model_copy(update={"backend": "fsdp", "recompute": False})
        return replace(teacher, layout=replicas, engine=engine)
    if not (has_experts or keeps_layout):
        return replace(teacher, layout=replace(teacher.layout, ep=1, etp=1))
    return teacher


def _actor(config: RunConfig, training: bool, catalog: Catalog) -> Role:
    model = config.model
    frozen: list[str] = []
    if model.freeze_router:
        frozen += ROUTERS
    if model.freeze_vision:
        frozen.append("vision.")
    lora = catalog.adapter_of(model.path)
    if training and model.lora.rank:
        targets = tuple(model.lora.targets) if model.lora.targets else None
        lora = Lora(model.lora.rank, model.lora.alpha, targets, config.trainer.seed, model.lora.init)
    optim = config.optim if training else None
    return Role(model.path, config.parallel, config.engine, optim=optim, lora=lora, frozen=tuple(frozen))


def _actor_is_its_own_reference(config: Config | DpoConfig, catalog: Catalog) -> bool:
    """It is, with its new adapters turned off, unless the config asks for another."""
    has_new_adapters = config.model.lora.rank > 0 and catalog.adapter_of(config.model.path) is None
    return has_new_adapters and config.reference == ReferenceConfig()


@dataclass(frozen=True)
class RoleGroup:
    """Roles that live in the same rank processes, since Megatron has one layout in a process."""

    roles: dict[str, Role]
    layout: Layout
    is_separate: bool

    @property
    def name(self) -> str:
        return next(iter(self.roles))

    @property
    def is_trained(self) -> bool:
        return any(role.optim for role in self.roles.values())

    @property
    def reserves_devices(self) -> bool:
        """Any other group sits on the first of the actor's devices."""
        return self.is_separate or ACTOR in self.roles


def group_roles(roles: dict[str, Role]) -> list[RoleGroup]:
    """The actor's group comes first."""
    groups: list[RoleGroup] = []
    for name, role in roles.items():
        alike = [group for group in groups if group.layout == role.layout and not group.is_separate]
        if alike and not role.is_separate:
            alike[0].roles[name] = role
        else:
            groups.append(RoleGroup({name: role}, role.layout, role.is_separate))
    return groups


def require_room_on_gpus(roles: dict[str, Role]) -> None:
    """NCCL refuses two ranks of one group on the same GPU."""
    gpus = roles[ACTOR].layout.ranks
    for name, role in roles.items():
        if not role.is_separate and role.layout.ranks > gpus:
            raise UserError(
                f"The {name}'s layout ({role.layout}) has {role.layout.ranks} ranks, and the actor has {gpus} "
                f"GPU(s) to share. Shrink {role.section}.parallel, or set {role.section}.placement=separate."
            )
