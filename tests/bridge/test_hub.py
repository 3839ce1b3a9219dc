"""Hub models, against a mock hub on loopback. Each node has a cache of its own, and no settings."""

import hashlib
import json
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from archspan.bridge import hub
from archspan.bridge.source import Source
from archspan.config.load import load_config
from archspan.config.schema import Config
from archspan.errors import UserError
from archspan.workers.roles import roles_of
from archspan.workers.user_files import UserFiles

TOKEN = "hf_made_up_for_this_test"
FIRST, SECOND = "1" * 40, "2" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mock, parts = self.server, urlsplit(self.path).path.strip("/").split("/")
        mock.requests.append((self.command, parts[-1]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}" or parts[0] == "elsewhere":
            return self.answer(b"{}", status=401)
        if parts[0] != "api":  # owner/name/resolve/commit/file
            content = mock.files[parts[1], parts[3]][parts[4]]
            return self.answer(
                content, {"X-Repo-Commit": parts[3], "ETag": hashlib.sha1(content).hexdigest()}
            )
        if parts[4:5] == ["tree"]:
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in mock.files[parts[3], parts[5]].items()
            ]
            return self.answer(json.dumps(listing).encode())
        return self.answer(json.dumps({"id": f"ours/{parts[3]}", "sha": mock.main[parts[3]]}).encode())

    do_HEAD = do_GET

    def answer(self, content, headers=None, status=200):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class MockHub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.main, self.requests = {}, {}, []

    def push(self, name, commit, folder):
        self.files[name, commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.main[name] = commit


def point_at(patch, url, home):
    patch.setattr(constants, "ENDPOINT", url)
    patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    patch.setattr(constants, "HF_HUB_CACHE", str(home / "cache"))
    patch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
    patch.setattr(constants, "HF_STORED_TOKENS_PATH", str(home / "stored_tokens"))
    patch.setattr(constants, "HF_HUB_OFFLINE", False)
    patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    patch.delenv("HF_TOKEN", raising=False)
    patch.setattr(hub, "_access", hub.HubAccess())


@pytest.fixture
def mock(model, tmp_path, monkeypatch):
    with MockHub() as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        mock.push("model", FIRST, model("llama"))
        point_at(monkeypatch, mock.url, tmp_path)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield mock
        mock.shutdown()


def start_controller(job, name="ours/model"):
    config = load_config(Config, job.values, [f"model.path={name}", f"trainer.output_dir={job.run().path}"])
    roles_of(config)
    return UserFiles.of(config), config


@contextmanager
def node(mock, home, sent):
    files, config = pickle.loads(pickle.dumps(sent))
    with pytest.MonkeyPatch.context() as patch:
        point_at(patch, f"{mock.url}/elsewhere", home)
        files.install(config)
        mock.requests.clear()
        yield


@pytest.mark.parametrize("login", ["variable", "saved"])
def test_a_node_fetches_the_controllers_commit_once(mock, job, model, tmp_path, monkeypatch, login):
    if login == "saved":
        monkeypatch.delenv("HF_TOKEN")
        (tmp_path / "token").write_text(TOKEN)
    sent = start_controller(job)
    assert TOKEN not in repr(sent)
    mock.push("model", SECOND, model("qwen2"))
    with node(mock, tmp_path / "node", sent):
        assert Source("ours/model", weights=False).folder.name == FIRST
        assert not any(name.endswith(".safetensors") for _, name in mock.requests)
        mock.requests.clear()
        with ThreadPoolExecutor(4) as ranks:
            assert {source.folder.name for source in ranks.map(Source, ["ours/model"] * 4)} == {FIRST}
        assert mock.requests == [("HEAD", "model.safetensors"), ("GET", "model.safetensors")]
    with node(mock, tmp_path / "node", sent):
        Source("ours/model")
        assert mock.requests == []


def test_an_offline_controller_keeps_its_nodes_offline(mock, job, tmp_path, monkeypatch):
    start_controller(job)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with node(mock, tmp_path / "node", start_controller(job)):
        with pytest.raises(UserError, match=f"its commit {FIRST}"):
            Source("ours/model")
        assert mock.requests == []


def test_a_run_on_local_folders_sends_no_token(mock, job, model):
    start_controller(job)
    assert TOKEN.encode() not in pickle.dumps(start_controller(job, model("llama")))


def test_a_resumed_run_and_its_adapter_keep_the_first_commit(mock, job, model, tmp_path):
    options = ("model.path=ours/model", "model.lora.rank=2")
    job.train(*options)
    mock.push("model", SECOND, model("qwen2"))
    shutil.rmtree(tmp_path / "cache")
    hub.begin_run({})  # as in a new process
    run = job.train(*options, "trainer.steps=2")
    assert run.checkpoint(2).exists()
    assert not any(TOKEN.encode() in path.read_bytes() for path in run.path.rglob("*") if path.is_file())
    hub.begin_run({})
    assert Source("ours/model").folder.name == SECOND
    assert Source(run.path / "adapter").folder.name == FIRST

    # An adapter from elsewhere names no commit of its base, so the controller chooses one.
    path = run.path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"revision": None}))
    sent = start_controller(job, path.parent)
    with node(mock, tmp_path / "node", sent):
        assert Source(path.parent).folder.name == FIRST
