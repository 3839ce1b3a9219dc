"""verl's and TRL's rows, brought to one form."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from archspan.config.schema import DataConfig
from archspan.data.cells import chat_in_text, parse_cell
from archspan.data.images import Reference, reference
from archspan.data.messages import NO_VIDEO, place_images, read_messages, without_padding
from archspan.errors import UserError, some, suggest

MAX_DEPTH = 32
ANSWER_COLUMNS = ("ground_truth", "answer", "solution")
TEMPLATE_COLUMNS = ("tools", "enable_thinking", "chat_template_kwargs")
# Arguments of `apply_chat_template` itself. A row may set only the template's variables.
NOT_VARIABLES = ("chat_template", "tokenize", "add_generation_prompt", "continue_final_message", "messages")
STRUCTURE_OPENERS = ("{'", '{"', "['", '["', "[{", "[]")  # and not a file's name, such as [1].png
SWITCHES = {"true": True, "1": True, "false": False, "0": False}


@dataclass
class Row:
    messages: list[dict[str, Any]]
    text: str | None = None  # the prompt, if the row gave it as a plain string
    images: list[Reference] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)


def parse_row(row: Any, folder: Path, config: DataConfig) -> Row:
    """Errors leave out where the row is; the caller adds that."""
    if not isinstance(row, dict):
        raise UserError(f"a row must be an object with a {config.prompt_key!r} key, not {row!r:.60}.")
    if config.prompt_key not in row:
        raise UserError(
            f"there is no column {config.prompt_key!r}. {suggest(config.prompt_key, row)} "
            "data.prompt_key names the column to use."
        )
    if row.get("videos") or row.get("video"):
        raise UserError(NO_VIDEO)
    columns = row | _parsed_cells(row, config)
    _check_depth(columns)
    prompt = columns[config.prompt_key]
    if not prompt or (isinstance(prompt, str) and not prompt.strip()):
        raise UserError(f"its {config.prompt_key} is empty.")
    is_text = isinstance(prompt, str)
    if is_text:
        messages = [{"role": "user", "content": prompt}]
    else:
        messages = read_messages(prompt, row.get("system"), config.prompt_key)
    given = columns.get(config.image_key) or columns.get("image") or []
    column = [reference(image, folder, config) for image in (given if isinstance(given, list) else [given])]
    pictures = place_images(messages, column, folder, config)
    text = prompt if is_text and not pictures else None
    return Row(messages, text, pictures, _template_kwargs(columns), _task(row, columns, config))


def check_answer(answer: Any) -> None:
    """NaN equals nothing, so that every response would score 0."""
    if isinstance(answer, float) and math.isnan(answer):
        raise UserError(
            "its answer is or holds NaN, which is how pandas writes a missing value. Fill it in or remove the row."
        )
    if isinstance(answer, dict | list):
        for value in answer.values() if isinstance(answer, dict) else answer:
            check_answer(value)


def _parsed_cells(row: dict[str, Any], config: DataConfig) -> dict[str, Any]:
    """The columns that must be lists or objects, where the row has them as text."""
    parsed: dict[str, Any] = {}
    for name, value in row.items():
        if not isinstance(value, str):
            continue
        if name == config.prompt_key:
            if config.string_prompts != "raw" and (chat := chat_in_text(value, name)):
                parsed[name] = chat
        elif name in ("tools", "chat_template_kwargs", "extra_info"):
            parsed[name] = parse_cell(value, name) if value.strip() else None
        elif name in ("reward_model", "image", config.image_key) and value.startswith(STRUCTURE_OPENERS):
            parsed[name] = parse_cell(value, name)
    return parsed


def _check_depth(row: dict[str, Any]) -> None:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        level = [
            value
            for outer in level
            for value in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(value, (dict, list))
        ]
        if not level:
            return
    raise UserError(f"it nests deeper than {MAX_DEPTH} levels.")


def _template_kwargs(columns: dict[str, Any]) -> dict[str, Any]:
    variables = {key: columns[key] for key in ("tools", "enable_thinking") if columns.get(key) is not None}
    if isinstance(switch := variables.get("enable_thinking"), str):  # a CSV's "False" would count as true
        if switch.strip().lower() not in SWITCHES:
            raise UserError(f"its enable_thinking must be true or false, not {switch!r:.60}.")
        variables["enable_thinking"] = SWITCHES[switch.strip().lower()]
    given = columns.get("chat_template_kwargs") or {}
    if not isinstance(given, dict):
        raise UserError(f"its chat_template_kwargs must be an object, not {given!r:.60}.")
    for name, value in given.items():
        if name in NOT_VARIABLES:
            raise UserError(f"its chat_template_kwargs sets {name}, which is not a variable of the template.")
        if value is not None and variables.setdefault(name, value) != value:
            raise UserError(
                f"its {name} column and its chat_template_kwargs give different {name}. Keep one."
            )
    if isinstance(tools := variables.get("tools"), list):
        variables["tools"] = [without_padding(_tool(tool)) for tool in tools]
    return variables


def _tool(tool: Any) -> Any:
    """Tools of different shapes are often stored each as its own JSON text."""
    return parse_cell(tool, "tool") if isinstance(tool, str) and tool.lstrip().startswith("{") else tool


def _task(row: dict[str, Any], columns: dict[str, Any], config: DataConfig) -> dict[str, Any]:
    """`columns` is the row with its cells parsed. Other columns reach the reward as they are in `row`."""
    extra = columns.get("extra_info") or {}
    if not isinstance(extra, dict):
        raise UserError(f"its extra_info must be an object, not {extra!r:.60}.")
    known = (config.prompt_key, config.image_key, "image", "data_source", "reward_model", "extra_info")
    others = {key: value for key, value in row.items() if key not in known}
    return {
        "data_source": row.get("data_source"),
        "ground_truth": _answer(row if config.answer_key else columns, config),
        "extra_info": others | extra,
    }


def _answer(row: dict[str, Any], config: DataConfig) -> Any:
    if config.answer_key:
        if config.answer_key not in row:
            raise UserError(f"there is no column {config.answer_key!r}. {suggest(config.answer_key, row)}")
        return row[config.answer_key]
    if isinstance(row.get("reward_model"), dict):
        return row["reward_model"].get("ground_truth")
    present = [name for name in ANSWER_COLUMNS if name in row]
    if len(present) > 1 and "ground_truth" not in present:
        raise UserError(f"it has both {some(present)}. Set data.answer_key to the one that the reward needs.")
    return row[present[0]] if present else None
