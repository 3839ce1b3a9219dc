"""Tools of MCP servers. This runs in the tools' process, which keeps one session with each server."""

import asyncio
import base64
import contextvars
import io
import json
import os
import re
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

import httpx2
import pydantic
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from PIL import Image

from archspan.config.rollout import is_mcp_url
from archspan.errors import UserError
from archspan.rollout.content import Content, as_content
from archspan.types import JsonObject

CONNECT_TIMEOUT_S = 120  # npx and uvx may first fetch the server

# `mcp` starts a server in a process group of its own. Beside the server a shell waits on a named pipe that
# only we write to, and kills the group when the pipe closes. That works even if we get SIGKILL.
WATCHED = 'exec 9<"$0"; { read _ <&9; kill -KILL 0; } >/dev/null 2>&1 </dev/null & exec "$@" 9<&-'


class Entry(pydantic.BaseModel):
    """One of `mcpServers`. Other programs keep further keys there."""

    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)
    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "sse"] | None = None
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = "."
    url: str | None = None
    headers: dict[str, str] = {}
    disabled: bool = False

    @pydantic.model_validator(mode="after")
    def _check_place(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either `command` or `url`")
        return self


class Server:
    def __init__(self, name: str, entry: Entry, folder: Path) -> None:
        self.name, self.entry, self.folder = name, entry, folder
        self.session: asyncio.Task[None] | None = None
        self.connected: asyncio.Future[Client]
        self.lost = asyncio.Event()

    async def schemas(self) -> list[JsonObject]:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                client = await self._client()
                page = await client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
        except Exception as error:
            check = f"that `{self.entry.command}` starts it" if self.entry.command else "its URL and headers"
            raise UserError(
                f"rollout.tools: the MCP server {self.name} did not list its tools ({_cause(error)}). Check {check}."
            ) from None
        if not tools:
            raise UserError(f"rollout.tools: the MCP server {self.name} has no tools.")
        return list(map(_schema, tools))

    async def call(self, name: str, arguments: JsonObject) -> Content:
        """A call is never sent twice. If the server has gone, the next one starts or reaches it again."""
        client, lost = await self._client(), self.lost
        try:
            result = await client.call_tool(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError):
            lost.set()
            raise
        items = list(map(_item, result.content))
        if not items and result.structured_content is not None:
            items = [as_content(result.structured_content)]
        texts = [item for item in items if isinstance(item, str)]
        if result.is_error:
            return "Error: " + "\n".join(texts)
        return "\n".join(texts) if len(texts) == len(items) else as_content(items)

    async def _client(self) -> Client:
        if self.session is None or self.session.done() or self.lost.is_set():
            self.connected, self.lost = asyncio.Future(), asyncio.Event()
            # In a new context, so that the server does not end with the call that happened to start it.
            self.session = asyncio.create_task(
                self._keep_session(self.connected, self.lost), context=contextvars.Context()
            )
        return await asyncio.shield(self.connected)

    async def _keep_session(self, connected: asyncio.Future[Client], lost: asyncio.Event) -> None:
        """One task must both open and close a client."""
        try:
            async with AsyncExitStack() as stack:
                connected.set_result(await self._connect(stack))
                await lost.wait()
        except Exception as error:
            if not connected.done():
                connected.set_exception(ConnectionError(_cause(error)))

    async def _connect(self, stack: AsyncExitStack) -> Client:
        entry = self.entry
        if entry.url is None:
            return await self._launch(stack)
        url, headers = os.path.expandvars(entry.url), _expanded(entry.headers)
        if entry.type == "sse" or (entry.type is None and urlsplit(url).path.endswith("/sse")):
            return await stack.enter_async_context(Client(sse_client(url, headers)))
        # rollout.tool_timeout_s bounds a call, and every episode may have one under way.
        http = httpx2.AsyncClient(headers=headers, timeout=None, limits=httpx2.Limits(max_connections=None))
        await stack.enter_async_context(http)
        transport = streamable_http_client(url, http_client=http, keep_open_on_network_error=True)
        return await stack.enter_async_context(Client(transport))

    async def _launch(self, stack: AsyncExitStack) -> Client:
        entry = self.entry
        command = [os.path.expandvars(word) for word in (entry.command or "", *entry.args)]
        with tempfile.TemporaryDirectory() as folder:
            pipe = f"{folder}/pipe"
            os.mkfifo(pipe)
            stack.callback(os.close, os.open(pipe, os.O_RDWR))
            parameters = StdioServerParameters(
                command="/bin/sh",
                args=["-c", WATCHED, pipe, *command],
                env=_expanded(entry.env),
                cwd=self.folder / Path(entry.cwd).expanduser(),
            )
            return await stack.enter_async_context(Client(parameters))


def servers_of(spec: str) -> list[Server]:
    """`spec` is a URL, or a JSON file."""
    if is_mcp_url(spec):
        return [Server(f"at {urlsplit(spec).netloc.rpartition('@')[2]}", Entry(url=spec), Path())]
    try:
        listed = json.loads(Path(spec).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"rollout.tools: {spec} cannot be read as JSON: {error}") from None
    entries = listed.get("mcpServers", listed.get("servers")) if isinstance(listed, dict) else None
    if not entries or not isinstance(entries, dict):
        raise UserError(f"rollout.tools: {spec} must name its servers under `mcpServers`.")
    servers = []
    for name, values in entries.items():
        try:
            entry = Entry.model_validate(values)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            raise UserError(
                f"{spec}, {'.'.join(map(str, (name, *problem['loc'])))}: {problem['msg']}."
            ) from None
        if not entry.disabled:
            servers.append(Server(name, entry, Path(spec).parent))
    return servers


def _expanded(values: dict[str, str]) -> dict[str, str]:
    return {name: os.path.expandvars(value) for name, value in values.items()}


def _schema(tool: types.Tool) -> JsonObject:
    # Some templates read `properties` without asking whether it is there.
    parameters = tool.input_schema | {"properties": tool.input_schema.get("properties", {})}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _item(block: types.ContentBlock) -> object:
    """Text or an image."""
    match block:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return text
        case types.ImageContent(data=data):
            return Image.open(
                io.BytesIO(base64.b64decode(data)), formats=("PNG", "JPEG", "WEBP", "GIF", "BMP")
            )
        case types.ResourceLink(uri=uri):
            return str(uri)
    return f"[{block.type} that cannot be shown]"


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    # An address can hold a key.
    return re.sub(r"https?://[^\s'\"]+", "its address", str(error)) or type(error).__name__
