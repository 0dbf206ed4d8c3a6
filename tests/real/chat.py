"""A person asks a real model to read a file, change it and run it, and approves only that."""

import json
import os
import pty
import re
import subprocess
import sys
import tempfile
from pathlib import Path

BEFORE = 'city = "Oslo"\nprint("Weather in", city)\n'
MESSAGES = ["Read report.py.", "Change the city in it from Oslo to Lima.", "Run python3 report.py."]
READY, QUESTION = "\x1b[?2004h", "Allow?"
EXPECTED = (
    r'changes a file:\s+│ --- report\.py[^?]*\+city = "Lima"'
    r"|machine:\s+│ python3? report\.py\s+Allow"
)


def converse(command):
    child, terminal = pty.fork()
    if child == 0:
        os.execve(command[0], command, {**os.environ, "TERM": "xterm"})
    approvals = 0
    for message in [*MESSAGES, "/quit"]:
        screen = b""
        while b"> " not in screen.partition(READY.encode())[2]:
            screen += os.read(terminal, 4096)
            if QUESTION.encode() in screen:
                is_expected = re.search(EXPECTED, screen.decode(errors="replace")) is not None
                approvals += is_expected
                os.write(terminal, b"y\r" if is_expected else b"n\r")
                screen = b""
        os.write(terminal, message.encode() + b"\r")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    return approvals


def main():
    binary, model = sys.argv[1:]
    chat = [binary, "--color", "never", "chat", "--model", model, "--temperature", "0"]
    Path("report.py").write_text(BEFORE)
    approvals = converse([*chat, "--max-tokens", "300"])

    export = subprocess.check_output([binary, "memory", "export"], text=True)
    session = json.loads(export.splitlines()[0])
    subprocess.run([binary, "memory", "sessions", "show", session["id"]], check=True)
    results = [message["content"] for message in session["messages"] if message["role"] == "tool"]
    assert results[0] == BEFORE.strip()
    assert Path("report.py").read_text() == BEFORE.replace("Oslo", "Lima")
    assert "Weather in Lima" in results and approvals >= 2

    def progress(*command):
        lines = subprocess.check_output([*command, "--json"], text=True).splitlines()
        return next(record for record in map(json.loads, lines) if "total" in record)

    fresh = progress(*chat, "--max-tokens", "1", "Hi")
    # In a small context, the model is shown no worked examples.
    bare = progress(*chat, "--max-tokens", "1", "--context-tokens", "4000", "Hi")
    print(f"A first request has {bare['total']} tokens, and {fresh['total']} with the examples.")
    assert bare["total"] < 1000
    resumed = progress(binary, "resume", "--session", session["id"], "Thank you.")
    print(f"A resumed Session had {resumed['cached']} of {resumed['total']} tokens cached.")
    assert resumed["total"] - resumed["cached"] < 32


with tempfile.TemporaryDirectory() as workspace:
    os.chdir(workspace)
    main()
