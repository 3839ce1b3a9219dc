"""A saved episode, as a reward function sees it and as its reward was made up."""

import numpy

from archspan.config.schema import Config
from archspan.errors import UserError
from archspan.rewards.signature import Signature
from archspan.rollout.history import OPENED_REASONING, TAIL_TOKENS
from archspan.rollout.reply import Reply
from archspan.rollout.reward_arguments import RowFacts
from archspan.types import JsonObject

CHATS = {"messages": "messages", "completion_messages": "completions", "trl_completion": "completions"}


def has_own_agent(config: Config) -> bool:
    return config.rollout.agent not in (None, "single_turn", "tools") or bool(config.rollout.environments)


def describe(saved: JsonObject, row: RowFacts, signatures: list[Signature], config: Config) -> JsonObject:
    """As `RowFacts.describe` did, where the record has what that takes."""
    needs = {name: signature.name for signature in signatures for name in signature.needs}
    described = row.describe_trial(saved["response"]) | {
        "finish_reason": saved["finish_reason"],
        "completion_ids": saved["response_ids"],
        **{name: saved[name] for name in ("prompt_ids", "response_ids", "response_mask")},
    }
    is_plain = all(saved["response_mask"]) and not (has_own_agent(config) or config.rollout.tools)
    for name, argument in CHATS.items():
        is_text = name == "trl_completion" and row.record.row.text is not None
        if name in needs and not is_plain and not is_text:
            raise _lacking(needs[name], f"`{argument}` as a chat", "an agent's messages")
    if "own_text" in needs:
        if saved.get("branches"):
            raise _lacking(needs["own_text"], "the model's own turns", "where a branched episode's turns end")
        described["own_text"] = "\n".join(
            prefill + row.encoder.spoken(ids) for prefill, ids in _turns(saved, row)
        )
    if "messages" in needs:
        [(prefill, ids)] = _turns(saved, row)
        text = row.encoder.decode(ids[: -1 if saved["finish_reason"] == "stop" else None], special=True)
        turn = row.encoder.chat.parse(text, prefill, options=row.prompt.template_kwargs, number=1)
        reply = Reply(saved["finish_reason"], ids, lambda: text, lambda: turn)
        described["messages"] = [*row.record.row.messages, reply.message()]
    return described


def _lacking(reward: str, wanted: str, missing: str) -> UserError:
    return UserError(
        f"The reward {reward} needs {wanted}, and saved episodes do not hold {missing}. "
        "Use a function of `solution_str`, `response_ids` or `response_mask`."
    )


def _turns(saved: JsonObject, row: RowFacts) -> list[tuple[str, numpy.ndarray]]:
    """Each run of sampled ids, with the start of reasoning that the template wrote before it."""
    ids, offset = numpy.array(saved["prompt_ids"] + saved["response_ids"]), len(saved["prompt_ids"])
    edges = offset + numpy.flatnonzero(numpy.diff([0, *saved["response_mask"], 0]))
    turns = []
    for start, stop in edges.reshape(-1, 2):
        opened = OPENED_REASONING.search(row.encoder.decode(ids[:start][-TAIL_TOKENS:], special=True))
        turns.append((opened[0] if opened else "", ids[start:stop]))
    return turns


def other_parts(saved: JsonObject, trained_with: Config, config: Config) -> dict[str, float] | None:
    """What the reward had beside its functions, as it was saved. None if its failure has hidden that."""
    metrics, parts = saved["reward_metrics"], {}
    if saved["reward"] is None:
        return None if has_own_agent(trained_with) or trained_with.reward.model else {}
    if trained_with.reward.model:
        parts["the reward model's score"] = config.reward.model_weight * metrics["model"]
    if not has_own_agent(trained_with):
        return parts
    if not trained_with.reward.functions:
        # A length penalty leaves the reward that it was taken from under `score`.
        total = metrics.get("score", saved["reward"])
        of_model = trained_with.reward.model_weight * metrics["model"] if trained_with.reward.model else 0
        return parts | {"the agent's reward": total - of_model}
    # A name that a function's metric had taken got the part's number.
    for name, number, part in (("agent", 2, "the agent's reward"), ("turn_rewards", 3, "the turns' rewards")):
        if name in metrics:
            parts[part] = metrics.get(f"{name}_{number}", metrics[name])
    return parts
