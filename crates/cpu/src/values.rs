//! The memory that holds a step's values.

use emelex_plan::lowering::{Slot, Slots};
use emelex_plan::{Error, Limits, Result, Value};

use crate::memory::Buffer;

/// Floats after the rows in use that a paranoid run watches.
const GUARD: usize = 256;

/// A NaN that no arithmetic makes.
const POISON: u32 = 0x7fc0_dead;

pub struct Values {
    buffers: Vec<Buffer>,
    slots: Slots<()>,
    /// The rows that each value has at this point of the step.
    pub rows: usize,
    paranoid: bool,
}

/// A value being written, which is out of [`Values`] so that the others can be read.
pub struct Lent {
    buffer: Buffer,
    slot: usize,
    len: usize,
}

impl Lent {
    pub fn get_mut(&mut self) -> &mut [f32] {
        &mut self.buffer.get_mut()[..self.len]
    }
}

pub fn bytes(slot: &Slot<()>) -> usize {
    4 * (slot.width * slot.rows + GUARD)
}

impl Values {
    pub fn new(slots: &Slots<()>, limits: &Limits) -> Result<Self> {
        let buffers =
            slots.list.iter().map(|slot| Buffer::new(bytes(slot))).collect::<Result<_>>()?;
        Ok(Self { buffers, slots: slots.clone(), rows: 0, paranoid: limits.paranoid })
    }

    pub fn width(&self, value: Value) -> usize {
        self.slots.list[self.slots.of(value)].width
    }

    pub fn get(&self, value: Value) -> &[f32] {
        self.first_rows(value, self.rows)
    }

    pub fn first_rows(&self, value: Value, rows: usize) -> &[f32] {
        &self.buffers[self.slots.of(value)].get()[..rows * self.width(value)]
    }

    pub fn lend(&mut self, value: Value) -> Lent {
        let (slot, len) = (self.slots.of(value), self.rows * self.width(value));
        let mut buffer = std::mem::take(&mut self.buffers[slot]);
        if self.paranoid {
            buffer.get_mut()[..len + GUARD].fill(POISON);
        }
        Lent { buffer, slot, len }
    }

    pub fn restore(&mut self, Lent { buffer, slot, len }: Lent) -> Result<()> {
        let overrun = self.paranoid
            && buffer.get::<u32>()[len..len + GUARD].iter().any(|&bits| bits != POISON);
        self.buffers[slot] = buffer;
        if overrun {
            Err(Error::Device("a CPU kernel wrote past its output".into()))
        } else {
            Ok(())
        }
    }

    /// Keeps only the `kept` rows, which are in rising order, of the values that the tail reads.
    pub fn keep_rows(&mut self, kept: &[usize]) {
        for &value in &self.slots.carried {
            let width = self.width(value);
            let floats = self.buffers[self.slots.of(value)].get_mut::<f32>();
            for (to, &from) in kept.iter().enumerate().filter(|(to, from)| to != *from) {
                floats.copy_within(from * width..(from + 1) * width, to * width);
            }
        }
        self.rows = kept.len();
    }
}
