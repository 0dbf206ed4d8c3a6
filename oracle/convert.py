"""Lays a case out as its maker would, and converts it with the tools of MLX and llama.cpp."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from mlx_lm import convert
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from cases import Case
from logits import model_class
from seeded import Recipe, recipe_for


def published_recipes(case: Case) -> dict[str, Recipe]:
    """Every tensor that transformers saves for a case, and those that makers add."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(case.config))
        config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = model_class(config)(config)
    tensors = model.state_dict()
    for tied in model.all_tied_weights_keys:
        del tensors[tied]
    if not case.fused_experts:
        tensors = revert_weight_conversion(model, tensors)
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    if config.model_type.startswith("qwen3_5"):
        shapes["mtp.norm.weight"] = [config.text_config.hidden_size]
    centred = config.model_type.startswith(("qwen3_5", "gemma3"))
    recipes = {}
    for name, shape in shapes.items():
        if "quantization_config" in case.config and name.endswith("_proj"):
            blocks = [shape[0], shape[2], shape[1] // 32]
            recipes[f"{name}_blocks"] = Recipe("U8", [*blocks, 16], 0.0, 0.0)
            recipes[f"{name}_scales"] = Recipe(
                "U8", blocks, 120.5 if "down" in name else 122.5, 1.0
            )
        else:
            recipes[name] = recipe_for(name, shape, centred)
    return recipes


def unpack_mxfp4(folder: Path) -> None:
    """Decodes gpt-oss's experts in place, with the routine that transformers uses on loading."""
    config = json.loads((folder / "config.json").read_text())
    if config.pop("quantization_config", None) is None:
        return
    tensors = load_file(folder / "model.safetensors")
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        packed = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(*packed).contiguous()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def to_mlx(source: Path, target: Path, arguments: dict[str, object]) -> None:
    """Runs `mlx_lm convert -q`."""
    settings: dict[str, object] = {"q_bits": None, "q_group_size": None}
    convert(str(source), str(target), quantize=True, **(settings | arguments))


def to_gguf(
    llama_cpp: Path, source: Path, target: Path, arguments: dict[str, object], head: bool = False
) -> None:
    """Runs llama.cpp's converter without a vocabulary, storing matrices as Q4_0."""
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    def matrix_type(_model: object, _name: str, stored: str, _layer: int, rank: int) -> object:
        is_matrix = rank > 1 and stored.endswith(".weight") and "conv1d" not in stored
        return gguf.GGMLQuantizationType.Q4_0 if is_matrix else False

    def no_vocabulary(model: Any) -> None:  # noqa: ANN401
        model.gguf_writer.add_tokenizer_model("none")
        size = model.hparams["vocab_size"]
        model.gguf_writer.add_key_value(
            f"{model.gguf_writer.arch}.vocab_size", size, gguf.GGUFValueType.UINT32
        )

    architecture = get_model_architecture(ModelBase.load_hparams(source, False), ModelType.TEXT)
    converter = get_model_class(architecture)
    converter.no_mtp = not head
    model = converter(source, gguf.LlamaFileType.MOSTLY_Q4_0, target, eager=True, **arguments)
    model = getattr(model, "impl", model)
    model.tensor_force_quant = matrix_type.__get__(model)
    model.set_vocab = no_vocabulary.__get__(model)
    model.write()
