"""Codex and Claude Code each finish a turn with tool calls, before the scripted model."""

import json
import sys
import tempfile
from pathlib import Path

from agents import Agents

# Only a shell that really ran this can have put 42 in the answer.
COMMAND = "echo 4''2 is it"
PATCH = "*** Begin Patch\n*** Add File: new.txt\n+patched\n*** End Patch\n"


def calling(name: str, **arguments: str) -> str:
    call = json.dumps({"name": name, "arguments": arguments})
    return f"«<think>\nHm</think><tool_call>{call}</tool_call>»"


def codex(agents: Agents) -> None:
    script = calling("apply_patch", input=PATCH) + calling("exec_command", cmd=COMMAND)
    events = agents.codex(script + "«Got {result}»")
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    assert not any(item["type"] == "error" for item in items), events
    assert (agents.work / "new.txt").read_text() == "patched\n", events
    assert items[-1]["text"].startswith("Got ") and "42 is it" in items[-1]["text"], events
    assert events[-1]["usage"]["cached_input_tokens"] > 0, events


def claude(agents: Agents) -> None:
    result = agents.claude(calling("Bash", command=COMMAND) + "«Got {result}»")[-1]
    assert result["result"].startswith("Got 42 is it") and result["num_turns"] == 2, result
    assert result["usage"]["cache_read_input_tokens"] > 0, result


def main() -> None:
    url, key = sys.argv[1:]
    for check in (codex, claude):
        with tempfile.TemporaryDirectory() as scratch:
            check(Agents(url, key, "local:a", Path(scratch)))
        print("ok", check.__name__, "calls tools")


if __name__ == "__main__":
    main()
