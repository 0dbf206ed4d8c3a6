"""Makes the fixtures of the draft heads' tests: heads.py LLAMA_CPP_SOURCE

The weights have the names that Qwen publishes, and run in transformers' own MtpLayer.
"""

import json
import sys
import tempfile
from dataclasses import astuple
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.modeling_layers import MtpLayer

from cases import CASES
from convert import published_recipes, to_gguf
from families import FIXTURES, TOKENS
from logits import model_class
from seeded import Recipe, recipe_for, write_checkpoint

# The last tokens, for which the head reads its own features.
CHAINED = 3
RENAMED = {
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
    "mtp.fc": "eh_proj",
    "mtp.layers.0": "mtp_block",
    "mtp.norm": "post_norm",
}


def recipes_with_head(name: str) -> dict[str, Recipe]:
    """A case's tensors, and a head whose layer is like the model's last."""
    recipes = published_recipes(CASES[name])
    last = max(key.partition("self_attn")[0] for key in recipes if "self_attn" in key)
    layer = {k.replace(last, "mtp.layers.0."): r for k, r in recipes.items() if k.startswith(last)}
    (hidden,) = recipes["mtp.norm.weight"].shape
    shapes = {f"mtp.pre_fc_norm_{side}.weight": [hidden] for side in ("embedding", "hidden")}
    shapes["mtp.fc.weight"] = [hidden, 2 * hidden]
    return recipes | layer | {key: recipe_for(key, shape, True) for key, shape in shapes.items()}


def head_logits(folder: Path) -> torch.Tensor:
    """The head's logits after each token but the first."""
    model = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    text = model.eval().model.language_model
    head = MtpLayer(text.config, type(text.layers[-1]), type(text.norm), len(text.layers) - 1)
    stored = load_file(folder / "model.safetensors").items()
    renamed = RENAMED.items()
    head.load_state_dict(
        {k.replace(old, new): w for k, w in stored for old, new in renamed if k.startswith(old)}
    )

    tokens = torch.tensor([TOKENS])
    features = text(input_ids=tokens[:, : -CHAINED - 1], use_cache=False).last_hidden_state
    for _ in range(CHAINED + 1):
        count = features.shape[1]
        embeddings = text.embed_tokens(tokens[:, 1 : count + 1])
        turns = text.rotary_emb(embeddings, torch.arange(1, count + 1).expand(3, 1, count))
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        own = head.eval()(embeddings, features, turns, mask, None, None)
        features = torch.cat([features, own[:, -1:]], dim=1)
    logits: torch.Tensor = model.lm_head(own)[0]
    return logits


def main() -> None:
    """Writes each family's recipes and logits, and the dense one as a GGUF file."""
    torch.set_grad_enabled(False)
    out = FIXTURES / "heads"
    out.mkdir(exist_ok=True)
    for name in ("qwen3_5", "qwen3_5_moe"):
        recipes = recipes_with_head(name)
        lines = [json.dumps([key, *astuple(recipe)]) for key, recipe in recipes.items()]
        (out / f"{name}.jsonl").write_text("\n".join(lines) + "\n")
        with tempfile.TemporaryDirectory() as scratch:
            write_checkpoint(Path(scratch), CASES[name].config, recipes)
            np.asarray(head_logits(Path(scratch)), dtype=np.float32).tofile(out / f"{name}.f32")
            if name == "qwen3_5":
                to_gguf(Path(sys.argv[1]), Path(scratch), out / f"{name}.gguf", {}, head=True)


if __name__ == "__main__":
    main()
