"""Times speculation, batching, the disk cache and starting up, and measures memory. Linux only.

Each line gives a median of ours, a median of what it is compared with, and their ratio. The two
sides take turns, and every request goes to a new process, so that nothing is learnt between them.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from agent_trace import TRACE, turns
from serving import MODEL, Json, Server, install, serve

PROSE = [
    "Explain to a newcomer why the sky is blue, and why sunsets are red.",
    "Write a short story about a lighthouse keeper who finds a letter.",
    "What should I think about before moving to another country?",
    "Describe how bread was made in a medieval village.",
    "Write a letter that thanks a teacher, twenty years later.",
    "Why did the Roman Republic become an empire?",
    "Tell me what makes a good scientific experiment.",
    "Review an imaginary film about a chess player.",
    "How do vaccines train the immune system?",
]
LONG_CONVERSATION = 6000
PEER_FLAGS = ["-fa", "on", "-c", "512", "-np", "1", "--jinja", "--no-warmup"]


@dataclass
class Bench:
    scratch: Path
    ours: list[str | Path]
    peer: list[str | Path]
    rounds: int

    def configure(self, speculation: bool = True, cache: bool = False) -> None:
        settings = f"speculation = {speculation}\nprompt_cache = {cache}\n".lower()
        (self.scratch / "home/config.toml").write_text(f"[inference]\n{settings}")

    def decode_rate(self, text: str, max_tokens: int, speculation: bool) -> float:
        self.configure(speculation)
        with serve(self.ours, self.scratch / "log") as server:
            ask(server, [user(text)], max_tokens)
            metrics = server.metrics()
        return (metrics["completion_tokens_total"] - 1) / metrics["decode_seconds_total"]

    def speculate(self, texts: list[str], max_tokens: int) -> None:
        def pair(index: int, text: str) -> list[float]:
            order = (True, False) if index % 2 else (False, True)
            rates = {on: self.decode_rate(text, max_tokens, on) for on in order}
            return [rates[True], rates[False]]

        report("tokens a second", (pair(*each) for each in enumerate(texts)))

    def rewriting(self) -> None:
        edit = "Here is {name}:\n```python\n{source}```\nIn it, {edit}. Reply with the whole file."
        self.speculate([edit.format(**task) for task in TRACE["task"][: self.rounds]], 400)

    def prose(self) -> None:
        self.speculate(PROSE[: 3 * self.rounds], 128)

    def streams(self) -> None:
        def rate(streams: int) -> float:
            command = [*self.ours[: self.ours.index("serve")], "--json", "bench", "--model", MODEL]
            command += ["--prompt-tokens", "40", "--output-tokens", "128", "--repetitions", "1"]
            output = subprocess.check_output([*command, "--concurrency", str(streams)])
            return float(json.loads(output.splitlines()[-1])["decode_tokens_per_second"])

        report("tokens a second", ([rate(8), rate(1)] for _ in range(self.rounds)))

    def start(self) -> None:
        self.configure(cache=True)
        sides = (self.ours, self.peer)
        times = ([self.first_token(side, [user("Hello")])[0] for side in sides] for _ in range(5))
        report("seconds", times)

    def restart(self) -> None:
        """The second process also has a new message to read. Both times include starting."""
        self.configure(cache=True)
        messages, cache = self.long_conversation(), self.scratch / "home/cache/prompts"
        shutil.rmtree(cache, ignore_errors=True)
        cold, cold_peak, usage = self.first_token(self.ours, messages)
        messages += [{"role": "assistant", "content": "Yes."}, user("Which file came first?")]
        warm = [self.first_token(self.ours, messages) for _ in range(self.rounds)]
        report("seconds", ([seconds, cold] for seconds, _, _ in warm))
        print(f"  cold: {usage}\n  restarted: {warm[0][2]}")
        state, weights = (size(folder) for folder in (cache, self.scratch / "home/models"))
        peak = max(cold_peak, *(peak for _, peak, _ in warm))
        print(f"  peak memory beyond weights and state: {(peak - weights - state) / 1e6:.0f} MB")

    def long_conversation(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": TRACE["system"]}]
        with serve(self.ours, self.scratch / "log") as server:
            for turn in [*turns()] * 3:
                messages.append(user(turn.text))
                count = server.fetch("/v1/messages/count_tokens", {"messages": messages})
                if json.loads(count)["input_tokens"] >= LONG_CONVERSATION:
                    break
                messages.append({"role": "assistant", "content": "I have read it."})
        return messages

    def first_token(
        self, command: list[str | Path], messages: list[Json]
    ) -> tuple[float, int, Json]:
        """The seconds from starting a server to its first token, its peak memory, and the usage."""
        start = time.monotonic()
        with serve(command, self.scratch / "log") as server:
            usage = ask(server, messages, 1)["usage"]
            seconds = time.monotonic() - start
            status = Path(f"/proc/{server.process.pid}/status").read_text()
        return seconds, 1024 * int(status.partition("VmHWM:")[2].split()[0]), usage


WORK: dict[str, Callable[[Bench], None]] = {
    work.__name__: work
    for work in (Bench.rewriting, Bench.prose, Bench.streams, Bench.restart, Bench.start)
}


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def ask(server: Server, messages: list[Json], max_tokens: int) -> Json:
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
    reply: Json = json.loads(server.fetch("/v1/chat/completions", body))
    return reply


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def report(unit: str, pairs: Iterable[list[float]]) -> None:
    measured = list(pairs)
    ours, other = (statistics.median(side) for side in zip(*measured, strict=True))
    ratios = sorted(b / a if unit == "seconds" else a / b for a, b in measured)
    spread = f"from {ratios[0]:.2f} to {ratios[-1]:.2f}"
    print(f"{ours:.3g} against {other:.3g} {unit}: {statistics.median(ratios):.2f}x, {spread}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("emelex", type=Path, help="the binary")
    parser.add_argument("llama_server", type=Path, help="a natively built llama-server")
    parser.add_argument("gguf", type=Path, help="the model")
    parser.add_argument("--checkpoint", type=Path, help="what Emelex runs instead of the GGUF file")
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--threads", default=str(os.cpu_count()))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    threads = ["--threads", arguments.threads]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ours = install(arguments.emelex, arguments.checkpoint or arguments.gguf, scratch / "home")
        peer = [arguments.llama_server, "-m", arguments.gguf, *threads, *PEER_FLAGS]
        bench = Bench(scratch, [ours[0], *threads, *ours[1:]], peer, arguments.rounds)
        for work in arguments.only:
            print(work, end=": ", flush=True)
            WORK[work](bench)


if __name__ == "__main__":
    main()
