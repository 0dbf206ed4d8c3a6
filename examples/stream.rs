//! Prints an installed model's answer as it is written: `cargo run --example stream -- REF PROMPT`.

use std::io::{self, Write};

use emelex::Emelex;
use emelex::generation::{Event, GenerationRequest, Options};
use emelex::model::ModelRef;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, name, prompt] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a model reference and a prompt".into());
    };
    let models = Emelex::builder().build()?.models()?;
    let model = models.load(&models.resolve(&ModelRef::parse(name)?)?, &Default::default())?;

    let options = Options { max_tokens: Some(200), ..Options::default() };
    let mut events = model.stream(GenerationRequest::text(prompt).options(options))?;
    while let Some(event) = events.next().await {
        match event? {
            Event::Text(text) => print!("{text}"),
            Event::Completed(completion) => {
                println!("\n[{} tokens]", completion.usage.completion_tokens)
            }
            _ => {}
        }
        io::stdout().flush()?;
    }
    Ok(())
}
