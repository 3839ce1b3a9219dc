"""verl's and TRL's rows, brought to one form."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from archspan.chat.messages import Messages, Options
from archspan.config.schema import DataConfig
from archspan.data.cells import chat_in_text, parse_cell
from archspan.data.images import Reference, reference
from archspan.data.messages import NO_VIDEO, place_images, read_messages, without_padding
from archspan.errors import UserError, some, suggest
from archspan.types import JsonObject, JsonValue, Task

MAX_DEPTH = 32
ANSWER_COLUMNS = ("ground_truth", "answer", "solution")
CHOSEN, REJECTED = "chosen", "rejected"  # the columns of a preference pair
TEMPLATE_COLUMNS = ("tools", "enable_thinking", "chat_template_kwargs")
# Arguments of `apply_chat_template` itself. A row may set only the template's variables.
NOT_VARIABLES = ("chat_template", "tokenize", "add_generation_prompt", "continue_final_message", "messages")
STRUCTURE_OPENERS = ("{'", '{"', "['", '["', "[{", "[]")  # and not a file's name, such as [1].png
SWITCHES = {"true": True, "1": True, "false": False, "0": False}


@dataclass
class Row:
    messages: Messages
    text: str | None  # the prompt, if the row gave it as a plain string
    images: list[Reference]
    template_kwargs: Options
    task: Task


def parse_row(row: object, folder: Path, config: DataConfig) -> Row:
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
    if not isinstance(given, list):
        given = [given]
    image_column = [reference(image, folder, config) for image in given]
    images = place_images(messages, image_column, folder, config)
    text = prompt if is_text and not images else None
    return Row(messages, text, images, _template_kwargs(columns), _task(row, columns, config))


def check_answer(answer: object) -> None:
    """NaN equals nothing, so that every response would score 0."""
    if isinstance(answer, float) and math.isnan(answer):
        raise UserError(
            "its answer is or holds NaN, which is how pandas writes a missing value. Fill it in or remove the row."
        )
    for value in _children(answer):
        check_answer(value)


def _children(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list):
        return value
    return ()


def _parsed_cells(row: JsonObject, config: DataConfig) -> JsonObject:
    """The columns that must be lists or objects, where the row has them as text."""
    parsed: JsonObject = {}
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


def _check_depth(row: JsonObject) -> None:
    level: list[object] = [row]
    for _ in range(MAX_DEPTH):
        level = [child for parent in level for child in _children(parent) if isinstance(child, (dict, list))]
        if not level:
            return
    raise UserError(f"it nests deeper than {MAX_DEPTH} levels.")


def _template_kwargs(columns: JsonObject) -> Options:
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


def _tool(tool: JsonValue) -> JsonValue:
    """Tools of different shapes are often stored each as its own JSON text."""
    if isinstance(tool, str) and tool.lstrip().startswith("{"):
        return parse_cell(tool, "tool")
    return tool


def _task(row: JsonObject, columns: JsonObject, config: DataConfig) -> Task:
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


def _answer(row: JsonObject, config: DataConfig) -> JsonValue:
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
