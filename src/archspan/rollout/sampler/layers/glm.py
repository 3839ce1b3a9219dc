"""GLM-4.7-Flash's layers, which are DeepSeek-V3's."""

from archspan.rollout.sampler.layers.known import replaces
from archspan.rollout.sampler.layers.llama import replace_decoder

replaces("Glm4MoeLiteDecoderLayer")(replace_decoder)
