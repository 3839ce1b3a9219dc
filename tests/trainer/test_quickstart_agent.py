"""The agent of `quickstart-agent`, on scripted turns and with a real model. Run with -rP for the figures."""

import asyncio

import pytest
import transformers
from rollout.test_agents import Script
from support import SMOLLM, Run

import archspan
from archspan.batch.episode import Prompt
from archspan.config.schema import DataConfig
from archspan.data.encoder import Encoder
from archspan.data.tasks import GOODS, PRICES, prices
from archspan.device import resolve_dtype
from archspan.recipes import shop_agent
from archspan.rewards.builtin import last_number
from archspan.rollout.conversation import Conversation
from archspan.rollout.request import Request, Sampling

LAMP, CHAIR = PRICES["lamp"], PRICES["chair"]
WITHOUT_TOOL = "rollout.agent=archspan.recipes.shop_agent:without_tool"


def item_of(row):
    return row["prompt"][-1]["content"].split()[-2]


def test_a_held_out_price_is_in_no_prompt_and_no_training_row():
    train, val = list(prices("train")), list(prices("val"))
    assert sorted(map(item_of, train + val)) == sorted(set(GOODS))
    seen = str(train) + str([row["prompt"] for row in val])
    assert [row["answer"] for row in val if row["answer"] in seen] == []


@pytest.mark.parametrize(
    ("agent", "turns", "result", "reward"),
    [
        (shop_agent.agent, ["lookup(lamp)", f"It is {LAMP}."], LAMP, 1),
        (shop_agent.agent, ["lookup(lamp)", "Thanks."], LAMP, 0),
        (shop_agent.agent, ["lookup(chair)", f"It is {CHAIR}."], CHAIR, 0),
        (shop_agent.agent, ["lookup(moon)", "lookup(lamp)"], "unknown", 0),
        (shop_agent.agent, ["price(lamp)"], None, 0),
        (shop_agent.agent, ["It is 512."], None, 0),
        (shop_agent.without_tool, ["lookup(lamp)", "It is 512."], "unknown", 0),
    ],
)
def test_the_tool_answers_the_models_call_and_only_the_models_words_count(
    model, agent, turns, result, reward
):
    encoder = Encoder(model("llama"), DataConfig(train="x"))

    async def play():
        opening = Request(Prompt([1], task={"extra_info": {}}), Sampling(), 200)
        conversation = Conversation(opening, Script(encoder.tokenizer, turns), encoder, max_turns=8)
        await agent(conversation)
        return conversation

    conversation = asyncio.run(play())
    assert conversation.turns == len(turns)
    observed = [message["content"] for message in conversation.chat if message["role"] == "user"]
    assert observed == ([f"Result: {result}"] if result else [])
    assert last_number(conversation.own_text(), LAMP) == reward


def accuracy_in_transformers(folder):
    """Greedy, with a loop of its own in which only the right call gets the price."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=resolve_dtype("auto"))

    def replies(chats):
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=shop_agent.TURN_TOKENS, do_sample=False)
        return tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    rows = list(prices("val"))
    chats = []
    for row, call in zip(rows, replies([row["prompt"] for row in rows]), strict=True):
        result = row["answer"] if call == f"lookup({item_of(row)})" else "unknown"
        turns = [{"role": "assistant", "content": call}, {"role": "user", "content": f"Result: {result}"}]
        chats.append([*row["prompt"], *turns])
    return sum(row["answer"] in reply for row, reply in zip(rows, replies(chats), strict=True)) / len(rows)


@pytest.mark.slow
def test_a_real_model_learns_to_use_the_tool_and_fails_without_it(tmp_path):
    folder = archspan.train("quickstart-agent", f"trainer.output_dir={tmp_path / 'run'}")
    before, *_, after = Run(folder.parent).column("val/reward/mean")
    records = archspan.evaluate(folder.parent, WITHOUT_TOOL)
    (without_tool,) = {record["value"] for record in records if record["measure"] == "reward mean@1"}
    print(f"\n{before:.3f} to {after:.3f}, and {without_tool:.3f} without the tool")
    assert after - before >= 0.3
    assert without_tool <= 0.05

    before, after = map(accuracy_in_transformers, (SMOLLM, folder))
    print(f"in transformers: {before:.3f} to {after:.3f}")
    assert after - before >= 0.3
