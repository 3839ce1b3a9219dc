"""Builds the actor's built-in sampler: the paged one where it is known or proved to be right, or else the other."""

import torch

from archspan.batch.episode import Episode, Prompt
from archspan.bridge.architecture import Architecture
from archspan.bridge.exchange import gather_objects
from archspan.bridge.unbridged import Unbridged
from archspan.engine.fsdp import FsdpEngine
from archspan.engine.fsdp.proof import is_tested
from archspan.engine.protocol import Engine, Head
from archspan.errors import UserError
from archspan.rollout.own_cache import OwnCacheModel, OwnCacheSampler
from archspan.rollout.own_cache.engine import agreement
from archspan.rollout.request import Request, Sampling
from archspan.rollout.sampler import Sampler, SamplerSettings, SamplingModel
from archspan.rollout.sampler.parallel import tensor_parallel


def build_sampler(
    architecture: Architecture, engine: Engine, settings: SamplerSettings, tp: int = 1
) -> Sampler:
    """Every rank calls this."""

    def paged() -> Sampler:
        unmerged = architecture.adapted if engine.dtype != torch.float32 else []
        model = SamplingModel(
            architecture.skeleton,
            architecture.blueprint.vision,
            engine.dtype,
            architecture.lora,
            unmerged,
            tensor_parallel(tp),
        )
        return Sampler(model, settings)

    if not isinstance(engine, FsdpEngine) or is_tested(architecture):
        return paged()
    if tp > 1:
        sampler = paged()
        if not _agrees(sampler, engine):
            raise UserError("The paged sampler does not give this model's log-probs. Set rollout.tp to 1.")
        return sampler
    mode = engine.model.mode
    # Packs show strictly that attention is all that mixes tokens, and that we read its settings right.
    if mode.is_packed or not isinstance(architecture.family, Unbridged):
        try:
            sampler = paged()
        except Exception:  # a model can fail in any way
            pass
        else:
            if _agrees(sampler, engine):
                return sampler
    attention = "eager" if mode.is_packed else mode.attention
    return OwnCacheSampler(OwnCacheModel(architecture, engine.dtype, attention), settings)


def _agrees(sampler: Sampler, engine: Engine) -> bool:
    """With the trainer, on a few short responses."""
    prompts = [Prompt(range(10, 10 + length)) for length in (12, 5)]
    requests = [Request(prompt, Sampling(), max_new_tokens=6, seed=(0,)) for prompt in prompts]
    try:
        sampler.load_weights(engine.export_weights(sampler.model.wanted()))
        engine.offload()
        completions = dict(ended for step in sampler.generate(requests) for ended in step)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        completions = {}
    sampler.take_computed()
    sampler.release()
    sampler.cache_blocks = sampler.cache_states = None  # a run's cache can be larger than this one
    if not all(gather_objects(bool(completions))):
        return False
    episodes = [Episode(prompts[index], own.ids) for index, own in completions.items()]
    scored = torch.cat([own["logprobs"] for own in engine.forward([episodes], Head()).outputs])
    sampled = torch.cat([torch.from_numpy(own.logprobs) for own in completions.values()])
    return all(gather_objects((scored - sampled).abs().mean().item() <= agreement(engine.dtype)))
