"""How images enter Gemma 3 and Gemma 4."""

import torch
from torch import Tensor, nn

from archspan.modeling.vision import Vision


class Gemma3Vision(Vision):
    """Every image has the same number of tokens, which see each other in all layers."""

    @property
    def reserved_ids(self) -> list[int]:
        """With the token that opens an image, in whose place a server would put the next one."""
        return [*super().reserved_ids, self.skeleton.config.boi_token_id]

    @property
    def patches_per_token(self) -> int:
        config, tower = self.skeleton.config, self.skeleton.config.vision_config
        return (tower.image_size // tower.patch_size) ** 2 // config.mm_tokens_per_image

    def sees_whole_images(self, window: int | None) -> bool:
        return True

    def embedded_ids(self, tokens: Tensor) -> Tensor:
        if self.placeholder < self.skeleton.config.text_config.vocab_size:
            return tokens
        return tokens.masked_fill(tokens == self.placeholder, 0)

    def example(self, count: int) -> tuple[list[int], dict[str, Tensor]]:
        config, size = self.skeleton.config, self.skeleton.config.vision_config.image_size
        image = [config.boi_token_id, *[self.placeholder] * config.mm_tokens_per_image, config.eoi_token_id]
        pixels = torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(count))
        return image * count, {"pixel_values": pixels}


class Gemma4Vision(Vision):
    """An image keeps its shape. Its tokens see each other only in layers with a window, and only in some models."""

    without_text = Vision.without_text | {"hidden_size_per_layer_input": 0}

    @property
    def patches_per_token(self) -> int:
        return self.skeleton.config.vision_config.pooling_kernel_size**2

    def sees_whole_images(self, window: int | None) -> bool:
        return window is not None and self.skeleton.config.text_config.use_bidirectional_attention == "vision"

    def embedded_ids(self, tokens: Tensor) -> Tensor:
        config = self.skeleton.config
        marks = (self.placeholder, config.video_token_id, config.audio_token_id)
        is_mark = torch.isin(tokens, torch.tensor([mark for mark in marks if mark is not None]))
        return tokens.masked_fill(is_mark, config.text_config.pad_token_id)

    def build_tower(self, dtype: torch.dtype) -> nn.Module:
        tower = super().build_tower(dtype)
        # The bounds of clipped linear layers are scalars, and the bridge moves rows.
        for module in tower.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                if buffer.dim() == 0:
                    setattr(module, name, buffer.view(1))
        return tower

    def example(self, count: int) -> tuple[list[int], dict[str, Tensor]]:
        config, tower = self.skeleton.config, self.skeleton.config.vision_config
        sizes = [(3 - index % 2, 3 + index) for index in range(count)]
        patches = (1 + max(rows * columns for rows, columns in sizes)) * self.patches_per_token
        ids, places = [], torch.full((count, patches, 2), -1)  # the rest is padding
        for index, (rows, columns) in enumerate(sizes):
            ids += [config.boi_token_id, *[self.placeholder] * rows * columns, config.eoi_token_id]
            y, x = (torch.arange(side * tower.pooling_kernel_size) for side in (rows, columns))
            places[index, : len(y) * len(x)] = torch.cartesian_prod(y, x).flip(1)
        shape = count, patches, 3 * tower.patch_size**2
        pixels = torch.rand(shape, generator=torch.Generator().manual_seed(count))
        return ids, {"pixel_values": pixels, "image_position_ids": places}
