import json
import random
import shutil
from itertools import pairwise

import pytest
import tiny
from PIL import Image
from playwright.sync_api import sync_playwright
from support import Command, write_lines

from archspan.report import write_report
from archspan.report.findings import findings

MARKUP = '</script><img src=x onerror="document.title=1"><b>bold</b>'


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield (
            playwright.chromium.launch(executable_path=chromium)
            .new_context(offline=True, viewport={"width": 1300, "height": 900})
            .new_page()
        )


def test_charts_are_drawn_and_a_click_reaches_an_episode_shown_as_text(job, page):
    Image.new("RGB", (16, 16), "red").save(job.folder / "a.png")
    job.rows([{"prompt": f"<image>{MARKUP}", "images": ["a.png"], "answer": "x"}])
    first, second = (
        job.train("trainer.steps=3", f"trainer.seed={n}", name=name, model="qwen3-vl")
        for n, name in enumerate(["<i>one", "two"])
    )
    episodes, ids = first.episodes(2), tiny.tokenizer().encode(MARKUP + "é")
    episodes[0] |= {
        "response_ids": ids,
        "response_mask": [1] * (len(ids) - 2) + [0, 0],
        "rollout_logprobs": [-4] * len(ids),
        "logprobs": None,
    }
    write_lines(first.path / "rollouts/step_000002.jsonl", episodes)
    with (first.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')  # the run is still going
    Command("report", first.path, second.path).finish()

    problems = []
    page.on("pageerror", problems.append)
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url)
    )
    page.goto((first.path / "report.html").as_uri())
    points = page.locator(".chart").first.locator(".scatterlayer .point")
    points.nth(5).wait_for()
    assert page.locator("#step").input_value() == "3"
    box = points.nth(1).bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + 2)
    page.wait_for_timeout(300)
    page.mouse.click(box["x"] + 2, box["y"] + 2)
    page.wait_for_timeout(500)
    assert (page.locator("#run").input_value(), page.locator("#step").input_value()) == ("0", "2")
    assert page.locator(".response .text").first.text_content() == MARKUP + "é"
    assert page.locator(".response .tool").count() == 2
    assert page.locator(".group img").first.evaluate("image => image.naturalWidth") == 16
    assert (page.title(), page.locator("b, i").count(), problems) == ("Archspan report", 0, [])
    assert page.locator(".js-plotly-plot").count() >= 7


def test_a_long_run_gives_a_small_page(tmp_path):
    rng, ids = random.Random(0), list(range(7, 263))
    episode = {
        "prompt": "<" * 500,
        "response_ids": ids,
        "response_mask": [1] * 256,
        "reward": 1,
        "rollout_logprobs": [-rng.random() for _ in ids],
        "logprobs": [-rng.random() for _ in ids],
    }
    (tmp_path / "rollouts").mkdir()
    step = write_lines(tmp_path / "step", [episode | {"group": n // 8} for n in range(256)])
    for number in range(1, 5001):
        (tmp_path / f"rollouts/step_{number:06d}.jsonl").symlink_to(step)
    keys = (
        "reward/mean",
        "response/length/mean",
        "rollout/entropy",
        "actor/kl",
        "actor/grad_norm",
        "timing_s/sample",
        "timing_s/update",
    )
    write_lines(
        tmp_path / "metrics.jsonl",
        [{"step": n} | {key: rng.random() for key in keys} for n in range(1, 5001)],
    )
    tiny.tokenizer().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = write_report([tmp_path]).read_text()
    assert len(text.encode()) < 20e6
    steps = sorted(
        map(
            int,
            json.loads(text.split('type="application/json">')[1].split("</script>")[0])["runs"][0]["steps"],
        )
    )
    assert (steps[0], steps[-1]) == (1, 5000) and max(b - a for a, b in pairwise(steps)) <= 128


@pytest.mark.parametrize(
    ("key", "late", "setting"),
    [
        ("response/cut_off", 0.9, "rollout.max_new_tokens"),
        ("reward/equal_groups", 0.9, "algorithm.dynamic_sampling"),
        ("rollout/entropy", 0.001, "algorithm.entropy_coef"),
        ("reward/failed", 3, "reward.timeout_s"),
        ("rollout/logprob_gap", 0.3, "algorithm.importance"),
    ],
)
def test_each_finding_names_its_setting(key, late, setting):
    healthy = {
        "response/cut_off": 0.1,
        "reward/equal_groups": 0.2,
        "rollout/entropy": 1,
        "reward/failed": 0,
        "rollout/logprob_gap": 0.02,
    }
    assert findings([healthy] * 30) == []
    (finding,) = findings([healthy] * 20 + [healthy | {key: late}] * 10)
    assert setting in finding["remedy"]
