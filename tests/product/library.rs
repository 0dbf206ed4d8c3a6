use emelex::Emelex;
use emelex::generation::{Event, GenerationRequest, Message};
use emelex::hub::HubCredentials;
use emelex::model::ModelRef;

use crate::support::{Checkpoint, GREETING, Home, Hub, REPO};

#[tokio::test]
async fn a_model_is_downloaded_loaded_and_asked_from_several_tasks()
-> Result<(), Box<dyn std::error::Error>> {
    let (hub, home) = (Hub::serving(Checkpoint::greeting()), Home::new());
    let builder = Emelex::builder().home(home.path()).directory(home.work());
    let emelex = builder
        .hub_endpoint(&hub.url)
        .hub_credentials(HubCredentials::token("hf_secret"))
        .build()?;
    assert!(!format!("{emelex:?}").contains("hf_secret"));
    let (models, name) = (emelex.models()?, ModelRef::parse(REPO)?);
    let download =
        tokio::spawn(async move { models.download(&name, &Default::default(), drop).await });
    download.await??;

    let models = emelex.models()?;
    let installed = models.resolve(&ModelRef::parse(REPO)?)?;
    let model = std::sync::Arc::new(models.load(&installed, &Default::default())?);
    let shared = model.clone();
    let whole =
        tokio::spawn(async move { shared.generate(GenerationRequest::text("Hello")).await });
    let mut events = model
        .stream(GenerationRequest::chat([Message::system("Terse"), Message::user("Hello")]))?;
    let mut pieces = Vec::new();
    while let Some(event) = events.next().await {
        if let Event::Text(piece) = event? {
            pieces.push(piece);
        }
    }
    assert!(pieces.len() > 1);
    assert_eq!([pieces.concat(), whole.await??.text], [GREETING; 2]);

    assert!(models.remove(installed.id()).is_err());
    Ok(())
}

#[tokio::test]
async fn a_typed_value_is_extracted() -> Result<(), Box<dyn std::error::Error>> {
    #[derive(Debug, PartialEq, serde::Deserialize, emelex::schemars::JsonSchema)]
    struct Point {
        x: u32,
    }
    let home = Home::with_model(Checkpoint::saying(r#"{"x":7}"#));
    let models = Emelex::builder().home(home.path()).directory(home.work()).build()?.models()?;
    let snapshot = models.resolve(home.snapshots()[0].parse::<emelex::model::Selector>()?)?;
    let model = models.load(&snapshot, &Default::default())?;
    assert_eq!(model.extract::<Point>(GenerationRequest::text("Hi")).await?, Point { x: 7 });
    Ok(())
}
