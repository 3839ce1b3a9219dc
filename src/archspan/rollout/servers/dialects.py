"""How each server is controlled."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from archspan.config.rollout import RolloutConfig
from archspan.errors import RunError, UserError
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
    lora_rank: int  # the largest that it takes; 0 without LoRA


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

    def facts(self, get: Get, rollout: RolloutConfig) -> Facts:
        """Raises UserError for a setting that would give wrong log-probs."""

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

    def facts(self, get: Get, rollout: RolloutConfig) -> Facts:
        config = get("/server_info?config_format=json")["vllm_config"]
        mode = config["model_config"]["logprobs_mode"]
        is_cut = rollout.top_k or rollout.top_p < 1
        needed = "raw_logprobs" if rollout.temperature == 1 else "processed_logprobs"
        if mode != needed and (is_cut or mode != "processed_logprobs"):
            raise UserError(
                f"A vLLM server has --logprobs-mode {mode}, so its log-probs are not those that the trainer "
                f"scores. With this rollout.temperature, top_k and top_p it needs {needed}."
            )
        return Facts(
            processes=get("/get_world_size")["world_size"],
            max_tokens=config["model_config"]["max_model_len"],
            lora_rank=(config["lora_config"] or {}).get("max_lora_rank", 0),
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

    def facts(self, get: Get, rollout: RolloutConfig) -> Facts:
        info = get("/server_info")
        return Facts(
            processes=info["tp_size"],
            max_tokens=info["max_req_input_len"],  # from the smaller of its context and its cache
            lora_rank=(info["enable_lora"] and info["max_lora_rank"]) or 0,
        )

    def order(self, post: Post, order: JsonObject) -> None:
        body = {"handler": "archspan", "payload": order, "selector": "target", "flush_cache": False}
        post(Call("/begin_weight_update", {"selector": "target"}))
        try:
            post(Call("/plugin_weight_update", body))
        finally:  # or it would refuse the next
            post(Call("/end_weight_update", {}))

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
