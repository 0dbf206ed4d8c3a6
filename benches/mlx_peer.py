"""Times the MLX backend beside mlx-lm, in turns: mlx_peer.py EMELEX MODEL [PROMPT OUTPUT ROUNDS]"""

import json
import statistics
import subprocess
import sys
import time

import mlx.core as mx
from mlx_lm import load
from mlx_lm.generate import generate_step
from mlx_lm.sample_utils import make_sampler


def main() -> None:
    emelex, name, *sizes = sys.argv[1:]
    prompt, output, rounds = map(int, sizes or ["16", "8", "1"])
    folder = subprocess.check_output([emelex, "models", "path", name], text=True).strip()
    model = load(folder)[0]

    def ours() -> tuple[float, float]:
        flags = [f"--prompt-tokens={prompt}", f"--output-tokens={output}", "--repetitions=1"]
        command = [emelex, "--json", "--device", "mlx", "bench", "--model", name, *flags]
        record = json.loads(subprocess.check_output(command).splitlines()[-1])
        return record["prefill_tokens_per_second"], record["decode_tokens_per_second"]

    def theirs() -> tuple[float, float]:
        sampler = make_sampler(temp=0.7, top_p=0.95, top_k=40)
        tokens, times = mx.random.randint(0, 1000, [prompt]), [time.perf_counter()]
        for _ in generate_step(tokens, model, max_tokens=output + 1, sampler=sampler):
            times.append(time.perf_counter())
        mx.synchronize()
        return prompt / (times[1] - times[0]), output / (times[-1] - times[1])

    theirs()  # `emelex bench` warms up too.
    runs = [(ours(), theirs()) for _ in range(rounds)]
    for index, work in enumerate(["prefill", "decode"]):
        own, peer = (statistics.median(run[side][index] for run in runs) for side in (0, 1))
        print(f"{work}: Emelex {own:.2f}, mlx-lm {peer:.2f} tokens a second ({own / peer:.2f}x)")


if __name__ == "__main__":
    main()
