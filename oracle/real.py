"""Fills a folder with the models that the rig's tests compare on: real.py FOLDER"""

import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download

from cases import TRUE_SIZE, affine
from convert import published_recipes, to_mlx
from seeded import write_checkpoint

SMOL = "SmolLM2-135M-Instruct"


def download(target: Path) -> None:
    """Fetches SmolLM2's runtime files."""
    patterns = ["*.json", "model.safetensors"]
    snapshot_download(f"HuggingFaceTB/{SMOL}", local_dir=target, allow_patterns=patterns)


def true_size(target: Path) -> None:
    """Converts seeded weights in the shape of Qwen3.5-4B."""
    with tempfile.TemporaryDirectory(dir=target.parent) as source:
        write_checkpoint(Path(source), TRUE_SIZE.config, published_recipes(TRUE_SIZE))
        to_mlx(Path(source), target, affine(4, 64))


def provide(target: Path, make: Callable[[Path], None]) -> None:
    """Makes a folder unless it is there. An interrupted run leaves none."""
    if not target.exists():
        partial = target.with_name("partial")
        shutil.rmtree(partial, ignore_errors=True)
        make(partial)
        partial.rename(target)


def main() -> None:
    """Makes whichever models are missing."""
    folder = Path(sys.argv[1])
    provide(folder / SMOL, download)
    provide(folder / "SmolLM2-135M-mlx", lambda out: to_mlx(folder / SMOL, out, affine(4, 64)))
    provide(folder / "Qwen3.5-4B-mlx", true_size)


if __name__ == "__main__":
    main()
