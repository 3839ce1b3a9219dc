"""Users' files on a node that has them, and on one that does not."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import DP2, assert_same_tensors, flags, wait_for

from archspan.config.load import load_config
from archspan.config.schema import Config
from archspan.workers import user_modules
from archspan.workers.user_files import UserFiles

FILES = {
    "code/family.py": "import helper",
    "code/mine.py": "import importlib, helper\nfrom plain.deep import value\n"
    "def total(): return helper.VALUE + value + importlib.import_module('by' + 'name').VALUE",
    "code/helper.py": "from package import VALUE",
    "code/package/__init__.py": "from .inner import VALUE",
    "code/package/inner.py": "VALUE = 1",
    "code/plain/deep.py": "value = 20",
    "code/byname/__init__.py": "VALUE = 300",
    "code/.env": "KEY=secret",
    "code/.venv/lib/site.py": "secret",
    "code/run/left.py": "secret",
    "tools/list.yaml": "tools:\n- {class_name: '../classes/tool.py:Tool', config: {size: '1e3', rate: 1e-3}, "
    "tool_schema: {function: {name: tool}}}",
    "classes/tool.py": "import sibling\nclass Tool:\n"
    "    def __init__(self, config, tool_schema): assert config == {'size': '1e3', 'rate': 0.001}",
    "classes/sibling.py": "",
    "chat.jinja": "a template",
}
FAR_SIDE = """
import json, pickle, sys
from pathlib import Path
from archspan.files import find_function, import_file
from archspan.rollout.tool_definitions import load_tools

files, sent = pickle.load(sys.stdin.buffer)
config = files.install(sent)
import_file(Path(config.model.families[0]))
specs = [config.algorithm.loss, config.algorithm.advantage, config.rollout.agent, *config.reward.functions]
totals = [find_function(spec, {}, "", "")() for spec in [*specs, sent.algorithm.loss]]
template = Path(config.data.chat_template)
print(json.dumps([totals, list(load_tools(config.rollout.tools)[1]), template.read_text(), str(template)]))
"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def config(tmp_path):
    root = tmp_path / "home"
    write(root, FILES)
    function = f"{root}/code/mine.py:total"
    values = {
        "model": {"path": "a/model", "families": [f"{root}/code/family.py"]},
        "data": {"train": "a/set:train", "chat_template": f"{root}/chat.jinja"},
        "algorithm": {"loss": function, "advantage": function},
        "reward": {"function": {function: 0.5}},
        "rollout": {"agent": function, "tools": [f"{root}/tools/list.yaml"]},
    }
    return load_config(Config, values)


def test_another_process_runs_them_with_the_originals_hidden(config, tmp_path):
    sent = pickle.dumps((UserFiles.of(config), config))
    assert b"secret" not in sent
    shutil.rmtree(tmp_path / "home")
    output = subprocess.run([sys.executable, "-c", FAR_SIDE], input=sent, stdout=subprocess.PIPE, check=True)
    *found, template = json.loads(output.stdout)
    assert found == [[321] * 5, ["tool"], "a template"]
    wait_for(lambda: not Path(template).exists(), 10)


def test_they_are_used_in_place_unless_one_that_is_needed_differs(config, tmp_path):
    files, code = UserFiles.of(config), tmp_path / "home/code"
    (code / "byname/__init__.py").write_text("VALUE = 0")
    assert files.install(config) == config
    (code / "package/inner.py").write_text("VALUE = 2")
    moved = files.install(config)
    assert (Path(moved.model.families[0]).parent / "package/inner.py").read_text() == "VALUE = 1"
    assert moved.rollout.tools == config.rollout.tools and moved.data == config.data


def test_a_crowded_folder_costs_only_the_modules_that_nothing_imports(config, tmp_path, monkeypatch):
    monkeypatch.setattr(user_modules, "MAX_BYTES", 1000)
    write(tmp_path / "home/code", {f"script_{n}.py": f"# {n} " * 100 for n in range(100)})
    files = UserFiles.of(config)
    assert len(pickle.dumps(files)) < 10_000
    shutil.rmtree(tmp_path / "home")
    assert (Path(files.install(config).model.families[0]).parent / "plain/deep.py").exists()


@pytest.mark.parametrize("layout", [DP2], ids=str)
def test_ranks_run_a_loss_that_only_the_controller_has(job, shared_ranks, monkeypatch, layout):
    source = "from scale_of_loss import SCALE\ndef loss(tokens, config): return SCALE * tokens.logprobs, tokens.mask"
    write(job.folder, {"code/loss.py": source, "code/scale_of_loss.py": "SCALE = -2"})
    option = f"algorithm.loss={job.folder}/code/loss.py"
    expected, collect = job.train(option, name="in place"), UserFiles.of

    def collect_and_hide(config):
        files = collect(config)
        shutil.rmtree(job.folder / "code")
        return files

    monkeypatch.setattr(UserFiles, "of", collect_and_hide)
    assert_same_tensors(job.train(option, *flags(layout)).model, expected.model, 2e-5)
