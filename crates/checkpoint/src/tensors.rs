//! The tensors of a checkpoint, by stored name.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use emelex_plan::format::Block;
use emelex_plan::{Float, Format, Matrix, Planes, Source};
use safetensors::Dtype;

use crate::region::Region;
use crate::{Error, Quantization, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Element {
    Plain(Dtype),
    Blocks(Block),
}

pub(crate) struct Tensor {
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    pub element: Element,
    pub region: Arc<Region>,
}

impl Tensor {
    pub fn float(&self) -> Option<Float> {
        match self.element {
            Element::Plain(Dtype::F32) => Some(Float::F32),
            Element::Plain(Dtype::F16) => Some(Float::F16),
            Element::Plain(Dtype::BF16) => Some(Float::Bf16),
            _ => None,
        }
    }

    /// The format of a tensor that needs no other to be read.
    pub fn format(&self) -> Option<Format> {
        match self.element {
            Element::Blocks(block) => Some(Format::Gguf(block)),
            Element::Plain(_) => self.float().map(Format::Dense),
        }
    }

    fn unreadable(&self, name: &str) -> Error {
        let kind = match self.element {
            Element::Plain(dtype) => dtype.to_string(),
            Element::Blocks(block) => block.to_string(),
        };
        match self.element {
            Element::Plain(Dtype::U32) => Error::tensor(name, "is quantized, but has no scales"),
            _ => Error::Unsupported(format!(
                "tensor {name:?} has the unsupported type {kind}; use a 16-bit, MLX or GGUF version of the model"
            )),
        }
    }
}

/// The tensors of all of a checkpoint's files.
#[derive(Default)]
pub struct Tensors {
    pub(crate) by_name: BTreeMap<String, Tensor>,
    pub(crate) quantization: Quantization,
}

/// Stored rows of weights: one matrix, or several stacked.
pub struct Table {
    names: Vec<String>,
    planes: Vec<Arc<Region>>,
    format: Format,
    cols: usize,
}

impl Tensors {
    pub(crate) fn insert(&mut self, file: &Path, name: String, tensor: Tensor) -> Result<()> {
        match self.by_name.entry(name) {
            Entry::Vacant(place) => place.insert(tensor),
            Entry::Occupied(taken) => {
                return Err(Error::damaged(file, format!("it repeats tensor {:?}", taken.key())));
            }
        };
        Ok(())
    }

    /// Every name, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    /// A tensor's stored shape, outermost dimension first.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.by_name.get(name).map(|tensor| &*tensor.shape)
    }

    /// The name of the tensor that holds a module's numbers or codes, if there is one.
    pub fn weight_name(&self, module: &str) -> Option<String> {
        [".weight", "", "_blocks"]
            .iter()
            .map(|suffix| format!("{module}{suffix}"))
            .find(|name| self.by_name.contains_key(name))
    }

    /// Reads a small tensor of this shape, in which dimensions of one do not count.
    ///
    /// A checkpoint that has only been previewed gives ones.
    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.get(name)?;
        let format = tensor.format().ok_or_else(|| tensor.unreadable(name))?;
        expect_shape(name, tensor, shape)?;
        let mut values = vec![1.0; shape.iter().product()];
        if let Some(data) = tensor.region.read()? {
            format.decode(
                emelex_plan::format::RowBytes { data: &data, ..Default::default() },
                &mut values,
            );
        }
        Ok(values)
    }

    /// A module's weights, with their scales and offsets, which must unpack to `outer × cols`.
    ///
    /// The format follows from the shapes, so it survives any renaming of the module.
    pub fn table(&self, module: &str, outer: &[usize], cols: usize) -> Result<Table> {
        let weight_name = self.weight_name(module).unwrap_or_else(|| format!("{module}.weight"));
        let weight = self.get(&weight_name)?;
        let in_blocks = weight_name.ends_with("_blocks");
        let scales_name = format!("{module}{}scales", if in_blocks { '_' } else { '.' });
        let shaped = |inner: &[usize]| [outer, inner].concat();

        let mut names = vec![weight_name];
        let format = if in_blocks || self.by_name.contains_key(&scales_name) {
            let scales = self.get(&scales_name)?;
            let format = if in_blocks {
                Format::Mxfp4
            } else {
                packed_format(&names[0], weight, scales, cols)?
            };
            self.quantization.confirm(module, format)?;
            format.check(cols)?;
            let groups = cols / format.granule();
            let words = format.row_bytes(cols)[0] / 4;
            expect_shape(
                &names[0],
                weight,
                &if in_blocks { shaped(&[groups, 16]) } else { shaped(&[words]) },
            )?;
            names.push(scales_name);
            names.extend(
                matches!(format, Format::Affine { .. }).then(|| format!("{module}.biases")),
            );
            for name in &names[1..] {
                let factors = self.get(name)?;
                expect_shape(name, factors, &shaped(&[groups]))?;
                if factors.element != scales.element {
                    return Err(Error::tensor(name, "differs in type from its scales"));
                }
            }
            format
        } else {
            let format = weight.format().ok_or_else(|| weight.unreadable(&names[0]))?;
            expect_shape(&names[0], weight, &shaped(&[cols]))?;
            format
        };

        let mut planes = Vec::new();
        for (name, row_bytes) in names.iter().zip(format.row_bytes(cols)) {
            let region = &self.get(name)?.region;
            if region.len != row_bytes * outer.iter().product::<usize>() {
                return Err(Error::tensor(
                    name,
                    format!("has the wrong type for {format} weights"),
                ));
            }
            planes.push(region.clone());
        }
        Ok(Table { names, planes, format, cols })
    }

    fn get(&self, name: &str) -> Result<&Tensor> {
        self.by_name.get(name).ok_or_else(|| Error::tensor(name, "is missing"))
    }
}

/// Which of MLX's formats packs `cols` columns this way.
fn packed_format(name: &str, weight: &Tensor, scales: &Tensor, cols: usize) -> Result<Format> {
    if weight.element != Element::Plain(Dtype::U32) {
        return Err(Error::tensor(name, "has scales, but is not packed in 32-bit words"));
    }
    let (words, groups) =
        (weight.shape.last().copied().unwrap_or(0), scales.shape.last().copied().unwrap_or(0));
    let stream = words.saturating_mul(32);
    let misfit = || {
        Error::tensor(
            name,
            format!(
                "has rows of {words} words and {groups} scales, which cannot hold {cols} columns"
            ),
        )
    };
    if cols == 0 || !stream.is_multiple_of(cols) || !cols.is_multiple_of(groups) {
        return Err(misfit());
    }
    let bits = u8::try_from(stream / cols).map_err(|_| misfit())?;
    match (scales.float(), bits, cols / groups) {
        (Some(scales), bits, group) => Ok(Format::Affine { bits, group, scales }),
        (None, 4, 32) => Ok(Format::Mxfp4),
        (None, 8, 32) => Ok(Format::Mxfp8),
        (None, 4, 16) => Ok(Format::Nvfp4),
        _ => Err(misfit()),
    }
}

fn expect_shape(name: &str, tensor: &Tensor, expected: &[usize]) -> Result<()> {
    let counts = |size: &&usize| **size != 1;
    if tensor.shape.iter().filter(counts).eq(expected.iter().filter(counts)) {
        return Ok(());
    }
    Err(Error::tensor(
        name,
        format!("has the shape {:?} where {expected:?} is expected", tensor.shape),
    ))
}

impl Table {
    /// The tensors that this table reads.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// A run of the table's rows, counted through all its stacked matrices.
    pub fn matrix(&self, rows: Range<usize>) -> Result<Matrix> {
        let slices = self.planes.iter().zip(self.format.row_bytes(self.cols));
        let slices: Vec<_> = slices
            .map(|(region, len)| (region.clone(), rows.start * len..rows.end * len))
            .collect();
        if slices.iter().any(|(region, range)| range.end > region.len) {
            return Err(Error::tensor(&self.names[0], format!("has no rows {rows:?}")));
        }
        Ok(Matrix::new(rows.len(), self.cols, self.format, Arc::new(Slices(slices)))?)
    }
}

struct Slices(Vec<(Arc<Region>, Range<usize>)>);

impl Source for Slices {
    fn open(&self) -> io::Result<Planes> {
        let plane = |index: usize| match self.0.get(index) {
            Some((region, range)) => region.map().map(|bytes| bytes.slice(range.clone())),
            None => Ok(Bytes::new()),
        };
        Ok(Planes { data: plane(0)?, scales: plane(1)?, offsets: plane(2)? })
    }
}
