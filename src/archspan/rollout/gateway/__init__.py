"""An endpoint for each episode, with OpenAI's chat completions and Anthropic's messages."""

from archspan.rollout.gateway.server import Gateway

__all__ = ["Gateway"]
