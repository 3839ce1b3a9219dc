"""What a checkpoint holds of the controller."""

from dataclasses import dataclass, field


@dataclass
class Progress:
    """All of the controller's state. The schedule and the order of rows follow from it."""

    step: int = 0
    position: int = 0  # rows consumed
    kl_scale: float = 1.0  # how far the KL coefficient has adapted
    skipped_in_a_row: dict[str, int] = field(default_factory=dict)
    best_step: int | None = None
    best_score: float | None = None
    floors: dict[str, float] = field(default_factory=dict)  # what validation counts an unscored sample as
    best_score_floor: float = 0.0  # the floor that best_score was worked out with
    unscored_shares: dict[str, float] = field(
        default_factory=dict
    )  # of the best and last validation, by step
