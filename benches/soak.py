"""Many clients that hang up at random: no answer may be wrong, and memory may not grow."""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import lane_model
from serving import Json, Server, install, serve

# Where each API puts the text of a whole answer, and a piece of a streamed one.
PLACES = {
    "/v1/chat/completions": ("choices/0/message/content", "choices/0/delta/content"),
    "/v1/completions": ("choices/0/text", "choices/0/text"),
    "/v1/responses": ("output/0/content/0/text", "delta"),
    "/v1/messages": ("content/0/text", "delta/text"),
}
ALLOWED_GROWTH = 1.05


def text_at(record: Json, place: str) -> str:
    value: Any = record
    try:
        for key in place.split("/"):
            value = value[int(key) if key.isdigit() else key]
    except (KeyError, IndexError):
        return ""
    return str(value)


def request(path: str, lane: int, length: int, rng: random.Random) -> Json:
    """All clients' prompts begin alike, so that they share cached state up to their markers."""
    filler = "".join(rng.choices("abcdef ", k=rng.choice([0, 0, 20, 300])))
    text = "Shared. " * rng.choice([1, 20, 60]) + lane_model.marker(lane) + filler + "?"
    bodies: dict[str, Json] = {
        "/v1/completions": {"prompt": text, "max_tokens": length},
        "/v1/responses": {"input": text, "max_output_tokens": length},
    }
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": length}
    return bodies.get(path, chat) | {"stream": rng.random() < 0.7}


def exchange(server: Server, lane: int, rng: random.Random) -> str:
    path, (whole, piece) = rng.choice(list(PLACES.items()))
    length = rng.randint(1, lane_model.LENGTH + 8)
    body, expected = request(path, lane, length, rng), "".join(lane_model.answer(lane)[:length])
    outcome = rng.choices(["completed", "left waiting", "left reading"], [6, 2, 2])[0]
    with closing(server.send(path, body)) as connection:
        if outcome == "left waiting":
            time.sleep(rng.random() * 0.02)
            return outcome
        with connection.getresponse() as response:
            if response.status != 200:
                raise AssertionError(f"{path} gave {response.status}: {response.read()!r}")
            if not body["stream"]:
                outcome, text = "completed", text_at(json.load(response), whole)
            else:
                text, enough = "", rng.randrange(len(expected))
                for line in response:
                    if line.startswith(b"data: {"):
                        text += text_at(json.loads(line[6:]), piece)
                    if outcome == "left reading" and len(text) > enough:
                        expected = expected[: len(text)]
                        break
    if text != expected:
        raise AssertionError(f"{path} answered lane {lane} with {text!r}, not {expected!r}")
    return outcome


def client(server: Server, lane: int, deadline: float) -> Counter[str]:
    rng, outcomes = random.Random(lane), Counter[str]()
    while time.monotonic() < deadline:
        outcomes[exchange(server, lane, rng)] += 1
        time.sleep(rng.random() * 0.5)
    return outcomes


def resident_megabytes(server: Server) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.process.pid)])) / 1024


def fill_word_table(server: Server) -> None:
    """The tokenizer remembers a million tokens of words, and then starts again. The clients' short
    prompts would take much of the run to get there."""
    rng = random.Random(0)
    for _ in range(100):
        message = {"role": "user", "content": "".join(rng.choices("abcdef ", k=20_000))}
        server.fetch("/v1/messages/count_tokens", {"messages": [message]})


def soak(server: Server, seconds: float) -> None:
    fill_word_table(server)
    deadline, memory = time.monotonic() + seconds, []
    with ThreadPoolExecutor(lane_model.LANES) as pool:
        clients = [pool.submit(client, server, lane, deadline) for lane in range(lane_model.LANES)]
        while time.monotonic() < deadline:
            for ended in filter(Future.done, clients):
                if ended.exception():
                    server.process.kill()
                    ended.result()
            memory.append(resident_megabytes(server))
            time.sleep(0.5)
        print(dict(sum((each.result() for each in clients), Counter[str]())))
    time.sleep(1)
    metrics = server.metrics()
    print(metrics)
    fifth = len(memory) // 5
    medians = [statistics.median(memory[part * fifth :][:fifth]) for part in range(5)]
    print("Resident MiB in each fifth of the run:", *(f"{median:.1f}" for median in medians))
    if metrics["requests_active"] or metrics["requests_failed_total"]:
        raise SystemExit("requests failed or are left over")
    # The first fifth fills the caches.
    if medians[-1] > medians[1] * ALLOWED_GROWTH:
        raise SystemExit("memory grew")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("emelex", type=Path, help="the binary")
    parser.add_argument("--seconds", type=float, default=300)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        command = install(arguments.emelex, lane_model.write(scratch / "model"), scratch / "home")
        with serve(command, scratch / "log") as server:
            soak(server, arguments.seconds)


if __name__ == "__main__":
    main()
