//! Downloads a small model if it is missing, and prints its answer to one question.

use emelex::Emelex;
use emelex::generation::GenerationRequest;
use emelex::model::{self, ModelRef};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let models = Emelex::builder().build()?.models()?;
    let name = ModelRef::parse("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let installed = match models.resolve(&name) {
        Err(emelex::Error::Models(model::Error::NotInstalled(_))) => {
            models.download(&name, &Default::default(), drop).await?
        }
        found => found?,
    };
    let model = models.load(&installed, &Default::default())?;
    let reply = model.generate(GenerationRequest::text("What is the capital of France?")).await?;
    println!("{}", reply.text);
    Ok(())
}
