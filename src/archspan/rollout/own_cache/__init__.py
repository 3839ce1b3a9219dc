"""The built-in sampler for a model that the paged one cannot run: transformers' `generate`, with our drawing."""

from archspan.rollout.own_cache.engine import OwnCacheSampler
from archspan.rollout.own_cache.model import OwnCacheModel

__all__ = ["OwnCacheModel", "OwnCacheSampler"]
