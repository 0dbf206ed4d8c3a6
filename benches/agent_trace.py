"""Times 20 turns of reading, editing and testing, with one restart, against llama-server.

Both servers get the same GGUF file and the same user messages, decode greedily, and see their own
replies as history. The clock runs from the first start to the last reply.
"""

import argparse
import json
import os
import shlex
import tempfile
import time
import tomllib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from serving import Json, Server, install, serve

TURNS = 20
RESTART_AFTER = 10
TRACE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
PEER_FLAGS = "-fa on -c 8192 -np 1 --jinja --spec-type ngram-simple"


@dataclass
class Turn:
    kind: str
    text: str
    max_tokens: int


def turns() -> Iterator[Turn]:
    for task in TRACE["task"]:
        name, code = task["name"], f"```python\n{task['source']}```"
        yield Turn("read", f"Here is {name}:\n{code}\nSay in one sentence what it does.", 32)
        yield Turn("edit", f"In {name}, {task['edit']}. Reply with the whole new file.", 400)
        log = TRACE["test_log"].format(stem=Path(name).stem)
        yield Turn("test", f"The tests ran:\n{log}Say in one sentence whether they passed.", 24)


def take_turn(server: Server, messages: list[Json], turn: Turn, totals: Counter[str]) -> None:
    messages.append({"role": "user", "content": turn.text})
    body = {"messages": messages, "max_tokens": turn.max_tokens, "temperature": 0}
    start = time.monotonic()
    reply = json.loads(server.fetch("/v1/chat/completions", body))
    totals[f"{turn.kind}_ms"] += round(1000 * (time.monotonic() - start))
    messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    usage = reply["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    totals.update(tokens_read=usage["prompt_tokens"] - cached)
    totals.update(tokens_written=usage["completion_tokens"])
    totals["last_prompt"] = usage["prompt_tokens"]


def run(name: str, command: list[str | Path], scratch: Path, keeps_slot: bool = False) -> float:
    messages: list[Json] = [{"role": "system", "content": TRACE["system"]}]
    trace, totals, slot = list(turns())[:TURNS], Counter[str](), {"filename": "slot"}
    start = time.monotonic()
    with serve(command, scratch / f"{name}.log") as server:
        for turn in trace[:RESTART_AFTER]:
            take_turn(server, messages, turn, totals)
        if keeps_slot:
            server.fetch("/slots/0?action=save", slot)
    with serve(command, scratch / f"{name}.log") as server:
        if keeps_slot:
            server.fetch("/slots/0?action=restore", slot)
        for turn in trace[RESTART_AFTER:]:
            take_turn(server, messages, turn, totals)
        seconds = time.monotonic() - start
    print(json.dumps({"server": name, "seconds": round(seconds, 1), **totals}), flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("emelex", type=Path, help="the binary")
    parser.add_argument("llama_server", type=Path, help="a natively built llama-server")
    parser.add_argument("gguf", type=Path, help="the model")
    parser.add_argument("--threads", default=str(os.cpu_count()))
    parser.add_argument("--peer-flags", default=PEER_FLAGS, help="default: %(default)s")
    parser.add_argument(
        "--peer-keeps-slot",
        action="store_true",
        help="save llama-server's slot before the restart and restore it after, as no agent does",
    )
    arguments = parser.parse_args()
    threads = ["--threads", arguments.threads]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ours = install(arguments.emelex, arguments.gguf, scratch / "home")
        peer = [arguments.llama_server, "-m", arguments.gguf, "--slot-save-path", scratch]
        peer += [*threads, *shlex.split(arguments.peer_flags)]
        ours_seconds = run("emelex", [*ours, *threads], scratch)
        peer_seconds = run("llama-server", peer, scratch, arguments.peer_keeps_slot)
    print(f"emelex is {peer_seconds / ours_seconds:.2f} times as fast")


if __name__ == "__main__":
    main()
