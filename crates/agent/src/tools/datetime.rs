//! `datetime`. The date is not in the system prompt, where it would spoil the cache every day.

use super::spec;
use crate::{Action, Arguments, Context, Tool, ToolResult, ToolSpec};

pub struct Datetime;

impl Tool for Datetime {
    fn spec(&self) -> ToolSpec {
        spec("datetime", "Get the current date and time.", &[], &[])
    }

    fn prepare(&self, _: Arguments, _: &Context) -> ToolResult<Action> {
        Ok(Action::new(async {
            Ok(jiff::Zoned::now().strftime("%A %Y-%m-%d %H:%M:%S %:z").to_string())
        }))
    }
}
