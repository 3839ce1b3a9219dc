"""Runs on every rank. Rank 0 also holds transformers' model, and only its checks count."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from archspan.batch.episode import Episode
from archspan.batch.planning import plan
from archspan.bridge import AutoBridge
from archspan.bridge.exchange import gather_objects, together
from archspan.bridge.state_dict_adapter import Stored
from archspan.config.engine import EngineConfig
from archspan.config.layout import Layout
from archspan.config.schema import OptimConfig
from archspan.engine.megatron import MegatronEngine
from archspan.engine.protocol import Head, Tensors
from archspan.megatron import ranks
from archspan.ops import forms
from archspan.rollout.request import Request, Sampling
from archspan.rollout.sampler import Sampler, SamplerSettings, SamplingModel
from archspan.verify.episodes import random_episodes, token_budget
from archspan.verify.reference import Reference, Sublayer
from archspan.verify.result import Check

TEMPERATURE = 0.7
OUTPUT_LIMIT = 2e-4  # of the largest value
GRADIENT_LIMIT = 2e-3  # of the tensor's norm
LOGPROB_LIMIT = 1e-3


class Activation(NamedTuple):
    """One rank's part of a sublayer's output."""

    sublayer: Sublayer
    positions: Tensor
    hidden: Tensor


def _weighted_sum(batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensors]:
    outputs = batch["logprobs"] if "logprobs" in batch else batch["values"].sum(-1)
    return outputs @ batch["weights"], {}


def _relative_error(ours: Tensor, theirs: Tensor) -> float:
    ours, theirs = ours.cpu(), theirs.cpu()
    return ((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-20)).item()


def _from_rank_0[T](value: T) -> T:
    return gather_objects(value)[0]


def _from_all_ranks[T](items: list[T]) -> list[T]:
    return [item for rank_items in gather_objects(items) for item in rank_items]


class Comparison:
    def __init__(self, folder: Path, layout: Layout) -> None:
        ranks.initialize(layout)
        torch.backends.cudnn.allow_tf32 = False
        self.layout = layout
        self.bridge = AutoBridge.from_pretrained(folder)
        self.architecture = self.bridge.architecture
        self.engine = MegatronEngine(self.bridge, torch.float32, EngineConfig(), OptimConfig())
        self.reference = together(
            lambda: Reference(folder, self.architecture) if dist.get_rank() == 0 else None
        )
        self.episodes = random_episodes(self.architecture)
        self.microbatches = self._plan_microbatches()

    def _plan_microbatches(self) -> list[list[Episode]]:
        """Those of this rank's replica."""
        sizes = [episode.size() for episode in self.episodes]
        by_replica = plan(sizes, self.layout.dp, token_budget(self.episodes), self.layout.microbatch_multiple)
        replica = self.layout.dp_index(dist.get_rank())
        return [[self.episodes[index] for index in indices] for indices in by_replica[replica]]

    def new_failures(self) -> list[str]:
        return forms.new_failures()

    def run(self) -> list[Check]:
        checks = [self._check_round_trip(), self._check_outputs(), self._check_gradients()]
        if not self.architecture.is_classifier:
            checks.append(self._check_sampler())
        return checks

    def _check_round_trip(self) -> Check:
        changed = [
            name
            for name, tensor in self.bridge.export_weights(self.engine.chunks)
            if not torch.equal(tensor.cpu(), self.bridge.source.read(name).to(tensor.dtype))
        ]
        where = changed[0] if changed else f"{len(self.bridge.stored)} tensors"
        return Check("round trip", len(changed), 0, where)

    @torch.no_grad()
    def _check_outputs(self) -> Check:
        name = "values" if self.architecture.is_classifier else "logits"
        indices = [self.episodes.index(episode) for episodes in self.microbatches for episode in episodes]
        outputs = self.engine.forward(self.microbatches, Head(name)).outputs  # on one rank of each replica
        by_episode = _from_all_ranks(list(zip(indices, outputs, strict=False)))
        error = 0.0
        if self.reference:
            assert len(by_episode) == len(self.episodes)
            errors = [
                _relative_error(output[name], self.reference.outputs(self.episodes[index]))
                for index, output in by_episode
            ]
            error = torch.tensor(errors).max().item()  # Python's max could drop a NaN
        check = Check(name, _from_rank_0(error), OUTPUT_LIMIT)
        if not check.passed:
            check.where = self._first_divergence()
        return check

    def _first_divergence(self) -> str:
        episode = self.episodes[2]  # the longest response to the prompt with the most images
        activations = _from_all_ranks(self._record_activations(episode))
        if not self.reference:
            return ""
        length = len(episode.prompt.ids) + len(episode.response_ids) - 1  # the last token predicts nothing
        for sublayer, expected in self.reference.activations(episode).items():
            for activation in activations:
                is_real = activation.positions < length  # the others are padding
                if activation.sublayer != sublayer or not is_real.any():
                    continue
                error = _relative_error(activation.hidden[is_real], expected[activation.positions[is_real]])
                if not error <= OUTPUT_LIMIT:  # so that a NaN differs
                    return f"first differs in layer {sublayer.layer}, {sublayer.kind}"
        return "the layers agree on one sequence; look at the final norm, the head and packing"

    def _record_activations(self, episode: Episode) -> list[Activation]:
        """Of one sequence alone, so that a token's place in the pack is its position."""
        activations = []

        def record(
            sublayer: Sublayer,
            positions: Tensor,
            module: nn.Module,
            inputs: object,
            output: tuple[Tensor, Tensor | None],
        ) -> None:
            hidden, bias = output
            if bias is not None:
                hidden = hidden + bias
            activations.append(Activation(sublayer, positions.cpu(), hidden.squeeze(1).cpu()))

        hooks = []
        for chunk in self.engine.chunks:
            positions = chunk.own_tokens(chunk.view(chunk.pack([episode])))
            for layer in chunk.decoder.layers:
                for kind, module in (("attention", layer.self_attention), ("MLP", layer.mlp)):
                    sublayer = Sublayer(layer.layer_number - 1, kind)
                    hooks.append(module.register_forward_hook(partial(record, sublayer, positions)))
        head = Head("values" if self.architecture.is_classifier else "logprobs")
        self.engine.forward([[episode]] * self.layout.pp, head)
        for hook in hooks:
            hook.remove()
        return activations

    def _check_gradients(self) -> Check:
        head = Head("values") if self.architecture.is_classifier else Head(temperature=TEMPERATURE)
        for _ in range(2):  # replicas overlap their reduction from the second time on
            self.engine.forward_backward(self.microbatches, head, _weighted_sum)
        expected = self._reference_gradients(self.reference) if self.reference else {}
        # Some gradients are zero but for rounding, such as that of a key's bias without RoPE.
        floor = 1e-4 * max((gradient.norm().item() for gradient in expected.values()), default=0)
        like = {name: Stored(tuple(gradient.shape), torch.float32) for name, gradient in expected.items()}
        checks = [Check("gradients", 0, GRADIENT_LIMIT)]
        for name, gradient in self.engine.export_gradients(_from_rank_0(like)):
            if self.reference:
                error = (gradient - expected[name]).norm().item() / (expected[name].norm().item() + floor)
                checks.append(Check("gradients", error, GRADIENT_LIMIT, f"largest in {name}"))
        return max(checks, key=lambda check: check.error)

    def _reference_gradients(self, reference: Reference) -> Tensors:
        for episode in self.episodes:
            batch = {"weights": torch.tensor(episode.per_token["weights"], device=reference.model.device)}
            if self.architecture.is_classifier:
                batch["values"] = reference.outputs(episode)
            else:
                batch["logprobs"] = reference.logprobs(episode, TEMPERATURE)
            loss, _ = _weighted_sum(batch)
            loss.backward()
        return {
            name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for name, parameter in reference.model.named_parameters()
            if name not in self.bridge.carried
        }

    def _check_sampler(self) -> Check:
        """The sampler is fed from Megatron, as in training, and its log-probs are compared with transformers'."""
        model = SamplingModel(self.architecture.skeleton, self.bridge.blueprint.vision, torch.float32)
        sampler = Sampler(
            model, SamplerSettings(max_tokens=max(episode.longest_sequence() for episode in self.episodes))
        )
        sampler.load_weights(self.engine.export_weights(model.wanted()))
        error = self._sampler_error(sampler, self.reference) if self.reference else 0.0
        return Check("sampler", error, LOGPROB_LIMIT)

    @torch.no_grad()
    def _sampler_error(self, sampler: Sampler, reference: Reference) -> float:
        requests = [
            Request(episode.prompt, Sampling(TEMPERATURE), len(episode.response_ids), seed=(index,))
            for index, episode in enumerate(self.episodes)
            if len(episode.prompt.ids) + len(episode.response_ids) <= self.architecture.fixed_up_to
        ]
        completions = [indexed for ended in sampler.generate(requests) for indexed in ended]
        errors = [torch.zeros(1)]
        for index, completion in completions:
            expected = reference.logprobs(Episode(requests[index].prompt, completion.ids), TEMPERATURE)
            errors.append((torch.tensor(completion.logprobs) - expected.cpu()).abs())
        return torch.cat(errors).max().item()
