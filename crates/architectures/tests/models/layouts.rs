//! Checkpoints as converters really leave them, sound and unsound.

use std::fs;

use emelex_architectures::Model;
use emelex_checkpoint::{Checkpoint, quantize};
use emelex_plan::Float;
use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;

use crate::compare::{EXACT, mean_divergence, reference_logits, worst_error};
use crate::fixture::{Draft, Tensor, cases_with, encode, expected, folder, load, tokens};

fn assert_agrees(model: &Model, case: &str, oracle: &str) {
    let error = worst_error(
        &reference_logits(&model.plan, &tokens()),
        &expected(case, oracle),
        tokens().len(),
    );
    assert!(error < EXACT, "{case} is {error} off");
}

fn assert_mentions(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn f16_and_f32_weights_load() {
    for (dtype, float) in [(Dtype::F16, Float::F16), (Dtype::F32, Float::F32)] {
        let mut draft = Draft::published("llama");
        for tensor in draft.tensors.values_mut() {
            let mut values = vec![0.0; tensor.bytes.len() / 2];
            Float::Bf16.decode(&tensor.bytes, &mut values);
            *tensor = Tensor { dtype, shape: tensor.shape.clone(), bytes: encode(float, &values) };
        }
        assert_agrees(&draft.load().unwrap(), "llama", "transformers");
        assert_eq!(
            Checkpoint::open(draft.write().path()).unwrap().quantization(),
            float.to_string()
        );
    }
}

#[test]
fn shards_load_whether_the_index_is_right_stale_or_absent() {
    let draft = Draft::published("qwen3");
    let dir = draft.write();
    let shards = [
        "model.safetensors-00001-of-00002.safetensors",
        "model.safetensors-00002-of-00002.safetensors",
    ];
    draft.write_tensors(&dir.path().join(shards[0]), |name| name.contains("mlp"));
    draft.write_tensors(&dir.path().join(shards[1]), |name| !name.contains("mlp"));
    let index = dir.path().join("model.safetensors.index.json");
    let point_at = |files: [&str; 2]| {
        fs::write(&index, json!({"weight_map": {"a": files[0], "b": files[1]}}).to_string())
            .unwrap()
    };

    point_at(shards);
    assert_agrees(&load(dir.path()).unwrap(), "qwen3", "transformers");
    point_at(["model-00001-of-00009.safetensors", "../elsewhere.safetensors"]);
    assert_mentions(&load(dir.path()).unwrap_err().to_string(), &["more than one set"]);
    fs::rename(dir.path().join("model.safetensors"), dir.path().join("consolidated.safetensors"))
        .unwrap();
    assert_agrees(&load(dir.path()).unwrap(), "qwen3", "transformers");
    fs::remove_file(&index).unwrap();
    assert_agrees(&load(dir.path()).unwrap(), "qwen3", "transformers");
    fs::remove_file(dir.path().join(shards[1])).unwrap();
    assert_mentions(&load(dir.path()).unwrap_err().to_string(), &[shards[1], "missing"]);
}

#[test]
fn every_text_tensor_is_required() {
    for (draft, prefix) in [
        (Draft::published("gpt_oss"), ""),
        (Draft::converted("qwen3_5_moe"), "language_model.model.layers.0"),
    ] {
        for name in draft.tensors.keys().filter(|name| name.starts_with(prefix)) {
            let mut lacking = draft.clone();
            lacking.tensors.remove(name);
            assert_mentions(&lacking.refusal(), &["tensor", "download or convert"]);
        }
    }
    let mut draft = Draft::published("qwen3");
    draft.tensors.remove("model.layers.1.self_attn.k_norm.weight");
    assert_mentions(&draft.refusal(), &["model.layers.1.self_attn.k_norm.weight", "missing"]);
}

#[test]
fn unused_and_misshapen_tensors_are_refused_by_name() {
    let with = |key: &str, value: serde_json::Value| {
        let mut draft = Draft::published("llama-biased");
        draft.config[key] = value;
        draft.refusal()
    };
    assert_mentions(
        &with("mlp_bias", json!(false)),
        &["nothing uses", "model.layers.0.mlp.down_proj.bias"],
    );
    assert_mentions(&with("num_hidden_layers", json!(1)), &["nothing uses", "model.layers.1."]);
    assert_mentions(
        &with("intermediate_size", json!(128)),
        &["gate_proj", "[96, 64]", "[128, 64]"],
    );

    let mut draft = Draft::published("llama");
    let tensor = draft.tensors.get_mut("model.layers.0.mlp.up_proj.weight").unwrap();
    tensor.dtype = Dtype::F8_E4M3;
    tensor.bytes.truncate(96 * 64);
    assert_mentions(&draft.refusal(), &["up_proj", "F8_E4M3"]);
}

#[test]
fn bit_overrides_survive_renaming_and_are_checked_against_shapes() {
    let mut draft = Draft::converted("qwen3_5_moe");
    let renamed =
        draft.config.to_string().replace("language_model.model.", "model.language_model.");
    let declared = std::mem::replace(&mut draft.config, renamed.parse().unwrap());
    assert_agrees(&draft.load().unwrap(), "qwen3_5_moe", "mlx");

    draft.config = declared;
    draft.config["quantization"]["language_model.model.layers.0.mlp.gate"]["bits"] = json!(4);
    assert_mentions(
        &draft.refusal(),
        &["layers.0.mlp.gate", "stored as 8-bit", "declared as 4-bit"],
    );
}

#[test]
fn a_tied_head_that_is_stored_too_shares_the_embedding() {
    let embedding = Draft::published("qwen3").tensors["model.embed_tokens.weight"].clone();
    for (mut draft, oracle) in
        [(Draft::published("qwen3"), "transformers"), (Draft::converted("qwen3"), "mlx")]
    {
        let weights = draft.load().unwrap().plan.footprint().weights;
        draft.tensors.insert("lm_head.weight".into(), embedding.clone());
        let model = draft.load().unwrap();
        assert_eq!(model.plan.footprint().weights, weights);
        assert_agrees(&model, "qwen3", oracle);
    }
}

#[test]
fn a_head_that_was_trained_apart_outranks_a_stale_tie() {
    for (mut draft, oracle) in
        [(Draft::published("mistral3"), "transformers"), (Draft::converted("mistral3"), "mlx")]
    {
        draft.config["tie_word_embeddings"] = json!(true);
        assert_agrees(&draft.load().unwrap(), "mistral3", oracle);
    }
}

#[test]
fn qwen3_5_norms_gain_their_offset_once_with_or_without_draft_tensors() {
    let mut published = Draft::published("qwen3_5");
    let draft_head = published.tensors.remove("mtp.norm.weight").unwrap();
    assert_agrees(&published.load().unwrap(), "qwen3_5", "transformers");

    // mlx-vlm, which mlx-community uses for this family, also keeps the vision tower.
    let mut converted = Draft::converted("qwen3_5");
    converted.tensors.insert("language_model.mtp.norm.weight".into(), draft_head.clone());
    converted.tensors.insert("vision_tower.merger.norm.weight".into(), draft_head);
    assert_agrees(&converted.load().unwrap(), "qwen3_5", "mlx");
}

#[test]
fn a_gguf_header_is_enough_to_plan() {
    for case in cases_with("gguf/model.gguf") {
        let path = folder(&case).join("gguf/model.gguf");
        let bytes = fs::read(&path).unwrap();
        let preview = |len: usize| {
            Checkpoint::preview_gguf(&[("model.gguf", bytes[..len].to_vec().into())]).unwrap()
        };
        assert!(preview(500).is_none());
        let planned = Model::load(&preview(10_000).unwrap()).unwrap();
        assert_eq!(planned.plan.footprint(), load(&path).unwrap().plan.footprint(), "{case}");
    }
}

#[test]
fn a_corrupted_gguf_header_never_panics() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for case in ["llama-biased", "qwen3_5_moe", "gemma3", "gemma4-experts"] {
        let bytes = fs::read(folder(case).join("gguf/model.gguf")).unwrap();
        for _ in 0..400 {
            let mut header = bytes[..10_000].to_vec();
            header[rng.usize(..3000)] = rng.choice([0, 1, 3, 0x7f, 0xff]).unwrap();
            let opened = Checkpoint::preview_gguf(&[("model.gguf", header.into())]);
            refused += usize::from(
                !matches!(opened, Ok(Some(checkpoint)) if Model::load(&checkpoint).is_ok()),
            );
        }
    }
    assert!(refused > 400, "{refused}");
}

#[test]
fn quantized_copies_load_and_stay_close() {
    for case in cases_with("tensors.jsonl").iter().filter(|case| !case.starts_with("gpt_oss")) {
        let (source, target) = (Draft::published(case).write(), TempDir::new().unwrap());
        let source = Checkpoint::open(source.path()).unwrap();
        quantize(&source, target.path(), 8, 32, &|_, _| true).unwrap();
        let plan = load(target.path()).unwrap().plan;
        assert!(
            plan.footprint().weights
                < Model::load(&source).unwrap().plan.footprint().weights * 2 / 3,
            "{case}"
        );
        let divergence = mean_divergence(
            &reference_logits(&plan, &tokens()),
            &expected(case, "transformers"),
            tokens().len(),
        );
        assert!(divergence < 0.01, "{case} diverges by {divergence}");
    }
}
