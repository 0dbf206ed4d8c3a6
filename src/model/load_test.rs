//! Runs a model once before it is installed.

use emelex_models::{Fit, LoadTest, Runnable};
use emelex_plan::{Backend, Entry, Feed, Limits, Output, Plan, Want};

use crate::Emelex;

const LIMITS: Limits = Limits { step_tokens: 16, step_outputs: 1, context: 16, paranoid: false };

#[derive(Debug)]
pub(super) struct OnDevice(pub Emelex);

impl LoadTest for OnDevice {
    /// A model that this machine cannot hold passes untried: it may be meant for another.
    fn run(&self, runnable: &Runnable) -> Result<(), String> {
        let Ok(hardware) = self.0.hardware() else { return Ok(()) };
        let (backend, plan) = (hardware.backend(), &runnable.model.plan);
        if Fit::exact(plan, backend, &LIMITS, 1).is_err() {
            return Ok(());
        }
        match &one_step(backend, plan).map_err(|error| error.to_string())?[..] {
            [Output::Logits(logits)] if logits.iter().all(|logit| logit.is_finite()) => Ok(()),
            _ => {
                Err("its output is not numbers, so its weights are damaged; get another copy"
                    .into())
            }
        }
    }
}

fn one_step(backend: &dyn Backend, plan: &Plan) -> emelex_plan::Result<Vec<Output>> {
    let mut program = backend.compile(plan, &LIMITS)?;
    let (state, feed, want) = (program.create()?, Feed::Tokens(&[0]), Want::Logits { rows: 1 });
    program.submit(&[Entry { state, feed, want, tentative: false }])?;
    program.collect()
}
