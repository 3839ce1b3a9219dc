"""How each server is asked for tokens, and what the events of its stream say."""

import base64
import io
import zlib
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy

from archspan.rollout.request import Sampling
from archspan.rollout.servers.dialects import Call
from archspan.types import JsonObject, JsonValue

STREAM_INTERVAL = 64  # tokens to an event
BAN = -100.0  # the strongest logit bias that vLLM takes
LOWEST_LOGPROB = -9999.0  # what vLLM sends for minus infinity


@dataclass(frozen=True)
class Query:
    """What one HTTP request asks for."""

    sampling: Sampling
    max_tokens: int
    seed: tuple[int, ...]
    banned_ids: tuple[int, ...] = ()  # which the server then leaves out of its log-probs too
    scored_id: int | None = None  # whose log-prob is wanted at the first position, whatever is drawn there


class Context(NamedTuple):
    """What the server goes on from."""

    ids: list[int]
    images: list[str]  # data URLs
    adapter: str | None
    routes_from: int | None = None  # the first token whose experts are to be sent, if the server gives any
    is_masking: bool = False  # whether the server gives sampling masks


@dataclass
class Answer:
    """What a stream has brought so far."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    labels: dict[int, str] = field(default_factory=dict)  # of the weights, by the index from which each holds
    scores: dict[int, float] = field(default_factory=dict)  # log-probs at the first position, by id
    prompt_tokens: int | None = None
    is_finished: bool = False  # the server has ended it, perhaps by an abort
    is_aborted: bool = False
    kept_ids: list[numpy.ndarray] = field(default_factory=list)  # for each token
    experts: numpy.ndarray | None = None  # of all layers and tokens, which come with the last event


class Refusal(Exception):
    """An HTTP error, which a stream that has begun can only report in an event."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Generation(Protocol):
    def call(self, context: Context, query: Query) -> Call: ...

    def read(self, event: JsonObject, answer: Answer) -> None:
        """Adds the event to the answer."""


def _sampling_params(query: Query) -> JsonObject:
    """Includes every value that a server would otherwise take from the model's generation config."""
    sampling = query.sampling
    params: JsonObject = {
        "n": 1,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or -1,
        "top_p": sampling.top_p,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "stop_token_ids": sorted(sampling.stop_ids),
        "stream_interval": STREAM_INTERVAL,
    }
    if query.banned_ids:
        params["logit_bias"] = {str(token): BAN for token in query.banned_ids}
    return params


def _labels(spans: list[JsonObject]) -> dict[int, str]:
    return {span["start"]: span["version"] for span in spans}


def _arrays(rows: list[list[int]]) -> list[numpy.ndarray]:
    """A list of ids takes nine times the memory."""
    return [numpy.array(row, dtype=numpy.int32) for row in rows]


class Vllm:
    def call(self, context: Context, query: Query) -> Call:
        if context.is_masking and query.sampling.temperature == 0:  # it would refuse a greedy request
            query = replace(query, sampling=replace(query.sampling, temperature=1.0, top_k=1))
        params = _sampling_params(query) | {
            "max_tokens": query.max_tokens,
            "seed": zlib.crc32(repr(query.seed).encode()) >> 1,
            "logprobs": 0,
            "detokenize": False,
        }
        if query.scored_id is not None:
            # 0.32 lists the drawn token first and cuts the list to as many as were asked for, so ask for two.
            filler = 1 if query.scored_id == 0 else 0
            params |= {"logprob_token_ids": [query.scored_id, filler], "logprobs": 2}
        if context.routes_from is not None:
            params["routed_experts_prompt_start"] = context.routes_from
        body: JsonObject = {
            "token_ids": context.ids,
            "sampling_params": params,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        if context.images:
            body["content_parts"] = [{"type": "image_url", "url": image} for image in context.images]
        if context.adapter:
            body["model"] = context.adapter
        return Call("/inference/v1/generate", body)

    def read(self, event: JsonObject, answer: Answer) -> None:
        if usage := event.get("usage"):
            answer.prompt_tokens = usage["prompt_tokens"]
        for choice in event["choices"]:
            entries = (choice.get("logprobs") or {}).get("content") or []
            if entries and not answer.ids:
                answer.scores = {top["token_id"]: top["logprob"] for top in entries[0]["top_logprobs"]}
            answer.ids += choice.get("token_ids") or []
            answer.logprobs += [float(entry["logprob"]) for entry in entries]
            if spans := choice.get("weight_versions"):  # in the last event only, for all tokens
                answer.labels = _labels(spans)
            answer.kept_ids += _arrays(choice.get("sampling_mask") or [])
            if experts := choice.get("routed_experts"):
                answer.experts = numpy.load(io.BytesIO(base64.b64decode(experts)), allow_pickle=False)
            if reason := choice.get("finish_reason"):
                answer.is_finished, answer.is_aborted = True, reason == "abort"


class Sglang:
    def call(self, context: Context, query: Query) -> Call:
        # There is no seed: SGLang's need a kernel that a CPU lacks.
        params = _sampling_params(query) | {"max_new_tokens": query.max_tokens, "no_stop_trim": True}
        body: JsonObject = {
            "input_ids": context.ids,
            "sampling_params": params,
            "return_logprob": True,
            "stream": True,
        }
        if query.scored_id is not None:
            body["token_ids_logprob"] = [query.scored_id]
        if query.sampling.with_routes:
            body |= {"return_routed_experts": True, "routed_experts_start_len": context.routes_from}
        if query.sampling.with_kept_ids:
            body["return_sampling_mask"] = True
        if context.images:
            body["image_data"] = context.images
        if context.adapter:
            body["lora_path"] = context.adapter
        return Call("/generate", body)

    def read(self, event: JsonObject, answer: Answer) -> None:
        info = event["meta_info"]
        finish = info.get("finish_reason")
        answer.prompt_tokens = info.get("prompt_tokens", answer.prompt_tokens)  # an abort may have none

        received = len(answer.ids)
        if entries := self._new_entries(info, "output_token_logprobs", received):
            logprobs = [logprob for logprob, *_ in entries]
            if "output_token_sampling_mask" in info:
                answer.kept_ids += _arrays(self._new_entries(info, "output_token_sampling_mask", received))
                logprobs = self._new_entries(info, "output_token_sampling_logprobs", received)
            answer.logprobs += map(float, logprobs)
            answer.ids += [token for _, token, *_ in entries]
            if (label := info.get("weight_version")) is not None:
                answer.labels[received] = label
        if spans := info.get("weight_versions"):
            answer.labels = _labels(spans)
        if (scores := info.get("output_token_ids_logprobs")) and not received:
            for logprob, token, *_ in scores[0]:
                answer.scores[token] = LOWEST_LOGPROB if logprob is None else logprob

        if (experts := info.get("routed_experts")) is not None:
            answer.experts = numpy.frombuffer(base64.b64decode(experts), dtype=numpy.int32)

        if finish:
            answer.is_finished, answer.is_aborted = True, finish["type"] == "abort"
            status = finish.get("status_code") or 0  # the abort of a pause has none
            if answer.is_aborted and status >= 400:
                raise Refusal(status, finish.get("message", ""))

    def _new_entries(self, info: JsonObject, name: str, received: int) -> list[JsonValue]:
        """An event lists all tokens so far, or just the new ones. An abort may list the new ones and then all."""
        entries = info.get(name) or []
        total = info.get("output_token_logprobs_length", received)
        if total <= received:
            return []
        if len(entries) > total and not info.get("finish_reason"):
            return entries[received:total]  # the server's own list, which grew before it was sent
        if len(entries) < total - received:
            raise ValueError("Some tokens were never sent.")
        return entries[received - total :]


GENERATIONS: dict[str, Generation] = {"vllm": Vllm(), "sglang": Sglang()}
