use std::fs;
use std::path::Path;

use emelex_checkpoint::{Checkpoint, parse_json, runtime_files, split_parts, tagged_float};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::TempDir;

use crate::assert_refused;

pub const COLS: usize = 128;

/// A model with one `f32` matrix, `proj`.
pub fn folder_with(values: &[f32]) -> TempDir {
    let folder = TempDir::new().unwrap();
    let bytes: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    let view = TensorView::new(Dtype::F32, vec![values.len() / COLS, COLS], &bytes).unwrap();
    fs::write(
        folder.path().join("model.safetensors"),
        safetensors::serialize([("proj.weight", view)], None).unwrap(),
    )
    .unwrap();
    fs::write(folder.path().join("config.json"), "{}").unwrap();
    folder
}

#[test]
fn a_file_cut_anywhere_is_refused_by_name() {
    let folder = folder_with(&[1.0; COLS]);
    let path = folder.path().join("model.safetensors");
    let whole = fs::read(&path).unwrap();
    for len in 0..whole.len() {
        fs::write(&path, &whole[..len]).unwrap();
        assert_refused(folder.path(), "model.safetensors is damaged: it is cut short");
    }
}

#[test]
fn a_file_cut_after_opening_gives_an_error_instead_of_a_signal() {
    let folder = folder_with(&[1.0; 64 * COLS]);
    let table =
        Checkpoint::open(folder.path()).unwrap().tensors().table("proj", &[64], COLS).unwrap();
    fs::write(folder.path().join("model.safetensors"), "").unwrap();
    assert!(table.matrix(0..64).unwrap().open().unwrap_err().to_string().contains("cut short"));
}

#[test]
fn what_is_not_a_model_says_what_it_is() {
    let folder = folder_with(&[1.0; COLS]);
    let (weights, config) =
        (folder.path().join("model.safetensors"), folder.path().join("config.json"));
    assert_refused(&weights, "not a GGUF file");
    assert_refused(&folder.path().join("absent"), "absent");
    for (content, cause) in [
        ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("<!DOCTYPE html>", "safetensors header"),
    ] {
        fs::write(&weights, content).unwrap();
        assert_refused(folder.path(), cause);
    }
    fs::write(&config, "{\"a\": ").unwrap();
    assert_refused(folder.path(), "config.json is damaged");
    fs::remove_file(weights).unwrap();
    assert_refused(folder.path(), "no weights");
    fs::remove_file(config).unwrap();
    assert_refused(folder.path(), "no config.json");
}

#[test]
fn generation_stops_on_the_ids_of_every_config() {
    let folder = folder_with(&[1.0; COLS]);
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    write("config.json", r#"{"eos_token_id": 9, "text_config": {"eos_token_id": [1, 9]}}"#);
    write("generation_config.json", r#"{"eos_token_id": [4], "top_k": 20}"#);
    let generation = Checkpoint::open(folder.path()).unwrap().generation_config().unwrap();
    assert_eq!(generation, json!({"eos_token_id": [1, 4, 9], "top_k": 20}));
}

#[test]
fn json_reads_as_editors_and_python_write_it() {
    let text = "\u{feff}{\r\n\"limit\": [-Infinity, Infinity],\r\n\"name\": \"\\\\\\\" NaN Infinity\"}\r\n";
    let config = parse_json(Path::new("config.json"), text.as_bytes()).unwrap();
    assert_eq!(
        [0, 1].map(|end| tagged_float(&config["limit"][end])),
        [Some(f64::NEG_INFINITY), Some(f64::INFINITY)]
    );
    assert_eq!(config["name"], "\\\" NaN Infinity");
}

#[test]
fn a_download_takes_only_what_runs() {
    let listing = "README.md adapter_model.safetensors config.json consolidated.safetensors model.safetensors \
                   model_vision.safetensors original/model.safetensors pytorch_model.bin tokenizer.json";
    let listing: Vec<_> = listing.split(' ').map(String::from).collect();
    assert_eq!(
        runtime_files(&listing, None).unwrap(),
        ["config.json", "tokenizer.json", "model.safetensors"]
    );
}

#[test]
fn any_part_names_the_others() {
    assert_eq!(
        split_parts("a-Q4_0-00002-of-00002.gguf"),
        ["a-Q4_0-00001-of-00002.gguf", "a-Q4_0-00002-of-00002.gguf"]
    );
    for whole in ["best-of-n.gguf", "a-3-of-2.gguf", "a-1-of-99999999.gguf", "a"] {
        assert_eq!(split_parts(whole), [whole]);
    }
}
