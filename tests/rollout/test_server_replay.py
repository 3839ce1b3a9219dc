"""Routes and sampling masks from servers: mocks with faults, and then each back end in a job."""

import contextlib

import numpy
import oracle
import pytest
import tiny
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from archspan.batch.episode import Prompt
from archspan.batch.handles import Fetcher
from archspan.config.load import load_config
from archspan.config.schema import Config
from archspan.errors import RunError, UserError
from archspan.rollout.request import Request, Sampling
from archspan.rollout.servers.experts import ExpertLayers
from archspan.trainer.collector import TRAINING, Collector
from archspan.trainer.job import RlJob
from archspan.trainer.timer import Timer
from archspan.workers.group import Workers
from rollout.doubles import launching
from rollout.experts import chosen_experts
from rollout.mock_replica import MockReplica
from rollout.test_backends import NO_PINNING, SHAPE, choose
from rollout.test_client import client_of, on_a_loop

BACKENDS = ["vllm", "sglang"]
LAYERS = ExpertLayers((False, True, True), experts=40, chosen=2)
ROUTED = Sampling(with_routes=True)
TIED = torch.tensor([3.0, 2.0, 2.0, 2.0, 1.0, 0.0])
TOP_K, TOP_P = TopKLogitsWarper(6), TopPLogitsWarper(0.9)
NO_REGISTERING = """
from types import SimpleNamespace

torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0)
"""


def experts(ids):
    """They show the token and its place. The first layer is dense."""
    rows = [[[0, 0], [token, 39], [index % 30, 35]] for index, token in enumerate(ids)]
    return numpy.array(rows)


def assert_routes(request, completion):
    expected = experts([*request.prompt.ids, *completion.ids[:-1]])[request.routes_from :, 1:]
    assert (completion.routes.start, completion.routes.choices.dtype) == (request.routes_from, numpy.uint8)
    numpy.testing.assert_array_equal(completion.routes.choices, expected)


@pytest.mark.parametrize("backend", BACKENDS)
@on_a_loop
async def test_routes_outlast_a_death_an_abort_and_a_banned_token(backend):
    request = Request(Prompt([3, 4, 0]), ROUTED, 90, routes_from=2)
    async with MockReplica(backend, experts=experts) as dying, MockReplica(backend, experts=experts) as other:
        dying.dies_after = 1
        aborts = iter([False] * 3 + [True])
        other.is_aborted = lambda: next(aborts, False)
        async with client_of(dying, other, banned=[9], expert_layers=LAYERS) as client:
            completion = await client.generate(request)
    assert len(completion.ids) == 90 and 9 not in completion.ids
    assert len(dying.bodies) >= 1 and len(other.bodies) > 3
    assert_routes(request, completion)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("sent", "message"),
    [
        (None, "needs --enable-return-routed-experts"),
        (lambda ids: 0 * experts(ids), "recorded no choice"),
        (lambda ids: experts(ids)[1:], "routes of 3 tokens, and not of 4"),
        (lambda ids: experts(ids)[:, 1:], "cannot use the routes"),
    ],
)
@on_a_loop
async def test_routes_that_are_missing_or_wrong_stop_the_run(backend, sent, message):
    async with (
        MockReplica(backend, experts=sent) as replica,
        client_of(replica, expert_layers=LAYERS) as client,
    ):
        with pytest.raises(RunError, match=message):
            await client.generate(Request(Prompt([0]), ROUTED, 4))


def test_a_choice_that_a_server_did_not_record_is_unknown():
    sent = numpy.array([[[0, 0], [255, 7], [0, 0]], [[0, 0], [-1, 3], [256, 1]]])
    choices = ExpertLayers(LAYERS.is_sparse, 256, 2).choices(sent)
    unknown = [65535, 65535]
    assert choices.tolist() == [[[7, 255], unknown], [unknown, unknown]]


@pytest.mark.parametrize(("backend", "incremental"), [("vllm", True), ("sglang", True), ("sglang", False)])
@on_a_loop
async def test_a_mask_has_all_ties_and_log_probs_within_it(backend, incremental):
    options = {"logits": lambda ids: TIED, "is_masking": True, "incremental": incremental}
    async with MockReplica(backend, **options) as replica, client_of(replica, is_masking=True) as client:
        completion = await client.generate(Request(Prompt([0]), Sampling(0.5, 2, with_kept_ids=True), 80))
        greedy = await client.generate(Request(Prompt([0]), Sampling(0.0), 3))
    assert completion.kept_ids.tolist() == [[0, 1, 2, 3]] * 80
    expected = (TIED[:4] / 0.5).log_softmax(0)[completion.ids.tolist()]
    torch.testing.assert_close(torch.tensor(completion.logprobs), expected)
    assert (greedy.ids.tolist(), greedy.kept_ids) == ([0, 0, 0], None)


@on_a_loop
async def test_a_vllm_without_masks_stops_the_run():
    async with MockReplica("vllm") as replica, client_of(replica, is_masking=True) as client:
        with pytest.raises(RunError, match="needs --return-sampling-mask"):
            await client.generate(Request(Prompt([0]), Sampling(top_k=2, with_kept_ids=True), 4))


@contextlib.contextmanager
def collecting(job, source, *overrides):
    config = load_config(
        Config, job.values, [f"model.path={source}", "rollout.router_replay=true", *overrides]
    )
    with (
        RlJob(config) as opened,
        Workers(config, opened.roles, opened.bridges) as workers,
        Collector(opened, workers) as collector,
    ):
        yield collector


def assert_episodes(job, source, *overrides, warpers=(TOP_K, TOP_P)):
    """Two waves, so that the second finds its prompts in the cache."""
    theirs = oracle.load(source)
    settings = [
        "rollout.sampling_mask=true",
        "rollout.top_k=6",
        "rollout.top_p=0.9",
        "rollout.temperature=0.7",
    ]
    with collecting(job, source, *settings, *overrides) as collector:
        waves = [collector.wait(collector.submit(TRAINING, {n: 0}, [0.7] * 2), Timer()) for n in range(2)]
        episodes = [Fetcher()(summary.handle) for wave in waves for summary in wave]
    for episode in episodes:
        ids = [*episode.prompt.ids, *episode.response_ids[:-1]]
        numpy.testing.assert_array_equal(numpy.sort(episode.routes[:-1]), chosen_experts(theirs, ids))
        assert (episode.routes[-1] == 255).all()
        with torch.no_grad():
            logits = theirs(input_ids=torch.tensor([ids])).logits[0, len(episode.prompt.ids) - 1 :] / 0.7
        for warper in warpers:
            logits = warper(None, logits)
        kept = [sorted(row[row >= 0]) for row in episode.per_token["kept_ids"]]
        assert kept == [row.isfinite().nonzero().flatten().tolist() for row in logits]
        expected = logits.log_softmax(1)[range(len(logits)), episode.response_ids.tolist()]
        torch.testing.assert_close(
            torch.tensor(episode.per_token["rollout_logprobs"]), expected, atol=1e-4, rtol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["builtin", *BACKENDS])
def test_episodes_have_transformers_routes_and_masks(job, backend):
    with launching():
        assert_episodes(job, job.model("qwen3-moe"), f"rollout.backend={backend}")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["builtin", "vllm"])
def test_a_dense_model_is_refused(job, backend):
    with launching(), pytest.raises(UserError, match=r"rollout\.router_replay needs experts"):
        collecting(job, job.model("llama"), f"rollout.backend={backend}").__enter__()


@pytest.mark.engines
@pytest.mark.parametrize("backend", BACKENDS)
def test_real_servers_give_transformers_routes_and_masks(job, monkeypatch, backend):
    """SGLang keeps routes in pinned memory, which a CPU build lacks, so the test takes that out."""
    if backend == "vllm" and not torch.cuda.is_available():
        pytest.skip("vLLM gives routes and masks only from a model runner that needs Triton.")
    if backend == "sglang":
        (job.folder / "shim").mkdir()
        job.file("shim/sitecustomize.py", NO_PINNING + NO_REGISTERING)
        monkeypatch.setenv("PYTHONPATH", str(job.folder / "shim"), prepend=":")
    source = tiny.write("qwen3-moe", job.folder / "source", **SHAPE, moe_intermediate_size=64)
    # SGLang's top-p is of the whole vocabulary, and not of what top-k has left.
    warpers = (TOP_P, TOP_K) if backend == "sglang" else (TOP_K, TOP_P)
    assert_episodes(job, source, *choose(backend), warpers=warpers)
