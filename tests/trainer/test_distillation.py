"""Distillation, from the data file to the exported model, against the formulas on transformers' logits."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import branching
import numpy
import oracle
import pytest
import tiny
import torch
import transformers
import yaml
from support import CP2, DP2, ONE, TP2, Run, flags, read_lines, slow, write_lines

import archspan
from archspan.algorithms.distillation import LOGPROBS, TOP_IDS, TOP_LOGPROBS
from archspan.config.load import dump_config
from archspan.config.schema import DataConfig
from archspan.config.teacher import TeacherConfig
from archspan.data.encoder import Encoder
from archspan.errors import RunError, UserError
from archspan.recipes import load_rl
from archspan.rollout.servers import teacher as teacher_server
from archspan.rollout.servers.endpoint import Endpoint
from archspan.rollout.servers.teacher import TeacherServer
from archspan.trainer.dry_run import describe_run

ROWS = [{"prompt": "p" * (3 + 4 * n), "data_source": "odd" if n % 2 else "even"} for n in range(4)]
STEP = ("trainer.prompts_per_step=4", *oracle.PLAIN_DESCENT)
TEMPERATURE, TOP_K = 0.7, 40


@pytest.fixture
def student(tmp_path):
    """Many stop ids, so that responses differ in length."""
    return tiny.write("llama", tmp_path / "student", eos_token_id=[2, *range(7, 50)])


@pytest.fixture
def teacher(tmp_path):
    """Of another family, and padded further."""
    return tiny.write("qwen3", tmp_path / "teacher", seed=1, vocab_size=tiny.VOCABULARY + 21)


@pytest.fixture
def alone(job, student):
    """No reward, no answers, and one sample a prompt."""
    job.rows(ROWS)
    del job.values["reward"]
    job.values["model"]["path"] = str(student)
    job.values["rollout"] |= {"samples_per_prompt": 1, "temperature": TEMPERATURE}
    job.config.write_text(yaml.dump(job.values))
    return job


def sampled(logprobs, episode):
    return logprobs[range(len(logprobs)), episode["response_ids"]]


def reverse_kl(ours, theirs, episode):
    """Its value is the log-ratio, and its gradient the log-ratio times that of the log-prob."""
    own = sampled(ours, episode)
    return (own - sampled(theirs, episode)).detach() * (own - own.detach()).exp()


def top_k_kl(ours, theirs, episode):
    top = theirs.topk(TOP_K)
    is_ours = top.indices < ours.shape[1]
    terms = top.values.exp() * (top.values - ours.gather(1, top.indices * is_ours))
    return (terms * is_ours).sum(1).clamp(min=0)


def k3(ours, theirs, episode):
    log_ratio = sampled(theirs, episode) - sampled(ours, episode)
    return (log_ratio.exp() - log_ratio - 1).clamp(max=0.5)


TERMS = {
    reverse_kl: (),
    top_k_kl: (f"teacher.top_k={TOP_K}",),
    k3: ("teacher.estimator=k3", "teacher.max_loss=0.5"),
}


def assert_step(run, student, teachers, term, coef=1.0, teacher_temperature=TEMPERATURE):
    """`teachers` has a folder for each data source."""
    model, episodes = oracle.load(student), run.episodes()
    teachers = {source: oracle.load(folder).requires_grad_(False) for source, folder in teachers.items()}
    tokens = sum(len(episode["response_ids"]) for episode in episodes)
    kl = taught = rewarded = 0
    for episode in episodes:
        ours = oracle.all_logprobs(model, episode, TEMPERATURE)
        theirs = oracle.all_logprobs(teachers[episode["data_source"]], episode, teacher_temperature)
        kl += (sampled(ours, episode) - sampled(theirs, episode)).sum().item() / tokens
        taught += term(ours, theirs, episode).sum() / tokens
        rewarded -= (episode["advantage"] or 0) * sampled(ours, episode).sum() / tokens
    assert run.column("teacher/kl") == pytest.approx([kl], abs=1e-5)
    assert run.column("teacher/loss") == pytest.approx([taught.item()], abs=1e-5)
    (rewarded + coef * taught).backward()
    oracle.assert_descended(run, model)


@pytest.mark.parametrize(
    ("term", "layout", "overrides"),
    [
        (reverse_kl, ONE, []),
        (top_k_kl, ONE, ["engine.max_tokens_per_microbatch=45"]),
        slow(k3, ONE, []),
        slow(top_k_kl, ONE, ["engine.backend=fsdp"]),
        slow(top_k_kl, TP2, []),
        slow(reverse_kl, TP2, []),
        slow(top_k_kl, CP2, ["teacher.parallel.dp=1"]),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_loss_and_raw_gradient(alone, student, teacher, shared_ranks, term, layout, overrides):
    run = alone.train(f"teacher.path={teacher}", *STEP, *TERMS[term], *flags(layout), *overrides)
    assert_step(run, student, {"even": teacher, "odd": teacher}, term)
    assert run.column("actor/loss") == pytest.approx(run.column("teacher/loss"))
    assert not run.column("reward/mean")


@pytest.mark.slow
@pytest.mark.parametrize("other", ["olmo2", "MambaForCausalLM"])
def test_beside_a_reward_with_a_teacher_for_each_source(job, student, teacher, tmp_path, other):
    """The other teacher has no family. One group's rewards are equal, and it still learns from its teacher."""
    job.rows([row | {"answer": "flat" if n == 1 else "x"} for n, row in enumerate(ROWS)])
    other = tiny.write(other, tmp_path / "other", seed=2)
    run = job.train(
        f"model.path={student}",
        f"rollout.temperature={TEMPERATURE}",
        f"teacher.path={teacher}",
        f"teacher.by_source.odd={other}",
        "teacher.coef=0.3",
        "teacher.temperature=1",
        *TERMS[top_k_kl],
        *STEP,
    )
    episodes = run.episodes()
    assert [episode["advantage"] for episode in episodes] == pytest.approx(
        oracle.grpo_advantages(episodes), abs=1e-4
    )
    assert [episode["advantage"] for episode in episodes if episode["row"] == 1] == [0] * 3
    assert_step(run, student, {"even": teacher, "odd": other}, top_k_kl, 0.3, teacher_temperature=1)


@pytest.mark.slow
def test_validation_reports_the_held_out_kl_and_keeps_the_lowest(alone, student, teacher, tmp_path):
    held_out = write_lines(tmp_path / "val.jsonl", [{"prompt": f"held out {n}"} for n in range(6)])
    every_step = ("trainer.val_every=1", "trainer.keep_best=true", "trainer.keep_last=1", "trainer.steps=4")
    run = alone.train(f"teacher.path={teacher}", f"data.val={held_out}", *every_step)
    ours, theirs = oracle.load(student), oracle.load(teacher)
    episodes = read_lines(run.path / "validation/step_000000.jsonl")
    ratios = [
        oracle.logprobs(ours, e, TEMPERATURE) - oracle.logprobs(theirs, e, TEMPERATURE) for e in episodes
    ]
    first, *later = run.column("val/teacher/kl")
    assert first == pytest.approx(torch.cat(ratios).mean().item(), abs=1e-5)
    kept = {path.name for path in run.path.glob("checkpoints/step_*")}
    assert kept == {run.checkpoint(step).name for step in (later.index(min(later)) + 1, 4)}


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["rollout.top_k=5", "rollout.sampling_mask=true"]], ids=str)
def test_a_policy_that_equals_its_teacher_has_no_gradient(alone, student, overrides):
    run = alone.train(f"teacher.path={student}", *overrides)
    assert run.column("teacher/kl") + run.column("actor/grad_norm") == pytest.approx([0, 0], abs=1e-5)


def with_two_tokens_swapped(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["x1"], vocab["x2"] = vocab["x2"], vocab["x1"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["teacher.coef=2"], "there is no teacher"),
        (["teacher.path=TEACHER", "teacher.policy_gradient=false"], "does not depend on the teacher"),
        (["teacher.path=TEACHER", "algorithm.advantage=gae"], "the teacher alone trains"),
        (["teacher.path=TEACHER", "reward.function=last_number"], "samples_per_prompt to 2 or more"),
        (["teacher.url=http://127.0.0.1:1"], "only at a temperature of 1"),
    ],
)
def test_settings_that_cannot_teach_are_refused(alone, overrides, message):
    with pytest.raises(UserError, match=message):
        load_rl(alone.config, overrides)


def test_a_saved_config_means_the_same(alone):
    config = load_rl(
        alone.config, ["teacher.by_source={a: one, b: one, c: two}", "teacher.placement=separate"]
    )
    saved = load_rl(yaml.safe_load(dump_config(config)))
    assert saved.rollout.val_temperature == TEMPERATURE
    assert [(own.path, own.placement) for own in saved.teacher.teachers.values()] == [
        ("one", "separate"),
        ("two", "separate"),
    ]


def test_teachers_that_do_not_fit_are_refused(alone, teacher):
    with pytest.raises(UserError, match="by_source lacks even"):
        alone.train(f"teacher.by_source.odd={teacher}")
    with pytest.raises(UserError, match=r"teacher\.path has another vocabulary"):
        alone.train(f"teacher.path={with_two_tokens_swapped(teacher)}")


@pytest.mark.slow
def test_a_dry_run_counts_the_teacher(alone, tmp_path, capsys):
    large = tiny.write("llama", tmp_path / "large", vocab_size=200_000)  # 49 MiB
    weights = []
    for path in (alone.values["model"]["path"], large):
        describe_run(load_rl(alone.config, [f"teacher.path={path}"]))
        lines = capsys.readouterr().out.splitlines()
        header = next(index for index, line in enumerate(lines) if line.split()[:2] == ["rank", "weights"])
        weights.append(float(lines[header + 1].split()[1]))
    assert weights[1] - weights[0] == pytest.approx(0.05, abs=0.011)


class MockTeacher(ThreadingHTTPServer):
    """A transformers model that answers as vLLM or SGLang does."""

    def __init__(self, kind, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.kind, self.model = kind, oracle.load(folder).requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.failures = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def scored(self, ids, top_k):
        """For each token but the first: the id and log-prob of itself, and then of the top k."""
        logprobs = self.model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
        return [
            [(own, row[own].item()) for own in (token, *row.topk(top_k).indices.tolist())]
            for token, row in zip(ids[1:], logprobs, strict=True)
        ]

    def answer(self, path, body):
        match self.kind, path:
            case _, "/v1/models":
                return {"data": [{"id": "teacher", "owned_by": self.kind, "max_model_len": 512}]}
            case "vllm", "/detokenize":
                return {"prompt": self.tokenizer.decode(body["tokens"])}
            case "sglang", "/detokenize":
                skips = body.get("skip_special_tokens", True)
                return {"text": self.tokenizer.decode(body["tokens"], skip_special_tokens=skips)}
            case "vllm", "/v1/completions":
                rows = self.scored(body["prompt"], body["prompt_logprobs"])
                entries = [{token: {"logprob": value} for token, value in row} for row in rows]
                return {"choices": [{"prompt_logprobs": [None, *entries]}]}
            case "sglang", "/generate":
                start = body["logprob_start_len"]
                rows = self.scored(body["input_ids"], body["top_logprobs_num"])[start:]
                rows = [[(value, token, None) for token, value in row] for row in rows]
                own = [(None, body["input_ids"][start], None), *(row[0] for row in rows)]
                top = {"input_top_logprobs": [None, *(row[1:] for row in rows)]}
                return {
                    "meta_info": {"input_token_logprobs": own} | (top if body["top_logprobs_num"] else {})
                }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        reply = json.dumps(self.server.answer(self.path, json.loads(body or "{}"))).encode()
        self.server.failures -= 1
        self.send_response(503 if self.server.failures >= 0 else 200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def assert_scores_branches(url, student, teacher, atol):
    """Each trained token is scored after its own sequence's tokens."""
    encoder = Encoder(student, DataConfig(train="rows"), False)
    server = TeacherServer.connect(url, TeacherConfig(url=url, top_k=3, concurrency=2), encoder)
    episodes = branching.random_episodes(random.Random(3), prompts=2)
    assert any(episode.branches for episode in episodes)
    columns, model = server.columns(episodes), oracle.load(teacher).requires_grad_(False)
    contexts = [context for episode in episodes for context in branching.contexts(episode)]
    tokens = numpy.concatenate([episode.response_ids for episode in episodes])
    is_trained = numpy.concatenate([episode.response_mask for episode in episodes])
    for index in numpy.flatnonzero(is_trained):
        expected = model(torch.tensor([contexts[index]])).logits[0, -1].log_softmax(0).numpy()
        ids, top = columns[TOP_IDS][index], columns[TOP_LOGPROBS][index]
        numpy.testing.assert_allclose(columns[LOGPROBS][index], expected[tokens[index]], atol=atol)
        numpy.testing.assert_allclose(top, numpy.sort(expected)[:-4:-1], atol=atol)
        numpy.testing.assert_allclose(top[ids >= 0], expected[ids[ids >= 0]], atol=atol)


@pytest.mark.parametrize("kind", ["vllm", slow("sglang")])
def test_a_server_scores_branches_and_is_checked(student, teacher, kind):
    with MockTeacher(kind, teacher) as server:
        assert_scores_branches(server.url, student, teacher, 1e-4)
    with (
        MockTeacher(kind, with_two_tokens_swapped(teacher)) as server,
        pytest.raises(UserError, match="another vocabulary"),
    ):
        assert_scores_branches(server.url, student, teacher, 1e-4)


@pytest.mark.parametrize(
    ("kind", "term", "layout"), [slow("vllm", reverse_kl, ONE), slow("sglang", top_k_kl, DP2)]
)
def test_a_server_teaches(alone, student, teacher, shared_ranks, kind, term, layout):
    with MockTeacher(kind, teacher) as server:
        options = (f"teacher.url={server.url}/v1", "teacher.temperature=1", "teacher.concurrency=1")
        run = alone.train(*options, *STEP, *TERMS[term], *flags(layout))
    assert_step(run, student, {"even": teacher, "odd": teacher}, term, teacher_temperature=1)


def test_a_server_that_fails_for_a_moment_is_asked_again(student, teacher, monkeypatch):
    monkeypatch.setattr(teacher_server, "RETRY_WAITS_S", (0, 0))
    encoder, episodes = (
        Encoder(student, DataConfig(train="rows"), False),
        branching.random_episodes(random.Random(3), 1),
    )
    with MockTeacher("vllm", teacher) as mock:
        server = TeacherServer.connect(mock.url, TeacherConfig(url=mock.url, concurrency=1), encoder)
        expected, mock.failures = server.columns(episodes), 2
        numpy.testing.assert_equal(server.columns(episodes), expected)
        mock.failures = 3
        with pytest.raises(RunError, match="failed 3 times in a row"):
            server.columns(episodes)


REAL_SERVERS = {
    "vllm": "vllm.entrypoints.openai.api_server --enforce-eager --distributed-executor-backend=uni "
    "--kv-cache-memory-bytes=100000000 --gpu-memory-utilization=0.1 --model",
    "sglang": "sglang.launch_server --device=cpu --attention-backend=torch_native --disable-overlap-schedule "
    "--max-total-tokens=20000 --skip-server-warmup --model-path",
}


@pytest.mark.engines
@pytest.mark.parametrize("kind", REAL_SERVERS)
def test_a_real_server_scores_as_transformers_does(student, tmp_path, kind):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
    teacher = tiny.write("LlamaForCausalLM", tmp_path / "teacher", max_position_embeddings=2048, **sizes)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    python, url = Path(__file__).parents[2] / f".engines/{kind}/bin/python", f"http://127.0.0.1:{port}"
    variables = {
        "PYTHONPATH": "",
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "TORCH_COMPILE_DISABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path}/store",
    }
    options = [teacher, "--dtype=float32", "--host=127.0.0.1", f"--port={port}"]
    command = [python, "-m", *REAL_SERVERS[kind].split(), *options]
    with subprocess.Popen(command, env=os.environ | variables, start_new_session=True) as server:
        try:
            deadline = time.monotonic() + 600
            while Endpoint(url, "", 10).health() != "up":
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(1)
            assert_scores_branches(url, student, teacher, 1e-3)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


@pytest.mark.slow
def test_smollm_moves_toward_its_teacher_on_held_out_prompts(tmp_path):
    archspan.train("quickstart-distill", "trainer.val_every=10", f"trainer.output_dir={tmp_path / 'run'}")
    before, after = Run(tmp_path / "run").column("val/teacher/kl")
    assert 0 < after < 0.6 * before
