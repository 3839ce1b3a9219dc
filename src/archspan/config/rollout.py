"""The settings of sampling: back ends, their servers, agents and tools."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from archspan.config.fields import (
    Amount,
    Count,
    Fraction,
    Function,
    Listed,
    LocalPath,
    Positive,
    Section,
    Size,
    Text,
)
from archspan.config.gateway import GatewayConfig


def is_mcp_url(spec: str) -> bool:
    return spec.startswith(("http://", "https://"))


def is_mcp_file(spec: str) -> bool:
    return spec.endswith(".json") and not is_mcp_url(spec)


def _absolute_mcp_file(spec: str) -> str:
    return str(Path(spec).expanduser().absolute()) if is_mcp_file(spec) else spec


class ServersConfig(Section):
    urls: Annotated[list[Text], Listed] = []
    """Running servers to attach to. Without any, Archspan launches and supervises its own."""
    python: LocalPath | None = None
    """The Python of the environment that has the server installed; by default our own."""
    placement: Literal["shared", "separate"] = "shared"
    """`shared` replicas use the trainer's GPUs, and sleep while it trains. `separate` ones have their own."""
    replicas: Size | None = None
    """By default as many as fill the trainer's GPUs if they are shared, and else 1."""
    tp: Size = 1
    """GPUs for each replica."""
    nodes: Size = 1
    """How many nodes a replica spans, with an equal share of its `tp` on each."""
    ep: bool = False
    """Each of a replica's GPUs holds some experts whole, and not a part of every expert."""
    quantization: Literal["fp8"] | None = None
    """vLLM quantises each update by itself, and samples in FP8. Importance weights then correct for the difference."""
    memory_fraction: Annotated[Fraction, Field(gt=0)] | None = None
    """The share of a GPU's memory that a replica may take; by default 0.5 if it is shared, and else 0.85."""
    weights: Literal["auto", "folder"] = "auto"
    """`folder` sends each update through the run folder, which is slow, and needs none of our code in the server."""
    args: list[str] = []
    """Further command-line arguments for the server."""
    start_timeout_s: Positive = 900
    """How long a replica may take to start."""
    request_timeout_s: Positive = 1800
    """A replica that has requests and gives no token for this long counts as dead. So does one that takes this
    long over a weight update."""

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        if self.tp % self.nodes:
            raise ValueError(
                f"nodes ({self.nodes}) must divide tp ({self.tp}), which counts all of a replica's GPUs"
            )
        return self


class RolloutConfig(Section):
    backend: Literal["builtin", "vllm", "sglang"] = "builtin"
    """What samples the responses."""
    servers: ServersConfig = ServersConfig()
    gateway: GatewayConfig = GatewayConfig()
    samples_per_prompt: Size = 8
    """The size of a group."""
    max_new_tokens: Size = 256
    """The limit on a response."""
    min_new_tokens: Count = 0
    """No stop token is drawn until a response is this long."""
    stop_tokens: Annotated[list[Count | Text], Listed] = []
    """Further tokens that end a turn, by their text or id. The model's own do, and so does its template's."""
    temperature: Positive = 1.0
    """Divides the logits, in the sampler and the trainer alike."""
    top_k: Count = 0
    """Draw only from this many of the likeliest tokens; 0 for all."""
    top_p: Annotated[Fraction, Field(gt=0)] = 1.0
    """Draw only from the likeliest tokens that make up this much probability."""
    sampling_mask: bool = False
    """The trainer scores each token within the ids that `top_k` and `top_p` left to draw it from. Needs `top_k`."""
    router_replay: bool = False
    """The trainer sends each token to the experts that the sampler chose for it."""
    val_samples: Size = 1
    """Responses for each validation row."""
    val_temperature: Amount = 0.0
    """The temperature of validation; 0 is greedy."""
    val_top_k: Count = 0
    """`top_k` for validation."""
    val_top_p: Annotated[Fraction, Field(gt=0)] = 1.0
    """`top_p` for validation."""
    tp: Size = 1
    """Ranks that hold one built-in sampler between them. Raise it if the model or its cache needs more room."""
    cache_gib: Positive | None = None
    """The built-in sampler's key/value cache on each rank. By default up to 1 on a CPU, and a GPU's free memory
    less 4."""
    cuda_graphs: bool = True
    """On a GPU, the built-in sampler replays its decoding steps as CUDA graphs."""
    max_staleness: Count = 0
    """How many steps sampling may run ahead of training."""
    workers: Literal["auto"] | Size = "auto"
    """Ray actors that run agents, tools and rewards. `auto` is none for a run that is one process, and else one
    for each 512 episodes of a step, as far as the cluster has 8 cores for each."""
    agent: Function | None = None
    """`single_turn`, `tools`, or `file.py:function`. By default `tools` if there are any. A row's
    `agent_name` column can choose between the two built-in ones."""
    environments: Function | dict[Text, Function] | None = None
    """`file.py:Class` for all rows; or classes by name, of which a row's `environment` column, or else its
    `data_source`, chooses one."""
    tools: Annotated[list[Annotated[Function, AfterValidator(_absolute_mcp_file)]], Listed] = []
    """Typed functions, as `file.py:function` or `calculator`; YAML files that list tool classes; JSON files
    with `mcpServers`; or MCP servers' URLs."""
    max_turns: Size = 8
    """How often the model may speak in an episode."""
    max_calls_per_turn: Size = 8
    """Further tool calls in one turn are answered with an error."""
    tool_timeout_s: Positive = 30
    """A tool call that takes longer is answered with an error."""
    max_tool_chars: Size = 2000
    """Longer tool output loses its middle."""
    agent_timeout_s: Positive = 600
    """An episode that spends longer outside sampling is left out, as if its reward had failed."""
    close_timeout_s: Positive = 10
    """An environment's `close` that takes longer is ended. Its episode still counts."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError("min_new_tokens is above max_new_tokens")
        if self.sampling_mask and not self.top_k:
            raise ValueError("sampling_mask keeps up to top_k ids for each token, so set top_k above 0")
        if self.backend == "vllm" and self.sampling_mask and self.val_temperature and not self.val_top_k:
            raise ValueError(
                "with sampling_mask, vLLM takes no request without a top-k. Set val_top_k, or val_temperature to 0"
            )
        is_truncated = self.top_k or self.top_p < 1
        if self.backend == "vllm" and self.temperature != 1 and is_truncated and not self.sampling_mask:
            raise ValueError(
                "vLLM cannot report log-probs after a temperature but before top_k or top_p, as the trainer "
                "scores them. Set temperature to 1, or drop top_k and top_p, or set sampling_mask"
            )
        if self.backend == "builtin" and self.servers.urls:
            raise ValueError("servers.urls needs backend vllm or sglang")
        if self.servers.quantization and self.backend != "vllm":
            raise ValueError(
                "servers.quantization needs backend vllm, the one that quantises updates by itself"
            )
        if self.backend != "builtin" and self.tp > 1:
            raise ValueError("tp is the built-in sampler's; a server's is servers.tp")
        return self

    @property
    def environment_specs(self) -> list[str]:
        if isinstance(self.environments, str):
            return [self.environments]
        return list((self.environments or {}).values())

    @property
    def shares_gpus(self) -> bool:
        """Whether servers take turns with the trainer on its GPUs, if it has any."""
        return self.backend != "builtin" and self.servers.placement == "shared" and not self.servers.urls
