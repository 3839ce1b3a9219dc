import json
import zipfile
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import pytest

from archspan.errors import UserError
from archspan.report import write_report
from archspan.report.episodes import sample_episodes

from .folders import episode, healthy, write_run


def content(path):
    return json.loads(path.read_text().split('type="application/json">')[1].split("</script>")[0])


@pytest.mark.slow
def test_a_long_run_gives_a_small_page(tmp_path):
    episodes = [episode("x" * 256, row=index // 8, prompt="<" * 500) for index in range(256)]
    folder = write_run(tmp_path / "run", healthy(5000), {1: episodes})
    for step in range(2, 5001):
        (folder / f"rollouts/step_{step:06d}.jsonl").symlink_to("step_000001.jsonl")
    path = write_report([folder])
    assert path.stat().st_size < 20e6
    steps = sorted(map(int, content(path)["runs"][0]["groups"]["training"]))
    assert (steps[0], steps[-1]) == (1, 5000) and max(b - a for a, b in pairwise(steps)) <= 128


def test_a_large_step_gives_whole_groups_from_all_of_it_and_the_same_rows_each_time(tmp_path):
    episodes = [episode("answer", row=index // 4) for index in range(1024)]
    folder = write_run(tmp_path / "run", healthy(2), {1: episodes, 2: episodes[::-1]})
    sample = sample_episodes(folder, 120_000)
    first, second = ([group["row"] for group in sample["steps"][step]] for step in (1, 2))
    assert 20 < len(first) < 100 and 100 < fmean(first) < 156
    assert len(set(first) ^ set(second)) <= 1
    assert {len(group["responses"]) for group in sample["steps"][1]} == {4}
    assert sample["saved"]["training"] == {1: 1024, 2: 1024}


def test_a_run_of_the_first_release_opens(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures/format_1.zip") as archive:
        archive.extractall(tmp_path)
    (run,) = content(write_report([tmp_path / "run"]))["runs"]
    assert run["saved"]["training"] == {"1": 9, "2": 9}
    assert [finding["what"] for finding in run["findings"]] == ["Responses are cut off"]


def test_a_run_in_progress_is_read_up_to_its_last_whole_line(tmp_path):
    folder = write_run(tmp_path / "run", healthy(3), {3: [episode("done")]})
    for name in ("metrics.jsonl", "rollouts/step_000003.jsonl", "rollouts/.step_000004.jsonl.partial"):
        with (folder / name).open("a") as file:
            file.write('{"step": 4, "rew')
    (run,) = content(write_report([folder]))["runs"]
    assert run["last_step"] == 3 and list(run["groups"]["training"]) == ["3"]
    (folder / "metrics.jsonl").unlink()  # as before the first step ends
    assert content(write_report([folder]))["runs"][0]["verdict"]["outcome"] == "unknown"
    with pytest.raises(UserError, match="not a run folder"):
        write_report([tmp_path])
