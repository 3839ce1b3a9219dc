"""Tools of real MCP servers, written with the `mcp` package."""

import asyncio
import json
import socket
import sys

import psutil
import pytest
from support import wait_for

from archspan.chat import ToolCall
from archspan.children import Child
from archspan.config.rollout import RolloutConfig
from archspan.errors import UserError
from archspan.rollout.tools import Toolbox

SERVER = '''
import asyncio, io, os, subprocess, sys
import PIL.Image
from mcp.server.mcpserver import Context, Image, MCPServer

server = MCPServer("test", log_level="CRITICAL")

@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

@server.tool(structured_output=False)
def draw():
    file = io.BytesIO()
    PIL.Image.new("RGB", (3, 2), os.environ.get("COLOUR", "black")).save(file, "png")
    return ["a square", Image(data=file.getvalue(), format="png")]

@server.tool()
async def wait() -> str:
    await asyncio.sleep(90)

@server.tool()
def pids() -> str:
    return f"{os.getpid()} {subprocess.Popen(['sleep', '90'], stdout=subprocess.DEVNULL).pid}"

@server.tool()
def die() -> str:
    os._exit(1)

@server.tool()
def key(context: Context) -> str:
    return context.request_context.request.headers["authorization"]

if sys.argv[1:]:
    server.run(sys.argv[1], host="127.0.0.1", port=int(sys.argv[2]))
else:
    server.run()
'''
PICTURE = '''
from PIL import Image

def picture() -> Image.Image:
    """Draw."""
    return Image.new("RGB", (4, 5))
'''


def listed(job, **entry):
    return str(job.file("mcp.json", json.dumps({"mcpServers": {"test": entry}})))


def run(toolbox, name, **arguments):
    return asyncio.run(toolbox.run(ToolCall(name, arguments), {"extra_info": {}})).content


def have_ended(pids):
    states = {process.pid: process.info["status"] for process in psutil.process_iter(["status"])}
    return all(states.get(int(pid), "zombie") == "zombie" for pid in pids.split())


def test_a_server_over_stdio(job, monkeypatch):
    monkeypatch.setenv("FAVOURITE", "red")
    job.file("server.py", SERVER)
    servers = listed(job, command=sys.executable, args=["server.py"], env={"COLOUR": "${FAVOURITE}"})
    toolbox = Toolbox(RolloutConfig(tools=[servers, f"{job.file('own.py', PICTURE)}:picture"]))
    add = toolbox.schemas[0]["function"]
    assert (add["description"], add["parameters"]["required"]) == ("Add two numbers.", ["a", "b"])
    assert run(toolbox, "add", a=40, b=2) == "42"
    assert run(toolbox, "add", a="many").startswith("Error: ")
    text, image = run(toolbox, "draw")
    assert (text["text"], image["image"].getpixel((2, 1))) == ("a square", (255, 0, 0))
    assert run(toolbox, "picture")[0]["image"].size == (4, 5)

    first = run(toolbox, "pids")
    toolbox.client.timeout_s = 0.2
    assert "no answer within" in run(toolbox, "wait")
    toolbox.client.timeout_s = 60
    assert run(toolbox, "pids").split()[0] == first.split()[0]
    assert run(toolbox, "die").startswith("Error: ")
    second = run(toolbox, "pids")
    wait_for(lambda: have_ended(first), 20)
    assert not have_ended(second)

    # Only the tools' process is killed, as by the kernel.
    toolbox.client.processes[-1].child.kill()
    wait_for(lambda: have_ended(second), 20)
    toolbox.close()


@pytest.mark.slow
@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
def test_a_server_at_a_url(job, transport, path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Child([sys.executable, str(job.file("server.py", SERVER)), transport, str(port)])
    url = f"http://127.0.0.1:{port}/{path}"
    try:
        wait_for(lambda: psutil.Process(server.pid).net_connections("tcp"))
        toolbox = Toolbox(RolloutConfig(tools=[url]))
        assert run(toolbox, "add", a=1, b=2) == "3"
        toolbox.close()
        toolbox = Toolbox(RolloutConfig(tools=[listed(job, url=url, headers={"Authorization": "Bearer a"})]))
        assert run(toolbox, "key") == "Bearer a"
    finally:
        server.end()
    assert run(toolbox, "add", a=1, b=2).startswith("Error: ")
    toolbox.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "message"),
    [({"command": "/no/such/server"}, "Check that `/no/such/server` starts it"), ({}, "`command` or `url`")],
)
def test_a_bad_server_is_refused(job, entry, message):
    with pytest.raises(UserError, match=message):
        Toolbox(RolloutConfig(tools=[listed(job, **entry)]))
