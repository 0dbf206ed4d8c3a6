//! An agent with a tool and an approval policy of its own: `cargo run --example agent -- REF`.

use std::sync::Arc;

use emelex::Emelex;
use emelex::agent::{
    Action, Agent, ApprovalRequest, Arguments, Cancel, Context, Decision, Event, Tool, ToolResult,
    ToolSpec, parse,
};
use emelex::model::ModelRef;
use serde::Deserialize;
use serde_json::json;

struct Thermometer;

#[derive(Deserialize)]
struct Room {
    room: String,
}

impl Tool for Thermometer {
    fn spec(&self) -> ToolSpec {
        let properties = json!({"room": {"type": "string"}});
        ToolSpec {
            name: "temperature".into(),
            description: "Measure the temperature of a room.".into(),
            parameters: json!({"type": "object", "properties": properties, "required": ["room"]}),
        }
    }

    fn prepare(&self, arguments: Arguments, _: &Context) -> ToolResult<Action> {
        let Room { room } = parse(arguments)?;
        Ok(Action::new(async move { Ok(format!("The {room} is at 19.5 °C.")) })
            .ask("reads a sensor"))
    }
}

fn all_but_the_bedroom(request: &ApprovalRequest) -> Decision {
    if request.preview.contains("bedroom") {
        Decision::Deny("that room is private".into())
    } else {
        Decision::Approve
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1).ok_or("give a model reference")?;
    let models = Emelex::builder().build()?.models()?;
    let model = models.load(&models.resolve(&ModelRef::parse(&name)?)?, &Default::default())?;

    let mut agent =
        Agent::builder(Arc::new(model)).tool(Thermometer).approver(all_but_the_bedroom).build();
    let report = |event| {
        if let Event::ToolCall(call) = event {
            eprintln!("calling {}", call.name);
        }
    };
    let turn = agent.turn("How warm is the kitchen?", &Cancel::new(), report).await?;
    println!("{}", turn.text);
    Ok(())
}
