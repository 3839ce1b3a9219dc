"""The expected scores are those that verl 0.9.1's functions gave."""

import pytest

from archspan.verl.rewards import by_data_source

CASES = {
    "openai/gsm8k": [
        ("#### 72", "72", 1),
        ("#### 1,072 eggs", "1072", 1),
        ("#### 72\n#### Explanation", "72", 1),
        ("#### 72\n#### 5", "72", 0),
        ("#### 72.", "72", 0),
        ("####72", "72", 0),
        ("#### $72", "72", 0),
        ("#### 72.00", "72", 0),
        ("#### 72" + " " * 293, "72", 1),
        ("#### 72" + " " * 294, "72", 0),
    ],
    "lighteval/MATH": [
        (r"\boxed{x = \dfrac12}", "0.5", 1),
        (r"\boxed{3/4\text{ m}}", r"\frac{3}{4}", 1),
        (r"$\boxed \sqrt2$", r"\sqrt{2}", 1),
        (r"\boxed{0.75}", r"\frac{3}{4}", 0),
        ("Answer: 5", "5", 0),
    ],
    "aime24": [
        ("Answer: $x = 1,000$ feet", "1000", 1),
        (r"so \boxed{5}", "5", 1),
        (r"\boxed{5}" + " " * 100, "5", -1),
        ("\\boxed{5}\nAnswer: 6", "5", -1),
        ("Answer: 5.0", "5", -1),
    ],
    "hiyouga/geometry3k": [
        (r"<think>a</think>\boxed{3}", "3", 1),
        (r" <think>a</think>\boxed{3}", "3", 0.9),
        (r"<think></think></think>\boxed{}", "3", 0.1),
    ],
    "searchR1_nq": [
        ("<answer>The Hague.</answer>", {"target": ["x", "hague"]}, 1),
        ("<answer>Hague</answer>" * 11, {"target": "hague"}, 0.25),
        ("Hague", {"target": "hague"}, 0),
    ],
}


@pytest.mark.parametrize("source", CASES)
def test_the_data_source_picks_verls_rules(source):
    for response, truth, expected in CASES[source]:
        result = by_data_source(source, response, truth)
        score = result["score"] if isinstance(result, dict) else result
        assert score == pytest.approx(expected), response
