"""The built-in sampler: a scheduler chooses each step's tokens, a block manager places them, and a runner computes."""

from archspan.rollout.sampler.engine import Sampler
from archspan.rollout.sampler.model import SamplingModel
from archspan.rollout.sampler.settings import SamplerSettings

__all__ = ["Sampler", "SamplerSettings", "SamplingModel"]
