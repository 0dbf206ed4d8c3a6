"""Times `emelex hub download` against `hf download`, from a Hub on loopback.

Both get the same files, into empty folders on the same disk. Emelex's time includes hashing,
flushing to the disk and the load test; `hf download` does none of these.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

REPO = "bench/model"
COMMIT = "1" * 40
SLICE = 1 << 20


class Hub(ThreadingHTTPServer):
    """Serves one folder as one repository."""

    request_queue_size = 128

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.entries = {path.name: entry(path) for path in folder.iterdir()}
        self.bytes_per_second = 0.0


def entry(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    size = path.stat().st_size
    lfs = {"oid": sha256, "size": size, "pointerSize": 134}
    return {"type": "file", "path": path.name, "size": size, "oid": sha256[:40], "lfs": lfs}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Hub

    def do_GET(self) -> None:
        path, entries = self.path.split("?")[0], self.server.entries
        if "/resolve/" in path:
            with suppress(ConnectionError):
                self.send_file(path.rsplit("/", 1)[1])
            return
        info = {"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": name} for name in entries]}
        body = json.dumps(list(entries.values()) if "/tree/" in path else info).encode()
        self.start(200, {"Content-Length": len(body)})
        self.wfile.write(body)

    do_HEAD = do_GET

    def send_file(self, name: str) -> None:
        listed, rate = self.server.entries[name], self.server.bytes_per_second
        first, _, last = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
        start, end = int(first or 0), int(last) + 1 if last else listed["size"]
        etag = f'"{listed["lfs"]["oid"]}"'
        headers = {"Content-Length": end - start, "ETag": etag, "X-Repo-Commit": COMMIT}
        if first:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{listed['size']}"
        self.start(206 if first else 200, {**headers, "Accept-Ranges": "bytes"})
        if self.command == "HEAD":
            return
        began, step = time.monotonic(), SLICE if rate else end - start
        with (self.server.folder / name).open("rb") as file:
            for at in range(start, end, step):
                count = min(step, end - at)
                if rate:
                    time.sleep(max(0, began + (at + count - start) / rate - time.monotonic()))
                self.connection.sendfile(file, at, count)

    def start(self, status: int, headers: dict[str, Any]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def seconds(command: list[str], hub: Hub) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        environment = {
            "HOME": scratch,
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        }
        os.sync()
        start = time.monotonic()
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        if run.returncode:
            raise SystemExit(f"{command[0]} failed:\n{run.stderr}")
        return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("emelex", help="the release binary")
    parser.add_argument("hf", help="the `hf` command of huggingface_hub")
    parser.add_argument("checkpoint", type=Path, help="a folder that `emelex models path` prints")
    parser.add_argument(
        "--limits", type=float, nargs="+", default=[50, 0], help="MB/s a connection; 0 is none"
    )
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()

    hub = Hub(arguments.checkpoint)
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    commands = [[arguments.emelex, "hub", "download", REPO], [arguments.hf, "download", REPO]]
    megabytes = sum(listed["size"] for listed in hub.entries.values()) / 1e6
    for limit in arguments.limits:
        hub.bytes_per_second = limit * 1e6
        runs = [[seconds(command, hub) for command in commands] for _ in range(arguments.runs)]
        ours, theirs = map(statistics.median, zip(*runs, strict=True))
        setting = f"{limit:g} MB/s a connection" if limit else "no limit"
        print(
            f"{megabytes:.0f} MB, {setting}: emelex {ours:.2f} s, hf {theirs:.2f} s, "
            f"{theirs / ours:.2f} times as fast",
            flush=True,
        )


if __name__ == "__main__":
    main()
