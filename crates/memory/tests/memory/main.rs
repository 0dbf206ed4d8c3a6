//! What the command line cannot reach: other hosts, damage inside a Session, and jobs that race.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

use std::path::Path;
use std::sync::Mutex;

use emelex_agent::{
    Cancel, Journal, LanguageModel, Message, OnDelta, Reply, Request, Summary, ToolCall,
    async_trait,
};
use emelex_memory::{Error, JobKind, Memory, OwnedSession, WorkReport};
use serde_json::json;
use tempfile::TempDir;

const WORKSPACE: &str = "/project";

fn open() -> (TempDir, Memory) {
    let folder = TempDir::new().unwrap();
    let memory = Memory::open(folder.path()).unwrap();
    (folder, memory)
}

fn sql(memory: &Memory, statements: &str) {
    rusqlite::Connection::open(memory.path()).unwrap().execute_batch(statements).unwrap();
}

fn exchange() -> [Message; 2] {
    [Message::user("Hello"), Message::assistant("Hi")]
}

fn session(memory: &Memory) -> OwnedSession {
    let mut session = memory.create_session(WORKSPACE.as_ref(), "model", &json!({})).unwrap();
    session.append(&exchange()).unwrap();
    session
}

/// Calls a function for each request, and answers as the job expects.
struct Model<F>(F);

#[async_trait]
impl<F: Fn(JobKind) + Send + Sync> LanguageModel for Model<F> {
    fn context_tokens(&self) -> usize {
        1000
    }

    async fn reply(
        &self,
        request: Request,
        _: &Cancel,
        _: OnDelta<'_>,
    ) -> emelex_agent::Result<Reply> {
        let (kind, text) = match request.options.schema {
            Some(_) => (JobKind::Distillation, r#"{"facts": [{"key": "k", "text": "t"}]}"#),
            None => (JobKind::Compaction, "A greeting."),
        };
        self.0(kind);
        Ok(Message::assistant(text).into())
    }
}

fn work(memory: &Memory, watch: impl Fn(JobKind) + Send + Sync) -> WorkReport {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(memory.work(&Model(watch), 10, &Cancel::new())).unwrap()
}

#[test]
fn messages_come_back_whole() {
    let (_folder, memory) = open();
    let mut session = session(&memory);
    let call = ToolCall::from_json_text("1", "tool", r#"{"z": [1.5, null], "a": "\u0000"}"#);
    let messages = [
        Message::system("note"),
        Message::user(" \r\n\0世界 "),
        Message { reasoning: "hm".into(), tool_calls: vec![call], ..Message::assistant("") },
        Message::tool("1", ""),
    ];
    session.append(&messages).unwrap();
    assert_eq!(session.record().unwrap().transcript.messages[2..], messages);
}

#[test]
fn another_host_keeps_a_session_until_its_lease_lapses_and_then_cannot_write() {
    let (_folder, memory) = open();
    let mut theirs = session(&memory);
    sql(&memory, "UPDATE leases SET host = 'elsewhere', boot = 'other', pid = 0");
    assert!(matches!(memory.own_session(theirs.id()), Err(Error::InUse { is_remote: true, .. })));
    sql(&memory, "UPDATE leases SET renewed_at = renewed_at - 301000");
    let mut ours = memory.own_session(theirs.id()).unwrap();
    assert!(theirs.append(&exchange()).unwrap_err().to_string().contains("taken over"));
    drop(theirs);
    ours.append(&exchange()).unwrap();
    assert_eq!(ours.record().unwrap().info.message_count, 4);
}

#[test]
fn a_process_that_has_inherited_the_number_holds_nothing() {
    let (_folder, memory) = open();
    let first = session(&memory);
    assert!(matches!(memory.own_session(first.id()), Err(Error::InUse { is_remote: false, .. })));
    sql(&memory, "UPDATE leases SET renewed_at = renewed_at - 86400000");
    memory.own_session(first.id()).unwrap();
}

#[test]
fn a_home_that_another_host_has_claimed_is_refused() {
    let (folder, _) = open();
    std::fs::write(folder.path().join("host"), "elsewhere").unwrap();
    assert!(matches!(Memory::open(folder.path()), Err(Error::OtherHost { .. })));
}

#[test]
fn a_summary_counts_only_for_its_own_prefix_and_a_changed_message_is_noticed() {
    let (_folder, memory) = open();
    let mut session = session(&memory);
    session.summarize(&Summary { covers: 2, text: "A greeting.".into() }).unwrap();
    assert_eq!(session.record().unwrap().transcript.covered(), 2);
    sql(&memory, "UPDATE summaries SET prefix_hash = x'00'");
    assert_eq!(session.record().unwrap().transcript.covered(), 0);
    sql(&memory, "UPDATE messages SET json = replace(json, 'Hi', 'Ho')");
    assert!(matches!(session.record(), Err(Error::DamagedSession { position: 1, .. })));
}

#[test]
fn jobs_alternate_from_a_compaction_and_are_queued_once() {
    let (_folder, memory) = open();
    let sessions = [session(&memory), session(&memory)];
    for kind in [JobKind::Distillation, JobKind::Distillation, JobKind::Compaction] {
        sessions.iter().for_each(|session| session.queue(kind).unwrap());
    }
    assert!(!memory.has_work().unwrap(), "the Sessions are in use");
    let id = sessions[0].id().to_owned();
    drop(sessions);
    let order = Mutex::new(Vec::new());
    work(&memory, |kind| order.lock().unwrap().push(kind));
    assert_eq!(order.into_inner().unwrap(), [JobKind::Compaction, JobKind::Distillation].repeat(2));
    let again = memory.own_session(&id).unwrap();
    assert_eq!(again.record().unwrap().transcript.covered(), 2);
    again.queue(JobKind::Distillation).and_then(|()| again.queue(JobKind::Compaction)).unwrap();
    assert_eq!(memory.status().unwrap().pending_jobs, 0);
}

#[test]
fn a_chat_that_resumes_puts_its_job_off_at_no_cost() {
    let (_folder, memory) = open();
    let first = session(&memory);
    let id = first.queue(JobKind::Distillation).map(|()| first.id().to_owned()).unwrap();
    drop(first);
    let chat = Mutex::new(None);
    let report = work(&memory, |_| *chat.lock().unwrap() = memory.own_session(&id).ok());
    assert_eq!(
        (report.preempted, report.failed.len(), memory.status().unwrap().knowledge),
        (1, 0, 0)
    );
    drop(chat);
    assert_eq!(work(&memory, drop).distilled, 1);
}

#[test]
fn a_rare_word_outranks_common_ones_and_pins_come_first() {
    let (_folder, memory) = open();
    let workspace = Path::new(WORKSPACE);
    memory.add_knowledge(workspace, "old", "The solver needs a preconditioner.").unwrap();
    memory.add_knowledge("/other".as_ref(), "foreign", "Preconditioners everywhere.").unwrap();
    memory.add_knowledge(workspace, "rule", "Never push.").unwrap();
    memory.pin_knowledge(workspace, "rule", true).unwrap();
    sql(
        &memory,
        "WITH RECURSIVE n(i) AS (SELECT 10 UNION ALL SELECT i + 1 FROM n WHERE i < 1500)
        INSERT INTO knowledge SELECT i, 1, i, 1, 0, i FROM n;
        INSERT INTO knowledge_versions SELECT id, 1, 'solver', NULL, 0 FROM knowledge WHERE id >= 10;
        INSERT INTO knowledge_index (rowid, text) SELECT (1 << 32) + id, 'solver' FROM knowledge WHERE id >= 10;",
    );
    let recalled =
        memory.recall(workspace, "Which preconditioners do the solvers use?", 3).unwrap();
    assert_eq!(
        recalled.iter().map(|entry| &*entry.key).collect::<Vec<_>>(),
        ["rule", "old", "1500"]
    );
}
