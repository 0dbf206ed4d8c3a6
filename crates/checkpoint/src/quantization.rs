//! What `config.json` says about how the weights are stored.

use emelex_plan::{Float, Format};
use serde_json::Value;

use crate::{Error, Result};

/// The formats that a config declares. The tensors have the last word; this is for before a
/// download, and for cross-checking.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantization {
    /// The type of the weights that are not quantized.
    pub dense: Float,
    /// The format of most matrices.
    pub matrices: Format,
    /// The format of the experts.
    pub experts: Format,
    /// Modules with a format of their own, by stored name.
    pub overrides: Vec<(String, Format)>,
}

impl Default for Quantization {
    fn default() -> Self {
        Self::uniform(Format::Dense(Float::Bf16))
    }
}

impl Quantization {
    /// One format for every matrix that it fits, and bf16 for the rest.
    pub fn uniform(format: Format) -> Self {
        Self { dense: Float::Bf16, matrices: format, experts: format, overrides: Vec::new() }
    }

    /// Reads the declaration, and refuses a method that Emelex cannot run.
    pub fn from_config(config: &Value) -> Result<Self> {
        let find = |keys: [&str; 2]| {
            let mut places = [config, &config["text_config"]]
                .into_iter()
                .flat_map(|part| keys.map(|key| &part[key]));
            places.find(|value| !value.is_null()).unwrap_or(&Value::Null)
        };
        let dense = match find(["dtype", "torch_dtype"]).as_str() {
            Some("float32") => Float::F32,
            Some("float16") => Float::F16,
            _ => Float::Bf16,
        };
        let plain = Self { dense, ..Self::uniform(Format::Dense(dense)) };
        let Some(declared) = find(["quantization", "quantization_config"]).as_object() else {
            return Ok(plain);
        };
        match declared.get("quant_method") {
            None => {}
            Some(method) if method == "mxfp4" => {
                return Ok(Self { experts: Format::Mxfp4, ..plain });
            }
            Some(method) => {
                return Err(Error::Unsupported(format!(
                    "weights quantized by the method {method} are not supported; use a 16-bit, MLX or GGUF version of the model"
                )));
            }
        }
        let format = mlx_format(declared, dense)?;
        let mut overrides = Vec::new();
        for (module, setting) in declared {
            match setting {
                Value::Bool(false) => overrides.push((module.clone(), Format::Dense(dense))),
                Value::Object(setting) => {
                    overrides.push((module.clone(), mlx_format(setting, dense)?))
                }
                _ => {}
            }
        }
        Ok(Self { dense, overrides, ..Self::uniform(format) })
    }

    /// A short name for the main format, such as `4-bit` or `bf16`.
    pub fn label(&self) -> String {
        label(self.experts)
    }

    /// Refuses packed weights that contradict an override which names their module.
    pub(crate) fn confirm(&self, module: &str, found: Format) -> Result<()> {
        let layout = |format: Format| format.scheme().map(|scheme| (scheme.bits, scheme.group));
        match self.overrides.iter().find(|(name, _)| name == module) {
            Some(&(_, declared)) if layout(declared) != layout(found) => Err(Error::tensor(
                &format!("{module}.weight"),
                format!("is stored as {found}, but is declared as {declared}"),
            )),
            _ => Ok(()),
        }
    }
}

pub(crate) fn label(format: Format) -> String {
    match format {
        Format::Affine { bits, .. } => format!("{bits}-bit"),
        other => other.to_string(),
    }
}

fn mlx_format(setting: &serde_json::Map<String, Value>, scales: Float) -> Result<Format> {
    // These are MLX's defaults for a setting that leaves a value out.
    let number = |key: &str, default: u64| {
        setting.get(key).filter(|value| !value.is_null()).map_or(Some(default), Value::as_u64)
    };
    let affine = || {
        let (bits, group) =
            (number("bits", 4)?.try_into().ok()?, number("group_size", 64)?.try_into().ok()?);
        Some(Format::Affine { bits, group, scales })
    };
    let format = match setting.get("mode").and_then(Value::as_str).unwrap_or("affine") {
        "affine" => affine().ok_or_else(|| {
            Error::Unsupported(
                "the config's quantization has invalid `bits` or `group_size`".into(),
            )
        })?,
        "mxfp4" => Format::Mxfp4,
        "mxfp8" => Format::Mxfp8,
        "nvfp4" => Format::Nvfp4,
        mode => {
            return Err(Error::Unsupported(format!(
                "the quantization mode {mode:?} is not supported; use affine, mxfp4, mxfp8 or nvfp4 weights"
            )));
        }
    };
    format.check(0)?;
    Ok(format)
}
