import random
import re
from typing import get_type_hints

import pytest

from archspan.config.schema import Config
from archspan.report.episodes import sample_episodes
from archspan.report.findings import findings
from archspan.report.run import Run
from archspan.report.verdict import verdict

from .folders import CPU, GPUS, episode, healthy, write_run

APART = {"rollout": {"backend": "vllm", "servers": {"placement": "separate"}}}
STALLED = {"reward/mean": 0.2, "val/reward/mean": 0.2}


def diagnose(folder):
    found = findings(Run(folder), sample_episodes(folder, 1 << 20)["steps"])
    for finding in found:
        for setting in re.findall(r"\b[a-z]+(?:\.[a-z_]+)+", finding.remedy):
            section = Config
            for name in setting.split("."):
                section = get_type_hints(section)[name]
    return found


def planted(values, start=40, rows=None):
    """Validation's values go only into the steps that validate."""
    return [
        row
        | {key: value for key, value in values.items() if not key.startswith("val/") or "val/count" in row}
        if row["step"] >= start
        else row
        for row in rows or healthy()
    ]


def test_healthy_runs_learned_and_have_no_finding(tmp_path):
    for seed in range(20):
        folder = write_run(tmp_path / str(seed), healthy(30 + 10 * seed, seed), config=APART, machine=GPUS)
        assert (verdict(Run(folder)).outcome, diagnose(folder)) == ("learned", [])


def test_noise_alone_is_neither_learning_nor_a_finding(tmp_path):
    for seed in range(20):
        rng = random.Random(seed)
        rows = [{"step": step, "reward/mean": rng.gauss(0.5, 0.1)} for step in range(1, 300)]
        folder = write_run(tmp_path / str(seed), rows)
        assert (verdict(Run(folder)).outcome, diagnose(folder)) == ("flat", [])


@pytest.mark.parametrize(
    ("values", "setting"),
    [
        ({"response/cut_off": 0.9}, "rollout.max_new_tokens"),
        ({"response/cut_off": 0.4}, "algorithm.overlong_buffer"),
        ({"reward/equal_groups": 0.9}, "algorithm.dynamic_sampling"),
        ({"reward/failed": 3}, "reward.timeout_s"),
        ({"actor/skipped_updates": 1}, "optim.lr"),
        ({"rollout/logprob_gap": 0.3}, "algorithm.importance"),
        ({"reward/mean": 0.0}, "algorithm.kl_coef"),
        ({"timing_s/update": 11}, "trainer.profile_steps"),
        ({"timing_s/reward": 6}, "reward.workers"),
        ({"timing_s/tools": 6}, "rollout.tool_timeout_s"),
        ({"response/out_of_turns": 0.9}, "rollout.max_turns"),
        ({"response/out_of_turns": 0, "tools/calls": 3, "tools/failed": 0.5}, "rollout.tools"),
        ({"perf/trainer_idle": 0.8}, "Raise rollout.servers.replicas"),
        ({"perf/sampler_idle": 0.8}, "Lower rollout.servers.replicas"),
    ],
)
def test_a_planted_fault_is_found_at_its_step(tmp_path, values, setting):
    (finding,) = diagnose(write_run(tmp_path / "run", planted(values), config=APART, machine=GPUS))
    assert finding.step == 40 and setting in finding.remedy


@pytest.mark.parametrize("placement", ["shared", "separate"])
def test_servers_that_share_the_gpus_are_told_to_move_before_they_sample_ahead(tmp_path, placement):
    config = {"rollout": {"backend": "vllm", "servers": {"placement": placement}}}
    rows = planted({"timing_s/reward": 6})
    (finding,) = diagnose(write_run(tmp_path / "run", rows, config=config, machine=GPUS))
    assert ("placement=separate and raise rollout.max_staleness" in finding.remedy) == (placement == "shared")


@pytest.mark.parametrize(
    ("values", "what"),
    [
        ({"rollout/entropy": 0.05}, "Entropy has collapsed"),
        ({"response/length/mean": 400}, "Responses are growing"),
        ({"response/length/mean": 5}, "Responses are shrinking"),
    ],
)
def test_some_changes_are_faults_only_without_learning(tmp_path, values, what):
    assert diagnose(write_run(tmp_path / "learns", planted(values))) == []
    (finding,) = diagnose(write_run(tmp_path / "stalls", planted(values, rows=planted(STALLED, start=1))))
    assert finding.step == 40 and finding.what.startswith(what)


def test_entropy_that_collapses_after_some_learning_is_found_once_the_reward_stalls(tmp_path):
    rows = planted({"rollout/entropy": 0.05, "reward/mean": 0.45, "val/reward/mean": 0.45}, start=30)
    folder = write_run(tmp_path / "run", rows)
    assert verdict(Run(folder)).outcome == "learned"
    assert [(finding.what, finding.step) for finding in diagnose(folder)] == [("Entropy has collapsed", 30)]


@pytest.mark.parametrize(
    ("values", "config", "machine"),
    [
        ({"rollout/staleness": 3}, APART, GPUS),
        ({"perf/trainer_idle": 0.8}, {}, GPUS),
        ({"timing_s/reward": 6, "timing_s/update": 11}, {}, CPU),
        ({"response/out_of_turns": 0, "tools/calls": 50, "tools/failed": 0.1}, {}, GPUS),
        ({"response/out_of_turns": 0, "tools/calls": 0.01, "tools/failed": 1}, {}, GPUS),
        ({"timing_s/update": 11, "perf/tflop": 22}, {}, GPUS),
        ({"reward/equal_groups": 1}, {"rollout": {"samples_per_prompt": 1}}, CPU),
    ],
)
def test_what_only_looks_like_a_fault_is_not_one(tmp_path, values, config, machine):
    assert diagnose(write_run(tmp_path / "run", planted(values), config=config, machine=machine)) == []


def test_a_lag_with_a_large_gap_is_staleness(tmp_path):
    rows = planted({"rollout/staleness": 4, "rollout/logprob_gap": 0.2}, start=1)
    (finding,) = diagnose(write_run(tmp_path / "run", rows))
    assert finding.step == 1 and "rollout.max_staleness" in finding.remedy


def test_one_falling_source_is_found_behind_a_level_mean(tmp_path):
    rows = healthy()
    for row in rows[::10]:
        change = row["step"] / 200
        row |= {"val/a/up/reward/mean": 0.5 + change, "val/down/reward/mean": 0.5 - change}
        row["val/reward/mean"] = 0.5
    (finding,) = diagnose(write_run(tmp_path / "run", rows))
    assert "on down fell from 0.5 to 0.2" in finding.evidence and finding.step == 0


@pytest.mark.parametrize(
    ("late", "cut_off", "expected"),
    [
        (episode("call", "Error: no answer within 30 s.", "oh"), 0, "no answer within 30 s"),
        (episode("call", "4", "call", finish_reason="max_turns"), 0, "rollout.max_turns"),
        # As the first release recorded it.
        (episode("call", "4", "call", finish_reason="length"), 1, "rollout.max_turns"),
    ],
)
def test_faults_that_only_episodes_show_in_a_run_without_their_metrics(tmp_path, late, cut_off, expected):
    fine = episode("Error: I erred", "ValueError: in the code under test", "so")
    rollouts = {step: [late if step >= 40 else fine] for step in range(1, 61)}
    config = {"rollout": {"max_turns": 2, "max_new_tokens": 100}}
    rows = planted({"response/cut_off": cut_off})
    (finding,) = diagnose(write_run(tmp_path / "run", rows, rollouts, config=config))
    assert finding.step == 40 and expected in finding.evidence + finding.remedy


def test_an_sft_loss_that_climbs_is_a_divergence(tmp_path):
    falling = [{"step": step, "actor/loss": 2 - step / 40} for step in range(1, 61)]
    folder = write_run(tmp_path / "fine", falling)
    assert (verdict(Run(folder)).outcome, diagnose(folder)) == ("learned", [])
    folder = write_run(tmp_path / "diverges", planted({"actor/loss": 650}, rows=falling))
    (finding,) = diagnose(folder)
    assert verdict(Run(folder)).outcome == "worse"
    assert finding.step == 40 and "650" in finding.evidence
