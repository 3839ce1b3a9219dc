"""Without a reward function, verl picks one by the row's `data_source`."""

from archspan.rewards import builtin

MATH_SETS = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
DAPO_SETS = ("math", "math_dapo", "math_dapo_reasoning")


def by_data_source(data_source: str, solution_str: str, ground_truth: object) -> float | dict[str, float]:
    if data_source == "openai/gsm8k":
        return builtin.gsm8k(solution_str, ground_truth)
    if data_source in MATH_SETS:
        return builtin.math(solution_str, ground_truth)
    if data_source in DAPO_SETS or data_source.startswith("aime"):
        right = builtin.math(solution_str, ground_truth)
        return {"score": 2 * right - 1, "acc": right}
    if data_source == "hiyouga/geometry3k":
        return builtin.geometry3k(solution_str, ground_truth)
    raise ValueError(
        f"There is no built-in reward for the data_source {data_source!r}. Set custom_reward_function.path."
    )
