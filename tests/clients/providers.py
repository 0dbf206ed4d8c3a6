"""Codex, Claude Code and Gemini each carry out `emelex exec` and a chat of two turns."""

import json
import os
import sys
import tempfile
from pathlib import Path

from scripted import Json, serve

from agents import Agents
from tool_turns import calling

# Writing beside the workspace must fail, and the job must go through the supervisor.
EXEC = "touch ../outside; start_job answer 'echo 42 >answer'"
# The second message has no script, so only an agent that was given the first can follow one.
CHAT = "echo turn >>turns; grep -c turn turns"
GEMINI_LEVELS: set[str] = set()


def gemini_api(_: str, request: Json) -> bytes:
    parts = [part for content in request.get("contents", []) for part in content["parts"]]
    command = json.dumps(parts).partition("\\u00ab")[2].partition("\\u00bb")[0]
    part: Json = {"functionCall": {"name": "run_shell_command", "args": {"command": command}}}
    if result := parts[-1].get("functionResponse"):
        part = {"text": f"Got {json.dumps(result['response'], ensure_ascii=False)}"}
    content = {"role": "model", "parts": [part]}
    usage = {"promptTokenCount": 9, "candidatesTokenCount": 3, "totalTokenCount": 12}
    reply = {"candidates": [{"content": content, "finishReason": "STOP"}], "usageMetadata": usage}
    GEMINI_LEVELS.add(request["generationConfig"]["thinkingConfig"]["thinkingLevel"])
    return f"data: {json.dumps(reply)}\n\n".encode()


def script(provider: str, command: str) -> str:
    if provider == "gemini":
        return f"«{command}»"
    tool, argument = ("exec_command", "cmd") if provider == "codex" else ("Bash", "command")
    return calling(tool, **{argument: command}) + "«Got {result}»"


def check(agents: Agents, provider: str) -> None:
    programs = agents.scratch / "bin"
    programs.mkdir()
    (programs / provider).symlink_to(os.environ[f"EMELEX_CLIENTS_{provider.upper()}"])
    (agents.home / ".codex").mkdir()
    (agents.home / ".codex/config.toml").write_text(
        f'model_provider = "emelex"\nmodel_providers.emelex = {agents.codex_provider()}\n'
    )
    (agents.home / ".gemini").mkdir()
    (agents.home / ".gemini/settings.json").write_text(
        json.dumps({"security": {"auth": {"selectedType": "gemini-api-key"}}})
    )
    variables = [f"PATH={programs}:{agents.path()}", f"EMELEX_API_KEY={agents.key}"]
    variables += [f"ANTHROPIC_BASE_URL={agents.url}", f"ANTHROPIC_API_KEY={agents.key}"]
    variables += [f"GOOGLE_GEMINI_BASE_URL={serve(gemini_api)}", "GEMINI_API_KEY=dummy"]

    def emelex(*arguments: str, prompt: str = "") -> list[Json]:
        return agents.run(["emelex", "--json", *arguments], prompt, variables)

    model = "gemini-3-flash-preview" if provider == "gemini" else agents.model
    emelex("agent", provider, "--model", model, "--reasoning-effort", "low", "--sandbox")
    events = emelex("exec", "--init-git", prompt=script(provider, EXEC))
    assert [event["state"] for event in events if event["type"] == "job"][-1:] == ["completed"], (
        events
    )
    assert any(event["type"] == "tool_completed" for event in events), events
    assert (agents.work / "answer").read_text() == "42\n"
    assert not (agents.scratch / "outside").exists()

    emelex("chat", prompt=script(provider, CHAT))
    turn = emelex("resume", prompt="Again.")[-1]
    assert turn["text"].startswith("Got ") and turn["usage"]["completion_tokens"] > 0, turn
    assert (agents.work / "turns").read_text() == "turn\nturn\n"
    assert provider != "gemini" or {"LOW"} == GEMINI_LEVELS, GEMINI_LEVELS


def main() -> None:
    url, key = sys.argv[1:]
    for provider in ("codex", "claude", "gemini"):
        # Sandboxes treat /tmp in their own ways.
        with tempfile.TemporaryDirectory(dir=os.environ["EMELEX_CLIENTS_SCRATCH"]) as scratch:
            check(Agents(url, key, "local:a", Path(scratch)), provider)
        print("ok", provider, "as a provider")


if __name__ == "__main__":
    main()
