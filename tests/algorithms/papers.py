"""Formulas as their papers write them, a number at a time. Nothing here shares code with Archspan."""

from math import exp, log
from statistics import fmean, stdev


def gdpo(parts, weights, groups, tokens):
    sums = [0.0] * len(groups)
    for part, weight in zip(parts, weights, strict=True):
        for number, group in enumerate(groups):
            peers = [value for value, own in zip(part, groups, strict=True) if own == group]
            sums[number] += weight * (part[number] - fmean(peers)) / (stdev(peers) + 1e-6)
    every = [value for value, count in zip(sums, tokens, strict=True) for _ in range(count)]
    return [(value - fmean(every)) / stdev(every) for value in sums]


def token_baseline(rewards, norms, groups):
    """Each episode is a list over its sampled tokens."""
    advantages = []
    for own, group in zip(rewards, groups, strict=True):
        advantages.append([])
        for step in range(len(own)):
            peers = [n for n, other in enumerate(groups) if other == group and step < len(rewards[n])]
            returns, weights = (
                [sum(rewards[n][step:]) for n in peers],
                [sum(norms[n][: step + 1]) for n in peers],
            )
            advantages[-1].append(sum(own[step:]) - (fmean(returns, weights) if len(peers) > 1 else 0))
    return advantages


def dppo_slope(kind, new, old, advantage, low, high, cap=3):
    """Of the loss, in the token's log-prob."""
    p, q = exp(new), exp(old)
    divergence = abs(p - q) if kind == "dppo_tv" else q * log(q / p) + (1 - q) * log((1 - q) / (1 - p))
    is_blocked = (p > q and divergence > high) if advantage > 0 else (p < q and divergence > low)
    return 0 if is_blocked else -min(p / q, cap) * advantage


def covariances(logprobs, advantages):
    mean_logprob, mean_advantage = fmean(logprobs), fmean(advantages)
    return [(x - mean_logprob) * (a - mean_advantage) for x, a in zip(logprobs, advantages, strict=True)]


def accepted(rule, limit, trainer, sampler):
    """For each of an episode's sampled tokens."""
    ratios = [exp(p - q) for p, q in zip(trainer, sampler, strict=True)]
    estimate = {"k1": lambda r: -log(r), "k2": lambda r: log(r) ** 2 / 2, "k3": lambda r: r - 1 - log(r)}[
        rule[-2:]
    ]
    values = [estimate(ratio) for ratio in ratios]
    if rule.startswith("seq"):
        values = [{"sum": sum, "mean": fmean, "max": max}[rule.split("_")[1]](values)] * len(values)
    return [limit[0] <= exp(value) <= limit[1] if rule.endswith("k1") else value <= limit for value in values]
