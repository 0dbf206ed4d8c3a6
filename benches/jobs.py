"""How soon the end of a local job is noticed, and what waiting costs. Usage: jobs.py BINARY"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/workflows"))
from scripted import DONE, Place, Turn, call, endpoint

JOBS = 30
IDLE_SECONDS = 10


def one_after_another(binary: str, root: Path) -> None:
    def decide(prompt: str) -> Turn:
        if f"Job j{JOBS} " in prompt:
            return [DONE]
        command = f"sleep {random.uniform(0.3, 0.5)}; date +%s.%N >end"
        return [call("start_job", command=command), "Waiting."]

    place = Place(binary, root, endpoint(decide))
    process = place.start("loop", "go", "--init-git", "--max-iterations", str(JOBS + 1))
    noticed, resumed = [], []
    assert process.stdout
    for event in map(json.loads, process.stdout):
        if event["type"] == "job" and event["state"] == "completed":
            end = float((place.work / "end").read_text())
            noticed.append(time.time() - end)
        elif event["type"] == "iteration_started" and noticed:
            resumed.append(time.time() - end)
    assert process.wait() == 0 and len(noticed) == JOBS
    for name, delays in [("its event", noticed), ("the next turn", resumed)]:
        median, most = statistics.median(delays) * 1000, max(delays) * 1000
        print(f"From a job's last command to {name}: median {median:.0f} ms, most {most:.0f} ms")


def idle(binary: str, root: Path) -> None:
    turn: Turn = [call("start_job", command=f"sleep {IDLE_SECONDS + 2}"), "Waiting."]
    place = Place(binary, root, endpoint(lambda _: turn))
    process = place.start("exec", "go", "--init-git")
    assert process.stdout
    next(line for line in process.stdout if '"waiting"' in line)

    def status() -> list[str]:
        return Path(f"/proc/{process.pid}/stat").read_text().split()

    before = sum(map(int, status()[13:15]))
    time.sleep(IDLE_SECONDS)
    share = (sum(map(int, status()[13:15])) - before) / os.sysconf("SC_CLK_TCK") / IDLE_SECONDS
    megabytes = int(status()[23]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    print(f"Waiting takes {share:.1%} of a core and {megabytes:.0f} MB")
    process.communicate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        one_after_another(sys.argv[1], Path(scratch) / "a")
        idle(sys.argv[1], Path(scratch) / "b")
