"""`archspan gpu-check`, on the simulated device."""

import getpass
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from simulated import on_device

import archspan
from archspan.errors import UserError
from archspan.gpu_check.command import PARTS, check_gpu
from archspan.gpu_check.parts import attempt, results_apart
from archspan.gpu_check.report import Report
from archspan.ops import forms, gradients

TROUBLED_PART = """
import os
from archspan.gpu_check.report import Result

def checks(small):
    return {"raises": lambda: 1 / 0, "passes": lambda: Result("passes", "ok", ""), "dies": lambda: os._exit(7)}
"""


@pytest.mark.slow
def test_every_part_passes_without_ray_or_datasets(tmp_path):
    command = "-X importtime -m simulated --eager archspan gpu-check --small --in-process"
    done = subprocess.run([sys.executable, *command.split()], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    imported = set(re.findall(r"import time:.*\| +(\w+)", done.stderr))
    assert "megatron" in imported and not imported & {"ray", "datasets", "pyarrow"}

    report = json.loads((tmp_path / "runs" / "gpu-check.json").read_text())
    assert report["passed"] and list(report["parts"]) == PARTS
    assert {result["status"] for part in report["parts"].values() for result in part} == {"ok"}
    chosen = {pair for result in report["parts"]["forms"] for pair in result["chosen"].items()}
    assert {
        ("attention", "cuDNN"),
        ("paged attention", "Triton"),
        ("experts", "grouped_mm"),
        ("weight gradient", "addmm into float32"),
    } <= chosen
    source = "".join(path.read_text() for path in Path(archspan.__file__).parent.rglob("*.py"))
    fused = re.findall(r"^@fused\(.*?^def (\w+)", source, re.DOTALL | re.MULTILINE)
    assert {name for name, form in chosen if form == "torch.compile"} == set(fused)
    with_samplers = [
        result["figures"] for part in ("training", "sampling") for result in report["parts"][part]
    ]
    assert [figures["cuda_graphs"] for figures in with_samplers] == [True] * 4
    (timed,) = report["parts"]["timing"]
    assert timed["figures"]["transformers"]["ms"] > 0
    assert not report["times_are_real"] and "not real" in timed["summary"]


@on_device(eager=True)
def test_a_wrong_kernel_is_reported_as_giving_way():
    from archspan.gpu_check.forms import checks

    forms.forget()
    with mock.patch.object(gradients, "_add_in_place", lambda total, a, b: None):
        result = attempt("head", checks(small=True)["head"])
    forms.forget()
    assert result.status == "gave way" and "addmm into float32 gives way" in str(result)
    assert result.chosen["weight gradient"] == forms.DEFINITION


@on_device(eager=True)
def test_a_sampler_with_stale_weights_fails():
    from archspan.gpu_check import training

    real, first_weights = training.Sampler.load_weights, []

    def load_the_first(sampler, stream):
        first_weights[:] = first_weights or list(stream)
        real(sampler, first_weights)

    with mock.patch.object(training.Sampler, "load_weights", load_the_first):
        result = training.checks(small=True)["dense"]()
    first, second = result.figures["logprob_gap"]
    assert result.status == "FAILED" and first < training.GAP_LIMIT / 4 and second > 2 * training.GAP_LIMIT


def test_a_part_keeps_its_results_through_an_error_and_a_crash(tmp_path, monkeypatch):
    (tmp_path / "troubled_part.py").write_text(TROUBLED_PART)
    monkeypatch.syspath_prepend(tmp_path)
    raised, passed, died = results_apart("troubled_part", True, 120)
    assert (raised.status, passed.status, died.status) == ("FAILED", "ok", "FAILED")
    assert "ZeroDivisionError" in raised.summary and "status 7" in died.summary


def test_a_part_is_ended_at_its_limit():
    (result,) = results_apart("archspan.gpu_check.verify", True, 0.01)
    assert result.status == "FAILED" and "not done" in result.summary


def test_the_report_names_no_user_host_or_path(tmp_path):
    def fail():
        raise OSError(f"{getpass.getuser()}@{platform.node()} cannot write '{tmp_path}/x' in {Path.home()}")

    report = Report(tmp_path / "report.json", {})
    report.add("forms", attempt("norm", fail))
    content = json.loads(report.path.read_text())
    assert not content["finished"] and not content["passed"]
    assert content["parts"]["forms"][0]["summary"] == "OSError: <name>@<name> cannot write '<path>' in <path>"
    assert os.sep not in report.path.read_text()


@pytest.mark.parametrize(("parts", "message"), [([], "finds no GPU"), (["speed"], "no part speed")])
def test_it_refuses_what_it_cannot_do(tmp_path, monkeypatch, parts, message):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UserError, match=message):
        check_gpu(tmp_path / "report.json", parts)
