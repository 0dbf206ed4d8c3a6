"""A loopback endpoint whose model follows a script, and a workspace to run the binary in."""

import json
import os
import subprocess
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]
# The calls of a turn, then its answer.
Turn = list[Json | str]
DONE = "<promise>DONE</promise>"


def call(tool: str, **arguments: str) -> Json:
    return {"name": tool, "arguments": json.dumps(arguments)}


def serve(answer: Callable[[str, Json], bytes]) -> str:
    """Answers each request's path and body, and gives the server's address."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            reply = answer(self.path, json.loads(body or "{}"))
            self.send_response(200)
            if reply.startswith(b"data:"):
                self.send_header("content-type", "text/event-stream")
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        def handle_error(self, request: object, client_address: object) -> None:
            """Clients are killed on purpose."""

    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def endpoint(decide: Callable[[str], Turn]) -> str:
    """The model remembers nothing: it takes the turn that `decide` gives for the turn's prompt."""

    def answer(_: str, request: Json) -> bytes:
        roles = [message["role"] for message in request["messages"]]
        step = decide(request["messages"][roles.index("user")]["content"])[roles.count("assistant")]
        calls = [{"index": 0, "id": "a", "type": "function", "function": step}]
        delta: Json = {"content": step} if isinstance(step, str) else {"tool_calls": calls}
        chunk = {"choices": [{"delta": delta, "finish_reason": "stop"}]}
        return f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode()

    return serve(answer) + "/v1"


class Place:
    def __init__(self, binary: str, root: Path, url: str) -> None:
        self.binary, self.work = binary, root / "my work"
        self.work.mkdir(parents=True)
        self.variables = {**os.environ, "EMELEX_HOME": str(root / "home"), "HF_HUB_OFFLINE": "1"}
        self.run("agent", "endpoint", "--url", url, "--model", "scripted")

    def start(self, *arguments: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [self.binary, "--json", *arguments],
            cwd=self.work,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )

    def run(self, *arguments: str) -> list[Json]:
        process = self.start(*arguments)
        output = process.communicate(timeout=300)[0]
        assert process.returncode == 0, output
        return [json.loads(line) for line in output.splitlines()]

    def shell(self, script: str) -> str:
        return subprocess.check_output(["bash", "-ec", script], cwd=self.work, encoding="utf-8")
