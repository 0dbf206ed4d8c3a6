//! What a sequence keeps between steps.

use std::io::{Read, Write};

use emelex_plan::Cache;
use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, transforms};

use super::arrays::read;
use super::attention::{HALF, History, first_seen};
use super::{failed, raw};

/// Gives a recurrent state as it was after so many of a tentative step's tokens.
type Replay = Box<dyn Fn(usize) -> Result<Array> + Send>;

#[derive(Default)]
pub struct State {
    pub histories: Vec<History>,
    /// For each recurrent operation; none is zeros.
    pub carried: Vec<Option<Array>>,
    /// For each recurrent operation, if the last step was tentative.
    pub replays: Vec<Replay>,
    /// The length before the last step.
    pub last_start: usize,
    /// The last token that was drawn, which may not have been computed yet.
    pub sampled: Option<Array>,
}

/// What a plan's states are made of.
pub struct Layout {
    pub caches: Vec<Cache>,
    pub carried: Vec<Vec<i32>>,
}

impl State {
    pub fn new(layout: &Layout) -> Self {
        Self {
            histories: vec![History::default(); layout.caches.len()],
            carried: vec![None; layout.carried.len()],
            ..Self::default()
        }
    }

    pub fn fork(&self) -> Self {
        Self { histories: self.histories.clone(), carried: self.carried.clone(), ..Self::default() }
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        let cached = self.histories.iter().flat_map(|history| &history.arrays);
        cached.chain(self.carried.iter().flatten())
    }

    pub fn truncate(&mut self, layout: &Layout, length: usize) -> Result<()> {
        if length == 0 {
            *self = Self::new(layout);
        }
        for (carried, replay) in self.carried.iter_mut().zip(std::mem::take(&mut self.replays)) {
            *carried = Some(replay(length - self.last_start)?);
        }
        self.histories.iter_mut().try_for_each(|history| history.trim(length))?;
        transforms::async_eval(self.arrays())
    }

    pub fn export(
        &self,
        layout: &Layout,
        length: usize,
        sink: &mut dyn Write,
    ) -> emelex_plan::Result<()> {
        if length == 0 {
            return Ok(());
        }
        let mut write = |array: &Array| -> emelex_plan::Result<()> {
            let bytes = array.contiguous().and_then(|array| read::<u8>(&array.view::<u8>()?));
            Ok(sink.write_all(&bytes.map_err(failed)?)?)
        };
        for (history, &cache) in self.histories.iter().zip(&layout.caches) {
            let kept = history.get(first_seen(cache, length)..length).map_err(failed)?;
            kept.iter().filter(|array| array.size() > 0).try_for_each(&mut write)?;
        }
        self.carried.iter().flatten().try_for_each(write)
    }

    pub fn import(
        layout: &Layout,
        length: usize,
        source: &mut dyn Read,
    ) -> emelex_plan::Result<Self> {
        let mut state = Self::new(layout);
        if length == 0 {
            return Ok(state);
        }
        let mut read = |shape: &[i32], dtype: Dtype| -> emelex_plan::Result<Array> {
            let size = if dtype == HALF { 2 } else { 4 };
            let count = shape.iter().fold(size, |bytes, &len| bytes * len as usize);
            // Words, so that the bytes are aligned.
            let mut words = vec![0_u32; count.div_ceil(4)];
            let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..count];
            source.read_exact(bytes)?;
            raw::from_bytes(bytes, shape, dtype).map_err(failed)
        };
        for (history, &cache) in state.histories.iter_mut().zip(&layout.caches) {
            let first = first_seen(cache, length);
            let shape = [1, cache.heads, length - first, cache.head_dim].map(|len| len as i32);
            *history = History { arrays: vec![read(&shape, HALF)?, read(&shape, HALF)?], first };
        }
        for (carried, shape) in state.carried.iter_mut().zip(&layout.carried) {
            *carried = Some(read(shape, Dtype::Float32)?);
        }
        Ok(state)
    }
}
