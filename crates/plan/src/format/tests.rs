use super::*;

fn unhex(text: &str) -> Vec<u8> {
    (0..text.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap())
        .collect()
}

fn quantized_examples() -> impl Iterator<Item = (Format, Scheme)> {
    Format::examples().into_iter().filter_map(|format| Some((format, format.scheme()?)))
}

/// The planes of a row and its values, as `oracle/formats.py` recorded them.
fn oracle_row(format: Format) -> ([Vec<u8>; 3], Vec<f32>) {
    let mut lines = include_str!("rows.tsv").lines();
    let line = lines.find_map(|line| line.strip_prefix(&format!("{format}\t"))).unwrap();
    let [data, scales, offsets, values] =
        line.split('\t').map(unhex).collect::<Vec<_>>().try_into().unwrap();
    ([data, scales, offsets], bytemuck::pod_collect_to_vec(&values))
}

#[test]
fn decoding_equals_that_of_gguf_and_mlx() {
    for (format, _) in quantized_examples() {
        let ([data, scales, offsets], expected) = oracle_row(format);
        assert_eq!(format.row_bytes(expected.len()), [data.len(), scales.len(), offsets.len()]);
        let mut found = vec![f32::NAN; expected.len()];
        format.decode(RowBytes { data: &data, scales: &scales, offsets: &offsets }, &mut found);
        assert_eq!(found, expected, "{format}");
    }
}

#[test]
fn unpacked_rows_keep_the_promises_of_their_scheme() {
    for (format, scheme) in quantized_examples() {
        let ([data, scales, offsets], expected) = oracle_row(format);
        let mut codes = Codes::new(scheme, expected.len());
        format.unpack(RowBytes { data: &data, scales: &scales, offsets: &offsets }, &mut codes);
        assert!(codes.codes.iter().all(|&code| u32::from(code) < 1 << scheme.bits), "{format}");
        for &factor in codes.scales.iter().chain(&codes.offsets) {
            let stored = match scheme.factors {
                Factors::Flat(float) => float.round(factor),
                Factors::Nested => f32::from(factor as i8),
            };
            assert_eq!(stored, factor, "{format}");
        }
    }
}

#[test]
fn mxfp8_unpacks_to_within_half_a_step_for_every_largest_code() {
    let scheme = Format::Mxfp8.scheme().unwrap();
    for largest in 0..127 {
        let data: [u8; 32] =
            std::array::from_fn(|at| (largest - largest.min(at as u8 / 2)) | (at as u8) << 7);
        let row = RowBytes { data: &data, scales: &[120], offsets: &[] };
        let (mut exact, mut rounded, mut codes) = ([0.0; 32], [0.0; 32], Codes::new(scheme, 32));
        Format::Mxfp8.decode(row, &mut exact);
        Format::Mxfp8.unpack(row, &mut codes);
        codes.decode(scheme, &mut rounded);
        assert!(
            exact.iter().zip(rounded).all(|(a, b)| (a - b).abs() <= 0.004 * exact[0]),
            "{largest}"
        );
    }
}

#[test]
fn floats_survive_a_round_trip_at_any_alignment() {
    let values: Vec<_> = (0..300).map(|step| (step as f32 - 150.0) / 7.0).collect();
    for float in [Float::F32, Float::F16, Float::Bf16] {
        let (mut bytes, mut found) = (vec![0; 1 + 300 * float.size()], vec![0.0; 300]);
        float.encode(&values, &mut bytes[1..]);
        float.decode(&bytes[1..], &mut found);
        assert!(found.iter().zip(&values).all(|(found, value)| *found == float.round(*value)));
    }
}

#[test]
fn random_weights_are_seeded_centred_and_of_about_the_right_size() {
    for format in Format::examples() {
        let make = |seed| {
            let rows = random_matrix(64, 512, format, seed, 0.02).unwrap().open().unwrap();
            let mut values = vec![0.0_f32; 64 * 512];
            values.chunks_mut(512).enumerate().for_each(|(row, values)| rows.decode(row, values));
            values
        };
        let values = make(1);
        let mean = values.iter().sum::<f32>() / values.len() as f32;
        let deviation =
            (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt();
        assert!(
            mean.abs() < 0.001 && (0.014..0.029).contains(&deviation),
            "{format}: {mean} {deviation}"
        );
        assert!(values == make(1) && values != make(2), "{format}");
    }
}

#[test]
fn impossible_formats_and_widths_are_refused() {
    let affine = |bits, group| Format::Affine { bits, group, scales: Float::F16 };
    assert!(affine(7, 64).check(64).unwrap_err().to_string().contains("7-bit"));
    assert!(affine(4, 0).check(64).unwrap_err().to_string().contains("groups of 0"));
    assert!(Format::Gguf(Block::Q4_K).check(576).unwrap_err().to_string().contains("256"));
}
