//! The layout and the memory of pages of keys and values.
#![expect(unsafe_code, reason = "pages own disjoint parts of a slab")]

use std::io::{Read, Write};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use emelex_plan::lowering::{self, PAGE};
use emelex_plan::{Cache, Result};
use half::f16;

use crate::memory::Buffer;
use crate::simd::LANES;
use crate::tile::Halves;

pub type PageTable = lowering::PageTable<Page>;

const SLAB_BYTES: usize = 8 << 20;

/// Where things are in a page, counted in vectors.
///
/// Each head has its keys, then its values. Keys are transposed, a token in each lane, so scores
/// need no sum across lanes; values are rows, padded to whole vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub heads: usize,
    pub head_dim: usize,
}

impl Geometry {
    pub fn of(cache: &Cache) -> Self {
        Self { heads: cache.heads, head_dim: cache.head_dim }
    }

    pub fn row_vectors(&self) -> usize {
        self.head_dim.div_ceil(LANES)
    }

    pub fn key_vectors(&self) -> usize {
        PAGE / LANES * self.head_dim
    }

    pub fn head_vectors(&self) -> usize {
        self.key_vectors() + PAGE * self.row_vectors()
    }

    fn page_vectors(&self) -> usize {
        self.heads * self.head_vectors()
    }
}

/// Hands out pages of one geometry and takes them back for reuse.
pub struct PagePool {
    pub geometry: Geometry,
    free: Arc<Mutex<Vec<Block>>>,
    paranoid: bool,
}

struct Block {
    vectors: NonNull<[Halves]>,
    _slab: Arc<Buffer>,
}

// SAFETY: a block is the only way to its part of the slab, like a `Box`.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

pub struct Page {
    block: Option<Block>,
    home: Arc<Mutex<Vec<Block>>>,
}

impl Page {
    pub fn get(&self) -> &[Halves] {
        // SAFETY: the block keeps the slab alive, and `&self` keeps writers out.
        self.block.as_ref().map_or(&[], |block| unsafe { block.vectors.as_ref() })
    }

    pub fn get_mut(&mut self) -> &mut [Halves] {
        // SAFETY: the block keeps the slab alive, and `&mut self` keeps everyone else out.
        self.block.as_mut().map_or(&mut [], |block| unsafe { block.vectors.as_mut() })
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.home.lock().unwrap_or_else(PoisonError::into_inner).extend(self.block.take());
    }
}

impl PagePool {
    pub fn new(geometry: Geometry, paranoid: bool) -> Self {
        Self { geometry, free: Arc::default(), paranoid }
    }

    /// A copy of `original`, or else a page of unspecified contents.
    pub fn take(&self, original: Option<&Page>) -> Result<Page> {
        let mut free = self.free.lock().unwrap_or_else(PoisonError::into_inner);
        if free.is_empty() {
            let page_bytes = self.geometry.page_vectors() * size_of::<Halves>();
            let mut slab = Buffer::new(SLAB_BYTES.next_multiple_of(page_bytes))?;
            let parts: Vec<_> = slab
                .get_mut()
                .chunks_mut(self.geometry.page_vectors())
                .map(NonNull::from)
                .collect();
            let slab = Arc::new(slab);
            free.extend(
                parts.into_iter().rev().map(|vectors| Block { vectors, _slab: Arc::clone(&slab) }),
            );
        }
        let mut page = Page { block: free.pop(), home: Arc::clone(&self.free) };
        if let Some(original) = original {
            page.get_mut().copy_from_slice(original.get());
        } else if self.paranoid {
            page.get_mut().fill([f16::NAN; LANES]);
        }
        Ok(page)
    }
}

/// Writes the pages that the token after the first `length` would see.
pub fn export(table: &PageTable, cache: &Cache, length: usize, sink: &mut dyn Write) -> Result<()> {
    let geometry = Geometry::of(cache);
    for number in PageTable::needed(cache.window, length) {
        let mut page = table.page(number).get().to_vec();
        // Unused places may hold another conversation.
        for head in page.chunks_mut(geometry.head_vectors()) {
            let (keys, values) = head.split_at_mut(geometry.key_vectors());
            for place in length - number * PAGE..PAGE {
                keys[place / LANES * cache.head_dim..][..cache.head_dim]
                    .iter_mut()
                    .for_each(|vector| vector[place % LANES] = f16::ZERO);
                values[place * geometry.row_vectors()..][..geometry.row_vectors()]
                    .fill([f16::ZERO; LANES]);
            }
        }
        sink.write_all(bytemuck::cast_slice(&page))?;
    }
    Ok(())
}

pub fn import(
    cache: &Cache,
    length: usize,
    pool: &PagePool,
    source: &mut dyn Read,
) -> Result<PageTable> {
    PageTable::restore(cache.window, length, || {
        let mut page = pool.take(None)?;
        source.read_exact(bytemuck::cast_slice_mut(page.get_mut()))?;
        Ok(page)
    })
}
