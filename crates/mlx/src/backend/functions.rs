//! Elementwise formulas, each of which MLX fuses into one kernel.

use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::ManuallyDrop;

use emelex_plan::{Activation, Gating};
use mlx_rs::error::Result;
use mlx_rs::transforms::compile::compile;
use mlx_rs::{Array, ops};

use super::arrays::{scalar, wide};

type Fused = Box<dyn FnMut(&[Array]) -> Result<Vec<Array>>>;

thread_local! {
    /// MLX ties a compiled function to its thread, and may be gone by the time that the thread ends.
    static FUSED: ManuallyDrop<RefCell<HashMap<String, Fused>>> = ManuallyDrop::default();
}

/// Applies `formula`, which `name` must identify, to arrays of any shape.
pub fn fused(
    name: String,
    inputs: &[Array],
    formula: impl Fn(&[Array]) -> Result<Array> + 'static,
) -> Result<Array> {
    FUSED.with(|known| {
        let mut known = known.borrow_mut();
        let function = known.entry(name).or_insert_with(|| {
            let formula = move |inputs: &[Array]| formula(inputs).map(|result| vec![result]);
            Box::new(compile::<_, &[Array], Vec<Array>, mlx_rs::error::Exception>(formula, true))
        });
        Ok(function(inputs)?.swap_remove(0))
    })
}

pub fn softplus(x: &Array) -> Result<Array> {
    ops::logaddexp(x, scalar(0.0))
}

fn activation(function: Activation, x: &Array) -> Result<Array> {
    match function {
        Activation::Silu => x.multiply(ops::sigmoid(x)?),
        Activation::GeluTanh => {
            let cubic = x.square()?.multiply(scalar(0.044_715))?.add(scalar(1.0))?.multiply(x)?;
            x.multiply(ops::sigmoid(cubic.multiply(scalar(1.595_769_2))?)?)
        }
        Activation::ReluSquared => ops::maximum(x, scalar(0.0))?.square(),
        Activation::Sigmoid => ops::sigmoid(x),
        Activation::Softplus => softplus(x),
        Activation::Softcap(cap) => ops::tanh(x.divide(scalar(cap))?)?.multiply(scalar(cap)),
    }
}

/// Gives `f32`.
pub fn activate(function: Activation, input: &Array) -> Result<Array> {
    let formula = move |inputs: &[Array]| activation(function, &wide(&inputs[0])?);
    fused(format!("{function:?}"), std::slice::from_ref(input), formula)
}

/// Works in `f32`, and gives the type of `gate`, which the next product most likely takes.
pub fn gate(function: Gating, gate: &Array, up: &Array) -> Result<Array> {
    fused(format!("{function:?}"), &[gate.clone(), up.clone()], move |inputs| {
        let (gate, up) = (wide(&inputs[0])?, wide(&inputs[1])?);
        let result = match function {
            Gating::Plain(function) => activation(function, &gate)?.multiply(up)?,
            Gating::Clamped { alpha, limit } => {
                let gate = ops::minimum(gate, scalar(limit))?;
                let up = ops::clip(up, (-limit, limit))?.add(scalar(1.0))?;
                ops::sigmoid(gate.multiply(scalar(alpha))?)?.multiply(gate)?.multiply(up)?
            }
        };
        result.as_dtype(inputs[0].dtype())
    })
}
