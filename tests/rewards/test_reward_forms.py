"""What a reward function is given, TRL's form, and the rewards that an agent gives."""

from functools import partial

import oracle
import pytest
import torch
import transformers
import yaml
from support import read_lines

from archspan.config.reward import RewardConfig
from archspan.errors import UserError
from archspan.rewards.function import Reward
from archspan.rewards.pool import RewardPool
from archspan.rewards.score import NOT_APPLICABLE

RECORDING = """
import json, pathlib

def note(name, value):
    with (pathlib.Path(__file__).parent / f"{name}.jsonl").open("a") as file:
        file.write(json.dumps(value, default=vars) + "\\n")

def old(solution_str, level=-1, **kwargs):
    note("old", [level, sorted(kwargs)])
    return 0

def one(prompt, messages, finish_reason, prompt_ids, response_ids, level, hint=None):
    note("one", locals())
    return level

def rank(prompts, completions, **kwargs):
    kwargs.pop("log_metric")("seen", len(completions))
    del kwargs["log_extra"]
    note("rank", kwargs | {"prompts": prompts, "completions": completions})
    return [sorted(map(str, completions)).index(str(completion)) for completion in completions]

async def never(completions, **kwargs):
    return [None for _ in completions]
"""
AGENT = """
async def agent(conversation):
    first = await conversation.generate(2)
    conversation.reward_turn(first.ids[0] % 5)
    conversation.observe([{"role": "user", "content": "more"}])
    second = await conversation.generate(3)
    return {"score": second.ids[0] % 7, "first": first.ids[0] % 5, "said": len(first.ids), "note": "text"}
"""


def group_scores(function, episodes, **settings):
    with RewardPool(RewardConfig(function=function, workers=1, **settings)) as pool:
        return [score.result(300) for score in pool.finish([pool.start(episode) for episode in episodes])]


def test_each_function_gets_what_it_names(job, model):
    chat = [{"role": "user", "content": "count"}]
    job.rows([{"prompt": "count", "level": 2, "hint": "h"}, {"prompt": chat, "level": 3}])
    path = job.reward(RECORDING)
    run = job.train(
        f"reward.function=[{path}:old, {path}:one, {path}:rank, {path}:never]",
        "trainer.prompts_per_step=2",
        "trainer.steps=2",
    )
    old, one, rank = (read_lines(job.folder / f"{name}.jsonl") for name in ("old", "one", "rank"))
    assert old == [[-1, ["data_source", "extra_info", "ground_truth"]]] * 12
    assert sorted(call["trainer_state"]["global_step"] for call in rank) == [0, 0, 1, 1]
    assert run.column("reward/seen/mean") == [3, 3]
    assert "reward/never/mean" not in run.metrics[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model("llama"))
    for episode in run.episodes():
        ids, is_chat = episode["response_ids"], episode["row"] == 1
        text = tokenizer.decode(ids, skip_special_tokens=True)
        given = next(call for call in one if call["response_ids"] == ids)
        assert given["prompt"] == (chat if is_chat else "count")
        assert (given["level"], given["hint"]) == ((3, None) if is_chat else (2, "h"))
        assert (given["prompt_ids"], given["finish_reason"]) == (
            episode["prompt_ids"],
            episode["finish_reason"],
        )
        assert [message["role"] for message in given["messages"]] == ["user", "assistant"]
        group = next(call for call in rank if ids in call["completion_ids"])
        completion = group["completions"][group["completion_ids"].index(ids)]
        assert completion == ([{"role": "assistant", "content": text}] if is_chat else text)
        assert (group["prompts"], group["level"]) == ([given["prompt"]] * 3, [given["level"]] * 3)
        place = sorted(map(str, group["completions"])).index(str(completion))
        assert episode["reward"] == given["level"] + place


def test_only_what_is_named_is_computed_and_sent(job):
    signature = Reward(str(job.reward("def compute_score(finish_reason, level): pass")), {}).signature
    episode = {"finish_reason": "stop", "messages": [], "columns": {"level": 1, "large": "x"}}
    assert signature.needs == {"finish_reason"}
    assert signature.of_episode(episode) == {"finish_reason": "stop", "level": 1}


@pytest.mark.parametrize("parameters", ["solution_str, answers", "completions, answers, **kwargs"])
def test_a_name_that_nothing_supplies_is_refused_at_start_up(job, parameters):
    job.reward(f"def compute_score({parameters}): pass")
    with pytest.raises(UserError, match=r"needs answers.*Did you mean answer"):
        job.train()
    assert not (job.folder / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("[1, None]", [1, NOT_APPLICABLE.error]),
        ("(float('nan'), {'score': 2})", [NOT_APPLICABLE.error, 2]),
        ("[1, 'two']", [1, "finite number"]),
        ("[1]", ["list of 2"] * 2),
        ("1", ["list of 2"] * 2),
    ],
)
def test_what_a_function_of_a_group_may_give(job, result, expected):
    path = job.reward(f"def compute_score(completions): return {result}")
    for score, wanted in zip(group_scores(str(path), [{"trl_completion": ""}] * 2), expected, strict=True):
        assert wanted in score.error if isinstance(wanted, str) else score.value == wanted


def test_trls_functions_give_what_they_give_when_called_directly(job):
    from trl import rewards

    texts = [r"<think>hm</think> \boxed{\frac{1}{3}}", r"\boxed{\frac{1}{2}}", r"<think> \boxed{\frac{2}{6}}"]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    ids = [[1, 2, 3], [1, 2, 1, 2, 1, 2, 1], [4] * 12]
    made = job.reward("from trl.rewards import *\nrepeats = get_repetition_penalty_reward(2)")
    direct = {
        "trl.rewards:accuracy_reward": rewards.accuracy_reward,
        "trl.rewards:think_format_reward": rewards.think_format_reward,
        "trl.rewards:get_soft_overlong_punishment": rewards.get_soft_overlong_punishment(10, 5),
        f"{made}:repeats": rewards.get_repetition_penalty_reward(2),
    }
    weights = dict(zip(direct, (1, 10, 100, 1000), strict=True))
    settings = {"max_completion_len": 10, "soft_punish_cache": 5}
    with RewardPool(RewardConfig(function=weights, workers=1, kwargs=settings, timeout_s=200)) as pool:
        for solution in (r"$\frac{1}{3}$", "it cannot be parsed"):
            episodes = [
                {"completion_messages": completion, "completion_ids": own, "columns": {"solution": solution}}
                for completion, own in zip(completions, ids, strict=True)
            ]
            found = [score.result(300) for score in pool.finish([pool.start(one) for one in episodes])]
            columns = [
                function(completions=completions, completion_ids=ids, solution=[solution] * 3)
                for function in direct.values()
            ]
            assert columns[0] == ([1, 0, 1] if "frac" in solution else [None] * 3)
            for score, row in zip(found, zip(*columns, strict=True), strict=True):
                assert list(score.metrics.values()) == [value for value in row if value is not None]
                total = sum(
                    weight * (value or 0) for weight, value in zip(weights.values(), row, strict=True)
                )
                assert score.value == pytest.approx(total)


def test_python_values_as_a_list_with_a_factory():
    class Judge:
        async def __call__(self, solution_str):
            return len(solution_str)

    def make_constant(value):
        return lambda completions, **_: [value] * len(completions)

    functions = [Judge(), partial(lambda solution_str, scale: scale, scale=10), make_constant]
    (score,) = group_scores(
        functions, [{"solution_str": "abc", "trl_completion": "abc"}], kwargs={"value": 100}
    )
    assert score.value == 113


def without_reward(job):
    del job.values["reward"]
    job.config.write_text(yaml.dump(job.values))


def test_turn_rewards_reach_an_estimator_at_their_turns(job, model):
    without_reward(job)
    run = job.train(
        f"rollout.agent={job.file('agent.py', AGENT)}",
        "rollout.max_new_tokens=60",
        "algorithm.advantage=reinforce_pp",
        "algorithm.gamma=0.5",
        *oracle.PLAIN_DESCENT,
    )
    policy, returns, logprobs = oracle.load(model("llama")), [], []
    for episode in run.episodes():
        mask = torch.tensor(episode["response_mask"], dtype=torch.bool)
        sampled = torch.tensor(episode["response_ids"])[mask].tolist()
        said = int(episode["reward_metrics"]["said"])
        rewards = [0.0] * len(sampled)
        rewards[said - 1], rewards[-1] = sampled[0] % 5, sampled[said] % 7
        assert episode["reward"] == sum(rewards)
        returns += [sum(r * 0.5**k for k, r in enumerate(rewards[t:])) for t in range(len(rewards))]
        logprobs.append(oracle.logprobs(policy, episode)[mask])
    returns = torch.tensor(returns)
    advantages = (returns - returns.mean()) / returns.std()
    (-(advantages * torch.cat(logprobs)).mean()).backward()
    oracle.assert_descended(run, policy)


def test_an_agents_reward_adds_to_a_functions(job):
    job.reward("def compute_score(messages): return 100 * len(messages)")
    run = job.train(f"rollout.agent={job.file('agent.py', AGENT)}", "rollout.max_new_tokens=60")
    for episode in run.episodes():
        metrics = episode["reward_metrics"]
        assert episode["reward"] == 400 + metrics["agent"] + metrics["first"]
        assert metrics["turn_rewards"] == metrics["first"]


def test_a_run_in_which_nothing_gives_a_reward_is_refused(job):
    without_reward(job)
    with pytest.raises(UserError, match=r"reward\.function is not set"):
        job.train("model.path=/no/such/model")
    agent = job.file("agent.py", "async def agent(conversation):\n    return await conversation.generate()")
    with pytest.raises(UserError, match="Nothing gives a reward"):
        job.train(f"rollout.agent={agent}")
