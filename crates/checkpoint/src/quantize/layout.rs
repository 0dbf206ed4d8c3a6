//! Which tensors a quantized copy holds, under the names that `mlx-lm` expects.

use emelex_plan::{Float, Format, Matrix};
use safetensors::Dtype;

use crate::tensors::{Element, Tensor};
use crate::{Checkpoint, Error, Result, Tensors};

/// Small matrices whose errors cost much.
const PRECISE_MODULES: [&str; 6] = [
    ".gate",
    ".gate.proj",
    ".router",
    ".router.proj",
    "shared_expert_gate",
    "per_layer_model_projection",
];

/// Parts of names that lie outside the text model.
const OTHER_MODELS: [&str; 5] = ["vision", "visual", "audio", "multi_modal", "mtp."];

pub(super) enum Item<'a> {
    Copied {
        name: &'a str,
        tensor: &'a Tensor,
    },
    /// `matrices` are one matrix, or the experts of a stack.
    Quantized {
        module: String,
        outer: Vec<usize>,
        matrices: Vec<Matrix>,
        format: Format,
    },
}

impl Item<'_> {
    /// The name, type and shape of each tensor to write: data first, then scales and offsets.
    pub fn outputs(&self) -> Vec<(String, Dtype, Vec<usize>)> {
        match self {
            Self::Copied { name, tensor } => match tensor.element {
                Element::Plain(dtype) => vec![(name.to_string(), dtype, tensor.shape.clone())],
                Element::Blocks(_) => Vec::new(),
            },
            Self::Quantized { module, outer, matrices, format } => {
                let cols = matrices[0].cols();
                let output = |suffix: &str, dtype, inner| {
                    (format!("{module}.{suffix}"), dtype, [outer, &[inner][..]].concat())
                };
                let float = match format {
                    Format::Affine { scales: Float::F32, .. } => Dtype::F32,
                    Format::Affine { scales: Float::F16, .. } => Dtype::F16,
                    _ => Dtype::BF16,
                };
                let groups = cols / format.granule();
                vec![
                    output("weight", Dtype::U32, format.row_bytes(cols)[0] / 4),
                    output("scales", float, groups),
                    output("biases", float, groups),
                ]
            }
        }
    }
}

pub(super) struct Layout<'a> {
    pub items: Vec<Item<'a>>,
    tensors: &'a Tensors,
    bits: u8,
    group: usize,
    tied: bool,
}

impl<'a> Layout<'a> {
    pub fn new(source: &'a Checkpoint, bits: u8, group: usize) -> Result<Self> {
        let tensors = source.tensors();
        let packed = |name: &str| name.ends_with(".scales") || name.ends_with("_blocks");
        if source.gguf().is_some() || tensors.names().any(packed) {
            return Err(Error::Unsupported(format!(
                "only unquantized safetensors can be quantized, and this model is {}{}; start from its original weights",
                source.quantization(),
                if source.gguf().is_some() { " in GGUF" } else { "" },
            )));
        }
        if tensors.names().any(|name| name.ends_with("gate_up_proj_bias")) {
            return Err(Error::Unsupported(
                "gpt-oss is not quantized again; use its published mxfp4 weights".into(),
            ));
        }
        let config = source.config();
        let untied = [&config["text_config"], config]
            .iter()
            .find_map(|part| part["tie_word_embeddings"].as_bool())
            == Some(false);
        let mut layout = Self { items: Vec::new(), tensors, bits, group, tied: !untied };
        for (name, tensor) in &tensors.by_name {
            layout.add(name, tensor)?;
        }
        if !layout.items.iter().any(|item| matches!(item, Item::Quantized { .. })) {
            return Err(Error::Unsupported(format!(
                "no matrix of this model divides into groups of {group}; use a smaller group"
            )));
        }
        Ok(layout)
    }

    fn add(&mut self, name: &'a str, tensor: &'a Tensor) -> Result<()> {
        let module = name.strip_suffix(".weight").unwrap_or(name);
        let is_expert = name.contains(".experts.") || name.contains(".switch_mlp.");
        let is_matrix =
            (tensor.shape.len() == 2 && module != name) || (tensor.shape.len() == 3 && is_expert);
        let precise = PRECISE_MODULES.iter().any(|end| module.ends_with(end))
            || OTHER_MODELS.iter().any(|part| name.contains(part));
        let fits = |(cols, _): &(&usize, _)| cols.is_multiple_of(self.group);
        let (Some(scales), Some((&cols, outer))) = (
            tensor.float().filter(|_| is_matrix && !precise),
            tensor.shape.split_last().filter(fits),
        ) else {
            if is_matrix && is_expert && !precise {
                return Err(Error::Unsupported(format!(
                    "the experts in {name:?} do not divide into groups of {}; use a smaller group",
                    self.group
                )));
            }
            self.items.push(Item::Copied { name, tensor });
            return Ok(());
        };
        if module.ends_with("lm_head") && self.repeats_embedding(tensor)? {
            return Ok(());
        }

        let tensors = self.tensors;
        let format = Format::Affine { bits: self.bits, group: self.group, scales };
        let whole =
            |module: &str| tensors.table(module, outer, cols)?.matrix(0..outer.iter().product());
        let mut push = |module: String, outer: &[usize], matrices| {
            self.items.push(Item::Quantized { module, outer: outer.into(), matrices, format })
        };
        let Some((block, rest)) =
            module.rsplit_once(".experts.").filter(|(_, rest)| !rest.starts_with("switch_glu"))
        else {
            push(module.into(), outer, vec![whole(module)?]);
            return Ok(());
        };
        match rest.split_once('.') {
            Some(("0", projection)) => {
                let experts = (0..).map(|expert| format!("{block}.experts.{expert}.{projection}"));
                let matrices = experts
                    .take_while(|module| tensors.weight_name(module).is_some())
                    .map(|module| whole(&module));
                let matrices = matrices.collect::<Result<Vec<_>>>()?;
                push(stack_name(block, projection), &[matrices.len(), outer[0]], matrices);
            }
            Some(_) => {}
            None if rest == "gate_up_proj" && outer.len() == 2 => {
                let (table, count, rows) =
                    (tensors.table(module, outer, cols)?, outer[0], outer[1] / 2);
                for (half, projection) in ["gate_proj", "up_proj"].into_iter().enumerate() {
                    let matrices = (0..count).map(|expert| {
                        table.matrix((2 * expert + half) * rows..(2 * expert + half + 1) * rows)
                    });
                    push(
                        stack_name(block, projection),
                        &[count, rows],
                        matrices.collect::<Result<_>>()?,
                    );
                }
            }
            None => push(stack_name(block, rest), outer, vec![whole(module)?]),
        }
        Ok(())
    }

    /// Whether a head is a second copy of a tied embedding, which `mlx-lm` has no place for.
    fn repeats_embedding(&self, head: &Tensor) -> Result<bool> {
        let embedding = self
            .tensors
            .by_name
            .iter()
            .find(|(name, _)| name.ends_with("embed_tokens.weight") && !name.contains("mtp."));
        let map = |tensor: &Tensor| tensor.region.map().map_err(emelex_plan::Error::from);
        Ok(match embedding {
            Some((_, embedding)) if self.tied => map(embedding)? == map(head)?,
            _ => false,
        })
    }
}

/// MLX's name for one projection of all the experts of a block.
fn stack_name(block: &str, projection: &str) -> String {
    match (block.rsplit('.').next(), projection) {
        (Some("mlp"), _) => format!("{block}.switch_mlp.{projection}"),
        (Some("mixer"), "up_proj") => format!("{block}.switch_mlp.fc1"),
        (Some("mixer"), _) => format!("{block}.switch_mlp.fc2"),
        _ => format!("{block}.experts.switch_glu.{projection}"),
    }
}
