"""One server process as its callers see it."""

from dataclasses import dataclass, field
from typing import Literal

import httpx

from archspan.errors import RunError
from archspan.rollout.servers.dialects import Call
from archspan.types import JsonValue
from archspan.weights.transport import ReplicaFailed

CONNECT_TIMEOUT_S = 30
HEALTH_TIMEOUT_S = 10
TLS = httpx.create_ssl_context()  # which takes longer to build than a call does


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str = field(repr=False)
    timeout_s: float
    serial: int = 0  # tells a restarted replica from its earlier process, which may have had the same URL

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    @property
    def timeout(self) -> httpx.Timeout:
        return httpx.Timeout(self.timeout_s, connect=CONNECT_TIMEOUT_S)

    def post(self, call: Call) -> JsonValue:
        return self._request("POST", call.path, call.body)

    def get(self, path: str) -> JsonValue:
        return self._request("GET", path, None)

    def _request(self, method: str, path: str, body: JsonValue) -> JsonValue:
        url = self.url + path
        try:
            response = httpx.request(
                method,
                url,
                json=body,
                headers=self.headers,
                timeout=self.timeout,
                trust_env=False,
                verify=TLS,
            )
        except httpx.HTTPError as error:
            raise ReplicaFailed(f"{url} gave no answer: {error!r}") from None
        return checked_json(response)

    def health(self) -> Literal["up", "down", "silent"]:
        try:
            response = httpx.get(
                f"{self.url}/health",
                headers=self.headers,
                timeout=HEALTH_TIMEOUT_S,
                trust_env=False,
                verify=TLS,
            )
        except httpx.ReadTimeout:
            return "silent"
        except httpx.HTTPError:
            return "down"
        return "up" if response.is_success else "down"


def checked_json(response: httpx.Response) -> JsonValue:
    """Both servers can report a failure in the body of a successful reply."""
    body = None
    if response.headers.get("content-type", "").startswith("application/json"):
        body = response.json()
    reports_failure = isinstance(body, dict) and (body.get("success") is False or body.get("error"))
    if response.is_success and not reports_failure:
        return body
    message = f"{response.url} answered {response.status_code}: {response.text:.500}"
    if response.is_success or response.is_client_error:  # another replica would refuse it too
        raise RunError(message)
    raise ReplicaFailed(message)


def missed_update(endpoint: Endpoint, found: object, expected: int) -> RunError:
    return RunError(
        f"The server at {endpoint.url} missed a weight update: it has version {found}, and the trainer has "
        f"version {expected}."
    )
