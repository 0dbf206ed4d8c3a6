"""An agent's tools, jobs and checks all stay in the sandbox. Usage: confined.py BINARY"""

import sys
import tempfile
from pathlib import Path

from scripted import DONE, Place, Turn, call, endpoint

# It succeeds only where all of it is out of reach.
PROBE = (
    '! grep -rs hunter2 .env "$EMELEX_HOME" && [ -z "$MY_TOKEN" ]'
    " && ! touch .git/x && ! touch projects/package/x"
)


def decide(prompt: str) -> Turn:
    if "Your jobs" in prompt:
        return [DONE]
    return [
        call("read_file", path=".env"),
        call("read_file", path="../home/config.toml"),
        call("write_file", path=".git/hooks/post-commit", content="x"),
        call("write_file", path="projects/package/skills/index/SKILL.md", content="x"),
        call("write_file", path="../outside", content="x"),
        call("read_file", path="projects/package/skills/index/SKILL.md"),
        call("shell", command=PROBE),
        call("start_job", command=f"{PROBE} && touch confined"),
        "Waiting.",
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        place = Place(sys.argv[1], Path(scratch), endpoint(decide))
        place.variables["MY_TOKEN"] = "hunter2"
        place.shell(
            r"""echo hunter2 >.env; echo '# hunter2' >>../home/config.toml
            mkdir -p ../code/skills/index
            printf -- '---\ndescription: A code\n---\n' >../code/skills/index/SKILL.md"""
        )
        place.run("packages", "install", "../code")
        check = f"{PROBE} && test -e confined"
        flags = ["--package=code", "--init-git", "--sandbox=workspace-write"]
        chat = place.run("chat", "go", "--approve-all", *flags)
        loop = place.run("loop", "go", "--check", check, *flags)
        for events in (chat, loop):
            errors = [event["is_error"] for event in events if event["type"] == "tool_completed"]
            assert errors[:7] == [True] * 5 + [False] * 2, events
        assert not (Path(scratch) / "outside").exists()
    print("ok tools, jobs and checks are confined, in a loop and in a chat")


if __name__ == "__main__":
    main()
