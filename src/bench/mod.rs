//! Measures speed and accuracy on the path that users run.

mod perplexity;
mod speed;

pub use emelex_architectures::SHAPES;
pub use perplexity::{Perplexity, PerplexityOptions, perplexity};
pub use speed::{Bench, Speed, Subject, Workload};
