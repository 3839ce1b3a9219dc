"""How long the report of a long run takes to write, and to open in Chromium.

Usage, from tests/: python -m report.benchmark [STEPS]
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from archspan.config.layout import Layout
from archspan.report import write_report
from archspan.trainer.run_files import timeline_path

from .folders import episode, healthy, step_timeline, write_run, write_timelines

OPENINGS = 3
# The episodes are drawn, and so is every chart in the window.
IS_OPEN = """() => document.querySelector(".response") && [...document.querySelectorAll(".chart")].every(
    chart => chart.getBoundingClientRect().top > innerHeight || chart.querySelector(".trace"))"""


def main(steps):
    with tempfile.TemporaryDirectory() as root, sync_playwright() as playwright:
        episodes = [episode("word " * 51, row=index // 8) for index in range(256)]
        folder = write_run(Path(root) / "run", healthy(steps), {1: episodes})
        write_timelines(folder, {1: step_timeline(Layout(dp=256), 1)})
        print(f"A step's timeline of 256 ranks takes {timeline_path(folder, 1).stat().st_size} bytes.")
        for step in range(2, steps + 1):
            timeline_path(folder, step).symlink_to(timeline_path(folder, 1))
            (folder / f"rollouts/step_{step:06d}.jsonl").symlink_to("step_000001.jsonl")
        started = time.process_time()
        path = write_report([folder])
        print(
            f"Writing {path.stat().st_size / 1e6:.1f} MB took {time.process_time() - started:.1f} CPU-seconds."
        )
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(OPENINGS):
            page = browser.new_page(viewport={"width": 1360, "height": 900})
            session = page.context.new_cdp_session(page)
            session.send("Performance.enable", {"timeDomain": "threadTicks"})
            started = time.perf_counter()
            page.goto(path.as_uri())
            page.wait_for_function(IS_OPEN)
            seconds = time.perf_counter() - started
            used = {
                metric["name"]: metric["value"]
                for metric in session.send("Performance.getMetrics")["metrics"]
            }
            print(
                f"Opening took {seconds:.1f} s, and {used['ProcessTime']:.1f} CPU-seconds of the page's process."
            )
            page.close()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5000)
