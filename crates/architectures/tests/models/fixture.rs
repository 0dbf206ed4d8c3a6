//! The tiny checkpoints that `oracle/families.py` describes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use emelex_architectures::{Model, Result};
use emelex_checkpoint::{Checkpoint, parse_json};
use emelex_plan::Float;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::Value;
use tempfile::TempDir;

#[derive(Clone)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// A checkpoint in memory, to be changed and written.
#[derive(Clone)]
pub struct Draft {
    pub config: Value,
    pub tensors: BTreeMap<String, Tensor>,
}

pub fn folder(case: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(case)
}

/// The cases whose folder has `entry`.
pub fn cases_with(entry: &str) -> Vec<String> {
    let names = fs::read_dir(folder(""))
        .unwrap()
        .map(|case| case.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter(|case| folder(case).join(entry).exists()).collect();
    names.sort();
    names
}

pub fn tokens() -> Vec<u32> {
    (0..40).map(|index| noise(1, index) % 64).collect()
}

pub fn read_floats(path: &Path) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(&fs::read(path).unwrap())
}

pub fn expected(case: &str, oracle: &str) -> Vec<f32> {
    read_floats(&folder(case).join(format!("{oracle}.f32")))
}

pub fn load(path: &Path) -> Result<Model> {
    Model::load(&Checkpoint::open(path)?)
}

pub fn read_config(folder: &Path) -> Value {
    let path = folder.join("config.json");
    parse_json(&path, &fs::read(&path).unwrap()).unwrap()
}

impl Draft {
    /// A case as its maker would publish it.
    pub fn published(case: &str) -> Self {
        Self::of_recipes(case, &folder(case).join("tensors.jsonl"))
    }

    /// A case's config, with the tensors that a file lists.
    pub fn of_recipes(case: &str, recipes: &Path) -> Self {
        let recipes = fs::read_to_string(recipes).unwrap();
        let tensors = recipes.lines().zip(0..).map(|(line, seed)| {
            let (name, dtype, shape, centre, spread) = serde_json::from_str(line).unwrap();
            (name, seeded(seed, dtype, shape, centre, spread))
        });
        Self { config: read_config(&folder(case)), tensors: tensors.collect() }
    }

    /// A case as `mlx_lm convert` wrote it.
    pub fn converted(case: &str) -> Self {
        let folder = folder(case).join("mlx");
        let file = fs::read(folder.join("model.safetensors")).unwrap();
        let views = safetensors::SafeTensors::deserialize(&file).unwrap().tensors();
        let own = |view: TensorView<'_>| Tensor {
            dtype: view.dtype(),
            shape: view.shape().into(),
            bytes: view.data().into(),
        };
        Self {
            config: read_config(&folder),
            tensors: views.into_iter().map(|(name, view)| (name, own(view))).collect(),
        }
    }

    pub fn write_tensors(&self, path: &Path, keep: impl Fn(&str) -> bool) {
        let kept = self.tensors.iter().filter(|(name, _)| keep(name));
        let views = kept.map(|(name, tensor)| {
            (name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap())
        });
        fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
    }

    pub fn write(&self) -> TempDir {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        self.write_tensors(&folder.path().join("model.safetensors"), |_| true);
        folder
    }

    /// The plan keeps its files open, so it outlives their folder.
    pub fn load(&self) -> Result<Model> {
        load(self.write().path())
    }

    pub fn refusal(&self) -> String {
        self.load().err().unwrap().to_string()
    }
}

/// These two are the formula of `oracle/seeded.py`.
fn noise(seed: u32, index: u32) -> u32 {
    let start = index.wrapping_add(seed.wrapping_mul(0x9E37_79B9));
    let bits = [0x7FEB_352D, 0x846C_A68B]
        .iter()
        .fold(start, |bits, factor| (bits ^ bits >> 16).wrapping_mul(*factor));
    bits ^ bits >> 16
}

fn seeded(seed: u32, dtype: Dtype, shape: Vec<usize>, centre: f32, spread: f32) -> Tensor {
    let level = |index: u32| match noise(2 * seed + 1, index / 32) {
        peak if peak % 32 != index % 32 => (noise(2 * seed, index) % 15) as f32 - 7.0,
        peak if peak & 32 == 0 => -8.0,
        _ => 8.0,
    };
    let indices = 0..shape.iter().product::<usize>() as u32;
    let values: Vec<_> =
        indices.clone().map(|index| centre + spread * level(index) / 8.0).collect();
    let bytes = match dtype {
        Dtype::U8 if spread == 0.0 => indices.map(|index| noise(seed, index) as u8).collect(),
        Dtype::U8 => values.iter().map(|value| *value as u8).collect(),
        Dtype::F32 => encode(Float::F32, &values),
        _ => encode(Float::Bf16, &values),
    };
    Tensor { dtype, shape, bytes }
}

pub fn encode(float: Float, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * float.size()];
    float.encode(values, &mut bytes);
    bytes
}
