use std::fs;

use emelex_checkpoint::{Checkpoint, Result, quantize};
use emelex_plan::format::{AFFINE_BITS, AFFINE_GROUPS};
use tempfile::TempDir;

use crate::folders::{COLS, folder_with};

fn quantized(values: &[f32], bits: u8, group: usize) -> Result<(TempDir, Checkpoint)> {
    let target = TempDir::new().unwrap();
    quantize(
        &Checkpoint::open(folder_with(values).path())?,
        target.path(),
        bits,
        group,
        &|_, _| true,
    )?;
    Checkpoint::open(target.path()).map(|checkpoint| (target, checkpoint))
}

fn decoded(checkpoint: &Checkpoint, len: usize) -> Vec<f32> {
    let rows = checkpoint
        .tensors()
        .table("proj", &[len / COLS], COLS)
        .unwrap()
        .matrix(0..len / COLS)
        .unwrap()
        .open()
        .unwrap();
    let mut values = vec![0.0; len];
    values.chunks_mut(COLS).enumerate().for_each(|(row, values)| rows.decode(row, values));
    values
}

#[test]
fn no_group_is_worse_than_rounding_over_its_range() {
    let mut rng = fastrand::Rng::with_seed(3);
    let mut values: Vec<_> =
        (0..16 * COLS).map(|at| (rng.f32() - rng.f32()).powi(3) * (1 + at / COLS) as f32).collect();
    values[..COLS].fill(0.0);
    values[COLS..2 * COLS].fill(-2.5);
    for (bits, group) in
        AFFINE_BITS.into_iter().flat_map(|bits| AFFINE_GROUPS.map(|group| (bits, group)))
    {
        let (_target, checkpoint) = quantized(&values, bits, group).unwrap();
        assert_eq!(checkpoint.quantization(), format!("{bits}-bit"));
        for (found, exact) in
            decoded(&checkpoint, values.len()).chunks(group).zip(values.chunks(group))
        {
            let (least, most) = exact.iter().fold((f32::MAX, f32::MIN), |(least, most), &value| {
                (least.min(value), most.max(value))
            });
            let step = ((most - least) / ((1 << bits) - 1) as f32).max(f32::MIN_POSITIVE);
            let rounding: f32 = exact
                .iter()
                .map(|value| (((value - least) / step).round() * step + least - value).powi(2))
                .sum();
            let error: f32 =
                found.iter().zip(exact).map(|(found, exact)| (found - exact).powi(2)).sum();
            assert!(
                error <= rounding * 1.001,
                "{bits} bits in {group}: {error} against {rounding}"
            );
        }
    }
}

#[test]
fn a_matrix_of_several_jobs_keeps_its_row_order() {
    let values: Vec<_> = (0..8200 * COLS).map(|at| (at / COLS) as f32).collect();
    assert!(decoded(&quantized(&values, 4, 128).unwrap().1, values.len()) == values);
}

#[test]
fn what_cannot_be_quantized_is_refused() {
    let refusal = |result: Result<()>| result.unwrap_err().to_string();
    assert!(refusal(quantized(&[1.0; COLS], 7, 64).map(drop)).contains("7-bit"));
    assert!(refusal(quantized(&[f32::NAN; COLS], 4, 64).map(drop)).contains("NaN"));
    let (target, once) = quantized(&[1.0; COLS], 4, 64).unwrap();
    assert!(
        refusal(quantize(&once, &target.path().join("again"), 2, 64, &|_, _| true))
            .contains("this model is 4-bit")
    );
}

#[test]
fn quantizing_overwrites_nothing_and_leaves_nothing_when_stopped() {
    let (folder, target) = (folder_with(&[1.0; COLS]), TempDir::new().unwrap());
    let source = Checkpoint::open(folder.path()).unwrap();
    assert!(
        quantize(&source, folder.path(), 4, 64, &|_, _| true)
            .unwrap_err()
            .to_string()
            .contains("already exists")
    );
    assert_eq!(decoded(&Checkpoint::open(folder.path()).unwrap(), COLS), [1.0; COLS]);
    assert!(quantize(&source, target.path(), 4, 64, &|_, _| false).is_err());
    assert_eq!(fs::read_dir(target.path()).unwrap().count(), 0);
}
