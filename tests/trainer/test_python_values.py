"""Functions and data from Python, a system prompt, and evaluating a run folder."""

import pickle
import shutil
import subprocess
import sys
import threading

import datasets
import pytest
from support import DP2, assert_same_tensors, flags

import archspan
from archspan.config.load import load_config
from archspan.config.schema import Config, DataConfig
from archspan.data.dataset import Dataset
from archspan.data.encoder import Encoder
from archspan.errors import UserError
from archspan.workers.user_files import UserFiles

ROWS = [{"prompt": f"count {n}", "answer": str(n)} for n in range(4)]
SCRIPT = '''
import sys

import archspan
import helper

print("the script began", flush=True)


def times(factor):
    return lambda ground_truth: factor * helper.number(ground_truth)


def double(n: int) -> int:
    """Doubles.

    Args:
        n: A number.
    """
    return 2 * n


async def agent(conversation):
    await conversation.generate()
    return 100


rows = [{"prompt": "x", "answer": str(n)} for n in range(3)]
archspan.train(*sys.argv[1:], reward=[times(1), times(10)], agent=agent, tools=[double], train_data=rows)
'''
FAR_SIDE = """
import pickle, sys
from archspan.rewards.pool import RewardPool
from archspan.files import find_function

files, sent = pickle.load(sys.stdin.buffer)
config = files.install(sent)
RewardPool(config.reward).close()
print(find_function(config.reward.function, {}, "", "")("3"))
"""


def rewards_by_row(run):
    return {episode["row"]: episode["reward"] for episode in run.episodes()}


@pytest.mark.slow
@pytest.mark.parametrize("start", [["script.py"], ["-c", "import script"]], ids=str)
def test_an_unguarded_script_runs_once(job, start):
    job.file("script.py", SCRIPT)
    job.file("helper.py", "def number(text): return int(text)")
    command = [sys.executable, *start, str(job.config), *job.arguments([], "run", None)]
    ran = subprocess.run(command, cwd=job.folder, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count("the script began") == 1
    assert rewards_by_row(job.run()) == {0: 100, 1: 111, 2: 122}


def test_closures_and_a_dataset_train_as_files_do_and_the_run_is_evaluated(job):
    scale, shuffled = 0.5, datasets.Dataset.from_list(ROWS).select([3, 1, 0])
    reward = {
        (lambda solution_str: scale * len(solution_str)): 1,
        (lambda ground_truth: int(ground_truth)): 2,
    }
    archspan.train(job.config, *job.arguments([], "run", None), reward=reward, train_data=shuffled)
    run = job.run()
    job.rows(shuffled.to_list())
    job.reward(
        "def compute_score(solution_str, ground_truth): return len(solution_str) / 2 + 2 * int(ground_truth)"
    )
    assert_same_tensors(run.model, job.train(name="files").model)
    assert f"python:{__name__}:lambda_2: 2" in (run.path / "config.yaml").read_text()

    with pytest.raises(UserError, match="keeps only its name"):
        archspan.evaluate(run.path, val_data=ROWS)
    [mean, passed] = archspan.evaluate(
        run.path, val_data=ROWS, reward=lambda ground_truth: ground_truth == "1"
    )
    assert (mean["value"], mean["stderr"], passed["measure"]) == (0.25, 0.25, "pass@1")


@pytest.mark.slow
def test_eval_takes_a_run_or_a_checkpoint(job):
    rows = job.rows(ROWS)
    run = job.train(
        "trainer.steps=2", "trainer.save_every=1", "trainer.val_every=1", f"data.val={rows}", "optim.lr=0.05"
    )
    expected = run.column("val/reward/mean")
    assert len(set(expected)) == 3
    for arguments, step in (
        ([run.path], 2),
        ([run.checkpoint(1)], 1),
        ([run.model], 2),
        ([run.path, f"model.path={job.model('llama')}"], 0),
        ([job.config, f"model.path={run.path}", f"data.val={rows}"], 2),
    ):
        assert archspan.evaluate(*arguments)[0]["value"] == pytest.approx(expected[step])
    with pytest.raises(UserError, match="not part of a run folder"):
        archspan.evaluate(job.model("llama"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [DP2], ids=str)
def test_values_reach_ranks_and_rollout_workers(job, shared_ranks, layout):
    from archspan.algorithms.losses import LOSSES

    lock, offset = threading.Lock(), 7
    values = job.values | {"algorithm": {"loss": lambda tokens, config: LOSSES["ppo"](tokens, config)}}

    async def agent(conversation):
        await conversation.generate()
        return offset

    archspan.train(
        values,
        *job.arguments([*flags(layout), "trainer.prompts_per_step=4"], "run", None),
        agent=agent,
        reward=lambda ground_truth, solution_str: int(ground_truth) + len(solution_str) / 1000,
        train_data=ROWS,
        callbacks=lambda event: event.log(locked=lock.locked()),
    )
    assert {row: int(reward) for row, reward in rewards_by_row(job.run()).items()} == {
        0: 7,
        1: 8,
        2: 9,
        3: 10,
    }
    assert job.run().column("locked") == [0] and job.run().column("actor/grad_norm")[0] > 0


@pytest.mark.slow
def test_a_module_goes_with_its_function_to_a_node_that_lacks_it(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (home / "my_reward.py").write_text(
        "import my_helper\ndef score(ground_truth): return my_helper.N * int(ground_truth)"
    )
    (home / "my_helper.py").write_text("N = 5")
    monkeypatch.syspath_prepend(home)
    reward = {"function": __import__("my_reward").score, "workers": 1}
    config = load_config(Config, {"model": {"path": "a/b"}, "data": {"train": ROWS}, "reward": reward})
    sent = pickle.dumps((UserFiles.of(config), config))
    shutil.rmtree(home)
    assert b"count 1" not in sent
    assert subprocess.check_output([sys.executable, "-c", FAR_SIDE], input=sent) == b"15\n"


def test_a_function_that_cannot_be_sent_is_named(job):
    lock = threading.Lock()
    with pytest.raises(UserError, match=r"lambda runs in another process.*lock"):
        archspan.train(job.config, reward=lambda solution_str: lock.locked())


def test_a_datasets_transform_is_applied(model):
    shouting = datasets.Dataset.from_list(ROWS).with_transform(
        lambda rows: {"prompt": [p.upper() for p in rows["prompt"]]}
    )
    config = DataConfig(train=shouting)
    assert Dataset(config.train, "train", Encoder(model("llama"), config)).record(1).row.text == "COUNT 1"


def test_a_system_prompt_goes_before_rows_that_have_none(model):
    user, own = {"role": "user", "content": "hi"}, {"role": "system", "content": "Mine."}
    rows = [{"prompt": "hi"}, {"prompt": [user]}, {"prompt": [own, user]}]

    def read(**settings):
        config = DataConfig(train=rows, **settings)
        return Dataset(config.train, "train", Encoder(model("llama"), config))

    data, added = read(system_prompt="Be brief."), {"role": "system", "content": "Be brief."}
    for index, system in enumerate([added, added, own]):
        expected = data.encoder.tokenizer.apply_chat_template([system, user], add_generation_prompt=True)
        assert data.prompt(index).ids.tolist() == expected["input_ids"]
    assert data.fingerprint() != read().fingerprint()
    with pytest.raises(UserError, match=r"no place for data\.system_prompt"):
        read(system_prompt="Be brief.", string_prompts="raw")
