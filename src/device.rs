//! The one place where a kind of hardware is chosen.

use std::env;
use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;
use std::sync::Arc;

pub use emelex_cpu::HardwareLimits;
use emelex_cpu::{Cpu, Isa};
use emelex_plan::{Backend, Limits, Reference};

use crate::{Error, Result};

const ISA_VARIABLE: &str = "EMELEX_CPU_ISA";
const CPU_STEP_TOKENS: usize = 512;

/// Where to run models.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The fastest device that is present.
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
    Reference,
}

impl Hardware {
    pub(crate) fn open(device: Device, threads: Option<NonZeroUsize>) -> Result<Self> {
        let threads = threads.map(NonZeroUsize::get);
        match device {
            Device::Auto | Device::Cpu => Self::cpu(
                chosen_isa()?.map_or_else(|| Cpu::new(threads), |isa| Cpu::with_isa(isa, threads)),
            ),
            Device::Reference => Ok(Self(Kind::Reference)),
            Device::Cuda(_) | Device::Mlx => Err(Error::Device(format!(
                "this build has no backend for `{device}`; use `--device cpu`"
            ))),
        }
    }

    /// Opens, one at a time, every tuned backend that this machine can run.
    pub(crate) fn every(threads: Option<NonZeroUsize>) -> impl Iterator<Item = Result<Self>> {
        Isa::available()
            .into_iter()
            .map(move |isa| Self::cpu(Cpu::with_isa(isa, threads.map(NonZeroUsize::get))))
    }

    /// The backend that runs plans on this device.
    pub fn backend(&self) -> &dyn Backend {
        match &self.0 {
            Kind::Cpu(cpu) => cpu.as_ref(),
            Kind::Reference => &Reference,
        }
    }

    /// Times the device's memory and arithmetic, which bound what any engine can do on it.
    pub fn measure_limits(&self) -> Result<HardwareLimits> {
        match &self.0 {
            Kind::Cpu(cpu) => Ok(cpu.measure_limits()?),
            Kind::Reference => Err(Error::Device(
                "the reference backend has no limits of its own; use `--device cpu`".into(),
            )),
        }
    }

    /// The step sizes that suit this device, for sequences of up to `context` tokens.
    pub(crate) fn limits(&self, context: usize, step_outputs: usize) -> Limits {
        Limits {
            step_tokens: CPU_STEP_TOKENS.max(step_outputs),
            step_outputs,
            context,
            paranoid: false,
        }
    }

    fn cpu(cpu: emelex_plan::Result<Cpu>) -> Result<Self> {
        Ok(Self(Kind::Cpu(Arc::new(cpu?))))
    }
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
