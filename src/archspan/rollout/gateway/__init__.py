"""An endpoint for each episode, with OpenAI's chat completions and Anthropic's messages."""

from archspan.rollout.gateway.server import Gateway
from archspan.rollout.gateway.session import Session

__all__ = ["Gateway", "Session"]
