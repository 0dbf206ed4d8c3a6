//! The kernels' sources, and work for the device as plain data.

use std::any::Any;

use crate::abi::{self, Tensor};

/// A kernel's file name, its text, and the text of the headers that it needs.
#[derive(Clone, Copy, Debug)]
pub struct Source(&'static str, &'static str, &'static str);

macro_rules! sources {
    ($($name:ident = $file:literal $(with $($header:literal),+)?;)*) => {
        $(pub const $name: Source = Source(
            $file,
            include_str!(concat!("../kernels/", $file)),
            concat!($($("#line 1 \"", $header, "\"\n", include_str!(concat!("../kernels/", $header))),+)?),
        );)*

        #[cfg(test)]
        pub const FILES: &[&str] = &[$($file),*];
    };
}

sources! {
    ATTENTION_JOIN = "attention_join.cu" with "heads.cuh", "splits.cuh";
    ATTENTION_PREPARE = "attention_prepare.cu" with "heads.cuh";
    ATTENTION_SINGLE = "attention_single.cu" with "heads.cuh", "splits.cuh";
    ATTENTION_TILED = "attention_tiled.cu" with "heads.cuh", "splits.cuh";
    COMBINE = "combine.cu";
    CONVOLUTION = "convolution.cu";
    ELEMENTWISE = "elementwise.cu";
    EMBED = "embed.cu" with "weights.cuh";
    GUARD = "guard.cu";
    KEEP_ROWS = "keep_rows.cu";
    NORM = "norm.cu";
    PRODUCT_SINGLE = "product_single.cu" with "hopper.cuh", "weights.cuh", "product.cuh";
    PRODUCT_TILED = "product_tiled.cu" with "hopper.cuh", "weights.cuh", "product.cuh";
    RECURRENCE = "recurrence.cu";
    ROPE = "rope.cu" with "heads.cuh";
    ROUTE = "route.cu";
    SAMPLE = "sample.cu" with "sampling.cuh";
    SAMPLE_RUNS = "sample_runs.cu" with "sampling.cuh";
    SORT_PICKS = "sort_picks.cu";
    WIDEN = "widen.cu" with "weights.cuh";
}

/// A source with its macros set. Each is compiled on its own, when a model first needs it.
#[derive(Clone, Debug)]
pub struct Kernel {
    source: Source,
    defines: String,
}

/// Tells kernels apart: the file and the macros.
pub type Key = (&'static str, String);

impl Source {
    pub fn plain(self) -> Kernel {
        Kernel { source: self, defines: String::new() }
    }

    pub fn with(self, name: &str, value: impl std::fmt::Display) -> Kernel {
        self.plain().with(name, value)
    }
}

impl Kernel {
    pub fn with(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.defines += &format!("#define {name} {value}\n");
        self
    }

    pub fn file(&self) -> &'static str {
        self.source.0
    }

    pub fn key(&self) -> Key {
        (self.file(), self.defines.clone())
    }

    pub fn text(&self, is_hopper: bool) -> String {
        let (Source(file, body, header), common) =
            (self.source, include_str!("../kernels/common.cuh"));
        // The entry point is named after the file, so that profilers tell kernels apart.
        let (shared, defines, entry) = (abi::header(), &self.defines, self.entry());
        format!(
            "{shared}{defines}#define ENTRY {entry}\n#define HOPPER {is_hopper}\n#line 1 \"common.cuh\"\n{common}{header}#line 1 \"{file}\"\n{body}"
        )
    }

    pub fn entry(&self) -> String {
        format!("emelex_{}", self.file().trim_end_matches(".cu"))
    }

    /// `args` is the one structure that the kernel takes.
    pub fn launch(self, grid: [usize; 3], block: [usize; 3], args: impl Any) -> Launch {
        Launch { kernel: self, grid, block, shared_bytes: 0, args: Box::new(args) }
    }

    /// A launch with a thread for every `run` columns of each of `rows` rows.
    pub fn over(
        self,
        tensor: Tensor,
        rows: usize,
        threads: usize,
        run: usize,
        args: impl Any,
    ) -> Launch {
        self.launch(
            [(tensor.stride as usize).div_ceil(threads * run), rows, 1],
            [threads, 1, 1],
            args,
        )
    }
}

pub struct Launch {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    pub block: [usize; 3],
    pub shared_bytes: usize,
    pub args: Box<dyn Any>,
}

/// `output = input · weightsᵀ + addend`, by cuBLASLt. The addend may be null.
#[derive(Clone, Copy)]
pub struct Gemm {
    pub weights: Tensor,
    pub input: Tensor,
    pub addend: Tensor,
    pub output: Tensor,
    pub rows: usize,
    pub workspace: abi::Ptr<u8>,
}

/// The bytes of a [`Gemm`]'s workspace, as NVIDIA recommends for Hopper.
pub const GEMM_WORKSPACE: usize = 32 << 20;

pub enum Command {
    Launch(Launch),
    Gemm(Gemm),
}

impl From<Launch> for Command {
    fn from(launch: Launch) -> Self {
        Self::Launch(launch)
    }
}

/// What the choice of kernels depends on.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// Such as 90 for compute capability 9.0.
    pub architecture: u32,
    pub multiprocessors: usize,
    /// The most shared memory of one block.
    pub shared_bytes: usize,
    /// Whether launches overlap, weights go through the bulk copy engine and warps multiply in fours.
    pub is_hopper: bool,
    pub has_blas: bool,
}
