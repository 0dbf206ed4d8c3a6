//! Describes a step to the kernels.
//!
//! Positions, tokens and page addresses go to device memory. The launches depend only on the
//! [`Shape`], so steps of one shape can share a graph.

use bytemuck::Pod;
use emelex_plan::{Sampling, Want};

use crate::abi::{Draw, Ptr, Row, Span};

/// Entries of up to this many tokens attend a token at a time.
const FEW_TOKENS: usize = 4;

/// One entry of a step, with its memory reserved.
pub struct Part<'a> {
    pub start: usize,
    /// The token is a placeholder if `fed_from` is not null.
    pub tokens: &'a [u32],
    pub fed_from: Ptr<u32>,
    pub want: Want,
    /// Where the last token drawn goes.
    pub next: Ptr<u32>,
    /// For each page table, the number of its first page in use and the addresses from there on.
    pub tables: Vec<(usize, Vec<u64>)>,
    pub state: Ptr<f32>,
    /// Where the recurrent states after the last few tokens go.
    pub kept_states: Vec<Ptr<f32>>,
}

/// A list in the step's description.
#[derive(Clone, Copy, Default)]
pub struct List<T> {
    pub start: Ptr<T>,
    pub len: usize,
}

impl<T> PartialEq for List<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.start, self.len) == (other.start, other.len)
    }
}

/// The rows that a run of stages works on.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Batch {
    pub rows: List<Row>,
    pub spans: List<Span>,
    /// The tokens of the longest span.
    pub longest: usize,
    /// The rows that attend alone.
    pub singles: List<i32>,
    /// A power of two that no row's position reaches.
    pub depth: usize,
    /// The spans that attend in tiles.
    pub tiled: List<Span>,
    pub tables: Ptr<u64>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Shape {
    pub body: Batch,
    /// The wanted rows.
    pub tail: Batch,
    /// Where those are in the body.
    pub kept: List<i32>,
    pub draws: List<Draw>,
}

/// Bytes that will be copied to `base`.
struct Writer {
    base: Ptr<u8>,
    bytes: Vec<u8>,
}

/// The description's bytes, for the address `base`. Drawn tokens will be written to `results`.
pub fn describe(parts: &[Part<'_>], base: Ptr<u8>, results: Ptr<u32>) -> (Vec<u8>, Shape) {
    let (mut tables, mut listings) = (Vec::new(), Vec::new());
    for part in parts {
        let listing = tables.len();
        tables.resize(listing + part.tables.len(), 0);
        for (index, (first, pages)) in part.tables.iter().enumerate() {
            tables[listing + index] = (tables.len() as u64).wrapping_sub(*first as u64);
            tables.extend(pages);
        }
        listings.push(listing as i32);
    }
    let (mut kept, mut draws, mut end) = (Vec::new(), Vec::new(), 0);
    for part in parts {
        end += part.tokens.len();
        for remaining in (0..part.want.rows()).rev() {
            if let Want::Tokens { sampling, .. } = part.want {
                let position = (part.start + part.tokens.len() - remaining) as u32;
                let next = if remaining == 0 { part.next } else { Ptr::NULL };
                draws.push(Draw {
                    result: results.offset(kept.len()),
                    next,
                    position,
                    row: kept.len() as i32,
                    ..draw(sampling)
                });
            }
            kept.push((end - 1 - remaining) as i32);
        }
    }
    let mut writer = Writer { base, bytes: Vec::new() };
    let body = writer.batch(parts, &listings, |part| part.tokens.len());
    let tail = if kept.len() == end {
        body
    } else {
        writer.batch(parts, &listings, |part| part.want.rows())
    };
    let (kept, draws) = (writer.list(&kept), writer.list(&draws));
    // Last, since their length changes from step to step.
    let tables = writer.list(&tables).start;
    (
        writer.bytes,
        Shape { body: Batch { tables, ..body }, tail: Batch { tables, ..tail }, kept, draws },
    )
}

fn draw(sampling: Sampling) -> Draw {
    let sharpness = sampling.temperature.recip();
    Draw {
        seed: sampling.seed,
        sharpness: if sharpness.is_finite() { sharpness.max(0.0) } else { 0.0 },
        top_k: i32::try_from(sampling.top_k).unwrap_or(0),
        top_p: sampling.top_p,
        min_p_gap: sampling.temperature * sampling.min_p.clamp(0.0, 1.0).ln(),
        ..Draw::default()
    }
}

impl Writer {
    fn list<T: Pod>(&mut self, items: &[T]) -> List<T> {
        self.bytes.resize(self.bytes.len().next_multiple_of(16), 0);
        let start = self.base.offset(self.bytes.len()).cast();
        self.bytes.extend(bytemuck::cast_slice(items));
        List { start, len: items.len() }
    }

    /// The batch of each part's last `rows_of` tokens.
    fn batch(
        &mut self,
        parts: &[Part<'_>],
        listings: &[i32],
        rows_of: impl Fn(&Part<'_>) -> usize,
    ) -> Batch {
        let (mut rows, mut spans, mut singles, mut tiled, mut depth) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new(), 0);
        for (part, &tables) in parts.iter().zip(listings).filter(|(part, _)| rows_of(part) > 0) {
            let (total, count, first_row) = (part.tokens.len(), rows_of(part), rows.len());
            let first_kept = total - part.kept_states.len();
            rows.extend((total - count..total).map(|index| Row {
                sampled: part.fed_from,
                state:
                    index.checked_sub(first_kept).map_or(Ptr::NULL, |kept| part.kept_states[kept]),
                token: part.tokens[index],
                position: (part.start + index) as i32,
                tables,
                unused: 0,
            }));
            let position = rows[first_row].position;
            let span = Span {
                state: part.state,
                first_row: first_row as i32,
                count: count as i32,
                position,
                tables,
                first_kept: first_kept as i32,
                unused: 0,
            };
            spans.push(span);
            depth = depth.max(part.start + total);
            if count <= FEW_TOKENS {
                singles.extend(first_row as i32..rows.len() as i32);
            } else {
                tiled.push(span);
            }
        }
        Batch {
            longest: spans.iter().map(|span| span.count as usize).max().unwrap_or(0),
            depth: depth.max(128).next_power_of_two(),
            rows: self.list(&rows),
            spans: self.list(&spans),
            singles: self.list(&singles),
            tiled: self.list(&tiled),
            tables: Ptr::NULL,
        }
    }
}
