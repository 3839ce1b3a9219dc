"""A saved episode as the page shows it: the turns of the model, and of what answered it."""

import re
from itertools import pairwise
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from archspan.config.load import read_sections
from archspan.trainer.run_files import CONFIG, TOKENIZER
from archspan.types import JsonObject

IMAGE_NAME = re.compile(r"images/[0-9a-f]+\.jpg")
REPEATS = re.compile(r"(<[^<>]{1,30}>)\1{3,}")  # an image's placeholders
TOOL_ERROR = re.compile(r"\bError: [^\n<]{0,120}")  # as the toolbox words a call that failed


class EpisodeReader:
    def __init__(self, folder: Path) -> None:
        has_tokenizer = (folder / TOKENIZER).exists()
        self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER)) if has_tokenizer else None
        config = read_sections(folder / CONFIG) if (folder / CONFIG).is_file() else {}
        self.limits: JsonObject = config.get("rollout") or {}

    def group(self, records: list[JsonObject]) -> JsonObject:
        first = records[0]
        return {
            "row": first.get("row"),
            "source": first.get("data_source") or "",
            "prompt": REPEATS.sub(r"\1…", str(first.get("prompt", ""))),
            "images": _image_names(first),
            "responses": [self._response(record) for record in records],
        }

    def _response(self, record: JsonObject) -> JsonObject:
        turns, advantage = self._turns(record), record.get("advantage")
        answers = [turn["text"] for turn in turns if "text" in turn]
        # The first release did not record them.
        in_text = [error for answer in answers for error in TOOL_ERROR.findall(answer)]
        return {
            "reward": record.get("reward"),
            "components": record.get("reward_metrics") or {},
            "reward_error": record.get("reward_error"),
            # What rounding leaves of 0 is neither better nor worse.
            "advantage": advantage and round(advantage, 7),
            "ending": self._ending(record, len(turns) - len(answers)),
            "tool_calls": record.get("tool_calls"),
            "tool_errors": record.get("tool_errors", in_text),
            "images": [name for turn in turns for name in turn["images"]],
            "turns": turns,
        }

    def _ending(self, record: JsonObject, turns: int) -> str | None:
        """The first release recorded the limit on turns as `length` too."""
        had_room = len(record.get("response_ids", ())) < self.limits.get("max_new_tokens", 0)
        if record.get("finish_reason") == "length" and had_room and turns == self.limits.get("max_turns"):
            return "max_turns"
        return record.get("finish_reason")

    def _turns(self, record: JsonObject) -> list[JsonObject]:
        """The model's have `tokens`, and the others `text`."""
        if self.tokenizer is None or not record.get("response_ids"):
            return [{"tokens": [str(record.get("response", ""))], "images": []}]
        stream = DecodeStream(skip_special_tokens=False)
        tokens = [stream.step(self.tokenizer, token) or "" for token in record["response_ids"]]
        mask, images = record["response_mask"], record.get("response_images", ())
        for image in images:  # one placeholder stands for all of them
            for index in range(image["start"] + 1, image["stop"]):
                tokens[index] = "…" if index == image["start"] + 1 else ""
        rewrites = {branch["start"] for branch in record.get("branches", ())}
        changes = {index for index in range(1, len(mask)) if mask[index] != mask[index - 1]}
        turns = []
        for start, stop in pairwise(sorted({0, len(tokens)} | changes | rewrites)):
            shown = [
                name for image in images if start <= image["start"] < stop for name in _image_names(image)
            ]
            turn: JsonObject = {"images": shown}
            if start in rewrites:
                turn["is_rewritten"] = True
            if mask[start]:
                turn |= {"tokens": tokens[start:stop], **_scores(record, slice(start, stop))}
            else:
                turn["text"] = "".join(tokens[start:stop])
            turns.append(turn)
        return turns


def _scores(record: JsonObject, span: slice) -> JsonObject:
    sampled = [logprob or 0 for logprob in record["rollout_logprobs"][span]]
    scores = {"logprobs": [round(logprob, 2) for logprob in sampled]}
    if record.get("logprobs"):
        pairs = zip(sampled, record["logprobs"][span], strict=True)
        scores["gaps"] = [round(abs(sampler - (trainer or 0)), 3) for sampler, trainer in pairs]
    return scores


def _image_names(owner: JsonObject) -> list[str]:
    return [name for name in owner.get("images", ()) if IMAGE_NAME.fullmatch(name)]
