//! Aligned memory on huge pages, and ways to share it among threads.
#![expect(unsafe_code, reason = "threads write disjoint parts of one buffer")]

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use emelex_plan::{Error, Result};
use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;

/// The bytes of a cache line.
pub const LINE: usize = 64;

/// Zeroed memory that costs nothing until it is touched.
#[derive(Default)]
pub struct Buffer {
    map: Option<MmapMut>,
    used: Range<usize>,
}

impl Buffer {
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapMut::map_anon(bytes.next_multiple_of(HUGE_PAGE) + HUGE_PAGE);
        let map = map.map_err(|_| Error::OutOfMemory { bytes: bytes as u64 })?;
        // Without huge pages everything works, more slowly.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        Ok(Self { map: Some(map), used: start..start + bytes })
    }

    pub fn get<T: Pod>(&self) -> &[T] {
        self.map.as_ref().map_or(&[], |map| bytemuck::cast_slice(&map[self.used.clone()]))
    }

    pub fn get_mut<T: Pod>(&mut self) -> &mut [T] {
        self.map
            .as_mut()
            .map_or(&mut [], |map| bytemuck::cast_slice_mut(&mut map[self.used.clone()]))
    }

    /// Hands out at least `bytes` of unspecified contents, growing if it must.
    ///
    /// Working memory is small, so failing to get it is treated as any failed allocation is.
    pub fn carve(&mut self, bytes: usize) -> Carver<'_> {
        if self.used.len() < bytes {
            let grown = Self::new(bytes.next_multiple_of(HUGE_PAGE));
            *self = grown.unwrap_or_else(|_| {
                std::alloc::handle_alloc_error(std::alloc::Layout::new::<[u8; HUGE_PAGE]>())
            });
        }
        Carver(self.get_mut())
    }
}

/// Cuts line-aligned slices off the front of some memory.
pub struct Carver<'a>(pub &'a mut [u8]);

impl<'a> Carver<'a> {
    /// Uses up `count` items, rounded up to whole lines.
    pub fn take<T: Pod>(&mut self, count: usize) -> &'a mut [T] {
        let bytes = count * size_of::<T>();
        let (taken, rest) = std::mem::take(&mut self.0).split_at_mut(bytes.next_multiple_of(LINE));
        self.0 = rest;
        bytemuck::cast_slice_mut(&mut taken[..bytes])
    }
}

/// A slice that the tasks of one parallel region write in parts that interleave.
#[derive(Clone, Copy)]
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it stands for a `&mut [T]`, and `part` makes its callers keep the threads apart.
unsafe impl<T: Send> Send for Disjoint<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// The `len` items from `offset`. Panics if they are out of bounds.
    ///
    /// # Safety
    ///
    /// No other live part may overlap this one.
    #[inline(always)]
    pub unsafe fn part(&self, offset: usize, len: usize) -> &'a mut [T] {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the range is within the borrowed slice, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), len) }
    }

    /// Where an item is, for [`prefetch`].
    #[inline(always)]
    pub fn address(&self, offset: usize) -> *const T {
        self.start.wrapping_add(offset)
    }
}

/// Asks for the line at any address to be brought to the nearest cache.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and every such processor has it.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}
