"""Chats as a model sees them, from its own template: for SFT, RL prompts, agents and the reward model."""

from archspan.chat.messages import Message, Messages, ToolCall, Turn
from archspan.chat.renderer import Rendered, Renderer

__all__ = ["Message", "Messages", "Rendered", "Renderer", "ToolCall", "Turn"]
