//! Seeded weights and inputs for a case.

use crate::format::random_matrix;
use crate::{Float, Format, Linear, Matrix, Op, PlanBuilder, Result, Value, Vector};

/// More than any case's output is wide, so that every sampled token can be fed back.
pub(super) const VOCABULARY: usize = 521;

pub(super) const F32: Format = Format::Dense(Float::F32);

pub(super) struct Fixture {
    pub builder: PlanBuilder,
    random: fastrand::Rng,
}

impl Fixture {
    pub fn new() -> Self {
        Self { builder: PlanBuilder::default(), random: fastrand::Rng::with_seed(11) }
    }

    pub fn push(&mut self, op: Op) -> Result<Value> {
        self.builder.push(op)
    }

    pub fn matrix(
        &mut self,
        rows: usize,
        cols: usize,
        format: Format,
        deviation: f32,
    ) -> Result<Matrix> {
        random_matrix(rows, cols, format, self.random.u64(..), deviation)
    }

    /// Rows of unit deviation that depend on the token.
    pub fn input(&mut self, width: usize) -> Result<Value> {
        let table = self.matrix(VOCABULARY, width, F32, 1.0)?;
        self.push(Op::Embed { table })
    }

    pub fn vector(&mut self, len: usize, least: f32, most: f32) -> Vector {
        (0..len).map(|_| least + (most - least) * self.random.f32()).collect()
    }

    pub fn linear(
        &mut self,
        rows: usize,
        cols: usize,
        format: Format,
        biased: bool,
    ) -> Result<Linear> {
        let weight = self.matrix(rows, cols, format, (cols as f32).sqrt().recip())?;
        Ok(Linear { weight, bias: biased.then(|| self.vector(rows, -0.5, 0.5)) })
    }

    pub fn project(
        &mut self,
        input: Value,
        rows: usize,
        format: Format,
        biased: bool,
    ) -> Result<Value> {
        let linear = self.linear(rows, self.builder.width(input), format, biased)?;
        self.push(Op::Linear { input, linear })
    }

    pub fn norm(&mut self, input: Value, group: usize, weights: Option<usize>) -> Result<Value> {
        let weight = weights.map(|len| self.vector(len, 0.5, 1.5));
        self.push(Op::Norm { input, group, weight, eps: 1e-2 })
    }
}
