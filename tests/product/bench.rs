use std::fs;

use crate::support::{Checkpoint, Home};

#[test]
fn the_last_record_holds_the_median_rates_of_every_kind_of_workload() {
    let home = Home::with_model(Checkpoint::greeting());
    for flags in ["", "--depth 50", "--concurrency 40", "--depth 7 --concurrency 2"] {
        let records = home
            .run(&format!("--json bench --prompt-tokens 20 --output-tokens 9 {flags}"))
            .succeeds()
            .records();
        for key in ["prefill_tokens_per_second", "decode_tokens_per_second"] {
            let mut rates: Vec<_> =
                records.iter().map(|record| record[key].as_f64().unwrap()).collect();
            let median = rates.pop().unwrap();
            rates.sort_by(f64::total_cmp);
            assert!(
                rates.len() == 3 && rates[0] > 0.0 && rates[1] == median,
                "{flags}: {records:?}"
            );
        }
    }
}

#[test]
fn a_phase_without_tokens_has_no_rate() {
    let home = Home::with_model(Checkpoint::greeting());
    for staging in ["", "--depth 5", "--concurrency 2"] {
        for (flag, absent) in [("--prompt-tokens", "prefill"), ("--output-tokens", "decode")] {
            let line =
                home.run(&format!("bench --repetitions 1 {flag} 0 {staging}")).succeeds().stdout;
            assert!(line.contains("tokens/s") && !line.contains(absent), "{line}");
        }
    }
}

#[test]
fn a_workload_that_cannot_run_is_refused() {
    let home = Home::with_model(Checkpoint::greeting());
    home.run("bench --depth 5000").fails(1, &["declares at most 1024"]);
    home.run("bench --depth 18446744073709551615").fails(1, &["declares at most 1024"]);
    let vast = Checkpoint::greeting().with_config("max_position_embeddings", u32::MAX.into());
    Home::with_model(vast)
        .run("bench --depth 4000000000 --concurrency 1024")
        .fails(1, &["PB", "free", "shorter context"]);
    home.run("bench --shape qwen9").fails(2, &["qwen3-0.6b"]);
    home.run("bench --shape qwen3-4b --model local:tiny").fails(2, &[]);
    home.run("bench --bits 8").fails(2, &["--shape"]);
}

#[test]
fn perplexity_scores_the_second_half_of_each_whole_chunk() {
    let home = Home::with_model(Checkpoint::endless());
    let score = |text: String, flags: &str| {
        fs::write(home.work().join("text"), text).unwrap();
        home.run(&format!("--json bench --perplexity text --chunk-tokens 16 {flags}"))
            .succeeds()
            .last_record()
    };
    // After `b` the model expects `a`. Only the nine tokens at the start of a chunk may be anything.
    let predictable = score("xxxxxxxxbabababa".repeat(3) + "xxx", "");
    assert_eq!(
        (predictable["chunks"].as_u64(), predictable["scored_tokens"].as_u64()),
        (Some(3), Some(21))
    );
    let figure = |record: &serde_json::Value| record["perplexity"].as_f64().unwrap();
    assert!(figure(&predictable) < 1.3, "{predictable}");
    assert!(figure(&score("xxxxxxxxxabababa".into(), "")) > 1.5 * figure(&predictable));

    let reference = score("xxxxxxxxbabababa".repeat(3), "--device reference --chunks 1");
    assert!(
        reference["chunks"] == 1 && (figure(&reference) / figure(&predictable) - 1.0).abs() < 0.005,
        "{reference}"
    );
    home.run("bench --perplexity text").fails(1, &["48 tokens", "512"]);
}
