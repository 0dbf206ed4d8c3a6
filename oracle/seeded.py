"""Weights from a formula that the Rust tests repeat, so that a checkpoint need not be stored."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

BLOCK = 32


@dataclass(frozen=True)
class Recipe:
    """A tensor of `centre + spread × level / 8`; as bytes, of noise if `spread` is zero."""

    dtype: str
    shape: list[int]
    centre: float
    spread: float


def noise(seed: int, count: int) -> NDArray[np.uint32]:
    """A hash of each index."""
    bits = np.arange(count, dtype=np.uint32) + np.uint32(seed * 0x9E3779B9 % 2**32)
    for factor in (0x7FEB352D, 0x846CA68B):
        bits = (bits ^ bits >> 16) * np.uint32(factor)
    return (bits ^ bits >> 16).astype(np.uint32, copy=False)


def levels(seed: int, count: int) -> NDArray[np.int8]:
    """Integers from -7 to 7 with one of size 8 in every block, which Q4_0 stores exactly."""
    blocks = math.ceil(count / BLOCK)
    values = (noise(2 * seed, blocks * BLOCK) % 15).astype(np.int8).reshape(blocks, BLOCK) - 7
    peak = noise(2 * seed + 1, blocks)
    values[np.arange(blocks), peak % BLOCK] = np.where(peak & BLOCK, 8, -8)
    return values.reshape(-1)[:count]


def make(seed: int, recipe: Recipe) -> torch.Tensor:
    """The tensor that a recipe stands for."""
    count = math.prod(recipe.shape)
    if recipe.spread == 0:
        return torch.from_numpy(noise(seed, count).astype(np.uint8)).reshape(recipe.shape)
    dtype = {"BF16": torch.bfloat16, "F32": torch.float32, "U8": torch.uint8}[recipe.dtype]
    values = torch.from_numpy(levels(seed, count)).float().mul_(recipe.spread / 8)
    return values.add_(recipe.centre).to(dtype).reshape(recipe.shape)


def recipe_for(name: str, shape: list[int], centred_norms: bool) -> Recipe:
    """Weights that keep activations near one, with no norm or bias left at its neutral value."""
    keeps_float32 = name.endswith(("A_log", "e_score_correction_bias"))
    dtype = "F32" if keeps_float32 else "BF16"
    if "norm" in name and name.endswith("weight"):
        size = 0.5 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1.0
        centred = centred_norms and "linear_attn" not in name
        return Recipe(dtype, shape, size - centred, 0.25)
    if name.endswith(("scale", "scalar", ".D")):
        return Recipe(dtype, shape, 1.0, 0.25)
    if name.endswith(("A_log", "dt_bias")):
        return Recipe(dtype, shape, -1.0, 1.0)
    if len(shape) < 2 or name.endswith("bias"):
        return Recipe(dtype, shape, 0.0, 0.125 if keeps_float32 else 0.5)
    inputs = shape[-1] * (2 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1)
    spread = 2.0 ** math.floor(1 - math.log2(inputs) / 2)
    # Rounding may swap two experts that nearly tie. As in a real model, one is a small share.
    if ".experts." in name and "down_proj" in name:
        spread /= 4
    return Recipe(dtype, shape, 0.0, spread)


def write_checkpoint(folder: Path, config: dict[str, object], recipes: dict[str, Recipe]) -> None:
    """Writes the weights, the config and a stand-in tokenizer, which converters insist on."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: make(seed, recipe) for seed, (name, recipe) in enumerate(recipes.items())}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    embedding = next(r for n, r in recipes.items() if ".embed" in n and "vision" not in n)
    words = {f"w{token}": token for token in range(embedding.shape[0])}
    Tokenizer(models.BPE(words, [])).save(str(folder / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
