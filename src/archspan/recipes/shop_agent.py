"""The agent of `quickstart-agent`. A customer asks for a price, which only the `lookup` tool knows.

The model's chat template has no tools, so the prompt shows a short call, and the agent reads it.
"""

import re
from collections.abc import Callable

from archspan.data.tasks import PRICES
from archspan.rollout.conversation import Conversation

CALL = re.compile(r"lookup\((\w+)\)")
TURN_TOKENS = 12


def lookup(item: str) -> str:
    return str(PRICES.get(item, "unknown"))


async def agent(conversation: Conversation, tool: Callable[[str], str] = lookup) -> None:
    """The model's first turn is its answer, unless it is a call. Then it reads the result, and answers."""
    reply = await conversation.generate(TURN_TOKENS)
    call = CALL.fullmatch(reply.text.strip())
    if call and conversation.observe([{"role": "user", "content": f"Result: {tool(call[1])}"}]):
        await conversation.generate(TURN_TOKENS)


async def without_tool(conversation: Conversation) -> None:
    """The control: the model may still call and then answer, but a call tells it nothing."""
    await agent(conversation, tool=lambda item: "unknown")
