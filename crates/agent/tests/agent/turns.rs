use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use emelex_agent::{
    BoxError, Error, Event, FinishReason, Journal, Message, Reply, Role, Summary, ToolCall, Toolbox,
};
use serde_json::json;

use crate::rig::{Rig, assert_has, calls, say};

#[derive(Clone, Default)]
struct Disk {
    saved: Arc<Mutex<Vec<Message>>>,
    is_full: Arc<AtomicBool>,
}

impl Journal for Disk {
    fn append(&mut self, messages: &[Message]) -> Result<(), BoxError> {
        if self.is_full.load(Ordering::Relaxed) {
            return Err("full".into());
        }
        self.saved.lock().unwrap().extend_from_slice(messages);
        Ok(())
    }

    fn start(&mut self, _: &ToolCall) -> Result<(), BoxError> {
        self.append(&[])
    }

    fn summarize(&mut self, _: &Summary) -> Result<(), BoxError> {
        self.append(&[])
    }
}

fn count() -> (&'static str, serde_json::Value) {
    ("shell", json!({"command": "echo x >> count; wc -l < count"}))
}

#[test]
fn a_cancelled_turn_leaves_a_conversation_that_can_go_on() {
    let mut rig = Rig::new();
    let early = rig.watch("Never mind", [say("Hm")], |_, cancel| cancel.cancel());
    assert!(matches!(early, Err(Error::Cancelled)) && rig.contents().is_empty());
    let after_one = rig.watch("Go", [calls([count(), count()])], |event, cancel| {
        if matches!(event, Event::ToolCompleted { .. }) {
            cancel.cancel();
        }
    });
    assert!(matches!(after_one, Err(Error::Cancelled)));
    assert_eq!(rig.read("count"), "x\n");
    let messages = &rig.agent.transcript().messages;
    let roles: Vec<_> = messages.iter().map(|message| message.role).collect();
    assert_eq!(roles, [Role::User, Role::Assistant, Role::Tool, Role::Tool, Role::Assistant]);
    assert_ne!(messages[2].tool_call_id, messages[3].tool_call_id);
    assert_has(&messages[3].content, &["Not run"]);
}

#[test]
fn a_result_that_could_not_be_saved_is_saved_later_and_not_run_again() {
    let disk = Disk::default();
    let mut rig =
        Rig::with(Toolbox::default(), |workspace| workspace, |agent| agent.journal(disk.clone()));
    let outcome = rig.watch("Go", [calls([count(), count()])], |event, _| {
        disk.is_full.fetch_or(matches!(event, Event::ToolStarted { .. }), Ordering::Relaxed);
    });
    assert!(matches!(outcome, Err(Error::Journal(_))));
    assert!(matches!(rig.turn([say("Hi.")]), Err(Error::Journal(_))));
    disk.is_full.store(false, Ordering::Relaxed);
    rig.turn([say("Hi.")]).unwrap();
    assert_eq!(*disk.saved.lock().unwrap(), rig.agent.transcript().messages);
    assert_eq!((rig.contents()[2].trim(), &*rig.read("count")), ("1", "x\n"));
}

#[test]
fn repetition_is_pointed_out_and_then_stopped_but_progress_is_not() {
    let mut rig = Rig::with(Toolbox::default(), |workspace| workspace, |agent| agent.max_steps(12));
    let same = || calls([("list_directory", json!({}))]);
    assert!(matches!(rig.turn(std::iter::repeat_with(same).take(12)), Err(Error::Repeating)));
    assert_has(rig.contents()[4], &["already made this call"]);
    assert!(matches!(rig.turn([say(&"and so on, ".repeat(500))]), Err(Error::Repeating)));
    let busy = std::iter::repeat_with(|| [same(), calls([count()])]).take(6).flatten();
    assert!(matches!(rig.turn(busy), Err(Error::TooManySteps(12))));
}

#[test]
fn a_call_that_was_cut_off_is_explained_to_the_model() {
    let mut rig = Rig::new();
    let cut =
        Reply { has_broken_call: true, finish_reason: FinishReason::Length, ..say("Writing.") };
    assert_eq!(rig.turn([cut, say("Done.")]).unwrap().steps, 2);
    let told = rig.model.requests.lock().unwrap()[1].chat.messages[2].clone();
    assert_eq!(told.role, Role::User);
    assert_has(&told.content, &["cut off", "smaller calls"]);
}
