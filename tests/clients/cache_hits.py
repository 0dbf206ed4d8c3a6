"""Against the real binary, the second request of Codex and of Claude Code hits the cache."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import lane_model
from agents import Agents
from serving import KEY, MODEL, Json, Server, install, serve

LEAST_SHARE = 0.95


def check(server: Server, ask: Callable[..., list[Json]], resume: list[str]) -> None:
    assert "".join(lane_model.answer(7)) in str(ask(lane_model.marker(7)))
    before = server.metrics()
    ask("Once more.", *resume)
    requests, prompt, cached = (
        server.metrics()[name] - before[name]
        for name in ("requests_completed_total", "prompt_tokens_total", "cached_tokens_total")
    )
    verdict = f"{ask.__name__}'s second request had {cached:.0f} of {prompt:.0f} tokens cached"
    assert requests == 1 and cached >= LEAST_SHARE * prompt, verdict
    print("ok", verdict)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        command = install(Path(sys.argv[1]), lane_model.write(scratch / "model"), scratch / "store")
        with serve(command, scratch / "log") as server:
            agents = Agents(server.url, KEY, MODEL, scratch)
            check(server, agents.codex, ["resume", "--last"])
            check(server, agents.claude, ["--continue"])


if __name__ == "__main__":
    main()
