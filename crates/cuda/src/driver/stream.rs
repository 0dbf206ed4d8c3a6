//! A queue of work on the card.

use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys;
use emelex_plan::Result;

use super::blas::Blas;
use super::{Device, check};
use crate::kernel::{Command, Launch};

pub struct Stream {
    handle: sys::CUstream,
    blas: OnceLock<Blas>,
    pub device: Arc<Device>,
}

/// Commands that were recorded to be queued again with one call.
pub struct Graph(sys::CUgraphExec, Arc<Stream>);

/// A point in a stream that the host can wait for.
pub struct Event(sys::CUevent, Arc<Stream>);

// SAFETY: the driver's handles may be used from any thread that has bound the context.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}
// SAFETY: as above.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Send for Event {}

impl Stream {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        let mut handle = null_mut();
        device.bind()?;
        // SAFETY: the call writes one handle.
        let status = unsafe {
            sys::cuStreamCreate(&raw mut handle, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)
        };
        check(status, "opening")?;
        Ok(Arc::new(Self { handle, blas: OnceLock::new(), device: Arc::clone(device) }))
    }

    /// The handle, with the calling thread bound to its card.
    pub(super) fn bound(&self) -> Result<sys::CUstream> {
        self.device.bind().map(|()| self.handle)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        check(unsafe { sys::cuStreamSynchronize(self.bound()?) }, "running")
    }

    /// Queues commands. Their addresses must be of live memory: a wrong one faults the card or
    /// corrupts its results.
    pub fn run(&self, commands: &[Command]) -> Result<()> {
        let stream = self.bound()?;
        for (index, command) in commands.iter().enumerate() {
            match command {
                // The first waits in full for the step's description, so all can read that early.
                Command::Launch(launch) => {
                    self.launch(launch, index > 0 && self.device.hardware.is_hopper)?
                }
                Command::Gemm(gemm) => match self.blas.get() {
                    Some(blas) => blas.multiply(gemm, stream)?,
                    None => Blas::new()
                        .and_then(|blas| self.blas.get_or_init(|| blas).multiply(gemm, stream))?,
                },
            }
        }
        Ok(())
    }

    fn launch(&self, launch: &Launch, overlaps: bool) -> Result<()> {
        let function = self.device.function(&launch.kernel)?;
        let ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]) =
            (launch.grid.map(|n| n as u32), launch.block.map(|n| n as u32));
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid_x,
            gridDimY: grid_y,
            gridDimZ: grid_z,
            blockDimX: block_x,
            blockDimY: block_y,
            blockDimZ: block_z,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.handle,
            attrs: &raw mut attribute,
            numAttrs: overlaps.into(),
        };
        let mut args = [std::ptr::from_ref(&*launch.args).cast_mut().cast()];
        // SAFETY: the kernel takes one structure, which both sides declare from one definition.
        let status = unsafe {
            sys::cuLaunchKernelEx(&raw const config, function, args.as_mut_ptr(), null_mut())
        };
        check(status, &format!("starting {}", launch.kernel.file()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.synchronize();
        self.blas.take();
        // SAFETY: everything that uses the stream holds it, and the pool lives as long as the card.
        let _ = unsafe {
            (sys::cuStreamDestroy_v2(self.handle), sys::cuMemPoolTrimTo(self.device.pool, 0))
        };
    }
}

impl Graph {
    /// Records commands that have run before, so that their kernels are loaded. Nothing is queued.
    pub fn record(stream: &Arc<Stream>, commands: &[Command]) -> Result<Self> {
        let (handle, mut graph, mut ready) = (stream.bound()?, null_mut(), null_mut());
        // SAFETY: the capture is ended whatever happens, and the graph is destroyed after its one use.
        unsafe {
            check(
                sys::cuStreamBeginCapture_v2(
                    handle,
                    sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
                ),
                "recording a step",
            )?;
            let recorded = stream.run(commands);
            recorded
                .and(check(sys::cuStreamEndCapture(handle, &raw mut graph), "recording a step"))?;
            let status = sys::cuGraphInstantiateWithFlags(&raw mut ready, graph, 0);
            let _ = sys::cuGraphDestroy(graph);
            check(status, "recording a step")?;
        }
        Ok(Self(ready, Arc::clone(stream)))
    }

    pub fn run(&self) -> Result<()> {
        // SAFETY: both handles live as long as `self`.
        check(unsafe { sys::cuGraphLaunch(self.0, self.1.bound()?) }, "starting a step")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the driver lets a graph that is still running finish first.
        let _ = self.1.bound().map(|_| unsafe { sys::cuGraphExecDestroy(self.0) });
    }
}

impl Event {
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        let mut handle = null_mut();
        stream.bound()?;
        // SAFETY: the call writes one handle.
        let status = unsafe {
            sys::cuEventCreate(&raw mut handle, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)
        };
        check(status, "opening")?;
        Ok(Self(handle, Arc::clone(stream)))
    }

    /// Moves the point to the present end of the stream.
    pub fn mark(&self) -> Result<()> {
        // SAFETY: both handles live as long as `self`.
        check(unsafe { sys::cuEventRecord(self.0, self.1.bound()?) }, "running")
    }

    pub fn wait(&self) -> Result<()> {
        self.1.bound()?;
        // SAFETY: the handle lives as long as `self`.
        check(unsafe { sys::cuEventSynchronize(self.0) }, "running")
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once.
        let _ = self.1.bound().map(|_| unsafe { sys::cuEventDestroy_v2(self.0) });
    }
}
