"""Writes what transformers renders for each chat template in a folder.

Usage: templates.py FOLDER OUTPUT.json
"""

import itertools
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

Json = dict[str, Any]

TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>"}
AWKWARD = "  if a < b & \"c\" != 'é😀':\n\t\\return\n"
PARAMETERS = {
    "path": {"type": "string", "description": "Where, e.g. <dir>/é"},
    "text": {"type": "string", "description": "What to write"},
    "mode": {"type": "string", "enum": ["new", "append"], "default": "new"},
    "wait": {"type": "number", "minimum": 1e-07, "default": 2.0},
    "sync": {"type": "boolean", "nullable": True},
    "tags": {"type": "array", "items": {"type": "string"}},
    "owner": {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]},
}
TOOLS: list[Json] = [
    {
        "name": "write_file",
        "description": 'Writes a "file".',
        "parameters": {"type": "object", "properties": PARAMETERS, "required": ["path", "text"]},
    },
    {"name": "now", "description": "The time.", "parameters": {"type": "object", "properties": {}}},
]
ARGUMENTS = {
    "path": "02134",
    "text": AWKWARD,
    "wait": 1e-05,
    "sync": True,
    "tags": ["a", "é"],
    "owner": {"id": 7},
}
WRITE = {"id": "call00001", "name": "write_file", "arguments": ARGUMENTS}
LATER = {"id": "call00002", "name": "write_file", "arguments": {"path": "later", "text": ""}}
NOW = {"id": "call00003", "name": "now", "arguments": {}}


def say(role: str, content: str, **more: object) -> Json:
    return {"role": role, "content": content, **more}


def calls(*made: Json, content: str = "", **more: object) -> Json:
    return say("assistant", content, tool_calls=list(made), **more)


def result(call: Json) -> Json:
    return say("tool", f'{{"done": "{call["name"]}"}}\n', tool_call_id=call["id"])


@dataclass
class Conversation:
    """Messages, and the reshaped forms that Emelex may use if a template cannot take them."""

    name: str
    messages: list[Json]
    has_tools: bool = False
    fallbacks: list[list[Json]] = field(default_factory=list)
    must_show: str = ""


ASK = say("user", "Write it.")
SYSTEM = say("system", "Be brief.")
THOUGHTFUL = say("assistant", "An answer.\n", reasoning="A thought.\n\nAnother.")
CONVERSATIONS = [
    Conversation("one message", [say("user", AWKWARD)]),
    Conversation(
        "system",
        [SYSTEM, ASK],
        fallbacks=[[say("user", "Be brief.\n\nWrite it.")]],
        must_show="Be brief.",
    ),
    Conversation("turns", [ASK, say("assistant", AWKWARD), say("user", "More.")]),
    Conversation("earlier reasoning", [ASK, THOUGHTFUL, say("user", "More.")]),
    Conversation("tools", [ASK], True),
    Conversation("system and tools", [SYSTEM, ASK], True),
    Conversation("a result", [ASK, calls(WRITE), result(WRITE)], True),
    Conversation("text and a call", [ASK, calls(NOW, content="Let me see."), result(NOW)], True),
    Conversation(
        "reasoning between calls",
        [
            ASK,
            calls(NOW, reasoning="When?"),
            result(NOW),
            calls(WRITE, reasoning="So."),
            result(WRITE),
        ],
        True,
    ),
    Conversation(
        "parallel calls",
        [ASK, calls(WRITE, LATER), result(WRITE), result(LATER)],
        True,
        fallbacks=[[ASK, calls(WRITE), result(WRITE), calls(LATER), result(LATER)]],
        must_show="later",
    ),
    Conversation(
        "a turn after calls",
        [
            SYSTEM,
            ASK,
            calls(WRITE, reasoning="So."),
            result(WRITE),
            THOUGHTFUL,
            say("user", "More."),
        ],
        True,
    ),
]


def in_wire_format(message: Json, source: str) -> Json:
    """The message as OpenAI's API has it, which is what templates are written for."""
    wire = {key: value for key, value in message.items() if key != "reasoning"}
    if reasoning := message.get("reasoning"):
        wire["reasoning_content"] = reasoning
        if "[THINK]" in source:
            text = {"type": "text", "text": message["content"]}
            wire["content"] = [{"type": "thinking", "thinking": reasoning}, text]
    if "tool_calls" in message:
        wire["tool_calls"] = [
            {
                "id": call["id"],
                "type": "function",
                "function": {"name": call["name"], "arguments": call["arguments"]},
            }
            for call in message["tool_calls"]
        ]
    for call in (WRITE, LATER, NOW):
        if message.get("tool_call_id") == call["id"]:
            wire["name"] = call["name"]
    return wire


class Template:
    def __init__(self, path: Path) -> None:
        self.name = path.stem
        self.source = path.read_text(encoding="utf-8")
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **TOKENS)

    def render(
        self, messages: list[Json], has_tools: bool, thinking: bool, prompt: bool = True
    ) -> str | None:
        try:
            text: str = self.tokenizer.apply_chat_template(
                [in_wire_format(message, self.source) for message in messages],
                tools=[{"type": "function", "function": t} for t in TOOLS] if has_tools else None,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=prompt,
                enable_thinking=thinking,
            )
        except Exception:  # A template may raise anything, and Emelex must then refuse too.
            return None
        return text

    def expected(self, conversation: Conversation, thinking: bool) -> str | None:
        for messages in [conversation.messages, *conversation.fallbacks]:
            text = self.render(messages, conversation.has_tools, thinking)
            shows_tools = text and (not conversation.has_tools or "write_file" in text)
            if text and shows_tools and conversation.must_show in text:
                return text
        return None

    def turn(self) -> Json | None:
        """What the model would write for one call, by the template's own account."""
        prompt = self.render([ASK], True, False, prompt=False)
        whole = self.render([ASK, calls(WRITE)], True, False, prompt=False)
        if not prompt or not whole or not whole.startswith(prompt):
            return None
        reply = whole.removeprefix(prompt).split("assistant<|end_header_id|>")[-1]
        for stop in ("<eos>", "<|eot_id|>", "<|call|>"):
            reply = reply.removesuffix(stop)
        chat = {"messages": [ASK], "tools": TOOLS, "thinking": "off"}
        return {"chat": chat, "reply": reply, "call": [WRITE["name"], ARGUMENTS]}

    def describe(self) -> Json:
        cases = [
            {
                "name": f"{conversation.name}, thinking {thinking}",
                "chat": {
                    "messages": conversation.messages,
                    "tools": TOOLS if conversation.has_tools else [],
                    "thinking": thinking,
                },
                "expected": self.expected(conversation, thinking == "auto"),
            }
            for conversation, thinking in itertools.product(CONVERSATIONS, ["auto", "off"])
        ]
        return {
            "name": self.name,
            "source": self.source,
            "tokenizer_config": TOKENS,
            "cases": cases,
            "turn": self.turn(),
        }


def main() -> None:
    folder, output = map(Path, sys.argv[1:])
    templates = [Template(path).describe() for path in sorted(folder.glob("*.jinja"))]
    if not templates:
        sys.exit(f"{folder} holds no .jinja files")
    output.write_text(json.dumps(templates), encoding="utf-8")


if __name__ == "__main__":
    main()
