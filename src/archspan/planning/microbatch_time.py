"""What one micro-batch costs a rank in each part of a model: a layer, the embedding, the tower and the head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch

from archspan.config.layout import Layout
from archspan.engine.inventory import Alike, inventory
from archspan.engine.memory import Model
from archspan.engine.model_memory import FLOAT32, ROW_PARALLEL, shard_count
from archspan.modeling.kinds.attention import Attention
from archspan.modeling.kinds.layer import Exchange, Layer, Mixer, Work
from archspan.modeling.kinds.mlp import MixtureOfExperts
from archspan.modeling.kinds.sparse_attention import SparseAttention
from archspan.modeling.kinds.tower import Tower
from archspan.modeling.tower_recompute import recomputes_tower
from archspan.ops.attention import CUDNN_HEAD_DIMS, FLASH_WIDEST_HEAD
from archspan.ops.attention.plan import DENSE_QUERIES
from archspan.ops.attention.trees import CHUNKS_A_RANK
from archspan.ops.head import CHUNK_LOGITS, KEPT_BYTES
from archspan.planning.gpus import AttentionRates, Gpu
from archspan.planning.lengths import Trees
from archspan.planning.prices import Cost, Prices, peers_of

BACKWARD_ATTENTION = 2.5  # times the forward's FLOPs: five matmuls against two
# Each of these is for the forward pass, and for the backward.
CALL_LAUNCHES = (7, 14)  # to pad, merge and sum one of attention's calls
PADDING_PASSES = (4, 8)  # over as much as attention's output, to pad a single call to one of cuDNN's sizes
MERGING_PASSES = (5, 13)  # the same, if there are several calls
SCORE_PASSES = (6, 14)  # over each score, where attention is made of matmuls
LOSS_LAUNCHES = 60  # in each direction, for the loss and its metrics


@dataclass(slots=True)
class Passes:
    forward: Cost
    backward: Cost

    def __add__(self, other: "Passes") -> "Passes":
        return Passes(self.forward + other.forward, self.backward + other.backward)

    def __mul__(self, times: float) -> "Passes":
        return Passes(self.forward * times, self.backward * times)


NOTHING = Passes(Cost(), Cost())


class WeighedLayer(NamedTuple):
    kind: Layer
    weights: tuple[Alike, ...]


@dataclass(frozen=True)
class Rank:
    """What stays the same from one micro-batch to the next."""

    model: Model
    layout: Layout
    dtype: torch.dtype
    gpu: Gpu
    backend: str


class Microbatch:
    """An average one, which holds `share` of all the trees."""

    def __init__(self, rank: Rank, trees: Trees, share: float) -> None:
        self.model, self.layout, self.gpu = rank.model, rank.layout, rank.gpu
        self.trees, self.share = trees, share
        self.prices, self.peers = Prices(rank.gpu), peers_of(rank.layout)
        self.itemsize, self.is_fsdp = rank.dtype.itemsize, rank.backend == "fsdp"
        self.hidden = rank.model.architecture.text_config.hidden_size
        self.tokens = trees.tokens * share / rank.layout.cp  # of a context-parallel rank
        self.rate = rank.gpu.matmul if self.itemsize == 2 else rank.gpu.float32_matmul

    def layer(self, layer: WeighedLayer, recomputed_parts: frozenset[str]) -> Passes:
        kind = layer.kind
        total = self._work(kind.work(self.hidden, self.layout), recomputed_parts)
        total += self._mixing(kind.mixer.fitted(self.layout))
        for weights in layer.weights:
            if len(weights.shape) == 2 and not weights.key.endswith(".table"):
                total += self._projection(weights, kind)
        if self.is_fsdp:
            total += self._unfused(kind)
        return total

    def spared_by_recomputation(self, layer: WeighedLayer) -> Cost:
        """Under FSDP, torch stops once it has all that the backward pass needs: before a dense MLP's last matmul."""
        if not self.is_fsdp or isinstance(layer.kind.mlp, MixtureOfExperts):
            return Cost()
        last = (weights for weights in layer.weights if weights.key.endswith("linear_fc2.weight"))
        return sum((self._projection(weights, layer.kind).forward for weights in last), Cost())

    def _elements(
        self, forward: float, backward: float, launches: float, tokens: float | None = None
    ) -> Passes:
        """Of kernels that read and write so many for each token."""
        size = (tokens or self.tokens) * self.itemsize
        return Passes(
            self.prices.kernels(forward * size, launches), self.prices.kernels(backward * size, launches)
        )

    def _work(self, work: Work, recomputed_parts: frozenset[str] = frozenset()) -> Passes:
        total = NOTHING
        for item in work:
            if isinstance(item, Exchange):
                nbytes = item.elements * self.tokens * self.itemsize
                cost = self.prices.collective(self.peers[item.among], nbytes, item.is_all_to_all)
                passes = Passes(cost, cost)
            else:
                passes = self._elements(item.forward, item.backward, item.launches)
            if item.part in recomputed_parts:
                passes.backward += passes.forward
            total += passes
        return total

    def _matmul(self, rows: float, size: float, widths: float, rate: float, is_trained: bool) -> Passes:
        """Of a matrix with `size` elements. `widths` is the sum of its inputs and outputs."""
        flops, activations = 2 * rows * size, rows * widths * self.itemsize
        forward = self.prices.arithmetic(flops, rate, activations + size * self.itemsize)
        if not is_trained:
            return Passes(forward, forward)
        return Passes(
            forward, forward + self.prices.arithmetic(flops, rate, activations + 2 * FLOAT32 * size)
        )

    def _projection(self, weights: Alike, kind: Layer) -> Passes:
        if weights.experts:
            return self._experts(weights, kind)
        is_trained = not self.model.is_frozen(weights.key)
        outputs, inputs = weights.shape
        # A weight that is whole on each rank sees only that rank's tokens.
        shards = shard_count(weights, self.layout)
        rows = self.tokens * shards / self.layout.tp
        split, whole = (inputs, outputs) if ROW_PARALLEL.search(weights.key) else (outputs, inputs)
        widths = split / shards + whole
        rate = self.gpu.float32_matmul if ".router." in weights.key else self.rate
        passes = self._matmul(rows, inputs * outputs / shards, widths, rate, is_trained)
        if ".indexer." in weights.key:
            return Passes(passes.forward, Cost())
        if weights.is_adapter:
            passes += self._adding(weights, rows, widths)
        if "lora_B" in weights.key:  # its input is as narrow as the rank, and is gathered or reduced
            return passes + self._work([Exchange("tp", 0)])
        if shards > 1 and not weights.is_adapter:  # a rank's own rows are multiplied while the others arrive
            passes += self._elements(0, 0, launches=0.5)
        return passes

    def _experts(self, weights: Alike, kind: Layer) -> Passes:
        layout, prices, config = self.layout, self.prices, self.model.architecture.text_config
        if isinstance(kind.mlp, MixtureOfExperts):
            rows = self.tokens * kind.mlp.routed(layout)
        else:  # of a model without a family
            rows = self.tokens * (getattr(config, "num_experts_per_tok", None) or weights.experts)
        held = weights.size / shard_count(weights, layout)
        flops = 2 * rows * held / (weights.experts / layout.ep)
        activations = rows * sum(weights.shape) * self.itemsize
        nbytes = activations + held * self.itemsize
        if self.gpu.has_grouped_matmul and self.itemsize == 2:
            forward = prices.arithmetic(flops, self.gpu.grouped_matmul, nbytes)
        else:  # one expert at a time, and then the results are joined
            forward = prices.arithmetic(flops, self.rate, nbytes, launches=weights.experts / layout.ep)
            forward += prices.kernels(activations)
        passes = Passes(forward, forward)
        if not self.model.is_frozen(weights.key):
            passes.backward += forward
            # Megatron's engine then adds the gradient to its float32 sum.
            if not self.is_fsdp:
                passes.backward += prices.kernels(held * (self.itemsize + 2 * FLOAT32))
        if weights.is_adapter:
            passes += self._adding(weights, rows, sum(weights.shape))
        return passes

    def _adding(self, factor: Alike, rows: float, width: float) -> Passes:
        """B's result is added to the layer's, and the gradient that A passes back to the layer's."""
        if "lora_B" in factor.key:
            return self._elements(3 * width, 0, launches=2, tokens=rows)
        return self._elements(0, 3 * width, launches=2, tokens=rows)

    def _mixing(self, mixer: Mixer) -> Passes:
        """Tensor- and context-parallel ranks divide it evenly."""
        part = self.share / (self.layout.tp * self.layout.cp)
        if isinstance(mixer, SparseAttention) and self.trees.deepest > mixer.chosen:
            return self._sparse_attention(mixer, part)
        if isinstance(mixer, Attention):
            return self._attention(mixer, part)
        cost = self.prices.arithmetic(mixer.flops(round(self.trees.tokens)) * part, self.gpu.triton_matmul)
        return Passes(cost, cost * 2)

    def _kernel(self, flops: float, rates: AttentionRates) -> Passes:
        return Passes(Cost(flops / rates.forward), Cost(BACKWARD_ATTENTION * flops / rates.backward))

    def _attention(self, kind: Attention, part: float) -> Passes:
        trees, gpu = self.trees, self.gpu
        small, large = (pairs * part * kind.heads for pairs in trees.pairs(kind))
        dims = kind.head_dim, kind.value_dim
        calls = 2.0 if trees.forked_tokens else 1.0  # the second reads the prompts
        if self.itemsize > 2 or max(dims) > FLASH_WIDEST_HEAD:
            scores = small + large
            passes = self._kernel(2 * scores * sum(dims), AttentionRates(self.rate, self.rate))
            passes += self._elements(SCORE_PASSES[0], SCORE_PASSES[1], launches=10, tokens=scores)
            return passes + self._around_calls(kind, calls, is_padded=False)
        is_cudnn = dims in CUDNN_HEAD_DIMS and large > 0 and self._has_long_runs
        if gpu.cudnn is None or not is_cudnn:
            # Flash pads the values to the keys' width.
            passes = self._kernel(4 * (small + large) * max(dims), gpu.flash)
            return passes + self._around_calls(kind, calls, is_padded=False)
        passes = self._kernel(4 * small * max(dims), gpu.flash) + self._kernel(
            2 * large * sum(dims), gpu.cudnn
        )
        calls += trees.large_blocks * self.share
        if not small:  # flash has nothing left
            calls -= 1
        if self.layout.cp > 1:  # a causal block is cut at each run, and its keys into powers of two
            calls += 3 * CHUNKS_A_RANK
        return passes + self._around_calls(kind, calls, is_padded=True)

    def _around_calls(self, kind: Attention, calls: float, is_padded: bool) -> Passes:
        """All that attention does but its kernels' arithmetic."""
        has_several = round(calls) > 1
        if not has_several and not is_padded:
            return self._elements(0, 0, launches=2)
        forward, backward = MERGING_PASSES if has_several else PADDING_PASSES
        width = kind.output_width(self.layout.tp)
        launching = Passes(*(self.prices.kernels(0, launches * calls) for launches in CALL_LAUNCHES))
        return self._elements(forward * width, backward * width, launches=0) + launching

    @property
    def _has_long_runs(self) -> bool:
        """A context-parallel rank holds its tokens in a few runs, and no block is longer than one."""
        return self.layout.cp == 1 or self.tokens / CHUNKS_A_RANK >= DENSE_QUERIES

    def _sparse_attention(self, kind: SparseAttention, part: float) -> Passes:
        """It runs in the latent's space. The indexer has no backward pass."""
        rate = self.gpu.triton_matmul
        flops = 2 * sum(self.trees.pairs(kind)) * kind.heads * (2 * kind.latent + kind.rotary_dim)
        passes = self._kernel(flops * part, AttentionRates(rate, rate))
        passes.forward += self.prices.arithmetic(self.trees.total(kind.indexing) * part, rate)
        return passes

    def _unfused(self, kind: Layer) -> Passes:
        """transformers has a projection for each of q, k, v, gate and up, whose gradients are then summed."""
        passes = self._elements(0, 9 * self.hidden, launches=22)
        if isinstance(kind.mlp, MixtureOfExperts):
            copies = kind.mlp.chosen * self.hidden
            passes += self._elements(4 * copies, 12 * copies, launches=5)
        return passes

    def gathering(self, weights: Sequence[Alike], is_root: bool = False) -> Passes:
        """FSDP's, of one unit. A layer is gathered for each direction, and the root once."""
        prices, replicas = self.prices, self.peers["replicas"]
        held = sum(own.size for own in weights)
        trained = sum(own.size for own in weights if not self.model.is_frozen(own.key))
        # A shard is cast and copied in, and the whole is copied out.
        copies = held * (2 * self.itemsize + (FLOAT32 + 3 * self.itemsize) / replicas.size)
        gather = prices.collective(replicas, held * self.itemsize) + prices.kernels(copies, launches=4)
        # Gradients get zeros added and are copied into float32. The shard is added to the earlier ones.
        copies = trained * (3 * self.itemsize + FLOAT32 + 3 * FLOAT32 / replicas.size)
        reduce = prices.collective(replicas, trained * FLOAT32) + prices.kernels(copies, 2 * len(weights))
        return Passes(gather, reduce if is_root else gather + reduce)

    def embedding(self) -> Passes:
        return self._work([Exchange("tp", self.hidden)]) + self._elements(
            4 * self.hidden, 12 * self.hidden, 10
        )

    def between_stages(self) -> Passes:
        cost = self.prices.send(self.peers["pp"], self.tokens * self.hidden / self.layout.tp * self.itemsize)
        return Passes(cost, cost)

    def head(self) -> Passes:
        """It scores the response tokens, a chunk at a time, and computes again the logits that it did not keep."""
        architecture = self.model.architecture
        passes = self._elements(6 * self.hidden, 10 * self.hidden, LOSS_LAUNCHES)
        if architecture.blueprint.labels:
            return passes
        passes += self._work([Exchange("tp", self.hidden)])
        rows = self.trees.responses * self.share / self.layout.cp
        vocabulary = architecture.blueprint.vocab_size / self.layout.tp
        logits = rows * vocabulary * self.itemsize
        chunks = max(1, math.ceil(rows * vocabulary / CHUNK_LOGITS))
        is_trained = not self.model.is_frozen("output_layer.weight")
        size, widths = vocabulary * self.hidden, vocabulary + self.hidden
        matmuls = self._matmul(rows / chunks, size, widths, self.rate, is_trained) * chunks
        if logits > KEPT_BYTES:
            matmuls.backward += matmuls.forward * (1 - KEPT_BYTES / logits)
        softmax = Passes(self.prices.kernels(logits, 4 * chunks), self.prices.kernels(2 * logits, chunks))
        return passes + matmuls + softmax

    def tower(self) -> Passes:
        """Every rank encodes all of the micro-batch's images, one at a time."""
        trees, tower = self.trees, Tower.of(self.model.architecture.blueprint.vision)
        if not trees.images or tower is None:
            return NOTHING
        tokens, kernels = trees.image_tokens / trees.images, tower.kernels_of_layer
        layer = self._elements(kernels.forward, kernels.backward, kernels.launches, tokens)
        passes = layer * tower.layers + self._kernel(tower.attention_flops(tokens), self.gpu.flash)
        passes += self._elements(0, 0, launches=tower.windows(tokens))
        for weights in inventory(self.model.architecture):
            if weights.key.startswith("vision.") and len(weights.shape) == 2:
                rows = tokens * tower.patches if weights.count >= tower.layers else tokens
                passes += (
                    self._matmul(rows, prod(weights.shape), sum(weights.shape), self.rate, True)
                    * weights.count
                )
        if not self.model.trains("vision."):
            passes.backward = Cost()
        elif recomputes_tower("cpu" if self.gpu.is_cpu else "cuda"):
            passes.backward += passes.forward
        return passes * (trees.images * self.share)
