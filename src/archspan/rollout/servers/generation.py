"""How each server is asked for tokens, and how it answers."""

import zlib
from typing import NamedTuple, Protocol

from archspan.rollout.request import Request
from archspan.rollout.servers.dialects import Call
from archspan.types import JsonObject


class Answer(NamedTuple):
    ids: list[int]
    logprobs: list[float]
    prompt_tokens: int
    version: str | None = None  # of its weights, if the server says


class Generation(Protocol):
    def generate(self, request: Request, ids: list[int], images: list[str], banned: list[int]) -> Call: ...

    def read(self, reply: JsonObject) -> Answer: ...


def _sampling(request: Request, banned: list[int]) -> JsonObject:
    """Every value that a server would otherwise take from the model's generation config."""
    sampling = request.sampling
    return {
        "n": 1,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or -1,
        "top_p": sampling.top_p,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "stop_token_ids": sorted(sampling.stop_ids),
        "logit_bias": {str(token): -100.0 for token in banned} or None,
    }


def _seed(request: Request) -> int:
    return zlib.crc32(repr(request.seed).encode()) >> 1


class Vllm:
    def generate(self, request: Request, ids: list[int], images: list[str], banned: list[int]) -> Call:
        sampling = _sampling(request, banned) | {
            "max_tokens": request.max_new_tokens,
            "min_tokens": request.min_new_tokens,
            "seed": _seed(request),
            "logprobs": 0,
            "detokenize": False,
        }
        parts = [{"type": "image_url", "url": image} for image in images] or None
        body = {
            "token_ids": ids,
            "sampling_params": sampling,
            "content_parts": parts,
        }
        return Call("/inference/v1/generate", body)

    def read(self, reply: JsonObject) -> Answer:
        (choice,) = reply["choices"]
        entries = (choice.get("logprobs") or {}).get("content") or []
        logprobs = [entry["logprob"] for entry in entries]
        return Answer(choice["token_ids"] or [], logprobs, reply["usage"]["prompt_tokens"])


class Sglang:
    def generate(self, request: Request, ids: list[int], images: list[str], banned: list[int]) -> Call:
        # There is no seed: SGLang's need a kernel that a CPU lacks.
        sampling = _sampling(request, banned) | {
            "max_new_tokens": request.max_new_tokens,
            "min_new_tokens": request.min_new_tokens,
            "no_stop_trim": True,
        }
        body = {
            "input_ids": ids,
            "sampling_params": sampling,
            "return_logprob": True,
            "image_data": images or None,
        }
        return Call("/generate", body)

    def read(self, reply: JsonObject) -> Answer:
        info = reply["meta_info"]
        entries = info.get("output_token_logprobs") or []
        return Answer(
            ids=[token_id for _, token_id, *_ in entries],
            logprobs=[logprob for logprob, *_ in entries],
            prompt_tokens=info.get("prompt_tokens", 0),
            version=info.get("weight_version"),
        )


GENERATIONS: dict[str, Generation] = {"vllm": Vllm(), "sglang": Sglang()}
