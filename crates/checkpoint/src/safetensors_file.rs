//! Reads the header of a safetensors file.

use std::path::Path;

use safetensors::tensor::Metadata;

use crate::region::{Region, WeightFile};
use crate::tensors::{Element, Tensor};
use crate::{Error, Result, Tensors};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// Adds the tensors of the file at `path`.
pub(crate) fn read(path: &Path, tensors: &mut Tensors) -> Result<()> {
    let file = WeightFile::open(path)?;
    let start = file.read(0, 8)?;
    let header_len = start.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
    if start == b"version " {
        return Err(Error::Incomplete(format!(
            "{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder",
            path.display()
        )));
    }
    if header_len > MAX_HEADER {
        return Err(Error::damaged(path, "it does not start with a safetensors header"));
    }
    let header: Metadata = serde_json::from_slice(&file.read(8, header_len as usize)?)
        .map_err(|cause| Error::damaged(path, format!("its header is invalid ({cause})")))?;
    let data_start = 8 + header_len;
    file.require(data_start.saturating_add(header.data_len() as u64))?;
    for (name, info) in header.tensors() {
        let (start, end) = info.data_offsets;
        let region = Region::new(Some(file.clone()), data_start + start as u64, end - start);
        tensors.insert(
            path,
            name,
            Tensor { shape: info.shape.clone(), element: Element::Plain(info.dtype), region },
        )?;
    }
    Ok(())
}
