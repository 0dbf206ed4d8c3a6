"""Times the commands that load no model, on an empty home and on a large one.

The large one has 10,000 Sessions and 100,000 Knowledge entries, all in one workspace. Their words
follow Zipf's law, so searches meet very common and rare ones. Times are of the whole process.

It needs `apsw` from PyPI, since the SQLite that comes with Python is often too old for the index.
"""

import argparse
import hashlib
import itertools
import json
import random
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import apsw

SESSIONS, ENTRIES, VOCABULARY, RUNS = 10_000, 100_000, 30_000, 7
START_UP = ["--version", "agent", "models list", "memory status", "memory sessions list"]
AT_SCALE = [
    "memory status",
    "memory sessions list",
    "memory sessions list --all --limit 0",
    "memory sessions show 000000001234",
    "memory knowledge list",
    "memory knowledge search w0",
    "memory knowledge search w5000",
    "memory knowledge search w0 w1 w2 w3 w40 w300 w301 w302 w303 w900 w5000 w20000",
    "memory knowledge add timed entry",
]


def fill(path: Path) -> None:
    seeded = random.Random(1)
    words = [f"w{rank}" for rank in range(VOCABULARY)]
    weights = list(itertools.accumulate(1 / (rank + 1) for rank in range(VOCABULARY)))

    def sentence() -> str:
        return " ".join(seeded.choices(words, cum_weights=weights, k=20))

    def insert(table: str, *values: object) -> None:
        db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", values)

    with apsw.Connection(str(path)) as db:
        for number in range(SESSIONS):
            name, digest = f"{number:012}", b""
            insert("sessions", name, 1, "local:model", sentence()[:60], 6, 6, number, number)
            insert("session_settings", name, json.dumps({"system": "x" * 3000}))
            for position, role in enumerate(["user", "assistant"] * 3):
                text = json.dumps({"role": role, "parts": [{"type": "text", "text": sentence()}]})
                digest = hashlib.sha256(digest + text.encode()).digest()
                insert("messages", name, position, text, digest, number)
        for number in range(2, ENTRIES + 1):
            key, text = f"key-{number}", sentence()
            insert("knowledge", number, 1, key, 1, 0, number)
            insert("knowledge_versions", number, 1, text, None, number)
            insert("knowledge_index (rowid, key, text)", (1 << 32) + number, key, text)


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emelex", type=Path, default="target/release/emelex")
    emelex = parser.parse_args().emelex.resolve()
    with tempfile.TemporaryDirectory() as home:

        def milliseconds(line: str) -> tuple[float, float]:
            start, used = time.perf_counter(), processor_seconds()
            command = [str(emelex), "--home", home, *line.split()]
            subprocess.run(command, cwd=home, check=True, capture_output=True)
            return 1000 * (time.perf_counter() - start), 1000 * (processor_seconds() - used)

        def report(size: str, lines: list[str]) -> None:
            for line in lines:
                runs = [milliseconds(line) for _ in range(RUNS)]
                elapsed, processor = map(statistics.median, zip(*runs, strict=True))
                print(f"| {size} | `{line}` | {elapsed:.1f} | {processor:.1f} |")

        print("| Home | Command | Elapsed, ms | Processor, ms |\n|---|---|---|---|")
        milliseconds("memory knowledge add first entry")
        report("new", START_UP)
        fill(Path(home, "memory/memory.db"))
        report("large", AT_SCALE)


if __name__ == "__main__":
    main()
