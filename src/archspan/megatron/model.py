"""Megatron's GPTModel, fed with packs. Logits, log-probs and values all come from one forward."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from archspan.batch.episode import Episode
from archspan.batch.pack import Pack, pack
from archspan.device import current_device, to_device
from archspan.errors import UserError
from archspan.megatron import adapters, compat
from archspan.megatron.compat.overrides import ignore_placeholder_gradients
from archspan.megatron.per_layer_inputs import PerLayerInputs, scaled_embedding
from archspan.megatron.spec import block_spec
from archspan.megatron.view import PackView
from archspan.modeling.blueprint import Blueprint
from archspan.modeling.kinds.sandwich import SandwichLayer
from archspan.modeling.tower_recompute import recompute_tower, recomputes_tower
from archspan.ops.attention.trees import CHUNKS_A_RANK
from archspan.ops.head import scores, tempered
from archspan.ops.head_outputs import NO_EXTRAS, Extras, head_outputs
from archspan.ops.linear import column_linear
from archspan.ops.recompute import recomputing

Output = Literal["logits", "logprobs", "score_norms", "values"]
mappings = compat.tensor_parallel.mappings


class PackedModel(compat.GPTModel):
    """One pipeline stage, or one virtual stage, of a model."""

    output_layer: nn.Module | None

    def __init__(self, blueprint: Blueprint, config: compat.TransformerConfig, vp_stage: int | None) -> None:
        state, tp = compat.parallel_state, config.tensor_model_parallel_size
        super().__init__(
            config,
            block_spec(blueprint, config, vp_stage),
            vocab_size=math.ceil(blueprint.vocab_size / tp) * tp,
            max_sequence_length=0,
            pre_process=state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
            post_process=state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
            share_embeddings_and_output_weights=blueprint.tied,
            position_embedding_type="none",  # our attention rotates by each token's own position
            vp_stage=vp_stage,
            pg_collection=compat.ProcessGroupCollection.use_mpu_process_groups(),
        )
        self.blueprint, self.rope = blueprint, blueprint.rope()
        if self.post_process and blueprint.labels:
            self.output_layer = None
            self.score = nn.Linear(
                config.hidden_size, blueprint.labels, "score" in blueprint.biases, dtype=config.params_dtype
            )
            _sum_over_tensor_ranks(self.score)
        if self.pre_process and blueprint.vision:
            self.vision = blueprint.vision.build_tower(config.params_dtype)
            _sum_over_tensor_ranks(self.vision)
            if recomputes_tower(current_device().type):
                recompute_tower(self.vision)
            for index in range(blueprint.vision.injected_layers):
                self.decoder.layers[index].register_forward_hook(partial(_inject, index), with_kwargs=True)
        first = blueprint.layers[0]
        if self.pre_process and isinstance(first, SandwichLayer) and first.own_input:
            self.embedding.per_layer = PerLayerInputs(first.own_input, config, self.tp_group)
        self.to(current_device())
        ignore_placeholder_gradients(self)
        self.recomputed_parts: Collection[str] = ()
        self.adapters = adapters.Switch()
        for layer in self.decoder.layers:
            for name, module in layer.named_modules():
                if plan := blueprint.adapters.get(f"decoder.layers.{layer.layer_number - 1}.{name}.weight"):
                    adapters.attach(module, plan, self.adapters)

    def pack(self, episodes: Sequence[Episode], score_last: bool = False, with_routes: bool = False) -> Pack:
        tp, cp = self.tp_group.size(), self.cp_group.size()
        multiple = tp if cp == 1 else cp * math.lcm(tp, CHUNKS_A_RANK)
        return pack(episodes, multiple, self.blueprint.vision, self.rope.fixed_up_to, score_last, with_routes)

    def forward(
        self, pack: Pack, output: Output = "logits", temperature: float = 1.0, extras: Extras = NO_EXTRAS
    ) -> dict[str, Tensor] | Tensor:
        """The last stage gives a dict of tensors, with a row for each response token, on all its ranks.

        Earlier stages give the hidden states for the next one.
        """
        view = self.view(pack)
        embeddings, layer_inputs = None, dict[str, Tensor]()
        if self.pre_process:
            embeddings, layer_inputs = self._embed(pack, view)
            if torch.is_grad_enabled():  # recomputation gives a layer no gradient unless its input takes one
                embeddings.requires_grad_()
        with recomputing(self.recomputed_parts):
            return super().forward(
                input_ids=None,
                position_ids=None,
                attention_mask=None,
                decoder_input=embeddings,
                packed_seq_params=view,
                extra_block_kwargs=layer_inputs,
                output_processor=partial(self._head, pack, view, output, temperature, extras),
            )

    def view(self, pack: Pack) -> PackView:
        blueprint = self.blueprint
        return PackView(pack, self.rope, blueprint.windows, self.cp_group, current_device(), blueprint.vision)

    def own_tokens(self, view: PackView) -> Tensor:
        """The pack indices of the hidden states that this rank holds between layers; on the host."""
        return view.held.chunk(self.tp_group.size())[self.tp_group.rank()]

    def _embed(self, pack: Pack, view: PackView) -> tuple[Tensor, dict[str, Tensor]]:
        """The embeddings, and further inputs of the layers, under names that Megatron's recomputation follows."""
        blueprint, local, device = self.blueprint, self.own_tokens(view), current_device()
        tokens = blueprint.vision.embedded_ids(pack.tokens) if blueprint.vision else pack.tokens
        ids, weight = to_device(tokens[view.held], device), self.embedding.word_embeddings.weight
        is_pad = None if blueprint.pad_id is None else to_device(tokens[local] == blueprint.pad_id, device)
        hidden = scaled_embedding(ids, weight, blueprint.embedding_scale, is_pad, self.tp_group)
        layer_inputs = {}
        if pack.images:
            hidden, injected = self._with_images(hidden, pack, local)
            if injected is not None:
                layer_inputs["context"] = injected
        if hasattr(self.embedding, "per_layer"):
            layer_inputs["context_mask"] = self.embedding.per_layer(ids, is_pad, hidden)
        return hidden, layer_inputs

    def _with_images(self, hidden: Tensor, pack: Pack, local: Tensor) -> tuple[Tensor, Tensor | None]:
        """And any image features that are added after the first layers."""
        vision, device = self.blueprint.vision, hidden.device
        assert vision is not None
        encoded = []
        for prompt in pack.images:
            encoded.append(torch.stack(vision.encode(self.vision, prompt, device)))
            if encoded[-1].shape[1] != (prompt.ids == vision.placeholder).sum():
                raise UserError(f"Row {prompt.row}: its image tokens do not match its images' features.")
        feature_of_token = (pack.is_image.cumsum(0) - 1).clamp_(min=0)
        features = torch.cat(encoded, dim=1)[:, to_device(feature_of_token[local], device), None]
        features = features.to(hidden.dtype)
        is_image = to_device(pack.is_image[local, None, None], device)
        hidden = torch.where(is_image, features[0], hidden)
        if len(features) == 1:
            return hidden, None
        return hidden, features[1:] * is_image

    def _head(
        self,
        pack: Pack,
        view: PackView,
        output: Output,
        temperature: float,
        extras: Extras,
        *,
        hidden_states: Tensor,
        output_weight: Tensor | None,
        **_: object,
    ) -> dict[str, Tensor]:
        hidden, tp = hidden_states.squeeze(1), self.tp_group
        device, vocab_size, cap = hidden.device, self.blueprint.vocab_size, self.blueprint.logit_cap
        held_at = torch.full((len(pack.tokens) + 1,), -1)  # the last entry is MASKED's
        held_at[view.held] = torch.arange(len(view.held))
        sources = held_at[pack.sources]
        # The response tokens that are predicted on this context rank, and the hidden states that predict them.
        is_local = sources >= 0
        predicted = to_device(torch.arange(len(sources))[is_local], device)
        rows = to_device(sources[is_local], device)
        targets = to_device(pack.targets[is_local], device)

        if output == "values":
            values = mappings.gather_from_sequence_parallel_region(self.score(hidden).float(), False, tp)
            results = {"values": values[rows]}
        else:
            weight = output_weight  # the embedding's, if they are tied
            if weight is None:
                weight = self.get_parameter("output_layer.weight")
            if output == "logits":
                shard = tempered(column_linear(hidden, weight, tp)[rows], temperature, cap)
                logits = mappings.gather_from_tensor_model_parallel_region(shard, tp)
                results = {"logits": logits[:, :vocab_size]}
            else:
                hidden = mappings.gather_from_sequence_parallel_region(hidden, True, tp)[rows]
                score = partial(scores, hidden, weight, vocab_size=vocab_size, group=tp, cap=cap)
                results = head_outputs(
                    score, targets, output, temperature, extras.of_tokens(is_local, device)
                )

        # Every context rank gets whole sequences, and so the same loss. Its gradient reaches only the
        # rank's own tokens, and Megatron sums the ranks' gradients.
        def whole(part: Tensor) -> Tensor:
            spread = part.new_zeros(len(sources), *part.shape[1:]).index_copy(0, predicted, part)
            return mappings.reduce_from_tensor_model_parallel_region(spread, self.cp_group)

        return {name: whole(part) for name, part in results.items()}


def _sum_over_tensor_ranks(module: nn.Module) -> None:
    """Each tensor-parallel rank holds the whole module, and uses it for its own tokens only."""
    for parameter in module.parameters():
        vars(parameter)["sequence_parallel"] = True


def _inject(
    index: int,
    layer: nn.Module,
    args: tuple[object, ...],
    kwargs: dict[str, Tensor | None],
    output: tuple[Tensor, Tensor | None],
) -> tuple[Tensor, Tensor | None]:
    """Add image features to a layer's output. They come as the layer's `context`."""
    hidden, context = output
    features = kwargs["context"]
    if features is None:
        return output
    return hidden + features[index], context
