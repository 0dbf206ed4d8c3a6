"""A tiny llama checkpoint whose answer shows whose state it was computed from.

A prompt that holds `<lane7>` is answered `[7.0][7.1]...`. The position in the answer follows from
the last token, but the lane reaches it only through attention to the marker.
"""

import json
import struct
from array import array
from pathlib import Path

LANES = 64
LENGTH = 32
HIDDEN = 128
START, END = "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

Entries = dict[tuple[int, int], float]


def marker(lane: int) -> str:
    return f"<lane{lane}>"


def answer(lane: int) -> list[str]:
    return [f"[{lane}.{position}]" for position in range(LENGTH)]


def write(folder: Path) -> Path:
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    symbols = [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]
    words = [word for lane in range(LANES) for word in answer(lane)]
    added = [START, END, *map(marker, range(LANES)), *words]
    ids = {token: index for index, token in enumerate(symbols + added)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    files = {
        "config.json": {
            "model_type": "llama",
            "hidden_size": HIDDEN,
            "intermediate_size": HIDDEN,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "head_dim": LANES,
            "vocab_size": len(ids),
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000.0,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": False,
        },
        "tokenizer_config.json": {"eos_token": END, "chat_template": TEMPLATE},
        "tokenizer.json": {
            "added_tokens": [
                {"id": ids[token], "content": token, "special": token in (START, END), **flags}
                for token in added
            ],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": {s: ids[s] for s in symbols}, "merges": []},
        },
    }
    folder.mkdir()
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    (folder / "model.safetensors").write_bytes(weights(ids))
    return folder


def weights(ids: dict[str, int]) -> bytes:
    """The first dimensions stand for the lanes, and the rest for the position that comes next."""
    dimension = dict.fromkeys(ids.values(), LANES)
    head: Entries = {(ids[END], LANES + LENGTH): 50.0}
    for lane in range(LANES):
        dimension[ids[marker(lane)]] = lane
        for position, word in enumerate(answer(lane)):
            dimension[ids[word]] = LANES + position + 1
            head[ids[word], LANES + position] = 50.0
            head[ids[word], lane] = 10.0
    lanes: Entries = {(lane, lane): 2.0 for lane in range(LANES)}
    matrices: dict[str, tuple[int, int, Entries]] = {
        "model.embed_tokens": (len(ids), HIDDEN, dict.fromkeys(dimension.items(), 1.0)),
        "lm_head": (len(ids), HIDDEN, head),
        "model.layers.0.self_attn.q_proj": (LANES, HIDDEN, {}),
        "model.layers.0.self_attn.k_proj": (LANES, HIDDEN, {}),
        "model.layers.0.self_attn.v_proj": (LANES, HIDDEN, lanes),
        "model.layers.0.self_attn.o_proj": (HIDDEN, LANES, lanes),
        **{f"model.layers.0.mlp.{n}_proj": (HIDDEN, HIDDEN, {}) for n in ("gate", "up", "down")},
    }
    tensors = {
        name: ([rows, columns], [entries.get(divmod(i, columns), 0) for i in range(rows * columns)])
        for name, (rows, columns, entries) in matrices.items()
    }
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{norm}"] = ([HIDDEN], [1.0] * HIDDEN)

    index, data = {}, b""
    for name, (shape, values) in tensors.items():
        start, data = len(data), data + array("f", values).tobytes()
        offsets = [start, len(data)]
        index[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
    header = json.dumps(index).encode()
    return struct.pack("<Q", len(header)) + header + data
