"""The streams of vLLM's /inference/v1/generate and SGLang's /generate, for doubles of those servers."""

import base64
import io
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy
import torch

PATHS = {"vllm": "/inference/v1/generate", "sglang": "/generate"}
DONE = b"data: [DONE]\n\n"


class Step(NamedTuple):
    token: int
    logprob: float
    scores: dict[int, float]  # of the ids that the request names
    label: str
    kept_ids: list[int] | None = None
    kept_logprob: float = 0.0


def sse(event: dict) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode()


def error_event(code: int, message: str) -> dict:
    """Either server's, in a stream or as the body of an HTTP error."""
    return {"error": {"message": message, "type": "error", "code": code}}


def sglang_abort(status_code: int | None, message: str, label: str = "default") -> dict:
    """Of a request that is still queued. With a status code, it is a refusal."""
    info = {
        "finish_reason": {"type": "abort", "message": message, "status_code": status_code},
        "weight_version": label,
        "output_token_logprobs": [],
        "output_token_logprobs_length": 0,
    }
    return {"text": "", "output_ids": [], "meta_info": info}


def prompt_ids(backend: str, body: dict) -> list[int]:
    return body["token_ids" if backend == "vllm" else "input_ids"]


def adapter(backend: str, body: dict) -> str | None:
    return body.get("model" if backend == "vllm" else "lora_path")


def max_tokens(backend: str, body: dict) -> int:
    return body["sampling_params"]["max_tokens" if backend == "vllm" else "max_new_tokens"]


def events(
    backend: str,
    body: dict,
    logits: Callable[[list[int]], torch.Tensor],
    label: Callable[[], str] = lambda: "default",
    is_aborted: Callable[[], bool] = lambda: False,
    max_context: int | None = None,
    incremental: bool = True,
    experts: Callable[[list[int]], numpy.ndarray] | None = None,
    is_masking: bool = False,
) -> Iterator[dict]:
    """Send each with `sse`, and then `DONE`. `is_aborted` and `label` are asked before each token.

    `experts` gives [tokens, all layers, chosen], if the server was started to. `is_masking` is vLLM's flag.
    """
    assert body["stream"]
    params, prompt = body["sampling_params"], prompt_ids(backend, body)
    if problem := _problem(backend, body, max_context):
        yield error_event(400, problem)
        return
    is_masking = is_masking if backend == "vllm" else body.get("return_sampling_mask", False)
    if is_masking and (params["top_k"] <= 0 or (backend == "vllm" and not params["temperature"])):
        yield error_event(400, "A sampling mask needs a temperature and a top-k.")
        return
    generator = torch.Generator()
    if backend == "vllm" and "seed" in params:
        generator.manual_seed(params["seed"])
    else:
        generator.seed()

    steps: list[Step] = []
    sent, finish = 0, None
    while finish is None:
        if is_aborted():
            finish = "abort"
        else:
            version = label()
            row = logits(prompt + [step.token for step in steps])
            steps.append(_draw(backend, body, row, len(steps), generator, version, is_masking))
            if steps[-1].token in params["stop_token_ids"]:
                finish = "stop"
            elif len(steps) == max_tokens(backend, body):
                finish = "length"
        if finish or sent == 0 or len(steps) - sent >= params.get("stream_interval", 1):
            routes = None
            if finish and experts and steps:
                routes = _encoded(
                    backend, body, experts(prompt + [step.token for step in steps[:-1]]), finish
                )
            if backend == "vllm":
                yield _vllm_event(body, steps, sent, finish, routes)
            else:
                first = sent if incremental else 0
                yield _sglang_event(body, steps, first, finish, label(), routes)
            sent = len(steps)
    if backend == "vllm" and body.get("stream_options", {}).get("include_usage"):
        yield {"choices": [], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(steps)}}


def _encoded(backend: str, body: dict, experts: numpy.ndarray, finish: str) -> str | None:
    if backend == "vllm":
        file = io.BytesIO()
        numpy.save(
            file, experts[body["sampling_params"].get("routed_experts_prompt_start", 0) :].astype("uint8")
        )
        return base64.b64encode(file.getvalue()).decode()
    if finish == "abort" or not body.get("return_routed_experts"):
        return None
    return base64.b64encode(experts[body["routed_experts_start_len"] :].astype("int32").tobytes()).decode()


def _problem(backend: str, body: dict, max_context: int | None) -> str | None:
    params = body["sampling_params"]
    if max_tokens(backend, body) < 1:
        return "At least one token must be asked for."
    if max_context and len(prompt_ids(backend, body)) + max_tokens(backend, body) > max_context:
        return "The request exceeds the maximum context length."
    if backend == "vllm" and len(params.get("logit_bias") or {}) > 1024:
        return "Too many logit biases."
    if "logprob_token_ids" in params and params["logprobs"] != len(params["logprob_token_ids"]):
        return "logprobs must equal len(logprob_token_ids)."
    return None


def _draw(
    backend: str,
    body: dict,
    row: torch.Tensor,
    index: int,
    generator: torch.Generator,
    label: str,
    is_masking: bool,
) -> Step:
    """Log-probs include the biases and the temperature. vLLM's processed ones include top-k and top-p too."""
    params = body["sampling_params"]
    row = row.detach().float().clone()
    for token, bias in (params.get("logit_bias") or {}).items():
        row[int(token)] += bias
    if index < params.get("min_tokens", params.get("min_new_tokens", 0)):
        row[params["stop_token_ids"]] = -torch.inf
    row /= params["temperature"] or 1
    kept = _truncated(row, params["top_k"], params["top_p"]) if params["temperature"] else row
    if params["temperature"]:
        token = int(torch.multinomial(kept.softmax(0), 1, generator=generator))
    else:
        token = int(row.argmax())
    is_processed = backend == "vllm" and (params["temperature"] != 1 or is_masking)
    logprobs = (kept if is_processed else row).log_softmax(0).clamp(min=-9999)
    named = params.get("logprob_token_ids") or body.get("token_ids_logprob") or []
    scores = {other: float(logprobs[other]) for other in named}
    kept_ids = kept.isfinite().nonzero().flatten().tolist() if is_masking else None
    return Step(token, float(logprobs[token]), scores, label, kept_ids, float(kept.log_softmax(0)[token]))


def _truncated(row: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    if 0 < top_k < len(row):
        row = row.masked_fill(row < row.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        probs, order = row.softmax(0).sort(descending=True)
        row = row.index_fill(0, order[probs.cumsum(0) - probs >= top_p], -torch.inf)
    return row


def _spans(steps: list[Step]) -> list[dict]:
    spans: list[dict] = []
    for index, step in enumerate(steps):
        if not spans or spans[-1]["version"] != step.label:
            spans.append({"version": step.label, "start": index})
        spans[-1]["end"] = index + 1
    return spans


def _vllm_event(body: dict, steps: list[Step], first: int, finish: str | None, routes: str | None) -> dict:
    content = []
    for step in steps[first:]:
        # As in 0.32: the drawn token comes first, and takes one of the places that were asked for.
        places = max(body["sampling_params"]["logprobs"], 1)
        listed = list(({step.token: step.logprob} | step.scores).items())[:places]
        top = [{"token_id": token, "logprob": logprob} for token, logprob in listed]
        content.append({"token_id": step.token, "logprob": step.logprob, "top_logprobs": top})
    choice = {
        "index": 0,
        "token_ids": [step.token for step in steps[first:]],
        "logprobs": {"content": content},
        "finish_reason": finish,
        "weight_versions": _spans(steps) if finish and steps else None,
        "routed_experts": routes,
        "sampling_mask": [step.kept_ids for step in steps[first:] if step.kept_ids] or None,
    }
    usage, options = None, body.get("stream_options", {})
    if options.get("include_usage") and options.get("continuous_usage_stats"):
        usage = {"prompt_tokens": len(body["token_ids"]), "completion_tokens": len(steps)}
    return {"choices": [choice], "usage": usage}


def _sglang_event(
    body: dict, steps: list[Step], first: int, finish: str | None, label: str, routes: str | None
) -> dict:
    if not steps:
        return sglang_abort(None, "Abort in waiting queue", label)
    info = {
        "prompt_tokens": len(body["input_ids"]),
        "completion_tokens": len(steps),
        "weight_version": steps[-1].label,
        "finish_reason": {"type": finish} if finish else None,
        "output_token_logprobs": [[step.logprob, step.token, None] for step in steps[first:]],
        "output_token_logprobs_length": len(steps),
    }
    if finish:
        info["weight_versions"] = _spans(steps)
    if finish == "abort":
        info["finish_reason"] = {"type": "abort", "message": "Aborted", "status_code": None}
    if routes is not None:
        info["routed_experts"] = routes
    if body.get("return_sampling_mask"):
        info["output_token_sampling_mask"] = [step.kept_ids for step in steps[first:]]
        info["output_token_sampling_logprobs"] = [step.kept_logprob for step in steps[first:]]
        info["output_token_sampling_mask_length"] = len(steps)
    if body.get("token_ids_logprob"):
        info["output_token_ids_logprobs"] = [
            [[logprob, token, None] for token, logprob in step.scores.items()] for step in steps[first:]
        ]
    return {"text": "", "output_ids": [step.token for step in steps[first:]], "meta_info": info}
