"""How many bytes of activations a rank holds at the peak of a backward pass, from a model's config alone."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch

from archspan.bridge.architecture import Architecture
from archspan.bridge.layout import chunk_layers, megatron_settings
from archspan.config.layout import Layout
from archspan.engine.recompute import Recompute
from archspan.ops.head import CHUNK_LOGITS, KEPT_BYTES

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

IMBALANCE = 1.25  # routed tokens on the busiest expert-parallel rank, over the mean


@dataclass(frozen=True)
class Widths:
    """Of a whole layer, in elements a token."""

    hidden: int
    query: int
    key_value: int
    attended: int
    mlp: int
    chosen_experts: int
    expert: int
    shared_expert: int


def _widths(settings: dict[str, Any]) -> Widths:
    heads, head_dim = settings["num_attention_heads"], settings["kv_channels"]
    widths = Widths(
        hidden=settings["hidden_size"],
        query=heads * head_dim,
        key_value=2 * settings["num_query_groups"] * head_dim,
        attended=heads * head_dim,
        mlp=settings["ffn_hidden_size"],
        chosen_experts=settings.get("moe_router_topk") or 0,
        expert=settings.get("moe_ffn_hidden_size") or settings["ffn_hidden_size"],
        shared_expert=settings.get("moe_shared_expert_intermediate_size") or 0,
    )
    if settings.get("multi_latent_attention"):
        key = heads * (settings["qk_head_dim"] + settings["qk_pos_emb_head_dim"])
        value = heads * settings["v_head_dim"]
        return replace(widths, query=key, key_value=key + value, attended=value)
    return widths


def _settings_without_family(config: "PreTrainedConfig") -> dict[str, Any]:
    """From the names that most configs use. Experts count as one MLP of their joint width."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    mlp = getattr(config, "intermediate_size", None)
    if not isinstance(mlp, int):
        mlp = 4 * hidden
    if isinstance(chosen := getattr(config, "num_experts_per_tok", None), int):
        mlp = chosen * (getattr(config, "moe_intermediate_size", None) or mlp)
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_query_groups": getattr(config, "num_key_value_heads", None) or heads,
        "kv_channels": getattr(config, "head_dim", None) or hidden // heads,
        "ffn_hidden_size": mlp,
    }


class Activations:
    def __init__(self, architecture: Architecture, layout: Layout, backend: str, dtype: torch.dtype) -> None:
        self.architecture, self.layout, self.backend = architecture, layout, backend
        self.itemsize, blueprint = dtype.itemsize, architecture.blueprint
        if "kv_channels" in blueprint.settings:
            self.widths = _widths(megatron_settings(blueprint, layout, dtype))
        else:
            self.widths = _widths(_settings_without_family(architecture.text_config))
        norms = [
            name for name in architecture.shapes if ".layers.0." in name and name.endswith("norm.weight")
        ]
        self.wide_norms = sum(architecture.shapes[name] == (self.widths.hidden,) for name in norms)
        self.chunks: list[list[bool]] = []  # for each virtual stage, which of its layers are sparse
        for layers in chunk_layers(blueprint, layout):
            self.chunks.append([blueprint.sparse[index] for index in layers])

    def saved_by_layer(self, is_sparse: bool, recomputed: frozenset[str]) -> float:
        """Elements for each token of this context-parallel rank."""
        widths, layout = self.widths, self.layout
        hidden, tp = widths.hidden, layout.tp
        qkv = widths.query + widths.key_value
        mlp = widths.shared_expert if is_sparse else widths.mlp
        # Each tensor's size, and the cheap part whose recomputation drops it.
        table: list[tuple[float, str | None]] = [
            (2 * hidden / tp, None),  # the two residual inputs
            (hidden, "norm"),  # attention's input, gathered
            (qkv / tp, None),  # the projection
            (qkv / tp, "rope"),  # the rotated query, key and value
            (widths.attended / tp, None),  # attention's output
            (2 * mlp / tp, None),  # gate and up
            (mlp / tp, "activation"),
        ]
        if layout.cp > 1:
            table.append((widths.key_value * layout.cp / tp, None))  # all ranks' keys and values
        if mlp:
            table.append((hidden, "norm"))  # the MLP's input, gathered
        if is_sparse:
            routed = widths.chosen_experts / tp * layout.etp
            if layout.ep > 1:
                routed *= IMBALANCE
            table += [
                (hidden / tp, None),  # the router's input
                (routed * hidden, None),  # the experts' input
                (routed * 2 * widths.expert / layout.etp, None),  # gate and up
                (routed * widths.expert / layout.etp, "activation"),
            ]
        if self.backend == "fsdp":  # transformers' layers are not fused, and have no cheap parts
            # A float32 input, and an unscaled output.
            norms = self.wide_norms * hidden * (4 / self.itemsize + 1)
            gates = mlp
            if is_sparse:
                gates += widths.chosen_experts * (hidden + widths.expert)
            return sum(size for size, _ in table) + norms + gates
        return sum(size for size, part in table if part not in recomputed)

    def peak(self, stage: int, tokens: int, recompute: Recompute, image_tokens: float = 0) -> float:
        """In micro-batches of `tokens`, of which `image_tokens` come from a vision tower that is trained."""
        layout, chunks = self.layout, self.chunks[stage :: self.layout.pp]
        token_bytes = tokens / layout.cp * self.itemsize
        saved = {kind: self.saved_by_layer(kind, recompute.parts) for kind in (False, True)}

        def saved_by_chunk(chunk: list[bool]) -> float:
            inputs = len(chunk[: recompute.layers]) * self.widths.hidden / layout.tp
            return inputs + sum(saved[is_sparse] for is_sparse in chunk[recompute.layers :])

        held = self._in_flight(stage) * max(map(saved_by_chunk, chunks)) * token_bytes
        # Beside that, the largest of what the steps of a backward pass need for a moment.
        transients = [0.0]
        for is_sparse in self._layer_kinds(stage):
            elements = self.saved_by_layer(is_sparse, frozenset())  # about one gradient for each tensor
            if recompute.layers:
                elements += saved[is_sparse]
            transients.append(elements * token_bytes)
        if stage == layout.pp - 1:
            transients.append(self._head(tokens / layout.cp))
        if stage == 0 and image_tokens:
            microbatches = layout.pp * (2 if layout.vpp > 1 else 1)
            held += microbatches * image_tokens * self._saved_by_tower() * self.itemsize
        return held + max(transients)

    def forward_peak(self, stage: int, tokens: int) -> float:
        """Of a pass that saves nothing."""
        kinds = self._layer_kinds(stage)
        layer = max((self.saved_by_layer(is_sparse, frozenset()) for is_sparse in kinds), default=0)
        local_tokens = tokens / self.layout.cp
        peak = layer * local_tokens * self.itemsize
        if stage == self.layout.pp - 1:
            peak = max(peak, self._head(local_tokens))
        return peak

    def _layer_kinds(self, stage: int) -> set[bool]:
        """Whether the stage has sparse layers (True), dense ones (False), or both."""
        return set(chain.from_iterable(self.chunks[stage :: self.layout.pp]))

    def _in_flight(self, stage: int) -> int:
        """The forward passes of a chunk that Megatron's schedules run before the first backward pass."""
        pp, vpp = self.layout.pp, self.layout.vpp
        if vpp == 1:
            return pp - stage
        return 2 * (pp - stage - 1) + (vpp - 1) * pp + 1

    def _head(self, tokens: float) -> float:
        blueprint = self.architecture.blueprint
        hidden = 2 * tokens * self.widths.hidden * self.itemsize  # gathered, and its gradient
        if blueprint.labels:
            return hidden
        logits = tokens * blueprint.vocab_size / self.layout.tp
        chunk = min(CHUNK_LOGITS, logits) * self.itemsize
        # A chunk's gradient is made beside the kept logits, and so is a chunk that was not kept.
        return hidden + min(logits * self.itemsize, KEPT_BYTES + chunk) + chunk

    def _saved_by_tower(self) -> float:
        """Elements for each image token, roughly. Every rank of the first stage encodes whole images."""
        config = self.architecture.config
        tower = config.vision_config
        merged = getattr(tower, "spatial_merge_size", None) or getattr(config, "scale_factor", 1)
        layers = getattr(tower, "depth", None) or tower.num_hidden_layers
        return merged**2 * layers * (10 * tower.hidden_size + 3 * tower.intermediate_size)
