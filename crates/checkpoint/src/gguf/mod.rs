//! GGUF files: their headers, and the tokenizer and settings that they embed.

mod cursor;
mod metadata;
mod settings;
mod tokenizer;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use emelex_plan::format::Block;
use safetensors::Dtype;

pub use metadata::Metadata;
pub(crate) use settings::{generation_config, tokenizer_config};
pub(crate) use tokenizer::tokenizer;

use crate::region::{Region, WeightFile};
use crate::tensors::{Element, Tensor};
use crate::{Error, Result, Tensors};
use cursor::{Cursor, Fault};

const DEFAULT_ALIGNMENT: u64 = 32;
const MAX_DIMENSIONS: u32 = 4;

pub(crate) fn open(paths: &[PathBuf]) -> Result<(Metadata, Tensors)> {
    let mut parts = Vec::new();
    for path in paths {
        let file = WeightFile::open(path)?;
        let bytes =
            Region::new(Some(file.clone()), 0, file.len as usize).map().map_err(Error::io(path))?;
        parts.push((path.as_path(), bytes, Some(file)));
    }
    read_parts(parts).map_err(|(path, fault)| fault.into_error(path))
}

pub(crate) fn preview(parts: &[(&str, Bytes)]) -> Result<Option<(Metadata, Tensors)>> {
    match read_parts(
        parts.iter().map(|(name, bytes)| (Path::new(name), bytes.clone(), None)).collect(),
    ) {
        Ok(model) => Ok(Some(model)),
        Err((_, Fault::Ended)) => Ok(None),
        Err((path, fault)) => Err(fault.into_error(path)),
    }
}

type Part<'a> = (&'a Path, Bytes, Option<Arc<WeightFile>>);

fn read_parts(parts: Vec<Part<'_>>) -> Result<(Metadata, Tensors), (&Path, Fault)> {
    let mut tensors = Tensors::default();
    let mut first = None;
    for (index, (path, bytes, file)) in parts.iter().enumerate() {
        let metadata =
            read_part(path, bytes, file, &mut tensors).map_err(|fault| (*path, fault))?;
        let (number, count) = (
            metadata.count("split.no").unwrap_or(0),
            metadata.count("split.count").unwrap_or(1).max(1),
        );
        if (number, count) != (index as u64, parts.len() as u64) {
            let reason = format!(
                "{} is part {} of {count}; keep all parts in one folder, named like NAME-00001-of-{count:05}.gguf",
                path.display(),
                number.saturating_add(1)
            );
            return Err((path, Error::Incomplete(reason).into()));
        }
        first.get_or_insert(metadata);
    }
    Ok((first.ok_or((Path::new(""), Fault::Ended))?, tensors))
}

fn read_part(
    path: &Path,
    bytes: &Bytes,
    file: &Option<Arc<WeightFile>>,
    tensors: &mut Tensors,
) -> Result<Metadata, Fault> {
    let mut cursor = Cursor::new(bytes, 0);
    if cursor.take(4)? != b"GGUF" {
        return Err(Error::Unsupported(format!(
            "{} is not a GGUF file; name a .gguf file, or the folder that holds config.json",
            path.display()
        ))
        .into());
    }
    let version = cursor.u32()?;
    if !(2..=3).contains(&version) {
        return Err(Error::Unsupported(format!(
            "{} is GGUF version {version}; use a little-endian file of version 2 or 3",
            path.display()
        ))
        .into());
    }
    let (tensor_count, entry_count) = (cursor.u64()?, cursor.u64()?);
    let metadata = Metadata::read(bytes, &mut cursor, entry_count)?;
    let described =
        (0..tensor_count).map(|_| describe(&mut cursor)).collect::<Result<Vec<_>, _>>()?;

    let alignment = metadata.count("general.alignment").unwrap_or(DEFAULT_ALIGNMENT);
    let data_start = (cursor.position() as u64)
        .checked_next_multiple_of(alignment)
        .ok_or(Fault::Invalid("its alignment is invalid".into()))?;
    let mut end = 0;
    for Described { name, shape, element, offset, len } in described {
        let offset = data_start.saturating_add(offset);
        end = end.max(offset.saturating_add(len as u64));
        tensors.insert(
            path,
            name,
            Tensor { shape, element, region: Region::new(file.clone(), offset, len) },
        )?;
    }
    file.as_ref().map(|file| file.require(end)).transpose()?;
    Ok(metadata)
}

struct Described {
    name: String,
    shape: Vec<usize>,
    element: Element,
    offset: u64,
    len: usize,
}

fn describe(cursor: &mut Cursor<'_>) -> Result<Described, Fault> {
    let name = cursor.string()?.into_owned();
    let invalid = || Fault::Invalid(format!("tensor {name:?} has an impossible shape"));
    let dimensions = Some(cursor.u32()?)
        .filter(|count| (1..=MAX_DIMENSIONS).contains(count))
        .ok_or_else(invalid)?;
    let mut shape = (0..dimensions)
        .map(|_| cursor.u64().map(|size| size as usize))
        .collect::<Result<Vec<_>, _>>()?;
    let element = element(cursor.u32()?, &name)?;
    let (columns, bytes) = match element {
        Element::Plain(dtype) => (1, dtype.bitsize() / 8),
        Element::Blocks(block) => (block.columns(), block.bytes()),
    };
    let len = shape
        .iter()
        .try_fold(bytes, |len, &size| len.checked_mul(size))
        .filter(|_| shape[0].is_multiple_of(columns));
    let len = len.ok_or_else(invalid)? / columns;
    shape.reverse();
    Ok(Described { shape, element, offset: cursor.u64()?, len, name })
}

fn element(id: u32, tensor: &str) -> Result<Element> {
    let unsupported = |kind: &str| {
        Error::Unsupported(format!(
            "tensor {tensor:?} has the unsupported GGUF type {kind}; use another quantization, such as Q4_K_M, IQ4_XS or Q8_0"
        ))
    };
    Ok(Element::Blocks(match id {
        0 => return Ok(Element::Plain(Dtype::F32)),
        1 => return Ok(Element::Plain(Dtype::F16)),
        30 => return Ok(Element::Plain(Dtype::BF16)),
        2 => Block::Q4_0,
        3 => Block::Q4_1,
        6 => Block::Q5_0,
        7 => Block::Q5_1,
        8 => Block::Q8_0,
        10 => Block::Q2_K,
        11 => Block::Q3_K,
        12 => Block::Q4_K,
        13 => Block::Q5_K,
        14 => Block::Q6_K,
        20 => Block::IQ4_NL,
        23 => Block::IQ4_XS,
        39 => Block::MXFP4,
        16 => return Err(unsupported("IQ2_XXS")),
        17 => return Err(unsupported("IQ2_XS")),
        18 => return Err(unsupported("IQ3_XXS")),
        19 => return Err(unsupported("IQ1_S")),
        21 => return Err(unsupported("IQ3_S")),
        22 => return Err(unsupported("IQ2_S")),
        29 => return Err(unsupported("IQ1_M")),
        34 => return Err(unsupported("TQ1_0")),
        35 => return Err(unsupported("TQ2_0")),
        40 => return Err(unsupported("NVFP4")),
        41 => return Err(unsupported("Q1_0")),
        42 => return Err(unsupported("Q2_0")),
        43 => return Err(unsupported("F8_E4M3")),
        _ => return Err(unsupported(&format!("number {id}"))),
    }))
}
