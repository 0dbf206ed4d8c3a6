"""Runs Codex and Claude Code against a server, with nothing of the user's in reach."""

import json
import os
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from serving import Json


@dataclass
class Agents:
    url: str
    key: str
    model: str
    scratch: Path

    def __post_init__(self) -> None:
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            raise SystemExit("agents run only where loopback is the one network; use .ci/clients")
        self.work, self.home = self.scratch / "work", self.scratch / "home"
        self.work.mkdir()
        self.home.mkdir()

    def codex_provider(self) -> str:
        return (
            f'{{name="Emelex", base_url="{self.url}/v1", model_catalog_url="{self.url}/v1/models",'
            'env_key="EMELEX_API_KEY", wire_api="responses"}'
        )

    def path(self) -> str:
        return f"{Path(shutil.which('node') or '').parent}:/usr/bin:/bin"

    def codex(self, prompt: str, *flags: str) -> list[Json]:
        provider = self.codex_provider()
        command = ["codex", "exec", "--json", "--skip-git-repo-check", "-s", "workspace-write"]
        command += ["-c", "model_provider=emelex", "-c", f"model_providers.emelex={provider}"]
        command += ["-m", self.model, *flags, "-"]
        return self.run(command, prompt, [f"EMELEX_API_KEY={self.key}"])

    def claude(self, prompt: str, *flags: str) -> list[Json]:
        command = ["claude", "-p", "--output-format", "stream-json", "--verbose"]
        command += ["--model", self.model, "--allowedTools", "Bash(echo *)", *flags]
        variables = [f"ANTHROPIC_BASE_URL={self.url}", f"ANTHROPIC_API_KEY={self.key}"]
        return self.run(command, prompt, variables)

    def run(self, command: list[str], prompt: str, variables: list[str]) -> list[Json]:
        program = Path(os.environ[f"EMELEX_CLIENTS_{command[0].upper()}"])
        bare = ["env", "-i", f"HOME={self.home}", f"PATH={self.path()}", *variables, str(program)]
        done = subprocess.run(
            bare + command[1:],
            input=prompt,
            cwd=self.work,
            capture_output=True,
            encoding="utf-8",
            timeout=300,
        )
        if done.returncode != 0:
            raise SystemExit(f"{command[0]} failed:\n{done.stdout}\n{done.stderr}")
        return [json.loads(line) for line in done.stdout.splitlines()]
