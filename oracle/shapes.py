"""Writes a few seeded layers of large models, for benchmarks: shapes.py LLAMA_CPP FOLDER

Each shape becomes a bf16 checkpoint and a Q4_0 file. The vocabulary shrinks with the layers, so
that the output head keeps about its share of the work.
"""

import sys
from pathlib import Path

from cases import QWEN3_5_4B, QWEN3_5_VISION, Case, model, wrapped
from convert import published_recipes, to_gguf
from seeded import write_checkpoint

QWEN3_5 = QWEN3_5_4B | {"vocab_size": 31040}
QWEN3_MOE: dict[str, object] = {
    "vocab_size": 6336,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
}
SHAPES = {
    "qwen3.5-4b": wrapped("qwen3_5", "Qwen3_5", QWEN3_5, QWEN3_5_VISION | {"out_hidden_size": 2560})
    | {"tie_word_embeddings": True},
    "qwen3-30b-a3b": model("qwen3_moe", "Qwen3MoeForCausalLM", QWEN3_MOE, rope_theta=1e6),
}


def main() -> None:
    """Writes every shape."""
    llama_cpp, folder = map(Path, sys.argv[1:])
    for name, config in SHAPES.items():
        write_checkpoint(folder / name, config, published_recipes(Case(config)))
        to_gguf(llama_cpp, folder / name, folder / f"{name}-Q4_0.gguf", {})


if __name__ == "__main__":
    main()
