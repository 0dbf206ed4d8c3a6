"""Gives the agent the tasks of tasks.toml, checks the results, and prints the pass rate.

Every call is approved, so the agent runs under bubblewrap, with no network and nothing writable but
its workspace and a scratch home. That home links to the models of the real one.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

SETTINGS = """
[inference]
temperature = 0
max_tokens = 400

[agent]
max_turns = 8
web = false
shell_timeout_seconds = 20
"""


class Rig:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.scratch, self.verbose = scratch, options.verbose
        home = scratch / "home"
        home.mkdir()
        (home / "config.toml").write_text(SETTINGS)
        (home / "models").symlink_to(options.home.resolve() / "models")
        self.emelex = [str(options.emelex.resolve()), "--json", "--home", str(home)]
        sandbox = "bwrap --ro-bind / / --dev /dev --proc /proc --unshare-all --die-with-parent"
        self.sandbox = [*sandbox.split(), "--bind", str(scratch), str(scratch)]
        provider = ["local"]
        if options.url:
            provider = ["endpoint", "--url", options.url]
            self.sandbox.append("--share-net")
        choose = [*self.emelex, "agent", *provider, "--model", options.model]
        subprocess.run(choose, check=True, stdout=subprocess.DEVNULL)

    def run(self, command: list[str], workspace: Path) -> subprocess.CompletedProcess[str]:
        confined = [*self.sandbox, *command]
        return subprocess.run(confined, cwd=workspace, capture_output=True, text=True)

    def turn(self, verb: str, message: str, workspace: Path) -> str:
        """The turn's answer, or nothing if it failed."""
        outcome = self.run([*self.emelex, verb, "--approve-all", message], workspace)
        records = [json.loads(line) for line in outcome.stdout.splitlines()]
        if not records:
            sys.exit(outcome.stderr)
        shown = {"tool_call", "tool_completed", "turn_completed", "turn_failed"}
        for record in records:
            if self.verbose and record["type"] in shown:
                keys = ["name", "arguments", "output", "text", "message"]
                print("   ", *(json.dumps(record[key]) for key in keys if key in record))
        return str(records[-1].get("text", ""))

    def passes(self, name: str, task: dict[str, Any]) -> bool:
        workspace = self.scratch / name
        workspace.mkdir()
        for path, content in task.get("files", {}).items():
            (workspace / path).parent.mkdir(exist_ok=True)
            (workspace / path).write_bytes(content.encode())
        first, *later = task["messages"]
        answer = self.turn("chat", first, workspace)
        for message in later:
            answer = self.turn("resume", message, workspace)
        check = self.run(["sh", "-c", task.get("check", "true")], workspace)
        return check.returncode == 0 and re.search(task.get("answer", ""), answer) is not None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    home = os.environ.get("EMELEX_HOME") or Path.home() / ".emelex"
    parser.add_argument("--emelex", type=Path, default="target/release/emelex")
    parser.add_argument("--home", type=Path, default=home, help="where the model is installed")
    parser.add_argument("--model", required=True)
    parser.add_argument("--url", help="an endpoint to use instead; this leaves the network open")
    parser.add_argument("--tasks", type=Path, default=Path(__file__).with_suffix(".toml"))
    parser.add_argument("--verbose", action="store_true", help="print each call and answer")
    parser.add_argument("names", nargs="*", help="run only these tasks")
    options = parser.parse_args()

    tasks = tomllib.loads(options.tasks.read_text())
    names, passed = options.names or list(tasks), 0
    with tempfile.TemporaryDirectory() as scratch:
        rig = Rig(options, Path(scratch))
        for name in names:
            start = time.monotonic()
            has_passed = rig.passes(name, tasks[name])
            passed += has_passed
            verdict = "pass" if has_passed else "FAIL"
            print(f"{verdict} {name} ({time.monotonic() - start:.1f} s)", flush=True)
    print(f"{passed} of {len(names)} passed")


if __name__ == "__main__":
    main()
