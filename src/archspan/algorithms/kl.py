"""Estimates of KL(policy, reference) from sampled tokens. The names are from Schulman 2020."""

from torch import Tensor


def estimate(logprobs: Tensor, reference: Tensor, estimator: str) -> Tensor:
    log_ratio = logprobs - reference
    match estimator:
        case "k1":
            return log_ratio
        case "abs":
            return log_ratio.abs()
        case "k2":
            return 0.5 * log_ratio**2
        case _:  # k3 is exponential in the ratio, so one rare token could swamp a batch
            bounded = log_ratio.clamp(-20, 20)
            return ((-bounded).expm1() + bounded).clamp(max=10)


def adapt(coefficient: float, measured: float, target: float, episodes: int, horizon: int) -> float:
    """The proportional controller of Ziegler et al. 2019. A batch counts as one horizon at most."""
    error = min(max(measured / target - 1, -0.2), 0.2)
    return coefficient * (1 + error * min(episodes / horizon, 1))
