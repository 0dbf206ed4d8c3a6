//! Tests against real models and live oracles, which `.ci/oracle` and `.ci/oracle-gguf` set up.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use emelex_checkpoint::{Checkpoint, quantize};
use emelex_prompt::{Codec, Files};
use tempfile::TempDir;

use crate::compare::{
    Feeding, WHOLE, assert_none, compile, disagreements, log_softmax, logits, tuned_backends,
};
use crate::fixture::{self, Draft, cases_with, load, read_floats};

const SMOL: &str = "SmolLM2-135M-Instruct";
const CONVERTED_SMOL: &str = "SmolLM2-135M-mlx";

fn setting(name: &str) -> PathBuf {
    std::env::var_os(name)
        .unwrap_or_else(|| panic!("{name} is not set; use the script in .ci"))
        .into()
}

fn rig(name: &str) -> PathBuf {
    setting("EMELEX_ORACLE").join(name)
}

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Both of a command's output streams.
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {text}");
    text
}

/// An oracle's logits. They are kept beside the model, since the oracles are slow.
fn oracle(name: &str, model: &Path, tokens: &[u32]) -> Vec<f32> {
    let digest = tokens
        .iter()
        .fold(0_u64, |digest, &token| digest.wrapping_mul(1_000_003).wrapping_add(token.into()));
    let path = model.join(format!("{name}-{}-{digest:x}.f32", tokens.len()));
    if !path.exists() {
        let partial = path.with_extension("partial");
        let script = repository().join("oracle/logits.py");
        run(Command::new(rig("venv/bin/python"))
            .arg(script)
            .arg(name)
            .args([model, &partial])
            .args(tokens.iter().map(u32::to_string)));
        fs::rename(partial, &path).unwrap();
    }
    read_floats(&path)
}

fn codec(model: &Path) -> Codec {
    let checkpoint = Checkpoint::open(model).unwrap();
    let names = ["tokenizer.json", "tokenizer_config.json", "generation_config.json"];
    let files = names
        .map(|name| (name, String::from_utf8(checkpoint.read(name).unwrap().unwrap()).unwrap()));
    Codec::load(&Files::memory(files)).unwrap()
}

fn prose() -> String {
    ["LICENSE-APACHE", "LICENSE-MIT"]
        .map(|name| fs::read_to_string(repository().join(name)).unwrap())
        .concat()
}

fn smol_prompt(len: usize) -> Vec<u32> {
    codec(&rig(SMOL)).tokenizer().encode(&prose()).unwrap()[..len].to_vec()
}

fn hold(model: &Path, name: &str, tokens: &[u32], feedings: &[Feeding]) -> Vec<String> {
    let label = format!(
        "{}, {} tokens, against {name}",
        model.file_name().unwrap().display(),
        tokens.len()
    );
    disagreements(
        &label,
        &load(model).unwrap().plan,
        tokens,
        &oracle(name, model, tokens),
        feedings,
    )
}

#[test]
#[ignore = "needs .ci/oracle"]
fn oracle_smollm_short_prompt_agrees() {
    assert_none(hold(&rig(SMOL), "transformers", &smol_prompt(24), &[WHOLE, Feeding::Steps(1)]));
}

#[test]
#[ignore = "needs .ci/oracle"]
fn oracle_smollm_long_prompt_agrees() {
    assert_none(hold(&rig(SMOL), "transformers", &smol_prompt(2000), &[WHOLE]));
}

#[test]
#[ignore = "needs .ci/oracle"]
fn oracle_converted_smollm_short_prompt_agrees() {
    assert_none(hold(&rig(CONVERTED_SMOL), "mlx", &smol_prompt(24), &[WHOLE, Feeding::Steps(1)]));
}

#[test]
#[ignore = "needs .ci/oracle"]
fn oracle_converted_smollm_long_prompt_agrees() {
    assert_none(hold(&rig(CONVERTED_SMOL), "mlx", &smol_prompt(2000), &[WHOLE]));
}

#[test]
#[ignore = "needs .ci/oracle"]
fn oracle_qwen3_5_at_its_true_size_agrees_with_mlx_lm() {
    let tokens: Vec<_> = fixture::tokens()[..12].iter().map(|token| token * 3941).collect();
    assert_none(hold(&rig("Qwen3.5-4B-mlx"), "mlx", &tokens, &[WHOLE, Feeding::Steps(5)]));
}

fn hold_quantized(
    source: &Path,
    (bits, group): (u8, usize),
    tokens: &[u32],
    feedings: &[Feeding],
) -> Vec<String> {
    let target = TempDir::with_prefix(format!("{bits}-bit-")).unwrap();
    quantize(&Checkpoint::open(source).unwrap(), target.path(), bits, group, &|_, _| true).unwrap();
    hold(target.path(), "mlx", tokens, feedings)
}

#[test]
#[ignore = "needs .ci/oracle"]
fn oracle_mlx_lm_runs_what_quantize_writes() {
    let mut failures = hold_quantized(&rig(SMOL), (4, 64), &smol_prompt(24), &[WHOLE]);
    // mlx-lm ignores the window of a plain Mistral, and gpt-oss is not quantized again.
    let cases = cases_with("mlx")
        .into_iter()
        .filter(|case| !["mistral", "gpt_oss"].contains(&case.as_str()));
    for (case, bits) in cases.zip([4, 8, 3, 5, 6, 2].into_iter().cycle()) {
        let found = hold_quantized(
            Draft::published(&case).write().path(),
            (bits, 32),
            &fixture::tokens(),
            &[WHOLE],
        );
        failures.extend(found.into_iter().map(|failure| format!("{case}: {failure}")));
    }
    assert_none(failures);
}

#[test]
#[ignore = "needs .ci/oracle-gguf"]
fn gguf_vocabularies_split_text_as_llama_cpp_does() {
    for name in ["gpt-2", "starcoder", "llama-bpe", "llama-spm", "qwen2", "qwen35", "gemma-4"] {
        let path = setting("EMELEX_LLAMA_CPP").join(format!("models/ggml-vocab-{name}.gguf"));
        let [texts, ids] =
            ["inp", "out"].map(|kind| fs::read_to_string(path.with_added_extension(kind)).unwrap());
        let codec = codec(&path);
        let cases: Vec<_> =
            texts.split_terminator("\n__ggml_vocab_test__\n").zip(ids.lines()).collect();
        assert!(cases.len() > 40, "{name}");
        // Qwen's own tokenizer composes accents first, as we do and llama.cpp does not.
        let is_decomposed =
            |text: &str| text.contains(|mark| ('\u{300}'..'\u{370}').contains(&mark));
        for (text, ids) in
            cases.into_iter().filter(|(text, _)| name != "qwen35" || !is_decomposed(text))
        {
            let expected: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(codec.tokenizer().encode_bare(text).unwrap(), expected, "{name}: {text:?}");
        }
    }
}

#[test]
#[ignore = "needs .ci/oracle-gguf"]
fn gguf_perplexity_is_that_of_llama_cpp() {
    const CHUNK: usize = 512;
    let text = tempfile::NamedTempFile::new().unwrap();
    fs::write(&text, prose()).unwrap();
    for model in std::env::split_paths(&setting("EMELEX_GGUF_MODELS")) {
        let peer = setting("EMELEX_LLAMA_CPP").join("build/bin/llama-perplexity");
        let report = run(Command::new(peer)
            .args(["-c", &CHUNK.to_string(), "-m"])
            .arg(&model)
            .arg("-f")
            .arg(text.path()));
        let theirs: f64 =
            report.split("PPL = ").last().unwrap().split(' ').next().unwrap().parse().unwrap();

        // llama.cpp scores the second half of each whole chunk.
        let tokens = codec(&model).tokenizer().encode(&prose()).unwrap();
        assert_eq!(tokens, codec(&rig(SMOL)).tokenizer().encode(&prose()).unwrap());
        let mut program = compile(tuned_backends()[0].as_ref(), &load(&model).unwrap().plan, CHUNK);
        let mut losses = Vec::new();
        for chunk in tokens.chunks_exact(CHUNK) {
            let logits = logits(program.as_mut(), chunk, WHOLE);
            let scored = logits.chunks(logits.len() / CHUNK).zip(&chunk[1..]).skip(CHUNK / 2);
            losses.extend(scored.map(|(row, &next)| -log_softmax(row).nth(next as usize).unwrap()));
        }
        let ours = (losses.iter().sum::<f64>() / losses.len() as f64).exp();
        println!("{}: perplexity {ours:.4}, llama.cpp {theirs:.4}", model.display());
        assert!((ours / theirs - 1.0).abs() < 0.01);
    }
}
