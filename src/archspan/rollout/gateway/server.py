"""A rollout worker's HTTP server."""

from archspan.config.gateway import GatewayConfig


class Gateway:
    def __init__(self, config: GatewayConfig) -> None:
        self.config = config

    def close(self) -> None:
        pass
