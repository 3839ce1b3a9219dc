"""The layouts and samplers that a search goes through. The product's own checks say which of them can run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from archspan.bridge.architecture import Architecture
from archspan.config.layout import Layout
from archspan.config.rollout import RolloutConfig
from archspan.errors import UserError
from archspan.modeling.kinds.attention import Attention
from archspan.modeling.kinds.gated import GatedDeltaNet
from archspan.planning.overrides import Settings
from archspan.rollout.sampler.model import require_splittable
from archspan.rollout.servers.choice import require_quantizable
from archspan.workers.executor import Place
from archspan.workers.placement import replica_places

FEWEST_CP_TOKENS = 2048  # of the longest episode, on a context-parallel rank
VIRTUAL_STAGES = (2, 3, 4)
MOST_SAMPLER_NODES = 8
# The smallest first. A shared GPU also holds the trainer's CUDA context and NCCL's buffers.
MEMORY_FRACTIONS = {"shared": (0.5, 0.6, 0.7, 0.8), "separate": (0.85, 0.9)}


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _powers_of_two(most: int) -> list[int]:
    return [2**power for power in range(max(1, most).bit_length())]


class Layouts:
    """Of one model. `prefix` is that of its role's keys, such as `critic.`."""

    def __init__(
        self,
        architecture: Architecture,
        backend: str,
        longest_episode: int,
        per_node: int,
        fixed: Settings,
        prefix: str = "",
    ) -> None:
        start = f"{prefix}parallel."
        self.fixed = {key.removeprefix(start): size for key, size in fixed.items() if key.startswith(start)}
        self.blueprint, self.per_node, self.is_fsdp = architecture.blueprint, per_node, backend == "fsdp"
        self.longest_episode = longest_episode
        self.experts = self.blueprint.settings["num_moe_experts"] if any(self.blueprint.sparse) else 1

    @property
    def fewest_ranks(self) -> int:
        """That the fixed sizes allow. Any other count is a multiple of it."""
        dp, tp, pp, cp, ep, etp = (self.fixed.get(name, 1) for name in ("dp", "tp", "pp", "cp", "ep", "etp"))
        return math.lcm(dp * tp * cp, ep * etp) * pp

    def rank_counts(self, most: int) -> list[int]:
        """As many as the fixed sizes allow, and then rounder numbers, which more layouts divide."""
        units = [self.fewest_ranks * factor for factor in _powers_of_two(most)]
        counts = {most - most % unit for unit in units}
        if "dp" in self.fixed:
            counts |= {unit for unit in units if unit <= most}
        return sorted(counts - {0}, reverse=True)

    def _sizes(self, name: str, free: Sequence[int]) -> Sequence[int]:
        if name in self.fixed:
            return [self.fixed[name]]
        return [1] if self.is_fsdp else free

    def of(self, ranks: int) -> Iterator[Layout]:
        """Without those that `variants` gives."""
        # A tensor-parallel group stays inside a node, and is padded only to a power of two.
        in_node = ranks if ranks <= self.per_node else math.gcd(ranks, self.per_node)
        heads = self.blueprint.settings.get("num_attention_heads", 1)
        tps = [tp for tp in divisors(in_node) if heads % tp == 0 or tp.bit_count() == 1]
        pps = [pp for pp in divisors(ranks) if pp <= len(self.blueprint.layers)]
        cps = _powers_of_two(self.longest_episode // FEWEST_CP_TOKENS)
        for tp, pp, cp in product(self._sizes("tp", tps), self._sizes("pp", pps), self._sizes("cp", cps)):
            dp, rest = divmod(ranks, tp * pp * cp)
            if rest or self.fixed.get("dp", dp) != dp:
                continue
            eps = self._sizes("ep", divisors(math.gcd(self.experts, ranks // pp)))
            for ep in eps:
                # Experts are cut up only once there is no dealing them out further.
                etps = divisors(math.gcd(in_node, ranks // pp // ep)) if ep == eps[-1] else [1]
                for etp in self._sizes("etp", etps if self.experts > 1 else [1]):
                    vpp = self.fixed.get("vpp", 1)
                    if ranks // pp % (ep * etp) == 0 and (pp > 1 or vpp == 1):
                        yield Layout(dp, tp, pp, vpp, cp, ep, etp)

    def variants(self, layout: Layout) -> Iterator[Layout]:
        """Small changes, which are worth trying only on a good layout."""
        if layout.pp > 1 and "vpp" not in self.fixed:
            for vpp in VIRTUAL_STAGES:
                yield replace(layout, vpp=vpp)
        if layout.ep % 2 == 0 and layout.etp < self.per_node and not {"ep", "etp"} & self.fixed.keys():
            yield replace(layout, ep=layout.ep // 2, etp=2 * layout.etp)


def builtin_sizes(architecture: Architecture, ranks: int, per_node: int, fixed: Settings) -> list[int]:
    """For `rollout.tp`, the smallest first."""
    if "rollout.tp" in fixed:
        return [] if ranks % fixed["rollout.tp"] else [fixed["rollout.tp"]]
    sizes = []
    for tp in divisors(ranks):
        try:
            require_splittable(architecture.skeleton, tp)
        except UserError:
            continue
        if _suits_nodes(tp, ranks, per_node) and not _uneven_heads(architecture, tp):
            sizes.append(tp)
    return sizes


def _uneven_heads(architecture: Architecture, tp: int) -> list[int]:
    """The counts of heads of which `tp` ranks would not get equally many. Ranks can share a key head."""
    counts = []
    for mixer in dict.fromkeys(layer.mixer for layer in architecture.blueprint.layers):
        if isinstance(mixer, Attention):
            counts += [mixer.heads] if tp % mixer.key_heads == 0 else [mixer.heads, mixer.key_heads]
        elif isinstance(mixer, GatedDeltaNet):
            counts.append(mixer.key_heads)
    return [count for count in counts if count % tp]


def _suits_nodes(tp: int, gpus: int, per_node: int) -> bool:
    if tp > per_node:
        return tp % per_node == 0 and tp <= MOST_SAMPLER_NODES * per_node
    return gpus <= per_node or per_node % tp == 0


def require_servable(architecture: Architecture, rollout: RolloutConfig) -> None:
    """vLLM and SGLang give every GPU of a replica equally many heads."""
    tp = rollout.servers.tp
    uneven = _uneven_heads(architecture, tp)
    if architecture.blueprint.vision:
        tower = architecture.config.vision_config
        heads = getattr(tower, "num_heads", None) or getattr(tower, "num_attention_heads", tp)
        uneven += [heads] if heads % tp else []
    if uneven:
        raise UserError(f"rollout.servers.tp={tp} does not divide this model's {uneven[0]} heads.")
    require_quantizable(architecture, rollout.servers)


def server_settings(
    architecture: Architecture, rollout: RolloutConfig, gpus: range, per_node: int, fixed: Settings
) -> Iterator[Settings]:
    """Each way to fill these GPUs with replicas, of the placement that `rollout` has."""
    places = [Place(str(gpu // per_node), "", [str(gpu)]) for gpu in gpus]
    placement, prefix = rollout.servers.placement, "rollout.servers."
    # A server also cuts the MLP and the vocabulary evenly, which other sizes seldom allow.
    free = [tp for tp in _powers_of_two(len(gpus)) if _suits_nodes(tp, gpus.stop, per_node)]
    for tp in [fixed[f"{prefix}tp"]] if f"{prefix}tp" in fixed else free:
        nodes = fixed.get(f"{prefix}nodes", math.ceil(tp / per_node))
        servers = rollout.servers.model_copy(update={"tp": tp, "nodes": nodes})
        try:
            require_servable(architecture, rollout.model_copy(update={"servers": servers}))
        except UserError:
            continue
        room = 0 if tp % nodes else len(replica_places(places, servers))
        replicas = fixed.get(f"{prefix}replicas") or room
        if not 0 < replicas <= room:
            continue
        fills = placement == "shared" and replicas == len(gpus) // tp
        given = fixed.get(f"{prefix}memory_fraction")
        for fraction in [given] if given else MEMORY_FRACTIONS[placement]:
            values = {
                "placement": placement,
                "tp": tp,
                "nodes": nodes,
                "replicas": None if fills else replicas,
                "memory_fraction": fraction,
            }
            yield {f"{prefix}{name}": value for name, value in values.items()}
