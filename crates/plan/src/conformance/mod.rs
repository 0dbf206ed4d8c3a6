//! One seeded table of small plans that every backend must run as the [`Reference`] does.
//!
//! Each case goes through the same life: ragged batches of odd lengths, decoding, a rejected draft,
//! a fork, an export and sampling. Backends run it [paranoid](Limits::paranoid), so reading memory
//! that nothing wrote shows as NaN and writing past a buffer as an error.

mod cases;
mod fixture;
mod script;

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Backend, Limits, Plan, Reference, Result};

/// What every case is compiled for.
pub const LIMITS: Limits =
    Limits { step_tokens: 192, step_outputs: 192, context: 400, paranoid: true };

/// How one case went.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// What the case covers.
    pub name: String,
    /// The worst row's distance from the reference, in relative L2 norm, or why there is none.
    pub error: Result<f32, String>,
    /// The most that `error` may be.
    pub tolerance: f32,
}

impl Outcome {
    /// Whether the backend ran the case within the tolerance. NaN never passes.
    pub fn passed(&self) -> bool {
        self.error.as_ref().is_ok_and(|error| *error <= self.tolerance)
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.error {
            Ok(error) => {
                write!(f, "{}: error {error:.1e}, tolerance {:.1e}", self.name, self.tolerance)
            }
            Err(cause) => write!(f, "{}: {cause}", self.name),
        }
    }
}

/// Runs the whole table.
pub fn run(backend: &dyn Backend) -> Vec<Outcome> {
    run_matching(backend, "")
}

/// Runs the cases whose name contains `filter`.
pub fn run_matching(backend: &dyn Backend, filter: &str) -> Vec<Outcome> {
    let cases = cases::all().into_iter().filter(|case| case.name.contains(filter));
    let outcome = |case: cases::Case| {
        let error = match catch_unwind(AssertUnwindSafe(|| compare(backend, &case.plan()?))) {
            Ok(result) => result.map_err(|error| error.to_string()),
            Err(_) => Err("the backend panicked".into()),
        };
        Outcome { name: case.name, error, tolerance: case.tolerance }
    };
    cases.map(outcome).collect()
}

/// The plans of the table, for checking a backend's compiler without its hardware.
pub fn plans() -> Result<Vec<Plan>> {
    cases::all().iter().map(cases::Case::plan).collect()
}

fn compare(backend: &dyn Backend, plan: &Plan) -> Result<f32> {
    let found = script::play(backend.compile(plan, &LIMITS)?.as_mut())?;
    let expected = script::play(Reference.compile(plan, &LIMITS)?.as_mut())?;
    if found.len() != expected.len() {
        return Err(script::violation(format!(
            "it gave {} logits instead of {}",
            found.len(),
            expected.len()
        )));
    }
    let width = plan.width(plan.output());
    let errors = found
        .chunks(width)
        .zip(expected.chunks(width))
        .map(|(found, expected)| relative_error(found, expected));
    Ok(errors.fold(0.0, |worst, error| if error > worst || error.is_nan() { error } else { worst }))
}

/// `‖found - expected‖ / ‖expected‖`.
pub fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let distance: f32 =
        found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    let length: f32 = expected.iter().map(|expected| expected * expected).sum();
    (distance / length.max(f32::MIN_POSITIVE)).sqrt()
}
