"""What the FSDP engine holds beside its shards: transformers' activations, and whole weights and gradients."""

from collections.abc import Callable

import torch

from archspan.bridge.architecture import Architecture
from archspan.config.layout import Layout
from archspan.engine.inventory import inventory
from archspan.engine.model_memory import FLOAT32
from archspan.modeling.kinds.attention import Attention
from archspan.modeling.kinds.layer import Layer, Saved
from archspan.modeling.kinds.mlp import MixtureOfExperts
from archspan.ops.transformers_layers import PLAIN_MLPS, PLAIN_RMS_NORMS


class FsdpMemory:
    """Its figures are bytes. FSDP gathers all that is outside the layers for a whole pass, and two layers at a time."""

    def __init__(
        self,
        architecture: Architecture,
        dtype: torch.dtype,
        is_frozen: Callable[[str], bool],
        longest_episode: int,
    ) -> None:
        self.itemsize, self.longest_episode = dtype.itemsize, longest_episode
        self.hidden, skeleton = architecture.text_config.hidden_size, architecture.skeleton
        classes = {type(module).__name__ for module in skeleton.modules()}
        self.fuses_norms, self.fuses_mlps = bool(classes & PLAIN_RMS_NORMS), bool(classes & PLAIN_MLPS)
        self.has_eager_attention = not (skeleton._supports_attention_backend or skeleton._supports_sdpa)

        weights = inventory(architecture)
        last = len(architecture.blueprint.layers) - 1
        in_layer = [own for own in weights if last in own.layers]
        self.norms = sum(own.shape == (self.hidden,) and own.key.endswith("norm.weight") for own in in_layer)
        outside = [own for own in weights if not own.layers]
        layer, root = (sum(own.size for own in unit) for unit in (in_layer, outside))
        trained_layer, trained_root = (
            sum(own.size for own in unit if not is_frozen(own.key)) for unit in (in_layer, outside)
        )
        head = 0 if architecture.blueprint.labels else architecture.blueprint.vocab_size * self.hidden
        trained_head = min(head, trained_root)

        self.gathered = (root + 2 * layer) * self.itemsize
        # A unit's gradients are whole, and are copied into float32 to be reduced.
        reducing = 2 * self.itemsize + FLOAT32
        self.in_the_head = (root + layer) * self.itemsize + trained_head * FLOAT32
        self.in_a_layer = self.gathered + trained_head * self.itemsize + trained_layer * reducing
        self.at_the_end = root * self.itemsize + trained_root * reducing + trained_layer * FLOAT32

    def saved(self, layer: Layer) -> list[Saved]:
        """transformers' layers have no cheap parts, and keep more where no operation of ours replaces theirs."""
        table = layer.saved(self.hidden, Layout())
        further = 0.0
        if not self.fuses_norms:  # a float32 input and an unscaled output
            further += self.norms * self.hidden * (FLOAT32 / self.itemsize + 1)
        if not self.fuses_mlps:  # the activated gate
            further += sum(saved.elements for saved in table if saved.part == "activation")
        if isinstance(layer.mlp, MixtureOfExperts):  # each expert's unweighted output
            further += layer.mlp.chosen * self.hidden
        if isinstance(mixer := layer.mixer, Attention):
            further += (mixer.heads + mixer.key_heads) * mixer.head_dim  # normed, before they are rotated
            if self.has_eager_attention:  # the softmax in float32, and rounded
                further += mixer.heads * self.longest_episode * (FLOAT32 / self.itemsize + 1)
        return [Saved(saved.elements) for saved in table] + [Saved(further)]
