//! Reads a typed value out of a sentence: `cargo run --example extract -- REF`.

use emelex::Emelex;
use emelex::generation::GenerationRequest;
use emelex::model::ModelRef;
use emelex::schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
#[schemars(crate = "emelex::schemars")]
struct Run {
    element: String,
    kelvin: f64,
    steps: u32,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1).ok_or("give a model reference")?;
    let models = Emelex::builder().build()?.models()?;
    let model = models.load(&models.resolve(&ModelRef::parse(&name)?)?, &Default::default())?;

    let text = "Describe this run: we simulated liquid argon at 94.4 K for 5000 steps.";
    let Run { element, kelvin, steps } = model.extract(GenerationRequest::text(text)).await?;
    println!("{element}, {kelvin} K, {steps} steps");
    Ok(())
}
