"""One server as a client sees it."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any, Literal

import httpx

from archspan.errors import RunError
from archspan.rollout.servers.dialects import Call

CONCURRENT_REQUESTS = 256


class ReplicaFailed(RunError):
    """It is dead, silent or broken. Another replica, or a restarted one, may do better."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str = field(repr=False)
    timeout_s: float

    @property
    def options(self) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        return {"headers": headers, "timeout": httpx.Timeout(self.timeout_s, connect=30), "trust_env": False}

    def post(self, call: Call) -> Any:
        try:
            return checked(httpx.post(self.url + call[0], json=call[1], **self.options))
        except httpx.HTTPError as error:
            raise ReplicaFailed(f"{self.url}{call[0]} gave no answer: {error!r}") from None

    def is_healthy(self) -> bool:
        options: dict[str, Any] = self.options | {"timeout": 10}
        try:
            return httpx.get(f"{self.url}/health", **options).is_success
        except httpx.HTTPError:
            return False


def checked(response: httpx.Response) -> Any:
    """Both servers can report a failure in the body of a successful reply."""
    body = (
        response.json() if response.headers.get("content-type", "").startswith("application/json") else None
    )
    if response.is_success and not (
        isinstance(body, dict) and (body.get("success") is False or body.get("error"))
    ):
        return body
    is_our_request = response.is_client_error or response.is_success
    raise (RunError if is_our_request else ReplicaFailed)(
        f"{response.url} answered {response.status_code}: {response.text:.500}"
    )


def missed_update(endpoint: Endpoint, found: object, expected: int) -> RunError:
    return RunError(
        f"The server at {endpoint.url} missed a weight update: it has version {found}, and the trainer has "
        f"version {expected}."
    )


class Replica:
    def __init__(self, host: Any = None) -> None:
        """`host` is None for a server that somebody else runs."""
        self.host = host
        self.outstanding = 0

    def await_start(self, endpoint: Endpoint) -> None:
        self.endpoint, self.since, self.failure = endpoint, time.monotonic(), ""
        self.version = 0  # of the weights that it has acknowledged, or starts from
        self.state: Literal["starting", "live", "dead"] = "starting"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)  # servers drop idle ones
        self.client = httpx.AsyncClient(base_url=endpoint.url, limits=limits, **endpoint.options)
        self.slots = asyncio.Semaphore(CONCURRENT_REQUESTS)

    def mark_dead(self, endpoint: Endpoint, reason: object) -> None:
        """A late failure of an earlier process says nothing about this one."""
        if endpoint is self.endpoint and self.state != "dead":
            self.state, self.failure = "dead", str(reason)

    async def post(self, call: Call) -> Any:
        self.outstanding += 1
        try:
            async with self.slots:
                return checked(await self.client.post(call[0], json=call[1]))
        except httpx.HTTPError as error:
            raise ReplicaFailed(f"{self.endpoint.url} gave no answer: {error!r}") from None
        finally:
            self.outstanding -= 1
