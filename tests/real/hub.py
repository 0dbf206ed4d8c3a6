"""Kills a real download at ten random points, and checks what it resumes to against the Hub."""

import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = "model.safetensors"
KILLS = 10


def last_record(command):
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def held(home):
    """The bytes of the weights that the transfer's ledger records."""
    ledgers = home.glob(f"models/staging/*/*/files/.{WEIGHTS}.ledger")
    return sum(sum(memoryview(ledger.read_bytes()).cast("Q")) for ledger in ledgers)


def kill_at(command, home, point):
    """Gives the bytes that the download resumed from."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as download:
        records = map(json.loads, download.stdout)
        started = next(record for record in records if record.get("file") == WEIGHTS)
        while held(home) < point:
            assert download.poll() is None, "the download ended before it could be killed"
            time.sleep(0.001)
        download.kill()
    return started["resumed_bytes"]


def check_hashes(folder, commit):
    with urllib.request.urlopen(f"https://huggingface.co/api/models/{REPO}/tree/{commit}") as tree:
        listed = {entry["path"]: entry for entry in json.load(tree)}
    for path in folder.iterdir():
        entry, contents = listed[path.name], path.read_bytes()
        if "lfs" in entry:
            assert hashlib.sha256(contents).hexdigest() == entry["lfs"]["oid"], path
        else:
            blob = b"blob %d\0%b" % (len(contents), contents)
            assert hashlib.sha1(blob).hexdigest() == entry["oid"], path
        print("ok", path.name)


def main(binary, home):
    os.environ["HF_HUB_CACHE"] = str(home / "none")
    emelex = [binary, "--json", "--no-project-config", "--home", home]
    model = last_record([*emelex, "hub", "inspect", REPO])
    assert model["family"] == "llama" and model["fit"]["context_tokens"] == 8192, model
    print(f"ok inspect: about {model['estimated_decode_tokens_per_second']:.0f} tokens/s")

    download = [*emelex, "hub", "download", REPO]
    last = model["download_bytes"] * 2 // 3
    for point in sorted(random.Random(1).sample(range(last), KILLS)):
        before = held(home)
        assert kill_at(download, home, point) == before, "bytes on disk were fetched again"
        assert not subprocess.check_output([*emelex, "models", "list"])
        print(f"ok killed with {held(home)} bytes")
    installed = last_record(download)
    assert installed["id"] == model["id"], installed
    check_hashes(Path(installed["path"]), model["id"].split("@")[1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
