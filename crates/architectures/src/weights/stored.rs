//! Weights from a checkpoint.

use std::cell::RefCell;
use std::collections::HashSet;

use emelex_checkpoint::{Table, Tensors};
use emelex_plan::{Linear, Matrix, Vector};

use super::rearranged::{every_second_row, transposed};
use super::{Conventions, Names, Stack, Weights};
use crate::{Error, Result};

pub(crate) struct Stored<'a> {
    tensors: &'a Tensors,
    names: Names,
    conventions: Conventions,
    used: RefCell<HashSet<String>>,
}

impl<'a> Stored<'a> {
    pub fn new(tensors: &'a Tensors, names: Names) -> Self {
        let conventions = match &names {
            Names::Gguf(names) => names.conventions,
            // MLX moves the convolution's taps and adds one to Qwen3.5's norms in the same pass,
            // and nothing else in a checkpoint shows whether that pass has run.
            Names::Safetensors { .. } => {
                let convolution =
                    tensors.names().find(|name| name.ends_with("linear_attn.conv1d.weight"));
                let taps_moved =
                    convolution.and_then(|name| tensors.shape(name)?.last()) == Some(&1);
                Conventions { norms_hold_offset: taps_moved, ..Conventions::default() }
            }
        };
        Self { tensors, names, conventions, used: RefCell::default() }
    }

    pub fn require_all_used(&self) -> Result<()> {
        let used = self.used.borrow();
        let mut unused = self
            .tensors
            .names()
            .filter(|name| !used.contains(*name) && !self.names.is_foreign(name));
        match unused.next() {
            Some(first) => {
                Err(Error::UnusedTensors { first: first.into(), count: 1 + unused.count() })
            }
            None => Ok(()),
        }
    }

    /// The first spelling of `name` that `exists`, or the usual one for an error to name.
    fn stored_name(&self, name: &str, exists: impl Fn(&str) -> bool) -> String {
        let found = self.names.candidates(name).find(|candidate| exists(candidate));
        found.or_else(|| self.names.candidates(name).next()).unwrap_or_default()
    }

    fn has_tensor(&self, name: &str) -> bool {
        self.names.candidates(name).any(|name| self.tensors.shape(&name).is_some())
    }

    fn table(&self, module: &str, outer: &[usize], cols: usize) -> Result<Table> {
        let module = self.stored_name(module, |module| self.tensors.weight_name(module).is_some());
        let table = self.tensors.table(&module, outer, cols)?;
        self.used.borrow_mut().extend(table.names().iter().cloned());
        Ok(table)
    }

    /// The matrices of a stack that gives each expert `parts` runs of `rows`.
    fn unstack(
        &self,
        module: &str,
        [count, rows, cols]: [usize; 3],
        part: usize,
        parts: usize,
    ) -> Result<Vec<Matrix>> {
        let table = self.table(module, &[count, parts * rows], cols)?;
        let starts = (0..count).map(|expert| (expert * parts + part) * rows);
        Ok(starts.map(|start| table.matrix(start..start + rows)).collect::<Result<_, _>>()?)
    }

    /// gpt-oss as its maker publishes it: gate and up rows alternate, and matrices that are not in
    /// mxfp4 blocks are stored input first.
    fn interleaved_experts(&self, stack: Stack<'_>, half: Option<usize>) -> Result<Vec<Linear>> {
        let Stack { experts, count, cols, .. } = stack;
        let (module, rows) = match half {
            Some(_) => (format!("{experts}.gate_up_proj"), 2 * stack.rows),
            None => (format!("{experts}.down_proj"), stack.rows),
        };
        let matrices = if self.has_tensor(&module) {
            self.unstack(&module, [count, cols, rows], 0, 1)?
                .into_iter()
                .map(transposed)
                .collect::<Result<_>>()?
        } else {
            self.unstack(&module, [count, rows, cols], 0, 1)?
        };
        let biases = self.values(&format!("{module}_bias"), &[count, rows])?;
        let linear = |(weight, bias): (Matrix, &[f32])| match half {
            Some(first) => Ok(Linear {
                weight: every_second_row(weight, first)?,
                bias: Some(bias[first..].iter().step_by(2).copied().collect()),
            }),
            None => Ok(Linear { weight, bias: Some(bias.into()) }),
        };
        matrices.into_iter().zip(biases.chunks(rows)).map(linear).collect()
    }
}

impl Weights for Stored<'_> {
    fn conventions(&self) -> Conventions {
        self.conventions
    }

    fn has(&self, module: &str) -> bool {
        self.names.candidates(module).any(|module| self.tensors.weight_name(&module).is_some())
    }

    fn matrix(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(self.table(module, &[rows], cols)?.matrix(0..rows)?)
    }

    fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let name = self.stored_name(name, |name| self.tensors.shape(name).is_some());
        let values = self.tensors.values(&name, shape)?;
        self.used.borrow_mut().insert(name);
        Ok(values)
    }

    fn experts(&self, stack: Stack<'_>) -> Result<Vec<Linear>> {
        let Stack { experts, projection, count, rows, cols, biased } = stack;
        let half = ["gate_proj", "up_proj"].iter().position(|name| *name == projection);
        let (stacked, fused) =
            (format!("{experts}.{projection}"), format!("{experts}.gate_up_proj"));
        if self.has_tensor(&format!("{fused}_bias")) {
            return self.interleaved_experts(stack, half);
        }
        let matrices = match half.filter(|_| self.has(&fused)) {
            Some(half) => self.unstack(&fused, [count, rows, cols], half, 2)?,
            None if self.has(&format!("{experts}.0.{projection}")) => (0..count)
                .map(|expert| self.matrix(&format!("{experts}.{expert}.{projection}"), rows, cols))
                .collect::<Result<_>>()?,
            None => self.unstack(&stacked, [count, rows, cols], 0, 1)?,
        };
        let biases = if biased {
            self.values(&format!("{stacked}.bias"), &[count, rows])?
        } else {
            Vec::new()
        };
        let mut biases = biases.chunks(rows).map(Vector::from);
        Ok(matrices.into_iter().map(|weight| Linear { weight, bias: biases.next() }).collect())
    }

    fn discard(&self, module: &str) {
        let names = self.names.candidates(module).flat_map(|module| {
            ["weight", "scales", "biases", "bias"].map(|part| format!("{module}.{part}"))
        });
        self.used.borrow_mut().extend(names);
    }
}
