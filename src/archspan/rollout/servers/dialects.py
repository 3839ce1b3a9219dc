"""How each server is controlled."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from archspan.config.rollout import RolloutConfig
from archspan.errors import RunError, UserError
from archspan.rollout.servers.commands import vllm_logprobs_mode
from archspan.types import JsonObject, JsonValue

SGLANG_MARGIN = 6  # tokens by which its limit on a prompt is under its context


class Call(NamedTuple):
    path: str
    body: JsonObject  # posted as JSON


Get = Callable[[str], JsonValue]
Post = Callable[[Call], JsonValue]


class Facts(NamedTuple):
    """What a running server says of itself."""

    processes: int  # that hold a part of the model
    max_tokens: int  # of a prompt and its response
    lora_rank: int | None  # the largest that it takes, or 0; None if it does not say


class Dialect(Protocol):
    name: str
    wants_tied_head: bool
    spare_tokens: int  # by which `Facts.max_tokens` may be under the model's context
    pause: Call
    drop_caches: list[Call]
    resume: Call
    wake_weights: Call
    wake_cache: Call

    def sleep(self, keep_weights: bool) -> Call:
        """Unless they are kept, on the host, the weights must be sent again."""

    def facts(self, get: Get) -> Facts: ...

    def check_logprobs(self, post: Post, rollout: RolloutConfig) -> None:
        """Raises UserError if a server was started so that it reports other log-probs than the trainer's."""

    def order(self, post: Post, order: JsonObject) -> None:
        """To our plug-in."""

    def label(self, version: int) -> Call: ...

    def load_model(self, folder: Path) -> Call: ...

    def load_adapter(self, folder: Path, name: str) -> Call: ...

    def unload_adapter(self, name: str) -> Call: ...


class Vllm:
    name = "vllm"
    wants_tied_head = True  # a reload unties it, and it would keep what it had packed
    spare_tokens = 0
    pause = Call("/pause?mode=abort", {})
    drop_caches = [Call("/reset_prefix_cache", {}), Call("/reset_encoder_cache", {})]
    resume = Call("/resume", {})
    wake_weights = Call("/wake_up?tags=weights", {})
    wake_cache = Call("/wake_up?tags=kv_cache", {})

    def sleep(self, keep_weights: bool) -> Call:
        return Call(f"/sleep?level={1 if keep_weights else 2}", {})

    def facts(self, get: Get) -> Facts:
        """Not from /server_info, which fails in an environment without pip."""
        return Facts(
            processes=get("/get_world_size")["world_size"],
            max_tokens=get("/v1/models")["data"][0]["max_model_len"],
            lora_rank=None,
        )

    def check_logprobs(self, post: Post, rollout: RolloutConfig) -> None:
        """Under top-k 1, a processed log-prob is 0."""
        sampling = {
            "max_tokens": 1,
            "temperature": 1.0,
            "top_k": 1,
            "top_p": 1.0,
            "logprobs": 0,
            "stop_token_ids": [],
        }
        reply = post(Call("/inference/v1/generate", {"token_ids": [7, 3, 11], "sampling_params": sampling}))
        logprob = reply["choices"][0]["logprobs"]["content"][0]["logprob"]
        if rollout.sampling_mask:
            is_right = logprob == 0
        elif logprob < 0:
            is_right = rollout.temperature == 1
        else:
            is_right = logprob == 0 and not rollout.top_k and rollout.top_p == 1
        if not is_right:
            raise UserError(
                "A vLLM server's log-probs are not those that the trainer scores. With this rollout.temperature, "
                f"top_k and top_p it needs --logprobs-mode {vllm_logprobs_mode(rollout)}."
            )

    def order(self, post: Post, order: JsonObject) -> None:
        reply = post(Call("/collective_rpc", {"method": "archspan_order", "args": [order]}))
        if errors := dict.fromkeys(result["error"] for result in reply["results"] if result):
            raise RunError(" ".join(errors))

    def label(self, version: int) -> Call:
        return Call("/update_weight_version", {"new_version": str(version)})

    def load_model(self, folder: Path) -> Call:
        return Call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})

    def load_adapter(self, folder: Path, name: str) -> Call:
        return Call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> Call:
        return Call("/v1/unload_lora_adapter", {"lora_name": name})


class Sglang:
    name = "sglang"
    wants_tied_head = False
    spare_tokens = SGLANG_MARGIN
    pause = Call("/pause_generation", {"mode": "abort"})
    drop_caches = [Call("/flush_cache?timeout=60", {})]
    resume = Call("/continue_generation", {})
    wake_weights = Call("/resume_memory_occupation", {"tags": ["weights"]})
    wake_cache = Call("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})

    def sleep(self, keep_weights: bool) -> Call:
        """Whether it keeps them was set at its start."""
        return Call("/release_memory_occupation", {})

    def facts(self, get: Get) -> Facts:
        info = get("/server_info")
        return Facts(
            processes=info["tp_size"],
            max_tokens=info["max_req_input_len"],  # from the smaller of its context and its cache
            lora_rank=(info["enable_lora"] and info["max_lora_rank"]) or 0,
        )

    def check_logprobs(self, post: Post, rollout: RolloutConfig) -> None:
        """It has no such option."""

    def order(self, post: Post, order: JsonObject) -> None:
        body = {"handler": "archspan", "payload": order, "selector": "target", "flush_cache": False}
        begin, end = Call("/begin_weight_update", {"selector": "target"}), Call("/end_weight_update", {})
        try:
            post(begin)
        except RunError:  # a trainer that was killed has left its update open
            post(end)
            post(begin)
        try:
            post(Call("/plugin_weight_update", body))
        finally:
            post(end)

    def label(self, version: int) -> Call:
        return Call("/update_weight_version", {"new_version": str(version), "abort_all_requests": False})

    def load_model(self, folder: Path) -> Call:
        body = {
            "model_path": str(folder),
            "load_format": "safetensors",
            "keep_pause": True,
            "flush_cache": False,
        }
        return Call("/update_weights_from_disk", body)

    def load_adapter(self, folder: Path, name: str) -> Call:
        return Call("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> Call:
        return Call("/unload_lora_adapter", {"lora_name": name})


DIALECTS: dict[str, Dialect] = {"vllm": Vllm(), "sglang": Sglang()}
