//! One call: checked, approved, journalled, run, and cut to fit.

use serde_json::Value;

use super::{Agent, Run};
use crate::approval::{self, WHOLE_PREVIEW_CHARS};
use crate::tool::{Preview, conform};
use crate::{
    Action, ApprovalRequest, Context, Decision, Error, Event, Message, Result, ToolCall,
    ToolResult, Verdict, output,
};

/// Even a large context is better spent on many results than on one.
const MOST_RESULT_TOKENS: usize = 12_000;
const FEWEST_RESULT_TOKENS: usize = 128;
const REPEATED: &str =
    "\n[You already made this call and got this result. Do something else, or answer the user.]";

impl Agent {
    /// Gives a call its result. The `remaining` calls of its message share the room that is left.
    pub(super) async fn call(
        &mut self,
        call: &ToolCall,
        remaining: usize,
        run: &mut Run<'_>,
    ) -> Result<()> {
        if run.cancel.is_cancelled() {
            return Err(Error::Cancelled);
        }
        (run.report)(Event::ToolCall(call.clone()));
        let share = self.model.context_tokens() / 4 / remaining.min(4);
        let context = Context {
            model: self.model.clone(),
            outputs: self.outputs.clone(),
            budget: share.clamp(FEWEST_RESULT_TOKENS, MOST_RESULT_TOKENS),
            turn: run.id,
        };
        let result = match self.prepare(call, &context) {
            Ok(action) => match self.refusal(call, &action, run).await? {
                Some(reason) => Err(format!("Denied: {reason}.")),
                None => self.perform(call, action, run).await?,
            },
            Err(problem) => Err(problem),
        };
        let is_error = result.is_err();
        let text = result.unwrap_or_else(|problem| format!("Error: {problem}"));
        let is_repeat = run.calls.is_repeat((&call.name, &call.arguments, &text));
        let can_read =
            self.tools().any(|(spec, is_enabled)| is_enabled && spec.name == "read_file");
        let output = output::fit(text, &context, can_read) + if is_repeat { REPEATED } else { "" };
        self.transcript.messages.push(Message::tool(&call.id, &output));
        self.save()?;
        let (id, name) = (call.id.clone(), call.name.clone());
        (run.report)(Event::ToolCompleted { id, name, output, is_error });
        Ok(())
    }

    fn prepare(&self, call: &ToolCall, context: &Context) -> ToolResult<Action> {
        let found = self.tools().zip(&self.tools).find(|((spec, _), _)| spec.name == call.name);
        let problem = match found {
            Some(((spec, true), tool)) => {
                return tool.prepare(conform(spec, call.arguments.clone())?, context);
            }
            Some(_) => "The user has turned off",
            None => "There is no tool",
        };
        let usable = self.tools().filter(|(_, is_enabled)| *is_enabled);
        let usable: Vec<_> = usable.map(|(spec, _)| spec.name.as_str()).collect();
        let usable = if usable.is_empty() { "none".into() } else { usable.join(", ") };
        Err(format!("{problem} `{}`. You can call: {usable}.", call.name))
    }

    /// Why the action must not run, if there is a reason.
    fn refusal<'a>(
        &'a self,
        call: &ToolCall,
        action: &Action,
        run: &'a mut Run<'_>,
    ) -> impl Future<Output = Result<Option<String>>> + Send + 'a {
        // The action cannot be shared between threads, so all that is needed of it is read first.
        let request = approval_request(call, action, self.approver.can_approve());
        let (cancel, report) = (run.cancel, &mut *run.report);
        async move {
            let request = match request {
                Ok(Some(request)) => request,
                Ok(None) => return Ok(None),
                Err(reason) => return Ok(Some(reason)),
            };
            report(Event::ApprovalRequested(request.clone()));
            let decision = cancel.run_until_cancelled(self.approver.approve(&request)).await;
            let decision = decision.ok_or(Error::Cancelled)?;
            let approved = decision == Decision::Approve;
            report(Event::ApprovalResolved { id: request.id, approved });
            Ok(if let Decision::Deny(reason) = decision { Some(reason) } else { None })
        }
    }

    async fn perform(
        &mut self,
        call: &ToolCall,
        action: Action,
        run: &mut Run<'_>,
    ) -> Result<ToolResult> {
        if run.cancel.is_cancelled() {
            return Err(Error::Cancelled);
        }
        if let Some(journal) = &mut self.journal {
            journal.start(call).map_err(Error::Journal)?;
        }
        self.is_call_running = true;
        (run.report)(Event::ToolStarted { id: call.id.clone(), name: call.name.clone() });
        let result = run.cancel.run_until_cancelled(action.work).await.ok_or(Error::Cancelled)?;
        self.is_call_running = false;
        Ok(result)
    }
}

/// What to ask the approver, if anything, or why the call is denied without asking.
fn approval_request(
    call: &ToolCall,
    action: &Action,
    can_approve: bool,
) -> ToolResult<Option<ApprovalRequest>> {
    let reason = match &action.verdict {
        Verdict::Allow => return Ok(None),
        Verdict::Deny(reason) => return Err(reason.clone()),
        Verdict::Ask(reason) => reason.clone(),
    };
    let arguments = Value::from(call.arguments.clone()).to_string();
    let (preview, is_diff) = match &action.preview {
        Preview::Arguments => (approval::bounded(arguments), false),
        Preview::Diff(diff) => (approval::bounded(diff.clone()), true),
        Preview::Private { diff: Some(diff), .. } if can_approve => {
            (approval::bounded(diff.clone()), true)
        }
        // With nobody to approve it, a diff would only copy the file into a log.
        Preview::Private { label, .. } => (label.clone(), false),
        Preview::Whole(_) if arguments.chars().count() > WHOLE_PREVIEW_CHARS => {
            return Err(format!(
                "the user must see all of this call, and it is over {WHOLE_PREVIEW_CHARS} \
                characters long. Split it into shorter calls"
            ));
        }
        Preview::Whole(text) => (text.clone(), false),
    };
    Ok(Some(ApprovalRequest {
        id: call.id.clone(),
        name: call.name.clone(),
        reason,
        preview,
        is_diff,
    }))
}
