//! Writes a quantized copy of a checkpoint, in the form that MLX reads.

mod affine;
mod layout;

use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use emelex_plan::{Float, Format, Matrix};
use safetensors::tensor::{Metadata, SafeTensorError, TensorInfo};
use serde_json::json;

use crate::files::{COMPANIONS, CONFIG_FILE};
use crate::tensors::Tensor;
use crate::{Checkpoint, Error, Result};
use layout::{Item, Layout};

/// The weights that a thread takes at a time.
const JOB_WEIGHTS: usize = 1 << 20;

/// Writes `source` into the folder `target` with `bits`-bit weights in groups of `group`.
///
/// Routers, small tensors and everything outside the text model keep their precision. `progress`
/// hears how many pieces of work are done, and of how many; it stops the work by returning false.
/// `target` is made if need be, and must not hold a model already.
pub fn quantize(
    source: &Checkpoint,
    target: &Path,
    bits: u8,
    group: usize,
    progress: &(dyn Fn(usize, usize) -> bool + Sync),
) -> Result<()> {
    Format::Affine { bits, group, scales: Float::Bf16 }.check(0)?;
    let layout = Layout::new(source, bits, group)?;
    fs::create_dir_all(target).map_err(Error::io(target))?;
    let config_path = target.join(CONFIG_FILE);
    if config_path.exists() {
        return Err(Error::io(&config_path)(std::io::ErrorKind::AlreadyExists.into()));
    }
    write_weights(&layout, &target.join("model.safetensors"), progress)?;
    for name in COMPANIONS {
        if let Some(content) = source.read(name)? {
            let path = target.join(name);
            fs::write(&path, content).map_err(Error::io(&path))?;
        }
    }
    // The config comes last, so that an interrupted copy is never taken for a model.
    let mut config = source.config().clone();
    config["quantization"] = json!({"group_size": group, "bits": bits, "mode": "affine"});
    config["quantization_config"] = config["quantization"].clone();
    fs::write(&config_path, format!("{config:#}\n")).map_err(Error::io(&config_path))
}

enum Job<'a> {
    Copy { tensor: &'a Tensor, at: u64 },
    Quantize { matrix: &'a Matrix, rows: Range<usize>, format: Format, at: [u64; 3] },
}

fn write_weights(
    layout: &Layout<'_>,
    path: &Path,
    progress: &(dyn Fn(usize, usize) -> bool + Sync),
) -> Result<()> {
    let (header, offsets) = header(layout).map_err(|cause| Error::damaged(path, cause))?;
    let jobs = jobs(layout, &offsets);
    let file = File::create_new(path).map_err(Error::io(path))?;
    file.write_all_at(&header, 0).map_err(Error::io(path))?;

    let (next, done, stopped) = (AtomicUsize::new(0), Mutex::new(0), AtomicBool::new(false));
    let work = || {
        while let Some(job) = jobs
            .get(next.fetch_add(1, Ordering::Relaxed))
            .filter(|_| !stopped.load(Ordering::Relaxed))
        {
            run(job, &file, path)?;
            let mut done = done.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
            *done += 1;
            if !progress(*done, jobs.len()) {
                return Err(Error::io(path)(std::io::ErrorKind::Interrupted.into()));
            }
        }
        Ok(())
    };
    let result = thread::scope(|scope| {
        let threads = thread::available_parallelism().map_or(1, usize::from);
        let spawn =
            |_| scope.spawn(|| work().inspect_err(|_| stopped.store(true, Ordering::Relaxed)));
        let workers: Vec<_> = (0..threads).map(spawn).collect();
        workers.into_iter().try_for_each(|worker| {
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    });
    result.inspect_err(|_| drop(fs::remove_file(path)))
}

/// The file's header, and where each tensor starts in the file.
fn header(layout: &Layout<'_>) -> Result<(Vec<u8>, HashMap<String, u64>), SafeTensorError> {
    let mut outputs: Vec<_> = layout.items.iter().flat_map(Item::outputs).collect();
    // Widest elements first, so that every tensor is aligned.
    outputs.sort_by_key(|(_, dtype, _)| std::cmp::Reverse(dtype.bitsize()));
    let mut end = 0;
    let mut infos = Vec::new();
    for (name, dtype, shape) in outputs {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        infos.push((name, TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let metadata = Metadata::new(Some([("format".into(), "mlx".into())].into()), infos)?;
    let mut text = serde_json::to_vec(&metadata)?;
    text.resize(text.len().next_multiple_of(8), b' ');
    let header = [&(text.len() as u64).to_le_bytes(), &text[..]].concat();
    let offsets = metadata
        .tensors()
        .into_iter()
        .map(|(name, info)| (name, (header.len() + info.data_offsets.0) as u64))
        .collect();
    Ok((header, offsets))
}

fn jobs<'a>(layout: &'a Layout<'_>, offsets: &HashMap<String, u64>) -> Vec<Job<'a>> {
    let mut jobs = Vec::new();
    for item in &layout.items {
        let starts: Vec<_> = item.outputs().iter().map(|(name, ..)| offsets[name]).collect();
        match item {
            Item::Copied { tensor, .. } => jobs.push(Job::Copy { tensor, at: starts[0] }),
            Item::Quantized { matrices, format, .. } => {
                for (index, matrix) in matrices.iter().enumerate() {
                    let (step, row_bytes) =
                        (JOB_WEIGHTS.div_ceil(matrix.cols()), format.row_bytes(matrix.cols()));
                    for first in (0..matrix.rows()).step_by(step) {
                        let at = [0, 1, 2].map(|plane| {
                            starts[plane]
                                + ((index * matrix.rows() + first) * row_bytes[plane]) as u64
                        });
                        jobs.push(Job::Quantize {
                            matrix,
                            rows: first..matrix.rows().min(first + step),
                            format: *format,
                            at,
                        });
                    }
                }
            }
        }
    }
    jobs
}

fn run(job: &Job<'_>, file: &File, path: &Path) -> Result<()> {
    let written = match job {
        Job::Copy { tensor, at } => {
            tensor.region.map().and_then(|bytes| file.write_all_at(&bytes, *at))
        }
        Job::Quantize { matrix, rows, format, at } => {
            let planes = affine::quantize_rows(&matrix.open()?, rows.clone(), *format)?;
            planes.iter().zip(at).try_for_each(|(plane, at)| file.write_all_at(plane, *at))
        }
    };
    written.map_err(Error::io(path))
}
