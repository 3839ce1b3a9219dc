"""How each server is started and controlled."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from archspan.config.schema import Config
from archspan.types import JsonObject

# The host fills these in, since they differ from node to node.
HOST, PORT, SCRATCH = "{host}", "{port}", "{scratch}"
KEY_VARIABLE = "ARCHSPAN_SERVER_KEY"


class Call(NamedTuple):
    path: str
    body: JsonObject  # posted as JSON


@dataclass(frozen=True)
class Launch:
    config: Config
    model: Path
    dtype: str
    on_cpu: bool
    sleeps: bool
    max_tokens: int
    key: str


class Dialect(Protocol):
    name: str
    pause: Call
    drop_caches: list[Call]
    resume: Call
    sleep: Call
    wake: Call

    def command(self, launch: Launch) -> tuple[list[str], dict[str, str]]:
        """Python's arguments, and further environment variables."""

    def load(self, folder: Path, version: int) -> Call: ...


class Vllm:
    name = "vllm"
    pause = Call("/pause?mode=abort", {})
    drop_caches = [Call("/reset_prefix_cache", {}), Call("/reset_encoder_cache", {})]
    resume = Call("/resume", {})
    sleep = Call("/sleep?level=1", {})
    wake = Call("/wake_up", {})

    def command(self, launch: Launch) -> tuple[list[str], dict[str, str]]:
        config, servers = launch.config, launch.config.rollout.servers
        # Only the processed log-probs include the temperature, but they also include top-k and top-p.
        mode = "raw_logprobs" if config.rollout.temperature == 1 else "processed_logprobs"
        arguments = [
            "-m",
            "vllm.entrypoints.openai.api_server",
            f"--model={launch.model}",
            f"--dtype={launch.dtype}",
            f"--host={HOST}",
            f"--port={PORT}",
            "--middleware=archspan_guard.RequireKey",
            "--enable-scale-out",
            f"--logprobs-mode={mode}",
            "--generation-config=vllm",
            f"--tensor-parallel-size={servers.tp}",
            f"--max-model-len={launch.max_tokens}",
        ]
        if launch.sleeps:
            arguments.append("--enable-sleep-mode")
        if config.data.processor_kwargs:
            arguments.append(f"--mm-processor-kwargs={json.dumps(config.data.processor_kwargs)}")
        variables = {
            "VLLM_API_KEY": launch.key,
            "VLLM_SERVER_DEV_MODE": "1",  # turns on the routes for weight updates
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
        }
        if not launch.on_cpu:
            return [*arguments, f"--gpu-memory-utilization={servers.memory_fraction}"], variables
        cache = f"--kv-cache-memory-bytes={int((config.rollout.cache_gib or 1) * 2**30)}"
        arguments += [
            "--enforce-eager",
            "--distributed-executor-backend=uni",
            cache,
            "--gpu-memory-utilization=0.1",
        ]
        return arguments, variables | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}

    def load(self, folder: Path, version: int) -> Call:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        return Call("/collective_rpc", body)


class Sglang:
    name = "sglang"
    pause = Call("/pause_generation", {"mode": "abort"})
    drop_caches = [Call("/flush_cache?timeout=60", {})]
    resume = Call("/continue_generation", {})
    sleep = Call("/release_memory_occupation", {})
    wake = Call("/resume_memory_occupation", {})

    def command(self, launch: Launch) -> tuple[list[str], dict[str, str]]:
        config, servers = launch.config, launch.config.rollout.servers
        arguments = [
            "-m",
            "archspan_sglang",
            f"--model-path={launch.model}",
            f"--dtype={launch.dtype}",
            f"--host={HOST}",
            f"--port={PORT}",
            f"--tp-size={servers.tp}",
            "--sampling-defaults=openai",
        ]
        if launch.sleeps:
            arguments.append("--enable-memory-saver")
        if config.data.processor_kwargs:
            arguments.append(f"--mm-process-config={json.dumps({'image': config.data.processor_kwargs})}")
        variables = {
            KEY_VARIABLE: launch.key,
            "SGLANG_HOST_IP": "127.0.0.1",  # or it probes an outside address
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{SCRATCH}/store",  # or a port is open to all
        }
        if not launch.on_cpu:
            return [*arguments, f"--mem-fraction-static={servers.memory_fraction}"], variables
        arguments += ["--device=cpu", "--attention-backend=torch_native", "--disable-overlap-schedule"]
        arguments.append(f"--max-total-tokens={max(20_000, 2 * launch.max_tokens)}")
        return arguments, variables | {"SGLANG_USE_CPU_ENGINE": "1", "TORCH_COMPILE_DISABLE": "1"}

    def load(self, folder: Path, version: int) -> Call:
        body = {
            "model_path": str(folder),
            "keep_pause": True,
            "weight_version": str(version),
        }
        return Call("/update_weights_from_disk", body)


DIALECTS: dict[str, Dialect] = {"vllm": Vllm(), "sglang": Sglang()}
