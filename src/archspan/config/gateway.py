"""The settings of the endpoint that agents reach with an OpenAI or Anthropic client."""

from archspan.config.fields import Positive, Section, Text


class GatewayConfig(Section):
    host: Text = "127.0.0.1"
    """The address or name that each rollout worker listens on, in plain HTTP. With `0.0.0.0` that is every
    interface, and `base_url` has the node's name."""
    max_request_mib: Positive = 32
    """A larger request is refused."""
