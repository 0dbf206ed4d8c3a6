"""Writes an oracle's float32 logits: logits.py transformers|mlx MODEL OUT TOKEN..."""

import ctypes
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

# MLX's quantized product is slow on a CPU, so longer prompts use its dequantized weights.
MOST_QUANTIZED_TOKENS = 64


def model_class(config: Any) -> Any:  # noqa: ANN401
    """The transformers class that a config names."""
    import transformers

    return getattr(transformers, config.architectures[0])


def from_transformers(folder: Path, tokens: Sequence[int]) -> NDArray[np.float32]:
    """The logits of every position, by transformers."""
    import torch
    from transformers import AutoConfig

    model, report = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if report["missing_keys"]:
        raise SystemExit(f"{folder} lacks {report['missing_keys']}")
    with torch.no_grad():
        logits = model.eval()(input_ids=torch.tensor([tokens]), use_cache=False).logits
    return np.asarray(logits[0], dtype=np.float32)


def from_mlx(folder: Path, tokens: Sequence[int]) -> NDArray[np.float32]:
    """The logits of every position, by mlx-lm."""
    import mlx.core as mx
    from mlx_lm.utils import dequantize_model, load_model

    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    if len(tokens) > MOST_QUANTIZED_TOKENS:
        model = dequantize_model(model)
    return np.asarray(model(mx.array([list(tokens)]))[0].astype(mx.float32))


def lend_blas_to_mlx() -> None:
    """MLX for Linux comes with an untuned BLAS. PyTorch's, if loaded first, takes its place."""
    import torch

    for library in Path(torch.__file__).parent.glob("lib/libtorch_cpu.so"):
        ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)


def main() -> None:
    """Runs the oracle that the arguments name."""
    name, folder, out, *tokens = sys.argv[1:]
    if len(tokens) > MOST_QUANTIZED_TOKENS:
        lend_blas_to_mlx()
    oracle = {"transformers": from_transformers, "mlx": from_mlx}[name]
    oracle(Path(folder), [int(token) for token in tokens]).tofile(out)


if __name__ == "__main__":
    main()
