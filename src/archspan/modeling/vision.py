"""How images enter a language model. The tower is transformers' own, whole on the first pipeline stage."""

import copy
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from archspan.batch.episode import Prompt
from archspan.batch.pack import text_positions
from archspan.device import to_device

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Vision:
    """Image features replace the placeholder tokens' embeddings. Positions are those of text."""

    position_axes = 1
    # Config values with which the language model costs nothing to build.
    without_text: dict[str, int | None] = {"num_hidden_layers": 0, "vocab_size": 1, "pad_token_id": None}

    def __init__(self, skeleton: "PreTrainedModel", language_model: str) -> None:
        self.skeleton = skeleton  # transformers' base model, without storage
        self.language_model = language_model
        self.placeholder: int = skeleton.config.image_token_id

    @property
    def reserved_ids(self) -> list[int]:
        """The placeholders, which a response must not hold."""
        config = self.skeleton.config
        ids = (
            self.placeholder,
            getattr(config, "video_token_id", None),
            getattr(config, "audio_token_id", None),
        )
        return [token for token in ids if token is not None and token < config.get_text_config().vocab_size]

    @property
    def injected_layers(self) -> int:
        """How many of the first layers have further image features added to their output."""
        return 0

    @property
    def patches_per_token(self) -> int:
        config = self.skeleton.config
        return (
            getattr(config.vision_config, "spatial_merge_size", None) or getattr(config, "scale_factor", 1)
        ) ** 2

    def sees_whole_images(self, window: int | None) -> bool:
        """Whether, in a layer with this window, an image's token also sees the later tokens of its image."""
        return False

    def embedded_ids(self, tokens: Tensor) -> Tensor:
        """The ids that are looked up in the embedding, before image features take their places."""
        return tokens

    def build_tower(self, dtype: torch.dtype) -> nn.Module:
        """transformers' base model, less its language model."""
        config = copy.deepcopy(self.skeleton.config)
        config.get_text_config().update(self.without_text)
        tower = type(self.skeleton)._from_config(config, dtype=dtype, attn_implementation="sdpa")
        delattr(tower, self.language_model)
        return tower.eval()

    def encode(self, tower: "PreTrainedModel", prompt: Prompt, device: torch.device) -> list[Tensor]:
        """[placeholders, hidden] for the embeddings, then one more for each injected layer."""
        inputs = {name: to_device(tensor, device) for name, tensor in prompt.images.items()}
        output = tower.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = []
        for level in levels:
            features.append(torch.cat([part.reshape(-1, part.shape[-1]) for part in level]))
        return features

    def positions(self, prompt: Prompt) -> Tensor:
        return text_positions(prompt)

    def example(self, count: int) -> tuple[list[int], dict[str, Tensor]]:
        """The placeholders and inputs of some random images, for checks that have no processor."""
        config = self.skeleton.config
        size, patch = config.vision_config.image_size, config.vision_config.patch_size
        pixels = torch.randn(1, count, 3, size, size, generator=torch.Generator().manual_seed(count))
        tokens_per_image = (size // patch // config.scale_factor) ** 2
        return [self.placeholder] * (count * tokens_per_image), {"pixel_values": pixels}


class GridVision(Vision):
    """Qwen's models: a token's position is its time, row and column."""

    position_axes = 3

    @property
    def injected_layers(self) -> int:
        return len(getattr(self.skeleton.config.vision_config, "deepstack_visual_indexes", ()))

    def positions(self, prompt: Prompt) -> Tensor:
        if not prompt.has_images:
            return text_positions(prompt).expand(3, -1)
        grids = [image.content.images["image_grid_thw"] for image in prompt.placed_images(self.placeholder)]
        ids = torch.tensor(prompt.ids, dtype=torch.long)[None]
        positions, _ = self.skeleton.get_rope_index(
            ids,
            mm_token_type_ids=(ids == self.placeholder).int(),
            image_grid_thw=torch.cat(grids).cpu(),
        )
        return positions[:, 0]

    def example(self, count: int) -> tuple[list[int], dict[str, Tensor]]:
        config, tower = self.skeleton.config, self.skeleton.config.vision_config
        sizes, ids = [(2 + index, 3 - index % 2) for index in range(count)], []
        for rows, columns in sizes:
            ids += [
                config.vision_start_token_id,
                *[self.placeholder] * rows * columns,
                config.vision_end_token_id,
            ]
        merge = tower.spatial_merge_size
        grid = torch.tensor([[1, rows * merge, columns * merge] for rows, columns in sizes])
        shape = (int(grid.prod(1).sum()), 3 * tower.temporal_patch_size * tower.patch_size**2)
        return ids, {
            "pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(count)),
            "image_grid_thw": grid,
        }
