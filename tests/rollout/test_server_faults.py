"""Faults that the real servers do not produce on request, from a mock that we attach to."""

import http.server
import json
import threading

import pytest

from archspan.errors import RunError, UserError


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {})

    def do_POST(self):
        body, path = (
            json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
            self.path.partition("?")[0],
        )
        self.server.calls.append((path, body))
        drawn = [[-5.6, 9, None]] * min(3, body.get("sampling_params", {}).get("max_new_tokens", 0))
        info = {
            "output_token_logprobs": drawn,
            "prompt_tokens": len(body.get("input_ids", ())),
            "finish_reason": {"type": "abort"},
        }
        self.answer(*self.server.faults.get(path, (200, {"success": True, "meta_info": info})))

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def attach(job):
    servers = []

    def attach(*faults, overrides=()):
        for own in faults:
            servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.calls, server.faults = [], own
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        urls = json.dumps([f"http://127.0.0.1:{server.server_port}" for server in servers])
        return job.train(
            "rollout.backend=sglang", f"rollout.servers.urls={urls}", "trainer.max_logprob_gap=9", *overrides
        ), servers

    yield attach
    for server in servers:
        server.shutdown()


def test_a_response_that_is_cut_short_is_continued_on_its_groups_replica(attach):
    run, servers = attach({}, {})
    assert [episode["response_ids"] for episode in run.episodes()] == [[9] * 7] * 9
    prompts = [
        {str([t for t in body["input_ids"] if t != 9]) for path, body in s.calls if path == "/generate"}
        for s in servers
    ]
    assert all(prompts) and not prompts[0] & prompts[1]
    update = ["/pause_generation", "/update_weights_from_disk", "/flush_cache", "/continue_generation"]
    assert [path for path, _ in servers[0].calls if path != "/generate"] == update * 2


def test_a_failing_replicas_requests_go_elsewhere(attach):
    assert len(attach({"/generate": (500, {})}, {})[0].episodes()) == 9


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"/flush_cache": (200, {"success": False, "message": "busy"})}, "flush_cache.*busy"),
        ({"/update_weights_from_disk": (403, {})}, "answered 403"),
        ({"/generate": (200, {"text": "hi"})}, "cannot be read"),
        (
            {"/generate": (200, {"meta_info": {"output_token_logprobs": [[0, 2]], "prompt_tokens": 1}})},
            "The server made 1 tokens",
        ),
        ({"/generate": (200, {"meta_info": {}})}, "keeps giving up"),
        ({"/generate": (500, {})}, "max_restarts is used up"),
    ],
)
def test_a_bad_reply_stops_the_run(attach, faults, message):
    with pytest.raises(RunError, match=message):
        attach(faults, overrides=["trainer.max_restarts=1"])


def test_a_server_that_is_not_installed(job):
    with pytest.raises(RunError, match=r"(?s)rollout\.servers\.python.*No module named"):
        job.train("rollout.backend=vllm")
    with pytest.raises(UserError, match="is not a program"):
        job.train("rollout.backend=vllm", "rollout.servers.python=/no/python")
