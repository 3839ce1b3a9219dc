"""Runs on every rank. Rank 0 also holds transformers' model, and judges."""

import random
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from archspan.batch.episode import Episode, Prompt
from archspan.batch.planning import plan
from archspan.bridge import AutoBridge
from archspan.bridge.exchange import gather_objects, together
from archspan.bridge.state_dict_adapter import Stored
from archspan.config.layout import Layout
from archspan.config.schema import EngineConfig, OptimConfig
from archspan.engine.megatron import MegatronEngine
from archspan.engine.protocol import Head, Tensors
from archspan.megatron import ranks
from archspan.ops import forms
from archspan.rollout.model import SamplingModel
from archspan.rollout.request import Request, Sampling
from archspan.rollout.sampler import Sampler
from archspan.verify.reference import Reference
from archspan.verify.result import Check

TEMPERATURE = 0.7
OUTPUT_LIMIT = 2e-4  # of the largest value
GRADIENT_LIMIT = 2e-3  # of the tensor's norm
LOGPROB_LIMIT = 1e-3
RESPONSES = ((1, 7, 12), (5, 9), (3,))  # their lengths, for each prompt


def _weighted_sum(batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensors]:
    outputs = batch["logprobs"] if "logprobs" in batch else batch["values"].sum(-1)
    return outputs @ batch["weights"], {}


def _relative(ours: Tensor, theirs: Tensor) -> float:
    return ((ours.cpu() - theirs.cpu()).abs().max() / theirs.abs().max().clamp(min=1e-20).cpu()).item()


class Comparison:
    def __init__(self, folder: Path, layout: Layout) -> None:
        ranks.initialize(layout)
        torch.backends.cudnn.allow_tf32 = False
        self.layout, self.is_judge = layout, dist.get_rank() == 0
        self.bridge = AutoBridge.from_pretrained(folder)
        self.architecture = self.bridge.architecture
        self.engine = MegatronEngine(self.bridge, torch.float32, EngineConfig(), OptimConfig())
        self.reference: Any = together(
            lambda: Reference(folder, self.architecture) if self.is_judge else None
        )
        self.episodes = list(self._episodes())

    def _episodes(self) -> Iterator[Episode]:
        """Random tokens. With vision, the prompts have two images, none and one."""
        rng, vision, config = random.Random(0), self.bridge.blueprint.vision, self.bridge.config
        reserved = {
            value
            for name, value in vars(config).items()
            if name.endswith("token_id") and isinstance(value, int)
        }
        words = [token for token in range(self.bridge.blueprint.vocab_size) if token not in reserved]
        for group, lengths in enumerate(RESPONSES):
            marks, images = vision.example((2, 0, 1)[group]) if vision and group != 1 else ([], {})
            prompt = Prompt(rng.choices(words, k=3) + marks + rng.choices(words, k=20 - 8 * group), images)
            for length in lengths:
                weights = torch.tensor([rng.gauss() for _ in range(length)]).numpy()
                yield Episode(
                    prompt, rng.choices(words, k=length), group=group, per_token={"weights": weights}
                )

    def _share(self) -> list[list[Episode]]:
        """A budget at which one micro-batch holds two groups, and another holds the third."""
        layout, budget = self.layout, max(len(episode.prompt.ids) for episode in self.episodes) + 35
        sizes = [episode.size() for episode in self.episodes]
        share = plan(sizes, layout.dp, budget, layout.microbatch_multiple)[layout.dp_index(dist.get_rank())]
        return [[self.episodes[index] for index in indices] for indices in share]

    def new_failures(self) -> list[str]:
        return forms.new_failures()

    def run(self) -> list[Check]:
        checks = [self._round_trip(), self._outputs(), self._gradients()]
        if not self.architecture.is_classifier:
            checks.append(self._sampler())
        return checks

    def _round_trip(self) -> Check:
        changed = [
            name
            for name, tensor in self.bridge.export_weights(self.engine.chunks)
            if not torch.equal(tensor.cpu(), self.bridge.source.read(name).to(tensor.dtype))
        ]
        return Check(
            "round trip", len(changed), 0, changed[0] if changed else f"{len(self.bridge.stored)} tensors"
        )

    def _outputs(self) -> Check:
        name = "values" if self.architecture.is_classifier else "logits"
        share = self._share()
        indices = [self.episodes.index(episode) for batch in share for episode in batch]
        outputs = self.engine.forward(share, Head(name)).outputs
        found = [pair for rank in gather_objects(list(zip(indices, outputs, strict=False))) for pair in rank]
        errors = [0.0]
        if self.is_judge:
            assert len(found) == len(self.episodes)
            with torch.no_grad():
                errors = [
                    _relative(output[name], self.reference.outputs(self.episodes[n])) for n, output in found
                ]
        check = Check(name, gather_objects(torch.tensor(errors).max().item())[0], OUTPUT_LIMIT)
        check.where = "" if check.passed else self._first_divergence()
        return check

    def _first_divergence(self) -> str:
        """One sequence alone, so that a token's place in the pack is its position."""
        episode, seen, hooks = self.episodes[2], [], []
        length = len(episode.prompt.ids) + len(episode.response_ids) - 1
        share = [[episode]] * self.layout.pp

        def keep(place: tuple[int, str], tokens: Tensor, module: Any, inputs: Any, output: Any) -> None:
            hidden, bias = output
            seen.append((place, tokens.cpu(), (hidden if bias is None else hidden + bias).squeeze(1).cpu()))

        for chunk in self.engine.chunks:
            tokens = chunk.own_tokens(chunk.view(chunk.pack([episode])))
            for layer in chunk.decoder.layers:
                for part, module in (("attention", layer.self_attention), ("MLP", layer.mlp)):
                    hooks.append(
                        module.register_forward_hook(partial(keep, (layer.layer_number - 1, part), tokens))
                    )
        self.engine.forward(share, Head("values" if self.architecture.is_classifier else "logprobs"))
        for hook in hooks:
            hook.remove()
        everything = [entry for rank in gather_objects(seen) for entry in rank]
        for place, theirs in self.reference.activations(episode).items() if self.is_judge else ():
            for _, tokens, ours in (entry for entry in everything if entry[0] == place):
                real = tokens < length
                if real.any() and not _relative(ours[real], theirs[tokens[real]]) <= OUTPUT_LIMIT:
                    return f"first differs in layer {place[0]}, {place[1]}"
        return "the layers agree on one sequence; look at the final norm, the head and packing"

    def _gradients(self) -> Check:
        head = Head("values") if self.architecture.is_classifier else Head(temperature=TEMPERATURE)
        for _ in range(2):  # replicas overlap their reduction from the second time on
            self.engine.forward_backward(self._share(), head, _weighted_sum)
        parameters, floor = {}, 0.0
        if self.is_judge:
            for episode in self.episodes:
                if self.architecture.is_classifier:
                    outputs = {"values": self.reference.outputs(episode)}
                else:
                    outputs = {"logprobs": self.reference.logprobs(episode, TEMPERATURE)}
                weights = torch.tensor(episode.per_token["weights"]).to(self.reference.model.device)
                _weighted_sum(outputs | {"weights": weights})[0].backward()
            parameters = dict(self.reference.model.named_parameters())
            # Some gradients are zero but for rounding, such as that of a key's bias without RoPE.
            floor = 1e-4 * max(p.grad.norm().item() for p in parameters.values() if p.grad is not None)
        like = gather_objects(
            {name: Stored(tuple(p.shape), torch.float32) for name, p in parameters.items()}
        )[0]
        checks = [Check("gradients", 0, GRADIENT_LIMIT)]
        for name, ours in self.engine.export_gradients(like):
            if self.is_judge:
                theirs = torch.zeros_like(ours) if parameters[name].grad is None else parameters[name].grad
                error = (ours - theirs).norm().item() / (theirs.norm().item() + floor)
                checks.append(Check("gradients", error, GRADIENT_LIMIT, f"largest in {name}"))
        return max(checks, key=lambda check: check.error)

    def _sampler(self) -> Check:
        """The sampler is fed from Megatron, as in training, and its log-probs are compared with transformers'."""
        model = SamplingModel(self.architecture.skeleton, self.bridge.blueprint.vision, torch.float32)
        model.load_weights(self.engine.export_weights(model.wanted()))
        requests = [
            Request(e.prompt, Sampling(TEMPERATURE), len(e.response_ids), seed=(n,))
            for n, e in enumerate(self.episodes)
            if len(e.prompt.ids) + len(e.response_ids) <= self.architecture.fixed_up_to
        ]
        errors = [torch.zeros(1)]
        for index, completion in (
            [pair for ended in Sampler(model).generate(requests) for pair in ended] if self.is_judge else ()
        ):
            with torch.no_grad():
                theirs = self.reference.logprobs(Episode(requests[index].prompt, completion.ids), TEMPERATURE)
            errors.append((torch.tensor(completion.logprobs) - theirs.cpu()).abs())
        return Check("sampler", torch.cat(errors).max().item(), LOGPROB_LIMIT)
