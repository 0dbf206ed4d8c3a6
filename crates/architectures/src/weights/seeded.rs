//! Weights made from a seed, for planning before a download and for benchmarks.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use emelex_checkpoint::Quantization;
use emelex_plan::format::random_matrix;
use emelex_plan::{Format, Linear, Matrix};
use fastrand::Rng;

use super::names::{spellings, without_prefix};
use super::{Conventions, Stack, Weights};
use crate::config::MAX_SIZE;
use crate::{Error, Result};

/// Bounds the time and memory that planning an absurd config can take. A small value or a row of
/// a matrix costs one, and an expert's matrix [`EXPERT_COST`].
const BUDGET: usize = 1 << 26;
const EXPERT_COST: usize = 128;

pub(crate) struct Seeded {
    formats: Quantization,
    overrides: HashMap<String, Format>,
    rng: RefCell<Rng>,
    spent: Cell<usize>,
}

impl Seeded {
    pub fn new(formats: Quantization) -> Self {
        let overrides = formats
            .overrides
            .iter()
            .map(|(module, format)| (without_prefix(module).into(), *format))
            .collect();
        Self { formats, overrides, rng: RefCell::new(Rng::with_seed(0)), spent: Cell::new(0) }
    }

    fn format(&self, module: &str, usual: Format, cols: usize) -> Format {
        let format =
            spellings(module).find_map(|name| self.overrides.get(&name).copied()).unwrap_or(usual);
        if cols.is_multiple_of(format.granule()) {
            format
        } else {
            Format::Dense(self.formats.dense)
        }
    }

    fn spend(&self, name: &str, cost: usize) -> Result<()> {
        self.spent.set(self.spent.get().saturating_add(cost));
        if self.spent.get() > BUDGET { Err(oversized(name)) } else { Ok(()) }
    }

    fn make(&self, module: &str, rows: usize, cols: usize, format: Format) -> Result<Matrix> {
        if rows.max(cols) > MAX_SIZE {
            return Err(oversized(module));
        }
        Ok(random_matrix(
            rows,
            cols,
            format,
            self.rng.borrow_mut().u64(..),
            (cols as f32).sqrt().recip(),
        )?)
    }
}

impl Weights for Seeded {
    fn conventions(&self) -> Conventions {
        Conventions { norms_hold_offset: true, ..Conventions::default() }
    }

    fn has(&self, _module: &str) -> bool {
        false
    }

    fn matrix(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        self.spend(module, rows)?;
        self.make(module, rows, cols, self.format(module, self.formats.matrices, cols))
    }

    fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let len = shape.iter().fold(1, |len: usize, size| len.saturating_mul(*size));
        self.spend(name, len)?;
        let (centre, spread) =
            if name.contains("norm") || name.contains("scal") { (1.0, 0.2) } else { (0.0, 0.5) };
        let mut rng = self.rng.borrow_mut();
        Ok((0..len).map(|_| centre + spread * (rng.f32() - 0.5)).collect())
    }

    fn experts(&self, stack: Stack<'_>) -> Result<Vec<Linear>> {
        let module = format!("{}.{}", stack.experts, stack.projection);
        let format = self.format(&module, self.formats.experts, stack.cols);
        self.spend(&module, stack.count * EXPERT_COST)?;
        let expert = |_| {
            let bias = stack.biased.then(|| self.values("bias", &[stack.rows])).transpose()?;
            Ok(Linear {
                weight: self.make(&module, stack.rows, stack.cols, format)?,
                bias: bias.map(Into::into),
            })
        };
        (0..stack.count).map(expert).collect()
    }

    fn discard(&self, _module: &str) {}
}

fn oversized(name: &str) -> Error {
    Error::Unsupported(format!(
        "by `{name}`, the config describes more than any real model has; check its sizes"
    ))
}
