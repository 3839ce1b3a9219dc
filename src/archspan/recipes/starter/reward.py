import re


def compute_score(solution_str: str, ground_truth: str, **_: object) -> dict[str, float]:
    """Score one response. Give a number, or a dict with `score` whose other keys become metrics.

    `ground_truth` is the row's `answer`. You can also name `data_source`, and `extra_info` for the
    row's other columns. If this raises, the episode is left out; it does not count as a 0.
    """
    numbers = re.findall(r"\d+", solution_str)
    right = bool(numbers) and numbers[-1] == ground_truth
    brief = len(solution_str) <= 16
    return {"score": float(right and brief), "right": right, "brief": brief}
