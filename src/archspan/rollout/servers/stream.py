"""One streamed request to one replica, and what each way in which it can go wrong means."""

import errno
import json
from collections.abc import Callable
from http import HTTPStatus

import aiohttp

from archspan.errors import RunError
from archspan.rollout.servers.dialects import Call
from archspan.rollout.servers.endpoint import Endpoint, ReplicaFailed
from archspan.rollout.servers.generation import Answer, Generation, Refusal


class TryAgain(Exception):
    """The replica is paused or full, or this process is out of files. Nothing is broken."""


def open_session() -> aiohttp.ClientSession:
    """It has no timeouts: a server's queue is not a fault, and `Watch` finds a replica that hangs."""
    # Servers drop idle connections, and reusing one just then would look like a death.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())


async def read_stream(
    session: aiohttp.ClientSession,
    endpoint: Endpoint,
    dialect: Generation,
    call: Call,
    answer: Answer,
    on_tokens: Callable[[], None],
) -> None:
    """Fills `answer`, which keeps what had arrived if this raises or is cancelled."""
    url = endpoint.url + call.path
    try:
        async with session.post(url, json=call.body, headers=endpoint.headers) as response:
            if response.status != HTTPStatus.OK:
                raise Refusal(response.status, await response.text(errors="replace"))
            partial_line = b""  # aiohttp's own reader of lines refuses long ones
            async for data in response.content.iter_any():
                *lines, partial_line = (partial_line + data).split(b"\n")
                received = len(answer.ids)
                for line in lines:
                    _read_line(url, dialect, line, answer)
                if len(answer.ids) > received:
                    on_tokens()
    except Refusal as refusal:
        raise _error_of(url, refusal) from None
    except (aiohttp.ClientError, OSError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            raise TryAgain from None
        raise ReplicaFailed(f"{url} gave no answer: {type(error).__name__}: {error}") from None
    if not answer.is_finished:
        raise ReplicaFailed(f"{url} broke off its answer.")


def _read_line(url: str, dialect: Generation, line: bytes, answer: Answer) -> None:
    if not line.startswith(b"data:"):
        return
    data = line.removeprefix(b"data:").strip()
    if data == b"[DONE]":
        return
    try:
        event = json.loads(data)
        if error := event.get("error"):
            raise Refusal(int(error["code"]), error["message"])
        dialect.read(event, answer)
    except (AttributeError, KeyError, TypeError, ValueError, IndexError):
        raise RunError(f"{url} gave an answer that cannot be read: {data!r:.300}") from None


def _error_of(url: str, refusal: Refusal) -> Exception:
    if refusal.status in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TOO_MANY_REQUESTS):
        return TryAgain()
    message = f"{url} answered {refusal.status}: {refusal!s:.500}"
    if refusal.status < HTTPStatus.INTERNAL_SERVER_ERROR:  # another replica would refuse it too
        return RunError(message)
    return ReplicaFailed(message)
