"""How long a sampler takes over a step's prompts and responses. Every figure is modelled.

A decoding step reads the weights that its tokens use, and each sequence's cache. The cache's size bounds how many
sequences decode together, and the longest responses go on after the others have ended.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray

from archspan.bridge.architecture import Architecture
from archspan.engine import sampler_memory
from archspan.modeling.kinds.attention import Attention
from archspan.modeling.kinds.layer import Mixer
from archspan.modeling.kinds.mlp import MixtureOfExperts
from archspan.modeling.kinds.sparse_attention import SparseAttention
from archspan.planning.gpus import COLLECTIVE_SECONDS, KERNEL_SECONDS, Gpu
from archspan.planning.step_lengths import StepLengths
from archspan.rollout.sampler.settings import LIMITS
from archspan.workers.flops import FlopCounter

Floats = NDArray[numpy.float64]

LAYER_KERNELS = 16  # in a decoding step
ROUTING_KERNELS = 40  # further ones, in a layer with experts
LOGIT_BYTES = 32  # that drawing a token moves for each id of the vocabulary
TILE_QUERIES = 16  # for which the built-in sampler reads a shared prompt once
MOMENTS = 32  # at which a batch's decoding is priced


@dataclass(frozen=True)
class Samplers:
    """Replicas of the built-in sampler, or of a server."""

    replicas: int
    tp: int
    cache_bytes: float  # on each GPU
    is_builtin: bool = True
    weight_share: float = 1.0  # below 1 if the weights are quantised


class SamplingSeconds(NamedTuple):
    prefill: float
    decoding: float

    @property
    def total(self) -> float:
        return self.prefill + self.decoding


class SamplingTime:
    def __init__(self, architecture: Architecture, dtype: torch.dtype, gpu: Gpu) -> None:
        self.architecture, self.dtype, self.gpu = architecture, dtype, gpu
        blueprint, flops = architecture.blueprint, FlopCounter(architecture)
        self.token_flops, self.head_flops = flops.per_token, flops.per_output
        self.mixers = Counter(layer.mixer for layer in blueprint.layers)
        self.kernels = LAYER_KERNELS * len(blueprint.layers) + ROUTING_KERNELS * sum(blueprint.sparse)
        self.matmul = gpu.float32_matmul if dtype == torch.float32 else gpu.matmul

        experts = [layer.mlp for layer in blueprint.layers if isinstance(layer.mlp, MixtureOfExperts)]
        self.chosen_share = experts[0].chosen / experts[0].experts if experts else 0.0
        self.in_experts = sum(math.prod(weight.shape) for weight in architecture.weights if weight.experts)
        # A multiplication and an addition for each weight that a token uses.
        self.always_read = (self.token_flops + self.head_flops) / 2 - self.chosen_share * self.in_experts

    def weight_bytes(self, tp: int) -> float:
        return sampler_memory.weight_bytes(self.architecture, self.dtype, tp)

    def cache_bytes(self, tokens: float, tp: int, is_builtin: bool = True) -> float:
        """What a GPU keeps for one sequence. Only servers free what has left a layer's window."""
        total = 0.0
        for mixer, layers in self.mixers.items():
            kept = tokens if is_builtin else min(tokens, _window(mixer))
            total += layers * (
                kept * mixer.cached_per_token(tp) * self.dtype.itemsize + mixer.state_bytes(tp)
            )
        return total

    def seconds(self, lengths: StepLengths, samplers: Samplers, batches: int = 1) -> SamplingSeconds:
        """On the slowest replica. With several `batches` in flight, they share one tail."""
        groups = math.ceil(batches * lengths.prompts / samplers.replicas)
        prefill = groups * self._prefill(lengths.mean_prompt, samplers)
        decoding = self._decoding(lengths, groups * lengths.group_size, samplers)
        return SamplingSeconds(prefill / batches, decoding / batches)

    def _prefill(self, prompt: float, samplers: Samplers) -> float:
        mixing = sum(layers * mixer.flops(round(prompt)) for mixer, layers in self.mixers.items())
        arithmetic = prompt * self.token_flops / self.matmul + mixing / self.gpu.triton_matmul
        return arithmetic / samplers.tp + float(self._reducing(prompt, samplers.tp))

    def _decoding(self, lengths: StepLengths, episodes: float, samplers: Samplers) -> float:
        responses, prompt, group_size = lengths.responses, lengths.mean_prompt, lengths.group_size
        # A long response runs for longer, so more of those that are running are long.
        drawn = float(numpy.square(responses).sum() / (2 * responses.sum()))
        held = self.cache_bytes(prompt / group_size + drawn, samplers.tp, samplers.is_builtin)
        together = min(episodes, LIMITS["cuda"].sequences, max(1.0, samplers.cache_bytes / held))

        # While episodes wait, one starts for each that ends.
        full = self.step_seconds(together, together / group_size, prompt, drawn, samplers)
        waiting = (episodes - together) * responses.mean() / together * full

        # The last of them end one by one.
        stride = responses[-1] / MOMENTS
        moments = stride * (numpy.arange(MOMENTS) + 0.5)
        running = 1 - numpy.searchsorted(responses, moments) / len(responses)
        sequences = numpy.maximum(1, together * running)
        groups = numpy.maximum(1, together / group_size * (1 - (1 - running) ** group_size))
        ending = stride * self.step_seconds(sequences, groups, prompt, moments, samplers).sum()
        return float(waiting + ending)

    def step_seconds(
        self,
        sequences: float | Floats,
        groups: float | Floats,
        prompt: float,
        drawn: float | Floats,
        samplers: Samplers,
    ) -> Floats:
        """Of one decoding step. The sequences of a group share `prompt` tokens, and each has `drawn` more."""
        gpu, tp = self.gpu, samplers.tp
        experts_read = 1 - (1 - self.chosen_share) ** sequences
        weights = (self.always_read + experts_read * self.in_experts) * self.dtype.itemsize
        matmuls = numpy.maximum(
            weights * samplers.weight_share / gpu.bandwidth,
            sequences * (self.token_flops + self.head_flops) / self.matmul,
        )
        seconds = matmuls / tp + self.kernels * KERNEL_SECONDS + self._reducing(sequences, tp)
        seconds += sequences * self.architecture.blueprint.vocab_size * LOGIT_BYTES / gpu.bandwidth
        for mixer, layers in self.mixers.items():
            prompt_reads = sequences
            if samplers.is_builtin and isinstance(mixer, Attention):
                prompt_reads = numpy.maximum(groups, sequences * mixer.heads / mixer.key_heads / TILE_QUERIES)
            own = numpy.minimum(drawn, _keys_seen(mixer))
            shared = numpy.minimum(prompt, _keys_seen(mixer) - own)
            keys = sequences * own + numpy.minimum(sequences, prompt_reads) * shared
            # A recurrent state is read and written.
            moved = keys * mixer.cached_per_token(
                tp
            ) * self.dtype.itemsize + 2 * sequences * mixer.state_bytes(tp)
            seconds += layers * moved / gpu.bandwidth
        return numpy.asarray(seconds)

    def _reducing(self, tokens: float | Floats, tp: int) -> float | Floats:
        """Each layer sums its ranks' outputs twice."""
        if tp == 1:
            return 0.0
        gpu, hidden = self.gpu, self.architecture.text_config.hidden_size
        rate, latency = gpu.nvlink, COLLECTIVE_SECONDS
        if tp > gpu.per_node:
            rate, latency = min(gpu.nvlink, gpu.per_node * gpu.network / 2), 4 * COLLECTIVE_SECONDS
        sent = 2 * (tp - 1) / tp * tokens * hidden * self.dtype.itemsize
        return 2 * self.mixers.total() * (latency + sent / rate)


def _window(mixer: Mixer) -> float:
    return mixer.window if isinstance(mixer, Attention) and mixer.window else math.inf


def _keys_seen(mixer: Mixer) -> float:
    return mixer.chosen if isinstance(mixer, SparseAttention) else _window(mixer)
