//! What is known from a config alone.

use emelex_architectures::{Model, SHAPES, shape_config};
use emelex_plan::{Float, Format};
use serde_json::{Value, json};

use crate::compare::{EXACT, reference_logits, worst_error};
use crate::fixture::{Draft, cases_with, expected, folder, load, read_config, tokens};

fn changed(case: &str, changes: &Value) -> Value {
    let mut config = read_config(&folder(case));
    let text =
        if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
    text.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

#[test]
fn a_config_predicts_the_memory_of_its_checkpoint() {
    let published = cases_with("tensors.jsonl")
        .into_iter()
        .map(|case| (read_config(&folder(&case)), Draft::published(&case).load(), case));
    let converted = cases_with("mlx")
        .into_iter()
        .map(|case| (folder(&case).join("mlx"), case))
        .map(|(mlx, case)| (read_config(&mlx), load(&mlx), case));
    for (config, loaded, case) in published.chain(converted) {
        let [predicted, actual] =
            [Model::from_config(&config), loaded].map(|model| model.unwrap().plan.footprint());
        assert!(
            predicted.weights.abs_diff(actual.weights) <= actual.weights / 50,
            "{case}: {predicted:?} {actual:?}"
        );
        assert_eq!(predicted.state(1000), actual.state(1000), "{case}");
    }
}

#[test]
fn unsupported_settings_are_refused_by_name() {
    let refusals = [
        ("llama", json!({"model_type": "mamba"}), "\"mamba\" is not supported"),
        ("mistral3", json!({"model_type": "mistral4"}), "\"mistral4\" is not supported"),
        (
            "qwen3",
            json!({"architectures": ["Qwen3ForSequenceClassification"]}),
            "does not generate text",
        ),
        ("llama", json!({"rope_scaling": {"rope_type": "spiral"}}), "RoPE type \"spiral\""),
        ("qwen3_5", json!({"rope_parameters": {"type": "spiral"}}), "RoPE type \"spiral\""),
        (
            "laguna",
            json!({"rope_parameters": {"full_attention": {}}}),
            "nothing for sliding_attention",
        ),
        ("llama", json!({"rope_scaling": {"rope_type": "linear"}}), "`factor` is missing"),
        ("llama", json!({"hidden_act": "xielu"}), "`hidden_act` = \"xielu\""),
        ("llama", json!({"hidden_size": null}), "`hidden_size` is missing"),
        ("llama", json!({"num_hidden_layers": 1e9}), "`num_hidden_layers` must be"),
        ("qwen3_moe", json!({"num_hidden_layers": 2048, "num_experts": 2048}), "any real model"),
        ("llama", json!({"num_key_value_heads": 3}), "does not divide"),
        ("llama", json!({"quantization_config": {"quant_method": "awq"}}), "\"awq\""),
        ("llama", json!({"quantization": {"bits": 7, "group_size": 64}}), "7-bit"),
        ("gemma3", json!({"attn_logit_softcapping": 50.0}), "`attn_logit_softcapping`"),
        (
            "gpt_oss",
            json!({"layer_types": ["chunked_attention", "full_attention"]}),
            "chunked_attention",
        ),
        ("gemma4-edge", json!({"num_kv_shared_layers": 4}), "no cache to share"),
        ("nemotron_h", json!({"hybrid_override_pattern": "M?"}), "\"?\""),
    ];
    for (case, changes, cause) in refusals {
        let message = Model::from_config(&changed(case, &changes)).unwrap_err().to_string();
        assert!(message.contains(cause), "{changes}: {message}");
    }
}

#[test]
fn no_value_of_any_setting_panics() {
    let values = [
        json!(null),
        json!(0),
        json!(1),
        json!(-1),
        json!(3),
        json!(1e300),
        json!(1 << 20),
        json!("x"),
        json!([]),
        json!({}),
    ];
    let mut refused = 0;
    for case in [
        "llama",
        "qwen3_5_moe",
        "gemma4-edge",
        "gemma4-experts",
        "gpt_oss",
        "nemotron_h-latent",
        "laguna",
    ] {
        let config = read_config(&folder(case));
        for key in config.get("text_config").unwrap_or(&config).as_object().unwrap().keys() {
            refused += values
                .iter()
                .filter(|value| Model::from_config(&changed(case, &json!({key: value}))).is_err())
                .count();
        }
    }
    assert!(refused > 1000, "{refused}");
}

#[test]
fn both_layouts_of_settings_give_the_same_model() {
    let newer = [
        (
            "llama-biased",
            json!({"rope_theta": null, "rope_parameters": {"rope_type": "default", "rope_theta": 500}}),
        ),
        (
            "qwen2",
            json!({"rope_theta": null, "rope_scaling": null, "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 64}}),
        ),
        (
            "gemma3",
            json!({"rope_scaling": null, "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}}),
        ),
        (
            "gemma4-experts",
            json!({"global_head_dim": null, "num_global_key_value_heads": null,
            "per_layer_config": {"01": {"head_dim": 64, "num_key_value_heads": 1}}}),
        ),
    ];
    for (case, changes) in newer {
        let plan = Draft { config: changed(case, &changes), ..Draft::published(case) }
            .load()
            .unwrap()
            .plan;
        assert!(
            worst_error(
                &reference_logits(&plan, &tokens()),
                &expected(case, "transformers"),
                tokens().len()
            ) < EXACT,
            "{case}"
        );
    }
}

#[test]
fn the_context_is_what_the_rotation_is_good_for() {
    let context = |case, changes| Model::from_config(&changed(case, &changes)).unwrap().context;
    assert_eq!(context("llama", json!({})), 256);
    assert_eq!(context("qwen2", json!({"max_position_embeddings": 64})), 256);
    assert_eq!(context("llama-longrope", json!({})), 64);
}

#[test]
fn shapes_have_the_parameters_of_their_models() {
    for (name, millions) in SHAPES.into_iter().zip([596, 4022, 8190, 30_532, 4205]) {
        let weights = Model::shape(name, 16).unwrap().plan.footprint().weights;
        assert!((weights / 2_000_000).abs_diff(millions) <= 1, "{name}: {weights}");
        assert_eq!(
            Model::shape(name, 4).unwrap().plan.footprint().weights,
            weights / 32 * 9,
            "{name}"
        );
    }
    assert!(Model::shape("qwen3-4b", 7).unwrap_err().to_string().contains("7-bit"));
    assert!(shape_config("huge").unwrap_err().to_string().contains("qwen3-8b"));
}

#[test]
fn seeded_weights_give_sane_logits() {
    for case in cases_with("tensors.jsonl") {
        let format = Format::Affine { bits: 4, group: 32, scales: Float::Bf16 };
        let logits = reference_logits(
            &Model::seeded(&read_config(&folder(&case)), format).unwrap().plan,
            &tokens(),
        );
        let size =
            (logits.iter().map(|logit| logit * logit).sum::<f32>() / logits.len() as f32).sqrt();
        assert!((0.3..3.0).contains(&size), "{case}: {size}");
    }
}
