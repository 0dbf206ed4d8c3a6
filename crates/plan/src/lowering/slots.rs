//! Gives values places in memory.

use super::Stages;
use crate::{Limits, Plan, Value};

/// Memory for one value at a time. `K` is whatever else a backend tells values apart by.
#[derive(Clone, Copy, Debug)]
pub struct Slot<K> {
    /// The columns of its values.
    pub width: usize,
    /// The most rows that they have.
    pub rows: usize,
    /// Their kind.
    pub kind: K,
}

/// Values of one width and kind share a slot when their lives do not overlap.
#[derive(Clone, Debug)]
pub struct Slots<K> {
    /// The slots.
    pub list: Vec<Slot<K>>,
    /// The values that are written before the tail, and read in it or returned.
    pub carried: Vec<Value>,
    slot_of: Vec<usize>,
}

impl<K: Copy + PartialEq> Slots<K> {
    /// Places every value that a stage writes. No stage's output shares a slot with its inputs.
    pub fn new(
        plan: &Plan,
        stages: &Stages<'_>,
        limits: &Limits,
        kind_of: impl Fn(Value) -> K,
    ) -> Self {
        let mut last_use = vec![0; plan.nodes().len()];
        for (index, stage) in stages.list.iter().enumerate() {
            stage.inputs.iter().chain(&stage.outputs).for_each(|value| last_use[value.0] = index);
        }
        let features = plan.features().map(|(value, _)| value);
        features.iter().chain([&plan.output()]).for_each(|value| last_use[value.0] = usize::MAX);
        let mut slots = Self {
            list: Vec::new(),
            carried: Vec::new(),
            slot_of: vec![usize::MAX; plan.nodes().len()],
        };
        let mut busy_until: Vec<usize> = Vec::new();
        for (index, stage) in stages.list.iter().enumerate() {
            let in_body = index < stages.tail_start;
            for &value in &stage.outputs {
                let (width, kind) = (plan.width(value), kind_of(value));
                let fits = |(slot, busy_until): (&Slot<K>, &usize)| {
                    (slot.width, slot.kind) == (width, kind) && *busy_until < index
                };
                let slot = slots.list.iter().zip(&busy_until).position(fits).unwrap_or_else(|| {
                    let rows = if in_body {
                        limits.step_tokens
                    } else {
                        limits.step_outputs.min(limits.step_tokens)
                    };
                    slots.list.push(Slot { width, rows, kind });
                    busy_until.push(0);
                    slots.list.len() - 1
                });
                (slots.slot_of[value.0], busy_until[slot]) = (slot, last_use[value.0]);
                if in_body && last_use[value.0] >= stages.tail_start && features != Some(value) {
                    slots.carried.push(value);
                }
            }
        }
        slots
    }

    /// The index of a value's slot.
    pub fn of(&self, value: Value) -> usize {
        self.slot_of[value.0]
    }
}
