//! Reads, writes and quantizes model files.
//!
//! A [`Checkpoint`] is a folder of safetensors, as `transformers` or MLX writes it, or a GGUF file.
//! Opening one reads only headers; each tensor is mapped when a backend asks for it.

mod checkpoint;
mod error;
mod files;
pub mod gguf;
mod json;
mod quantization;
mod quantize;
mod region;
mod safetensors_file;
mod tensors;

pub use checkpoint::Checkpoint;
pub use error::{Error, Result};
pub use files::{INDEX_FILE, runtime_files, split_parts};
pub use json::{parse_json, tagged_float};
pub use quantization::Quantization;
pub use quantize::quantize;
pub use tensors::{Table, Tensors};
