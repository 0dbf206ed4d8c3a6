//! The one place where a kind of hardware is chosen.

use std::env;
use std::fmt;
use std::num::NonZeroUsize;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

pub use emelex_cpu::HardwareLimits;
use emelex_cpu::{Cpu, Isa};
use emelex_cuda::Cuda;
use emelex_plan::conformance::{self, Outcome};
use emelex_plan::{Backend, Limits, Reference};

use crate::{Error, Result};

const ISA_VARIABLE: &str = "EMELEX_CPU_ISA";
const CPU_STEP_TOKENS: usize = 512;
const CUDA_STEP_TOKENS: usize = 4096;

/// Where to run models.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// MLX on Apple Silicon, else the first NVIDIA card if there is one, else the processor. It is an
    /// error if the device that is there cannot be used.
    #[default]
    Auto,
    /// The processor, with its best instruction set or the one that `EMELEX_CPU_ISA` names.
    Cpu,
    /// An NVIDIA card, by its index.
    Cuda(usize),
    /// Apple's MLX.
    Mlx,
    /// Plain float32 arithmetic: very slow, and the measure of the others' accuracy.
    Reference,
}

/// An open device.
#[derive(Clone)]
pub struct Hardware(Kind);

#[derive(Clone)]
enum Kind {
    Cpu(Arc<Cpu>),
    Cuda(Cuda),
    Mlx(Arc<dyn Backend>),
    Reference,
}

impl Hardware {
    pub(crate) fn open(device: Device, threads: Option<NonZeroUsize>, home: &Path) -> Result<Self> {
        let threads = threads.map(NonZeroUsize::get);
        match device {
            Device::Auto if emelex_mlx::HAS_METAL => Self::mlx(),
            Device::Auto if has_card() => Self::cuda(0, home),
            Device::Auto | Device::Cpu => Self::cpu(
                chosen_isa()?.map_or_else(|| Cpu::new(threads), |isa| Cpu::with_isa(isa, threads)),
            ),
            Device::Cuda(index) => Self::cuda(index, home),
            Device::Reference => Ok(Self(Kind::Reference)),
            Device::Mlx => Self::mlx(),
        }
    }

    /// Opens, one at a time, every tuned backend that this machine has, or that of `device`'s kind.
    pub(crate) fn every(
        device: Device,
        threads: Option<NonZeroUsize>,
        home: &Path,
    ) -> impl Iterator<Item = Result<Self>> {
        let (isas, cards) = match device {
            Device::Auto if has_card() => (Isa::available(), 0..Cuda::count().unwrap_or(0).max(1)),
            Device::Cuda(index) => (Vec::new(), index..index.saturating_add(1)),
            Device::Mlx => (Vec::new(), 0..0),
            _ => (Isa::available(), 0..0),
        };
        let has_mlx = device == Device::Mlx || (device == Device::Auto && emelex_mlx::IS_BUILT);
        let cpus = isas
            .into_iter()
            .map(move |isa| Self::cpu(Cpu::with_isa(isa, threads.map(NonZeroUsize::get))));
        cpus.chain(cards.map(|index| Self::cuda(index, home))).chain(has_mlx.then(Self::mlx))
    }

    /// Runs the conformance table.
    pub fn check(&self) -> Result<Vec<Outcome>> {
        if let Kind::Cuda(cuda) = &self.0 {
            cuda.prepare(&conformance::plans()?, &conformance::LIMITS)?;
        }
        Ok(conformance::run(self.backend()))
    }

    /// What the user could install to make this device faster, if anything.
    pub fn advice(&self) -> Option<&'static str> {
        matches!(&self.0, Kind::Cuda(cuda) if !cuda.has_blas())
            .then_some("cuBLASLt (libcublasLt.so) was not found, so long prompts take longer; it comes with the CUDA toolkit")
    }

    /// Names the devices whose saved states differ by rounding at most.
    pub(crate) fn family(&self) -> &'static str {
        match self.0 {
            Kind::Cpu(_) => "cpu",
            Kind::Cuda(_) => "cuda",
            Kind::Mlx(_) => "mlx",
            Kind::Reference => "reference",
        }
    }

    /// The backend that runs plans on this device.
    pub fn backend(&self) -> &dyn Backend {
        match &self.0 {
            Kind::Cpu(cpu) => cpu.as_ref(),
            Kind::Cuda(cuda) => cuda,
            Kind::Mlx(mlx) => mlx.as_ref(),
            Kind::Reference => &Reference,
        }
    }

    /// Times the device's memory and arithmetic, which bound what any engine can do on it.
    pub fn measure_limits(&self) -> Result<HardwareLimits> {
        match &self.0 {
            Kind::Cpu(cpu) => Ok(cpu.measure_limits()?),
            Kind::Cuda(_) | Kind::Mlx(_) | Kind::Reference => Err(Error::Device(
                "only the processor's limits can be measured; use `--device cpu`".into(),
            )),
        }
    }

    /// The bytes that its memory can deliver in a second: timed on a processor, as rated on a card.
    pub(crate) fn bandwidth(&self) -> Option<f64> {
        /// Twice what the timing reads.
        const ROOM: u64 = 2 << 30;
        match &self.0 {
            Kind::Cuda(cuda) => cuda.bandwidth(),
            _ if self.backend().available_memory().ok()? < ROOM => None,
            _ => Some(self.measure_limits().ok()?.bytes_per_second),
        }
    }

    /// The step sizes that suit this device, for sequences of up to `context` tokens.
    pub(crate) fn limits(&self, context: usize, step_outputs: usize) -> Limits {
        let step_tokens =
            if matches!(self.0, Kind::Cuda(_)) { CUDA_STEP_TOKENS } else { CPU_STEP_TOKENS };
        Limits {
            step_tokens: step_tokens.max(step_outputs),
            step_outputs,
            context,
            paranoid: false,
        }
    }

    fn cpu(cpu: emelex_plan::Result<Cpu>) -> Result<Self> {
        Ok(Self(Kind::Cpu(Arc::new(cpu?))))
    }

    fn cuda(index: usize, home: &Path) -> Result<Self> {
        Self::accelerator(Cuda::new(index, Some(home.join("cache/kernels"))).map(Kind::Cuda))
    }

    fn mlx() -> Result<Self> {
        Self::accelerator(emelex_mlx::open().map(|mlx| Kind::Mlx(mlx.into())))
    }

    fn accelerator(kind: emelex_plan::Result<Kind>) -> Result<Self> {
        kind.map(Self).map_err(|cause| Error::Device(format!("{cause}, or use `--device cpu`")))
    }
}

/// Whether there is an NVIDIA card that the user has not hidden, usable or not.
fn has_card() -> bool {
    // Cluster images carry the driver's library on nodes without a card too.
    let has_driver =
        || ["/proc/driver/nvidia/gpus", "/dev/dxg"].iter().any(|path| Path::new(path).exists());
    let is_hidden =
        env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|cards| cards.is_empty() || cards == "-1");
    !is_hidden && Cuda::count().map_or_else(|_| has_driver(), |count| count > 0)
}

fn chosen_isa() -> Result<Option<Isa>> {
    let Some(name) = env::var_os(ISA_VARIABLE).filter(|name| !name.is_empty()) else {
        return Ok(None);
    };
    let available = Isa::available();
    let isa = name.to_string_lossy().parse().ok().filter(|isa| available.contains(isa));
    isa.map(Some).ok_or_else(|| {
        let names: Vec<_> = available.iter().map(Isa::to_string).collect();
        Error::Device(format!(
            "{ISA_VARIABLE} is `{}`, but this processor runs only {}",
            name.display(),
            names.join(", ")
        ))
    })
}

impl fmt::Debug for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.backend().describe())
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let device = match text {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            "mlx" => Some(Self::Mlx),
            "reference" => Some(Self::Reference),
            _ => text.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Self::Cuda),
        };
        device.ok_or_else(|| {
            Error::Device("the devices are auto, cpu, cuda, cuda:N, mlx and reference".into())
        })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Mlx => f.write_str("mlx"),
            Self::Reference => f.write_str("reference"),
        }
    }
}
