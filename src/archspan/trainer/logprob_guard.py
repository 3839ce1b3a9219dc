"""Stops a run whose sampler and trainer give different log-probs on the same weights."""

from archspan.algorithms.measures import Divergences
from archspan.batch.episode import Episode, Prompt
from archspan.batch.handles import Fetcher
from archspan.batch.summary import Summary
from archspan.config.rollout import RolloutConfig
from archspan.config.schema import Config
from archspan.engine.protocol import Head
from archspan.errors import RunError
from archspan.rollout.backend import Backend
from archspan.rollout.request import Request, Sampling
from archspan.trainer.job import RlJob
from archspan.workers.group import Workers
from archspan.workers.passes import Pass
from archspan.workers.roles import ACTOR

PROBE_SAMPLES = 4
PROBE_TOKENS = 16


def policy_head(rollout: RolloutConfig) -> Head:
    """It scores as the sampler does."""
    return Head(temperature=rollout.temperature, within="kept_ids" if rollout.sampling_mask else None)


def check_gap(gap: float, step: int, config: Config) -> None:
    limit = config.trainer.max_logprob_gap
    if not gap <= limit:  # NaN fails too
        raise RunError(
            f"At step {step} the sampler's and the trainer's log-probs differ by {gap:.2f} a token on the same "
            f"weights (trainer.max_logprob_gap is {limit:g}), so the gradient would be wrong. This step was not "
            "saved.\nEither they compute different models, which `archspan verify` will show for this model and "
            "layout, or the sampler changes the logits."
        )


def probe_sampler(summary: Summary, step: int, job: RlJob, backend: Backend, workers: Workers) -> None:
    """Sample the end of an episode again, and score it. Stale episodes cannot tell a fault from their lag."""
    prompt = _context(summary, job)
    rollout = job.config.rollout
    sampling = Sampling(
        rollout.temperature,
        rollout.top_k,
        rollout.top_p,
        job.encoder.stop_ids,
        with_kept_ids=rollout.sampling_mask,
    )
    tokens = min(PROBE_TOKENS, rollout.max_new_tokens)
    requests = [Request(prompt, sampling, tokens, seed=(summary.group, n)) for n in range(PROBE_SAMPLES)]
    inputs = prompt.model_inputs()
    probes = []
    for completion in backend.probe(requests):
        probes.append(Episode(inputs, completion.ids, per_token={"rollout_logprobs": completion.logprobs}))
        if completion.kept_ids is not None:
            probes[-1].per_token["kept_ids"] = completion.kept_ids
    if probes:
        request = Pass(policy_head(rollout), measure=Divergences(job.config.algorithm.kl_estimator))
        measured = workers.forward(ACTOR, workers.store(probes), request)
        total = sum(numbers["logprob_gap"] for numbers in measured)
        check_gap(total / sum(len(probe.response_ids) for probe in probes), step, job.config)


def _context(summary: Summary, job: RlJob) -> Prompt:
    prompt = job.train.prompt(summary.index)
    # Fetching the episode would bring its group's routes to the controller.
    if job.config.rollout.router_replay:
        return prompt
    episode = Fetcher()(summary.handle.with_columns([]))
    first_sequence = episode.response_ids[: episode.branches[0].start if episode.branches else None]
    if episode.images:  # the probe would have their placeholders, and not their pixels
        first_sequence = first_sequence[: episode.images[0].start]
    return prompt.followed_by(first_sequence[:-PROBE_TOKENS])
