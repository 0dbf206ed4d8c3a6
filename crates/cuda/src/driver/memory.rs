//! Memory on the card, and host memory that the card can reach.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUresult};
use emelex_plan::{Error, Result};

use super::{Stream, check};
use crate::abi::Ptr;

/// Device memory. It is freed in stream order, so it may be dropped while queued work still uses it.
pub struct Allocation {
    address: u64,
    bytes: usize,
    stream: Arc<Stream>,
}

fn check_allocation(status: CUresult, bytes: usize) -> Result<()> {
    match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory { bytes: bytes as u64 }),
        _ => check(status, "allocating memory"),
    }
}

impl Allocation {
    /// The contents are unspecified.
    pub fn new(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the call writes one address.
        let status = unsafe { sys::cuMemAllocAsync(&raw mut address, bytes, stream.bound()?) };
        check_allocation(status, bytes)?;
        Ok(Self { address, bytes, stream: Arc::clone(stream) })
    }

    pub fn filled(stream: &Arc<Stream>, bytes: usize, byte: u8) -> Result<Self> {
        let memory = Self::new(stream, bytes)?;
        // SAFETY: the range is the allocation.
        let status = unsafe { sys::cuMemsetD8Async(memory.address, byte, bytes, stream.bound()?) };
        check(status, "clearing memory")?;
        Ok(memory)
    }

    pub fn duplicate(&self) -> Result<Self> {
        let copy = Self::new(&self.stream, self.bytes)?;
        // SAFETY: both ranges are whole allocations of one size.
        let status = unsafe {
            sys::cuMemcpyDtoDAsync_v2(copy.address, self.address, self.bytes, self.stream.bound()?)
        };
        check(status, "copying")?;
        Ok(copy)
    }

    pub fn pointer<T>(&self) -> Ptr<T> {
        Ptr::new(self.address)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn assert_holds(&self, at: Ptr<u8>, bytes: usize) {
        assert!(at.0 >= self.address && at.0 + bytes as u64 <= self.address + self.bytes as u64);
    }

    /// Queues a copy of `source` to `at`, which is in this allocation. Pinned memory must stay as it
    /// is until the copy has run; other memory has been read by the time this returns.
    pub fn write(&self, at: Ptr<u8>, source: &[u8]) -> Result<()> {
        self.assert_holds(at, source.len());
        // SAFETY: both ranges are in bounds, and pinned memory waits for the stream before it is freed.
        let status = unsafe {
            sys::cuMemcpyHtoDAsync_v2(
                at.0,
                source.as_ptr().cast(),
                source.len(),
                self.stream.bound()?,
            )
        };
        check(status, "copying")
    }

    /// Queues a copy of `bytes` from `at` to the start of `target`.
    pub fn read_later(&self, at: Ptr<u8>, bytes: usize, target: &mut Pinned) -> Result<()> {
        self.assert_holds(at, bytes);
        assert!(bytes <= target.bytes);
        // SAFETY: both ranges are in bounds, and pinned memory waits for the stream before it is freed.
        let status = unsafe {
            sys::cuMemcpyDtoHAsync_v2(target.start.cast(), at.0, bytes, self.stream.bound()?)
        };
        check(status, "copying")
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address came from this stream's allocator, and is freed once.
        let _ =
            self.stream.bound().map(|stream| unsafe { sys::cuMemFreeAsync(self.address, stream) });
    }
}

/// Host memory that copies do not block on and that kernels can write.
///
/// What queued work writes there is whole only once that work has been waited for.
pub struct Pinned {
    start: *mut u8,
    bytes: usize,
    stream: Arc<Stream>,
}

// SAFETY: it owns its memory, like a `Box`.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        let (mut start, bytes) = (std::ptr::null_mut(), bytes.max(1).next_multiple_of(1 << 16));
        stream.bound()?;
        // SAFETY: the call writes one address, whose `bytes` are then initialised.
        unsafe {
            check_allocation(
                sys::cuMemHostAlloc(&raw mut start, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP),
                bytes,
            )?;
            start.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Self { start: start.cast(), bytes, stream: Arc::clone(stream) })
    }

    /// Makes room for `bytes`, forgetting the contents if it must grow.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.bytes {
            *self = Self::new(&self.stream, bytes)?;
        }
        Ok(())
    }

    /// Its address for kernels, which under unified addressing is the host's.
    pub fn pointer<T>(&self) -> Ptr<T> {
        Ptr::new(self.start.addr() as u64)
    }

    pub fn get<T: Pod>(&self) -> &[T] {
        // SAFETY: the memory is initialised and this value's own.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.start, self.bytes) })
    }

    pub fn get_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `get`.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.bytes) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
        // SAFETY: no queued work is left to use the memory, which is freed once.
        let _ = unsafe { sys::cuMemFreeHost(self.start.cast()) };
    }
}
