//! The 4- and 8-bit floating-point types of the microscaling formats.

/// Twice each E2M1 number, which makes them integers. Scales are halved to match.
pub(super) const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Half of an E8M0 scale: `2^(byte - 128)`.
pub(super) fn half_e8m0(byte: u8) -> f32 {
    f32::from_bits(if byte < 2 { 0x0020_0000 << byte } else { u32::from(byte - 1) << 23 })
}

/// An E4M3 number. The two NaN patterns, which no quantizer writes, read as ±480.
#[inline]
pub(super) fn e4m3(byte: u8) -> f32 {
    let bits = u32::from(byte & 0x7f);
    let magnitude =
        if bits < 8 { bits as f32 / 512.0 } else { f32::from_bits((bits + (120 << 3)) << 20) };
    f32::from_bits(magnitude.to_bits() | u32::from(byte & 0x80) << 24)
}
