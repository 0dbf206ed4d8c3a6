"""Starts servers on loopback, and talks to them."""

import http.client
import json
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

KEY = secrets.token_hex(16)
MODEL = "local:model"
PATIENCE = 300


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def send(self, path: str, body: Json | None = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        if body is None:
            connection.request("GET", path, headers=headers)
        else:
            connection.request("POST", path, json.dumps(body).encode(), headers)
        return connection

    def fetch(self, path: str, body: Json | None = None) -> str:
        connection = self.send(path, body)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        if response.status != 200:
            raise ConnectionError(f"{path} gave {response.status}: {text}")
        return text

    def metrics(self) -> dict[str, float]:
        rows = (line.split() for line in self.fetch("/metrics").splitlines() if line[0] != "#")
        return {name.removeprefix("emelex_"): float(value) for name, value in rows}


@contextmanager
def serve(command: Sequence[str | Path], log: Path) -> Iterator[Server]:
    """Runs a server until the block ends, and then waits for it to exit."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {**os.environ, "EMELEX_API_KEY": KEY, "LLAMA_API_KEY": KEY}
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("ab") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        server, deadline = Server(process, port), time.monotonic() + PATIENCE
        while not is_healthy(server):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.01)
        yield server
    finally:
        process.terminate()
        process.wait(PATIENCE)


def is_healthy(server: Server) -> bool:
    try:
        server.fetch("/health")
    except ConnectionError:
        return False
    return True


def install(binary: Path, checkpoint: Path, home: Path) -> list[str | Path]:
    """Imports a checkpoint into a home, and gives the command that serves it."""
    emelex: list[str | Path] = [binary, "--home", home, "--no-project-config"]
    name = MODEL.removeprefix("local:")
    command = [*emelex, "model", "import", checkpoint, "--name", name]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return [*emelex, "serve", "--model", MODEL]
