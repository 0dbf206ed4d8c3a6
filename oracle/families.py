"""Makes the fixtures of the parity tests: families.py LLAMA_CPP_SOURCE [CASE...]"""

import json
import shutil
import sys
import tempfile
from dataclasses import astuple
from pathlib import Path

from cases import CASES, Case
from convert import published_recipes, to_gguf, to_mlx, unpack_mxfp4
from logits import from_mlx, from_transformers
from seeded import noise, write_checkpoint

FIXTURES = Path(__file__).parent.parent / "crates/architectures/tests/fixtures"
TOKENS = [int(bits % 64) for bits in noise(1, 40)]


def write_fixture(case: Case, out: Path, llama_cpp: Path, scratch: Path) -> None:
    """Writes a case's recipes, its converted forms, and each oracle's logits."""
    recipes = published_recipes(case)
    lines = [json.dumps([name, *astuple(recipe)]) for name, recipe in recipes.items()]
    (out / "tensors.jsonl").write_text("\n".join(lines) + "\n")
    (out / "config.json").write_text(json.dumps(case.config) + "\n")

    if case.mlx is not None:
        write_checkpoint(scratch / "for-mlx", case.config | case.mlx_config, recipes)
        to_mlx(scratch / "for-mlx", scratch / "mlx", case.mlx)
        (out / "mlx").mkdir()
        for name in ("config.json", "model.safetensors"):
            shutil.copy(scratch / "mlx" / name, out / "mlx")
        from_mlx(out / "mlx", TOKENS).tofile(out / "mlx.f32")

    write_checkpoint(scratch / "source", case.config, recipes)
    if case.gguf is not None:
        (out / "gguf").mkdir()
        to_gguf(llama_cpp, scratch / "source", out / "gguf/model.gguf", case.gguf)
    unpack_mxfp4(scratch / "source")
    from_transformers(scratch / "source", TOKENS).tofile(out / "transformers.f32")


def main() -> None:
    """Writes the named cases, or all."""
    llama_cpp, *names = sys.argv[1:]
    for name in names or CASES:
        print(f"== {name}", flush=True)
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        (FIXTURES / name).mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            write_fixture(CASES[name], FIXTURES / name, Path(llama_cpp), Path(scratch))


if __name__ == "__main__":
    main()
