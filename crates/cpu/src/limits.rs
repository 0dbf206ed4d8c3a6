//! Measures what the hardware could do at best.

use std::hint::black_box;
use std::time::Instant;

use emelex_plan::Result;

use crate::isa::OnSimd;
use crate::memory::{Buffer, prefetch};
use crate::pool::Pool;
use crate::simd::{LANES, Simd};

/// Far more than any cache holds.
const STREAMED_BYTES: usize = 1 << 30;
const PIECE: usize = 8 << 20;
const ROUNDS: usize = 1 << 20;

/// The best of several short runs on all threads. A multiplication and an addition count as two.
#[derive(Clone, Copy, Debug)]
pub struct HardwareLimits {
    /// Bytes read from main memory in a second. It bounds decoding.
    pub bytes_per_second: f64,
    /// Operations on 8-bit integers in a second. It bounds prefill with quantized weights.
    pub int8_operations_per_second: f64,
    /// Float operations in a second, in `bf16` where that has instructions. It bounds other prefill.
    pub float_operations_per_second: f64,
}

pub(crate) struct Measure {
    pub threads: usize,
}

impl OnSimd for Measure {
    type Output = Result<HardwareLimits>;

    fn call<S: Simd>(self, s: S) -> Self::Output {
        let mut pool = Pool::new(self.threads)?;
        let mut memory = Buffer::new(STREAMED_BYTES)?;
        pool.for_rows(memory.get_mut::<u8>(), PIECE, |_, piece| piece.fill(1));
        let pieces: Vec<_> = memory.get::<[u8; 64]>().chunks(PIECE / 64).collect();
        let mut rate = |tasks: usize, amount: usize, work: &(dyn Fn(usize) + Sync)| {
            let seconds = (0..5).map(|_| {
                let start = Instant::now();
                pool.run(tasks, &|task, _| work(task));
                start.elapsed().as_secs_f64()
            });
            (tasks * amount) as f64 / seconds.fold(f64::INFINITY, f64::min)
        };
        let streamed = [
            rate(pieces.len(), PIECE, &|task| stream::<S, 4>(s, pieces[task], 0)),
            rate(pieces.len(), PIECE, &|task| stream::<S, 4>(s, pieces[task], 16)),
        ];
        let chain_operations = 2 * LANES * ROUNDS * chains::<S>();
        Ok(HardwareLimits {
            bytes_per_second: streamed[0].max(streamed[1]),
            int8_operations_per_second: rate(4 * self.threads, 4 * chain_operations, &|_| {
                multiply_bytes(s)
            }),
            float_operations_per_second: rate(
                4 * self.threads,
                (1 + usize::from(s.has_bf16())) * chain_operations,
                &|_| multiply_floats(s),
            ),
        })
    }
}

/// Reads `lines` in `N` streams, prefetching `ahead` lines.
fn stream<S: Simd, const N: usize>(s: S, lines: &[[u8; 64]], ahead: usize) {
    s.run(
        #[inline(always)]
        || {
            // Streams a power of two apart would compete for the same cache sets.
            let (length, mut sums) = (lines.len() / N, [s.splat_int(0); N]);
            for index in 0..length {
                for (stream, sum) in sums.iter_mut().enumerate() {
                    let line = &lines[(stream * (length + 21) + index) & (lines.len() - 1)];
                    if ahead > 0 {
                        prefetch(std::ptr::from_ref(line).wrapping_add(ahead));
                    }
                    *sum = s.add_int(*sum, s.load_bytes(line));
                }
            }
            black_box(sums);
        },
    );
}

/// Enough independent sums to hide the instructions' latency.
const fn chains<S: Simd>() -> usize {
    if S::ACCUMULATORS < 12 { S::ACCUMULATORS + 1 } else { 12 }
}

fn multiply_bytes<S: Simd>(s: S) {
    s.run(
        #[inline(always)]
        || {
            let (mut sums, codes) = black_box(([s.splat_int(1); 12], s.splat_int(0x0305_0709)));
            for _ in 0..ROUNDS {
                for sum in &mut sums[..chains::<S>()] {
                    *sum = s.dot::<true>(*sum, codes, *sum);
                }
            }
            black_box(sums);
        },
    );
}

fn multiply_floats<S: Simd>(s: S) {
    s.run(
        #[inline(always)]
        || {
            let (mut sums, factor) = black_box(([s.splat(1.0); 12], s.splat(0.3)));
            for _ in 0..ROUNDS {
                for sum in &mut sums[..chains::<S>()] {
                    *sum = if s.has_bf16() {
                        s.dot_bf16(*sum, s.as_ints(factor), s.as_ints(factor))
                    } else {
                        s.mul_add(*sum, factor, factor)
                    };
                }
            }
            black_box(sums);
        },
    );
}
