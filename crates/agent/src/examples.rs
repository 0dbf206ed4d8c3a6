//! Worked examples for a model that was not trained to use tools over several steps.
//!
//! Told in words alone, such a model invents paths, writes over files and never answers.

use serde_json::{Value, json};

use crate::{Message, ToolCall, ToolSpec};

/// A tool's name, its arguments and its result.
type Step = (&'static str, Value, &'static str);

/// Short exchanges that go before the conversation, or none unless the agent has all their tools.
pub fn examples(tools: &[ToolSpec]) -> Vec<Message> {
    let mut messages = Vec::new();
    for (request, steps, answer) in exchanges() {
        messages.push(Message::user(request));
        for (name, arguments, result) in steps {
            if tools.iter().all(|tool| tool.name != name) {
                return Vec::new();
            }
            let id = format!("example{:02}", messages.len());
            let call = ToolCall::from_json_text(&id, name, &arguments.to_string());
            messages.push(Message { tool_calls: vec![call], ..Message::assistant("") });
            messages.push(Message::tool(id, result));
        }
        messages.push(Message::assistant(answer));
    }
    messages
}

fn exchanges() -> Vec<(&'static str, Vec<Step>, &'static str)> {
    let read = |path, result| ("read_file", json!({"path": path}), result);
    let edit = |path, old, new, result| {
        ("edit_file", json!({"path": path, "old_text": old, "new_text": new}), result)
    };
    let shell = |command, result| ("shell", json!({"command": command}), result);
    vec![
        ("Who wrote Hamlet?", vec![], "Shakespeare wrote it."),
        ("Read todo.txt.", vec![read("todo.txt", "call Bo")], "It says: call Bo"),
        (
            "Add pay rent to todo.txt.",
            vec![edit("todo.txt", "", "pay rent", "Edited todo.txt at line 2.")],
            "I added the line.",
        ),
        (
            "Fix the bug in sq.py.",
            vec![
                read("sq.py", "def square(n):\n    return n + n"),
                edit("sq.py", "n + n", "n * n", "Edited sq.py at line 2."),
            ],
            "I replaced n + n with n * n.",
        ),
        (
            "Where is square defined?",
            vec![("grep", json!({"pattern": "square"}), "sq.py:1: def square(n):")],
            "In sq.py.",
        ),
        (
            "Write a script t.py that prints 6 * 7, and run it.",
            vec![
                ("write_file", json!({"path": "t.py", "content": "print(6 * 7)\n"}), "Wrote t.py."),
                shell("python3 t.py", "42"),
            ],
            "It prints: 42",
        ),
        (
            "Remove t.py.",
            vec![shell("rm t.py", "The command succeeded, with no output.")],
            "I removed it.",
        ),
        (
            "What is the size in box.cfg?",
            vec![read("box.cfg", "color = red\nsize = 14")],
            "The size is 14.",
        ),
    ]
}
