"""Times Emelex beside llama.cpp and ik_llama.cpp on the CPU, and prints a Markdown table.

The engines take turns within each round, and the hardware's limits are measured in every round too,
because a machine's speed drifts. Figures are medians over the rounds, in tokens per second.
"""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict
from typing import Any


def output(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def emelex(options: argparse.Namespace, *flags: str) -> list[dict[str, Any]]:
    command = [options.emelex, "--json", "--device", "cpu", "--threads", options.threads, "bench"]
    return [json.loads(line) for line in output([*command, *flags]).splitlines()]


def time_emelex(options: argparse.Namespace, model: str) -> dict[str, float]:
    rates = {}
    for phase, prompt, generated in [("prefill", "512", "0"), ("decode", "0", options.tokens)]:
        flags = ["--prompt-tokens", prompt, "--output-tokens", generated, "--repetitions", "1"]
        rates[phase] = emelex(options, "--model", model, *flags)[-1][f"{phase}_tokens_per_second"]
    return rates


def time_peer(options: argparse.Namespace, peer: list[str], gguf: str) -> dict[str, float]:
    sizes = ["-p", "512", "-n", options.tokens, "-r", "1"]
    runs = json.loads(output([*peer, "-m", gguf, "-t", options.threads, *sizes, "-o", "json"]))
    return {"prefill" if run["n_prompt"] else "decode": run["avg_ts"] for run in runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emelex", default="target/release/emelex")
    parser.add_argument("--llama-bench", required=True, help="llama.cpp's, built natively")
    parser.add_argument("--ik-bench", help="ik_llama.cpp's llama-bench, built natively")
    parser.add_argument("--threads", required=True)
    parser.add_argument("--tokens", default="64", help="tokens to decode")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("models", nargs="+", metavar="MODEL=GGUF", help="ours, and the peers' file")
    options = parser.parse_args()
    peers = {"llama.cpp": [options.llama_bench, "-fa", "1"]}
    if options.ik_bench:
        peers["ik_llama.cpp"] = [options.ik_bench, "-fa", "1", "-rtr", "1"]

    rates: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    limits: dict[str, list[float]] = defaultdict(list)
    for _ in range(options.rounds):
        for key, value in emelex(options, "--limits")[-1].items():
            if key.endswith("_per_second"):
                limits[key].append(value)
        for model, _, gguf in (pair.partition("=") for pair in options.models):
            found = {"Emelex": time_emelex(options, model)}
            found |= {name: time_peer(options, peer, gguf) for name, peer in peers.items()}
            for engine, phases in found.items():
                for phase, rate in phases.items():
                    rates[model, phase][engine].append(rate)

    print(f"| Model | Work | Emelex | {' | '.join(peers)} |\n{'|---' * (3 + len(peers))}|")
    for (model, phase), engines in rates.items():
        ours, *theirs = (statistics.median(values) for values in engines.values())
        cells = " | ".join(f"{rate:,.1f} ({ours / rate:.2f}x)" for rate in theirs)
        print(f"| {model} | {phase} | {ours:,.1f} | {cells} |")
    for key, values in limits.items():
        print(f"\n{key}: {statistics.median(values):.3g}")


if __name__ == "__main__":
    main()
