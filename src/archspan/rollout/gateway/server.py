"""A rollout worker's HTTP server. It has a thread of its own, so it answers even while an agent blocks theirs."""

import contextvars
import hashlib
import os
import re
import socket
import threading
import traceback

from aiohttp import web

from archspan.config.gateway import GatewayConfig
from archspan.errors import UserError
from archspan.rollout.event_loop import EventLoop
from archspan.rollout.gateway import anthropic_api, openai_api
from archspan.rollout.gateway.contexts import Recent
from archspan.rollout.gateway.handoff import Handoff
from archspan.rollout.gateway.query import MODEL, Body, Refusal, unknown_key
from archspan.rollout.gateway.session import Session
from archspan.rollout.history import History
from archspan.rollout.servers.sockets import claim_open_files
from archspan.types import JsonObject

# OpenAI's clients expect /v1 in the base URL, and Anthropic's add their own.
VERSIONS = re.compile(r"\A(/+v1(?=/))*/+")
BACKLOG = 4096
IDLE_CONNECTION_S = 75  # longer than clients keep one
NO_ROUTE = (
    "The gateway has POST /chat/completions, POST /messages, POST /messages/count_tokens and GET /models. "
    "If your framework uses OpenAI's Responses API, set it to use chat completions."
)


class Gateway:
    """Its methods may be called from any thread. It listens once `base_url` has been read."""

    def __init__(self, config: GatewayConfig) -> None:
        self.config = config
        # By the hash of the key, so that the time a look-up takes says nothing about any key.
        self.sessions: dict[bytes, Session] = {}
        self.recent: Recent = {}
        self.handoff = Handoff()
        self.lock = threading.Lock()
        self.events: EventLoop | None = None
        self._url = ""

    def open(self, history: History) -> Session:
        session = Session(history, self.recent, history.positions)
        self.sessions[_hashed(session.key)] = session
        return session

    def end(self, session: Session) -> None:
        """Must be called on the agents' event loop."""
        self.sessions.pop(_hashed(session.key), None)
        session.close()

    @property
    def base_url(self) -> str:
        with self.lock:
            if not self._url:
                # In a context of its own, or the server would be part of the first agent's activity.
                self._url = contextvars.Context().run(self._start)
            return self._url

    def _start(self) -> str:
        host = self.config.host
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, 0), family=family, backlog=BACKLOG)
        except OSError as error:
            raise UserError(f"rollout.gateway.host: this node cannot listen on {host}: {error}") from None
        claim_open_files()
        self.events = EventLoop()
        self.events.start(self._serve(listener)).result()
        if host in ("0.0.0.0", "::"):
            host = socket.gethostname()
        _bypass_proxies(host)
        if ":" in host:
            host = f"[{host}]"
        return f"http://{host}:{listener.getsockname()[1]}/v1"

    async def _serve(self, listener: socket.socket) -> None:
        application = web.Application(client_max_size=int(self.config.max_request_mib * 2**20))
        application.router.add_route("*", "/{path:.*}", self._handle)
        # A client that hangs up cancels its request, so that what it never got is not trained.
        self.runner = web.AppRunner(
            application, handler_cancellation=True, access_log=None, keepalive_timeout=IDLE_CONNECTION_S
        )
        await self.runner.setup()
        await web.SockSite(self.runner, listener, backlog=BACKLOG).start()

    def close(self) -> None:
        with self.lock:
            if self.events:
                self.events.close(self.runner.cleanup)
                self.events = None

    async def _handle(self, request: web.Request) -> web.Response:
        path = VERSIONS.sub("", request.path).rstrip("/")
        try:
            return await self._route(request, path, self._session_of(request))
        except Refusal as error:
            refusal = error
        except Exception:
            refusal = Refusal(traceback.format_exc(), 500)
        is_anthropic = path.startswith("messages") or "anthropic-version" in request.headers
        body = anthropic_api.error(refusal) if is_anthropic else openai_api.error(refusal)
        return web.json_response(body, status=refusal.status, headers={"x-should-retry": "false"})

    def _session_of(self, request: web.Request) -> Session:
        _, _, bearer = request.headers.get("Authorization", "").partition(" ")
        for key in (request.headers.get("x-api-key", ""), bearer):
            if session := self.sessions.get(_hashed(key)):
                return session
        raise unknown_key()

    async def _route(self, request: web.Request, path: str, session: Session) -> web.Response:
        match request.method, path.split("/"):
            case "POST", ["chat", "completions"]:
                return await self._answer(session, openai_api.ChatCompletion.read(await self._body(request)))
            case "POST", ["messages"]:
                return await self._answer(
                    session, anthropic_api.CreateMessage.read(await self._body(request))
                )
            case "POST", ["messages", "count_tokens"]:
                query = anthropic_api.CreateMessage.read(await self._body(request)).query()
                tokens = await self.handoff.call(session, session.count_tokens, query)
                return web.json_response({"input_tokens": tokens})
            case "GET", ["models"]:
                page = {"has_more": False, "first_id": MODEL, "last_id": MODEL}
                return web.json_response({"object": "list", "data": [_model(MODEL)], **page})
            case "GET", ["models", *name]:
                return web.json_response(_model("/".join(name)))
        raise Refusal(NO_ROUTE, 404)

    async def _body(self, request: web.Request) -> bytes:
        try:
            return await request.read()
        except web.HTTPRequestEntityTooLarge:
            message = (
                f"The request is over rollout.gateway.max_request_mib ({self.config.max_request_mib:g})."
            )
            raise Refusal(message, 413, code="request_too_large") from None
        except web.RequestPayloadError:
            raise Refusal("The body is not encoded as its headers say.") from None

    async def _answer(self, session: Session, body: Body) -> web.Response:
        answer = await self.handoff.call(session, session.answer, body.query())
        if body.stream:
            return web.Response(text="".join(body.events(answer)), content_type="text/event-stream")
        return web.json_response(body.reply(answer))


def _hashed(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _model(name: str) -> JsonObject:
    """With both APIs' fields."""
    openai = {"object": "model", "created": 0, "owned_by": "archspan"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"id": name, **openai, **anthropic, "lifecycle": "active"}


def _bypass_proxies(host: str) -> None:
    """Or an agent's client would send its requests, and its key, to a cluster's HTTP_PROXY."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if listed != "*" and host not in listed.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{listed},{host}".lstrip(",")
