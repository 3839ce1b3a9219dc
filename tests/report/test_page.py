"""The page in a real browser."""

import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import Command, slow

from archspan.config.layout import Layout
from archspan.report import write_report

from .folders import GPUS, episode, healthy, step_timeline, write_run, write_timelines

MARKUP = '</script><img src=x onerror="document.title=1"><b>bold</b>'
NAMES = ["<i>one", "two", "three"]
AFTER_A_CLICK_MS = 700  # the page waits 400 for a second click

pytestmark = pytest.mark.xdist_group("browser")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a report, which must raise no error and ask for nothing."""
    problems, contexts = [], []

    def open_page(path, address="", width=1300, **options):
        contexts.append(
            browser.new_context(offline=True, viewport={"width": width, "height": 800}, **options)
        )
        page = contexts[-1].new_page()
        page.on("pageerror", problems.append)
        page.on("request", lambda sent: sent.url.startswith(("file:", "data:")) or problems.append(sent.url))
        page.goto(path.as_uri() + address)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []


@pytest.fixture(scope="module")
def overlay(tmp_path_factory):
    root, folders = tmp_path_factory.mktemp("runs"), []
    for index, name in enumerate(NAMES):
        rows = healthy(4, seed=index)
        for row in rows[1:]:
            row |= {
                "rollout/episodes": 64,
                "reward/mean": index + row["step"] / 10,
                "reward/format/mean": 0.5,
            }
            row |= {"timing_s/reference": 1, "reward/failed": row["step"] == 2} if index == 1 else {}
        for row in rows[::2]:
            row |= {
                "val/up/reward/mean": 0.6 + row["step"] / 10,
                "val/down/reward/mean": 0.4 - row["step"] / 10,
            }
            row["val/reward/mean"] = 0.5
        agent = episode(
            MARKUP + "é",
            f"Error: {MARKUP}",
            "sorry",
            row=1,
            prompt=MARKUP,
            images=["images/ab.jpg"],
            response_images=[
                {"start": len(MARKUP) + 2, "stop": len(MARKUP) + 3, "images": ["images/ab.jpg"]}
            ],
            advantage=-1.7e-16,
        )
        rollouts = {
            step: [episode(f"{name} at {step}"), episode("wrong", advantage=-0.5), agent]
            for step in range(1, 5)
        }
        validation = {
            step: [
                episode(f"{source} held out at {step}", row=row, data_source=source, advantage=None)
                for row, source in enumerate(["up", "down"])
            ]
            for step in (0, 2, 4)
        }
        config = {"optim": {"lr": index + 1, "eps": 1}, "trainer": {"output_dir": name, "steps": 9}}
        folders.append(write_run(root / name, rows, rollouts, validation, config))
        (folders[-1] / "images").mkdir()
        Image.new("RGB", (16, 16), "red").save(folders[-1] / "images/ab.jpg")
    return write_report(folders)


def card(page, title):
    return page.locator("#charts .card").filter(has=page.get_by_text(title, exact=True))


def point(page, title, curve, index):
    card(page, title).scroll_into_view_if_needed()
    box = (
        card(page, title)
        .locator(".scatterlayer .trace")
        .nth(curve)
        .locator(".point")
        .nth(index)
        .bounding_box()
    )
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def assert_shows(page, run, step):
    expect(page.locator(".response .text").first).to_have_text(f"{run} at {step}")
    expect(page.locator("#run")).to_have_value(run)
    expect(page.locator("#step")).to_have_value(str(step))


def test_a_click_reaches_the_episodes_behind_a_point_and_history_keeps_them(visit, overlay):
    page = visit(overlay)
    assert_shows(page, "<i>one", 4)
    page.mouse.move(*point(page, "Reward", 1, 1))
    expect(card(page, "Reward").locator(".hovertext")).to_contain_text(["<i>one: 0.2"])
    page.mouse.click(*point(page, "Reward", 1, 1))
    assert_shows(page, "two", 2)
    expect(page.locator("#count")).to_be_in_viewport()
    page.locator("#step").select_option("3")
    assert_shows(page, "two", 3)
    page.locator("#run").select_option("three")
    assert_shows(page, "three", 3)
    page.go_back()
    assert_shows(page, "two", 3)
    page.go_back()
    assert_shows(page, "two", 2)
    page.go_forward()
    assert_shows(page, "two", 3)
    page.reload()
    assert_shows(page, "two", 3)
    expect(page.locator("#count")).to_contain_text("all 3 saved training episodes. The step sampled 64.")
    page.mouse.click(*point(page, "Validation reward by source: two", 1, 1))
    expect(page.locator(".response .text")).to_have_text(["down held out at 2"])
    expect(page.locator("#kind")).to_have_value("validation")


def test_episodes_are_text_in_turns_and_can_be_searched_and_followed_by_keyboard(visit, overlay):
    page = visit(overlay, "#step=2")
    agent = page.locator(".response").last
    expect(agent.locator(".speaker")).to_have_text(["Model, turn 1", "Tool or environment", "Model, turn 2"])
    expect(agent.locator(".text")).to_have_text([MARKUP + "é", f"Error: {MARKUP}", "sorry"])
    expect(agent.locator(".tool + img")).to_have_js_property("naturalWidth", 16)
    expect(page.locator(".prompt + img")).to_have_js_property("naturalWidth", 16)
    expect(page.locator(".response.worse .text")).to_have_text(["wrong"])
    expect(agent).to_contain_text("advantage 0")
    assert (page.title(), page.locator("b, i").count()) == ("<i>one, two, three · Archspan report", 0)

    page.locator("#step").focus()
    page.keyboard.press("ArrowDown")
    assert_shows(page, "<i>one", 3)
    for key in ("Tab", "Tab", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator(".response .text")).to_have_text(["<i>one at 3"])
    page.keyboard.press("ArrowUp")
    expect(page.locator(".response")).to_have_count(3)
    page.keyboard.press("Tab")
    page.keyboard.type("WRONG")
    expect(page.locator("#search")).to_have_value("WRONG")
    expect(page.locator("#count")).to_contain_text("Matching: 1.")
    expect(page.locator(".response .text")).to_have_text(["wrong"])
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".response.better .text")).to_have_text([f"<i>one at {step}" for step in range(1, 5)])
    page.locator(".finding", has_text="Rewards are failing").get_by_role("link").press("Enter")
    expect(page.locator("#only")).to_have_value("reward_error")
    expect(page.locator("#count")).to_contain_text("Step 2")


@pytest.mark.slow
def test_overlaid_runs_are_named_and_compared(visit, overlay):
    page = visit(overlay, "#run=two&step=3")
    expect(card(page, "Reward").locator(".legend > span")).to_have_text(NAMES)
    expect(card(page, "Validation reward by source: two").locator(".legend > span")).to_have_text(
        ["up", "down"]
    )
    expect(card(page, "Reward by component: two").locator(".legend")).to_have_text("format")
    expect(page.locator("#differences td")).to_have_text(["optim.lr", "1", "2", "3"])
    expect(page.locator("#findings p").first).to_contain_text("It had done 4 of 9 steps.")
    swatches = page.locator(".legend > span", has_text="update").locator(".swatch").all()
    assert len(swatches) == 4 and len({swatch.get_attribute("style") for swatch in swatches}) == 1
    expect(page.locator("#timeline-note")).to_contain_text("Step 3 took 12 s.")
    expect(page.locator(".phase")).to_contain_text(["sample", "reward", "reference 1 s", "update", "other"])
    expect(page.locator("#timeline-hint")).to_contain_text("no record of its ranks' times")
    bars = [bar.bounding_box() for bar in page.locator(".bar").all()]
    track = page.locator(".track").first.bounding_box()
    assert bars[2]["width"] == pytest.approx(track["width"] / 12, abs=1)
    assert bars[3]["x"] == pytest.approx(bars[2]["x"] + bars[2]["width"], abs=1)
    page.locator("#run").select_option("three")
    assert_shows(page, "three", 3)


@pytest.mark.parametrize("width", [1300, slow(320)])
def test_a_slow_rank_leads_to_a_timeline_across_ranks_and_servers(visit, tmp_path, width):
    planned = {"plan/step_s": 10, "plan/update_s": 4, "plan/peak_memory_gib": 70, "perf/peak_memory_gib": 66}
    rows = [row | planned if row["step"] else row for row in healthy(20)]
    folder = write_run(tmp_path / "run", rows, {1: [episode("only")]}, machine=GPUS)
    steps = range(1, 20)
    slowed = {step: {38: 2 if step >= 8 else 1} for step in steps}
    write_timelines(
        folder, {step: step_timeline(Layout(dp=40), step, matmul=slowed[step], servers=2) for step in steps}
    )
    page = visit(write_report([folder]), width=width)
    expect(page.locator("#timeline-hint a")).to_have_text("step 19")
    page.locator(".finding", has_text="A slow device: rank 38").get_by_role("link").press("Enter")
    expect(page.locator("#timeline-note")).to_contain_text("Step 8 took 12 s (modelled: 10 s).")
    expect(page.locator("#timeline-note")).to_be_in_viewport()
    expect(page.locator(".lane.named", has_text="rank 38")).to_be_in_viewport()
    expect(page.locator(".phase", has_text="update")).to_contain_text("(modelled: 4 s)")
    names = [
        "controller",
        "server 0",
        "server 1",
        "rollout worker 0",
        *(f"rank {rank}" for rank in range(40)),
    ]
    expect(page.locator(".lane .name")).to_have_text(names)
    expect(page.locator(".lane", has_text="server 1").locator(".bar")).to_have_count(0)
    for name, title, start, end in [("server 0", "sample", 0, 9), ("rank 39", "update", 6, 11)]:
        lane = page.locator(".lane", has_text=name)
        track, bar = lane.locator(".track").bounding_box(), lane.get_by_title(f"{title}, from").bounding_box()
        drawn = (bar["x"] - track["x"], bar["width"])
        assert drawn == pytest.approx(
            (start / 12 * track["width"], (end - start) / 12 * track["width"]), abs=1
        )
    expect(card(page, "Peak memory against the plan").locator(".legend > span")).to_have_text(
        ["measured", "modelled"]
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("#lanes").evaluate("lanes => lanes.scrollWidth <= lanes.clientWidth")
    page.mouse.click(*point(page, "Step time against the plan", 0, 4))
    expect(page.locator("#timeline-note")).to_contain_text("Step 5 took")
    expect(page.locator("#timeline-note")).to_be_in_viewport()


@pytest.mark.slow
def test_a_double_click_only_resets_the_zoom_and_ticks_are_whole_steps(visit, tmp_path):
    page = visit(write_report([write_run(tmp_path / "run", healthy(20), {1: [episode("only")]})]))
    expect(page.locator("#findings p").first).to_contain_text("It learned")
    ticks = card(page, "Reward").locator(".xtick")
    expect(card(page, "Reward").locator(".xtitle, .ytitle")).to_have_text(["step", "reward"])
    expect(ticks.last).to_have_text("20")
    (left, y), (right, _) = point(page, "Reward", 0, 8), point(page, "Reward", 0, 10)
    page.mouse.move(left - 3, y)
    page.mouse.down()
    page.mouse.move(right + 3, y, steps=3)
    page.mouse.up()
    expect(ticks).to_have_text(["9", "10", "11"])
    page.wait_for_timeout(AFTER_A_CLICK_MS)
    page.mouse.dblclick((left + right) / 2, y)
    expect(ticks.last).to_have_text("20")
    page.wait_for_timeout(AFTER_A_CLICK_MS)
    assert ticks.count() < 8 and page.evaluate("[scrollY, location.hash]") == [0, ""]


@pytest.mark.slow
@pytest.mark.parametrize("width", [320, 414])
def test_a_narrow_window_fits_and_a_swipe_scrolls(visit, overlay, width):
    page = visit(overlay, width=width, has_touch=True)
    x, y = point(page, "Reward", 1, 1)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    top, touch = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for index, kind in enumerate(["touchStart", *["touchMove"] * 5]):
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - 15 * index}]})
    page.wait_for_timeout(200)  # so that the page does not glide on
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_timeout(AFTER_A_CLICK_MS)
    assert page.evaluate("scrollY") > top + 30
    assert card(page, "Reward").locator(".chart").evaluate("plot => plot.layout.yaxis.autorange")
    page.touchscreen.tap(*point(page, "Reward", 1, 1))
    assert_shows(page, "two", 2)


@pytest.mark.slow
def test_an_sft_run_offers_no_episodes(visit, tmp_path):
    rows = [{"step": step, "actor/loss": 2**step, "timing_s/update": step} for step in range(1, 10)]
    page = visit(write_report([write_run(tmp_path / "sft", rows)]))
    expect(page.locator(".finding")).to_contain_text("Training is diverging")
    expect(page.locator("#episodes")).to_be_hidden()
    expect(page.locator("#click-hint")).to_be_hidden()
    page.locator("#timeline input").fill("3")
    page.keyboard.press("Enter")
    expect(page.locator("#timeline-note")).to_have_text("Step 3 took 3 s.")


@pytest.mark.slow
def test_a_sample_says_its_count(visit, tmp_path, monkeypatch):
    monkeypatch.setattr("archspan.report.EPISODE_BYTES", 25_000)
    episodes = [episode("answer", row=index // 4) for index in range(1024)]
    page = visit(write_report([write_run(tmp_path / "run", healthy(2), {2: episodes})]), "#step=1")
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#more")).to_be_hidden()
    expect(page.locator("#count")).to_have_text(
        "The page has no training episodes of step 1. "
        f"Step 2: a random sample of {page.locator('.response').count()} of the 1,024 saved training episodes."
    )


@pytest.mark.slow
def test_the_command_reports_a_real_run(visit, job):
    Image.new("RGB", (16, 16), "red").save(job.folder / "a.png")
    job.rows([{"prompt": f"<image>{MARKUP}", "images": ["a.png"], "answer": "x"}])
    run = job.train("trainer.steps=2", model="qwen3-vl")
    Command("report", run.path).finish()
    page = visit(run.path / "report.html")
    expect(page.locator(".response")).to_have_count(len(run.episodes(2)))
    expect(page.locator(".prompt").first).to_contain_text(MARKUP)
    expect(page.locator(".lane .name")).to_have_text(["controller", "rollout worker 0", "rank 0"])
    expect(card(page, "Peak memory against the plan").locator(".legend > span")).to_have_count(2)
    expect(page.locator(".group img").first).to_have_js_property("naturalWidth", 16)
