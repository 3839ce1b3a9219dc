"""A teacher that is a running vLLM or SGLang server. It scores sequences as prompts, at a temperature of 1."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy

from archspan.algorithms.distillation import LOGPROBS, top_columns
from archspan.batch.episode import Episode, Prompt
from archspan.batch.handles import Columns
from archspan.batch.plain import paths_of
from archspan.config.teacher import TeacherConfig
from archspan.data.encoder import Encoder
from archspan.errors import RunError, UserError
from archspan.rollout.servers.dialects import Call
from archspan.rollout.servers.endpoint import Endpoint
from archspan.weights.transport import ReplicaFailed

KEY_VARIABLE = "ARCHSPAN_TEACHER_KEY"
RETRY_WAITS_S = (1, 5, 20)


class Scored(NamedTuple):
    """One token of a sequence."""

    logprob: float
    top: list[tuple[int, float]]  # ids and log-probs, the likeliest first


@dataclass(frozen=True)
class TeacherServer:
    endpoint: Endpoint
    kind: str  # vllm or sglang
    model: str
    max_tokens: int | None
    top_k: int
    concurrency: int
    vocab_size: int  # the policy's

    @classmethod
    def connect(cls, url: str, config: TeacherConfig, encoder: Encoder) -> Self:
        """Refuses a server that cannot teach this policy."""
        key = os.environ.get(KEY_VARIABLE, "")
        endpoint = Endpoint(url.rstrip("/").removesuffix("/v1"), key, config.timeout_s)
        try:
            listed: Any = endpoint.get("/v1/models")
            card = (listed.get("data") or [{}])[0] if isinstance(listed, dict) else {}
            if card.get("owned_by") not in ("vllm", "sglang"):
                raise UserError(f"The teacher at {url} is not a vLLM or SGLang server, by its /v1/models.")
            limits = card.get("max_model_len"), config.top_k, config.concurrency, encoder.vocab_size
            server = cls(endpoint, card["owned_by"], card["id"], *limits)
            server._check_vocabulary(encoder)
            server.columns([Episode(Prompt([0, 1]), [2, 3])])
        except RunError as error:
            raise UserError(
                f"The teacher at {url} cannot be used: {error}\nA key goes in {KEY_VARIABLE}. The server needs its "
                "tokenizer, and vLLM a --max-logprobs of at least teacher.top_k."
            ) from None
        return server

    def _check_vocabulary(self, encoder: Encoder) -> None:
        ids = sorted(token for token in encoder.tokenizer.get_vocab().values() if token < self.vocab_size)
        body: dict[str, Any] = {"model": self.model, "tokens": ids}
        if self.kind == "sglang":
            body["skip_special_tokens"] = False
        reply: Any = self.endpoint.post(Call("/detokenize", body))
        theirs = reply["text" if self.kind == "sglang" else "prompt"]
        ours = str(encoder.tokenizer.decode(ids, skip_special_tokens=False))
        # Releases of transformers differ in the spaces that they tidy away.
        if theirs.replace(" ", "") != ours.replace(" ", ""):
            raise UserError(
                f"The teacher at {self.endpoint.url} has another vocabulary than model.path. It reads the policy's ids."
            )

    def columns(self, episodes: Sequence[Episode]) -> Columns:
        """The episodes lie in each column one after the other."""
        threads = ThreadPoolExecutor(self.concurrency)
        try:
            parts = list(threads.map(self._columns_of, episodes))
        finally:
            threads.shutdown(cancel_futures=True)
        return {name: numpy.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _columns_of(self, episode: Episode) -> Columns:
        if episode.has_images:
            raise UserError("A teacher given by url is not shown images. Give it as teacher.path.")
        length, prompt_tokens = len(episode.response_ids), len(episode.prompt.ids)
        logprobs = numpy.zeros(length, numpy.float32)
        top = numpy.full((length, self.top_k, 2), (-1.0, 0.0))
        tokens = numpy.concatenate([episode.prompt.ids, episode.response_ids])
        is_wanted = numpy.concatenate([numpy.zeros(prompt_tokens, bool), episode.response_mask])
        for path in paths_of(episode, len(tokens)):
            places = numpy.flatnonzero(is_wanted[path])
            if not len(places):
                continue
            is_wanted[path] = False
            scored = self._score(tokens[path[: places[-1] + 1]].tolist(), int(places[0]))
            own = [scored[place] for place in places - places[0]]
            logprobs[path[places] - prompt_tokens] = [token.logprob for token in own]
            if self.top_k:
                top[path[places] - prompt_tokens] = [token.top for token in own]
        if not (numpy.isfinite(logprobs) & (logprobs < 1e-3)).all():
            raise RunError(
                f"{self.endpoint.url} gave numbers that are no log-probs. Check its --logprobs-mode."
            )
        if not self.top_k:
            return {LOGPROBS: logprobs}
        return {LOGPROBS: logprobs} | top_columns(
            top[..., 0], top[..., 1].astype(numpy.float32), self.vocab_size
        )

    def _score(self, ids: list[int], first: int) -> list[Scored]:
        """Of `ids[first:]`."""
        scored = self._ask_vllm(ids, first) if self.kind == "vllm" else self._ask_sglang(ids, first)
        if len(scored) != len(ids) - first or any(len(token.top) != self.top_k for token in scored):
            raise RunError(
                f"{self.endpoint.url} did not score all of {len(ids) - first} tokens with their top {self.top_k}."
            )
        return scored

    def _ask_vllm(self, ids: list[int], first: int) -> list[Scored]:
        """A position's entry holds the top k, and the token itself."""
        body = {"model": self.model, "prompt": ids, "max_tokens": 1, "prompt_logprobs": self.top_k}
        entries = self._post("/v1/completions", body)["choices"][0]["prompt_logprobs"]
        scored = []
        for token, entry in zip(ids[first:], entries[first:], strict=False):
            logprobs = {int(key): value["logprob"] for key, value in entry.items()}
            ranked = sorted(logprobs.items(), key=lambda pair: -pair[1])
            scored.append(Scored(logprobs[token], ranked[: self.top_k]))
        return scored

    def _ask_sglang(self, ids: list[int], first: int) -> list[Scored]:
        """The token at `logprob_start_len` itself gets no number."""
        body = {
            "input_ids": ids,
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": first - 1,
            "top_logprobs_num": self.top_k,
        }
        info = self._post("/generate", body)["meta_info"]
        entries = info["input_token_logprobs"][1:]
        tops = info["input_top_logprobs"][1:] if self.top_k else [[]] * len(entries)
        return [
            Scored(logprob, [(token, value) for value, token, _ in top])
            for (logprob, _, _), top in zip(entries, tops, strict=False)
        ]

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        for wait_s in RETRY_WAITS_S:
            try:
                return self.endpoint.post(Call(path, body))
            except ReplicaFailed:
                time.sleep(wait_s)
        try:
            return self.endpoint.post(Call(path, body))
        except ReplicaFailed as error:  # no replica of ours can stand in
            raise RunError(f"The teacher failed {len(RETRY_WAITS_S) + 1} times in a row. {error}") from None
