"""A tiny model of each family and variant, with its config laid out as its maker's is."""

from dataclasses import dataclass, field

Config = dict[str, object]


@dataclass(frozen=True)
class Case:
    """One model, and how to convert it."""

    config: Config
    mlx: Config | None = None
    """Arguments of `mlx_lm.convert`, if there is to be an MLX form."""
    mlx_config: Config = field(default_factory=dict)
    """Changes to the config of the MLX form, for settings that mlx-lm does not follow."""
    gguf: Config | None = None
    """Arguments of llama.cpp's converter, if there is to be a GGUF form."""
    fused_experts: bool = False
    """Whether the maker stores all experts of a layer in one tensor."""


def affine(bits: int, group: int = 32) -> Config:
    """Arguments for MLX's affine quantization."""
    return {"q_bits": bits, "q_group_size": group}


def model(kind: str, model_class: str, base: Config, **settings: object) -> Config:
    """A config of a text model."""
    head: Config = {"architectures": [model_class], "model_type": kind, "torch_dtype": "bfloat16"}
    return head | base | settings


def wrapped(kind: str, name: str, text: Config, vision: Config, **settings: object) -> Config:
    """A config of a multimodal model."""
    parts: Config = {"text_config": text, "vision_config": vision}
    return model(kind, f"{name}ForConditionalGeneration", parts, **settings)


SMALL: Config = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
EXPERTS: Config = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
YARN: Config = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
VISION: Config = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 16,
    "patch_size": 4,
}

QWEN3_5: Config = SMALL | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, LINEAR, FULL],
    "full_attention_interval": 3,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
        "rope_type": "default",
        "rope_theta": 1000,
        "partial_rotary_factor": 0.25,
    },
}
QWEN3_5_VISION: Config = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "num_position_embeddings": 4,
    "out_hidden_size": 64,
    "patch_size": 2,
}
QWEN3_5_4B: Config = QWEN3_5 | {
    "vocab_size": 248320,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "hidden_act": "silu",
    "eos_token_id": 248044,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
    },
}

GEMMA3: Config = SMALL | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 6,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "query_pre_attn_scalar": 32,
    "sliding_window": 8,
    "tie_word_embeddings": True,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
}
GEMMA4: Config = SMALL | {
    "model_type": "gemma4_text",
    "intermediate_size": 32,
    "layer_types": [SLIDING, FULL],
    "sliding_window": 8,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 64,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e3, "rope_type": "proportional"},
        SLIDING: {"rope_theta": 100.0, "rope_type": "default"},
    },
}
KEYS_AS_VALUES: Config = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_VISION: Config = VISION | {
    "num_key_value_heads": 1,
    "head_dim": 16,
    "position_embedding_size": 4,
}

GPT_OSS: Config = SMALL | {
    "intermediate_size": 32,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "attention_bias": True,
    "layer_types": [SLIDING, FULL],
    "sliding_window": 8,
    "swiglu_limit": 7.0,
    "rope_theta": 150000,
    "rope_scaling": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
}

NEMOTRON_H: Config = SMALL | {
    "layer_norm_epsilon": 1e-5,
    "attention_bias": False,
    "mlp_bias": False,
    "use_bias": False,
    "mamba_proj_bias": False,
    "use_conv_bias": True,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 32,
    "n_groups": 2,
    "conv_kernel": 4,
    "chunk_size": 16,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "n_group": 1,
    "topk_group": 1,
    "num_hidden_layers": 5,
}

LAGUNA: Config = (SMALL | EXPERTS) | {
    "shared_expert_intermediate_size": 32,
    "layer_types": [FULL, SLIDING],
    "mlp_layer_types": ["dense", "sparse"],
    "num_attention_heads_per_layer": [4, 6],
    "sliding_window": 8,
    "gating": True,
    "moe_routed_scaling_factor": 2.5,
    "partial_rotary_factor": 0.5,
    "rope_parameters": {
        FULL: YARN | {"rope_theta": 5e3, "beta_fast": 8.0, "partial_rotary_factor": 0.5},
        SLIDING: {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0},
    },
}


def llama(**settings: object) -> Config:
    """A Llama config."""
    return model("llama", "LlamaForCausalLM", SMALL | {"rope_theta": 500.0}, **settings)


def gemma4(text: Config) -> Config:
    """A Gemma 4 config. mlx-lm takes the size of the vocabulary from the wrapper."""
    return wrapped("gemma4", "Gemma4", GEMMA4 | text, GEMMA4_VISION, vocab_size=64)


LLAMA3: Config = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE: Config = YARN | {
    "rope_type": "longrope",
    "short_factor": [1 + pair / 8 for pair in range(16)],
    "long_factor": [4.0] * 16,
}

CASES: dict[str, Case] = {
    "llama": Case(
        llama(rope_scaling=LLAMA3, tie_word_embeddings=True),
        mlx=affine(4) | {"quant_predicate": "mixed_3_6"},
        gguf={"split_max_tensors": 12, "small_first_shard": True},
    ),
    "llama-biased": Case(
        llama(attention_bias=True, mlp_bias=True, rope_scaling={"type": "linear", "factor": 2.0}),
        gguf={"fuse_qkv": True},
    ),
    "llama-dynamic": Case(llama(rope_scaling={"rope_type": "dynamic", "factor": 2.0})),
    "llama-longrope": Case(llama(rope_scaling=LONGROPE)),
    "qwen2": Case(
        model("qwen2", "Qwen2ForCausalLM", SMALL, head_dim=16, rope_theta=1e3, rope_scaling=YARN),
        mlx={"q_mode": "mxfp8"},
        gguf={},
    ),
    "qwen2-window": Case(
        model("qwen2", "Qwen2ForCausalLM", SMALL, use_sliding_window=True, sliding_window=8)
        | {"max_window_layers": 1}
    ),
    "qwen3": Case(
        model("qwen3", "Qwen3ForCausalLM", SMALL, rope_theta=1e3, tie_word_embeddings=True),
        mlx={"q_mode": "nvfp4"},
        gguf={},
    ),
    "qwen3_moe": Case(
        model("qwen3_moe", "Qwen3MoeForCausalLM", SMALL | EXPERTS, rope_theta=1e3)
        | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        mlx=affine(5),
        gguf={},
    ),
    "qwen3_moe-mixed": Case(
        model("qwen3_moe", "Qwen3MoeForCausalLM", SMALL | EXPERTS, rope_theta=1e3)
        | {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": [0]}
    ),
    "qwen3_5": Case(
        wrapped("qwen3_5", "Qwen3_5", QWEN3_5 | {"tie_word_embeddings": True}, QWEN3_5_VISION)
        | {"tie_word_embeddings": True},
        mlx=affine(4, 64),
        gguf={},
    ),
    "qwen3_5_moe": Case(
        wrapped(
            "qwen3_5_moe",
            "Qwen3_5Moe",
            (QWEN3_5 | EXPERTS)
            | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64}
            | {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "full_attention_interval": 2},
            QWEN3_5_VISION,
        ),
        mlx=affine(4),
        gguf={},
        fused_experts=True,
    ),
    "gemma3": Case(
        wrapped("gemma3", "Gemma3", GEMMA3, VISION, vocab_size=64, mm_tokens_per_image=4),
        mlx=affine(3),
        gguf={},
    ),
    "gemma3-text": Case(
        model("gemma3_text", "Gemma3ForCausalLM", GEMMA3, num_hidden_layers=2, rope_scaling=None)
        | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 20}
        | {"rope_theta": 1e3, "rope_local_base_freq": 100.0},
        mlx=affine(2),
    ),
    "gemma4-edge": Case(
        gemma4(
            {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
            | {"num_attention_heads": 2, "num_key_value_heads": 1}
            | {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True}
        ),
        mlx=affine(4),
        gguf={},
    ),
    "gemma4-experts": Case(
        gemma4(
            KEYS_AS_VALUES
            | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
            | {"moe_intermediate_size": 32}
        ),
        mlx=affine(4),
        gguf={},
        fused_experts=True,
    ),
    "gemma4-unified": Case(
        wrapped(
            "gemma4_unified",
            "Gemma4Unified",
            GEMMA4 | KEYS_AS_VALUES | {"model_type": "gemma4_unified_text"},
            {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
            vocab_size=64,
        ),
        mlx=affine(4, 64),
    ),
    "gpt_oss": Case(
        model("gpt_oss", "GptOssForCausalLM", GPT_OSS)
        | {"quantization_config": {"quant_method": "mxfp4"}},
        mlx=affine(8, 64),
        mlx_config={"rope_scaling": YARN},
        gguf={},
    ),
    "gpt_oss-bf16": Case(model("gpt_oss", "GptOssForCausalLM", GPT_OSS, swiglu_limit=1.0)),
    "mistral": Case(
        model("mistral", "MistralForCausalLM", SMALL, sliding_window=8, rope_theta=1e3),
        mlx={"q_mode": "mxfp4"},
        mlx_config={"sliding_window": None},
    ),
    "mistral3": Case(
        wrapped(
            "mistral3",
            "Mistral3",
            SMALL
            | {
                "model_type": "ministral3",
                "rope_parameters": YARN
                | {"type": "yarn", "rope_theta": 1e3, "original_max_position_embeddings": 16}
                | {"factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
                | {"llama_4_scaling_beta": 0.1},
            },
            VISION | {"model_type": "pixtral", "head_dim": 16},
            tie_word_embeddings=False,
        ),
        mlx=affine(6),
        gguf={},
    ),
    "nemotron_h": Case(
        model("nemotron_h", "NemotronHForCausalLM", NEMOTRON_H, hybrid_override_pattern="ME*M-")
        | {"time_step_limit": [0.0, float("inf")]},
        mlx=affine(4),
    ),
    "nemotron_h-latent": Case(
        model("nemotron_h", "NemotronHForCausalLM", NEMOTRON_H, num_hidden_layers=3)
        | {"layers_block_type": ["mamba", "attention", "moe"], "time_step_limit": [0.2, 0.5]}
        | {"moe_latent_size": 32, "n_group": 4, "topk_group": 2},
        mlx=affine(4),
    ),
    "laguna": Case(model("laguna", "LagunaForCausalLM", LAGUNA), mlx=affine(4)),
    "laguna-capped": Case(
        model("laguna", "LagunaForCausalLM", LAGUNA, gating="per-element")
        | {"moe_router_logit_softcapping": 2.0, "moe_routed_scaling_factor": 1.0}
    ),
}

TRUE_SIZE = Case(
    wrapped("qwen3_5", "Qwen3_5", QWEN3_5_4B, QWEN3_5_VISION | {"out_hidden_size": 2560})
    | {"tie_word_embeddings": True}
)
"""The first four layers of Qwen3.5-4B."""
