//! The two ends of a model: tokens in, logits out.

use emelex_plan::{Linear, Matrix, Op, Value};

use super::Net;
use crate::Result;

const HEAD: &str = "lm_head";

impl Net<'_> {
    /// Each token's row of `module`, and the table itself.
    pub fn look_up(&mut self, module: &str, rows: usize, cols: usize) -> Result<(Value, Matrix)> {
        let table = self.weights.matrix(module, rows, cols)?;
        Ok((self.push(Op::Embed { table: table.clone() })?, table))
    }

    /// A whole model: the embedding, `body`, a norm and the head. The names are those of the
    /// embedding and the norm.
    pub fn language_model(
        &mut self,
        [embedding, norm]: [&str; 2],
        body: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let (x, table) = self.look_up(embedding, self.config.size("vocab_size")?, self.hidden)?;
        let x = body(self, x)?;
        let input = self.norm(x, norm)?;
        let weight = self.head(table)?;
        self.push(Op::Linear { input, linear: Linear { weight, bias: None } })
    }

    /// [`Net::language_model`] with the names that most families use.
    pub fn decoder(
        &mut self,
        body: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        self.language_model(["embed_tokens", "norm"], body)
    }

    /// A tied head that is stored too is dropped, even if it was quantized differently, unless its
    /// weights show that it was trained apart.
    fn head(&self, embedding: Matrix) -> Result<Matrix> {
        let tied = self.config.flag("tie_word_embeddings")?;
        if tied && !self.weights.has(HEAD) {
            return Ok(embedding);
        }
        let head = self.weights.matrix(HEAD, embedding.rows(), embedding.cols())?;
        Ok(if tied && are_alike(&head, &embedding)? { embedding } else { head })
    }
}

/// Whether a sample of rows differs by no more than quantization explains.
fn are_alike(left: &Matrix, right: &Matrix) -> Result<bool> {
    const SAMPLES: usize = 16;
    let coarsest = [left, right]
        .iter()
        .filter_map(|matrix| matrix.format().scheme())
        .map(|scheme| scheme.bits)
        .min();
    let tolerance = match coarsest {
        _ if left.format() == right.format() => 0.0,
        Some(bits) => 2.5 / f32::from(1_u16 << bits),
        None => 0.01,
    };
    let (left_rows, right_rows) = (left.open()?, right.open()?);
    let (mut a, mut b) = (vec![0.0; left.cols()], vec![0.0; left.cols()]);
    let (mut difference, mut size) = (0.0, 0.0);
    for row in (0..left.rows()).step_by(left.rows().div_ceil(SAMPLES)) {
        left_rows.decode(row, &mut a);
        right_rows.decode(row, &mut b);
        difference += a.iter().zip(&b).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
        size += b.iter().map(|b| b * b).sum::<f32>();
    }
    Ok(difference <= tolerance * tolerance * size)
}
