"""Names for the shapes that many packages pass around. It imports no library."""

from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

# What a user's JSON, YAML or Parquet held, or a model wrote. Whoever reads it checks its type.
type JsonValue = Any
type JsonObject = dict[str, JsonValue]

# OpenAI's form: {"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}.
type ToolSchema = JsonObject

type HfConfig = PreTrainedConfig
type HfModel = PreTrainedModel
type HfModule = Any  # one of its layers, whose attributes depend on the class
type HfProcessor = ProcessorMixin
type HfTokenizer = PreTrainedTokenizerBase


class Task(TypedDict):
    """What the reward function is told about a row, under verl's names."""

    data_source: JsonValue
    ground_truth: JsonValue
    extra_info: JsonObject
