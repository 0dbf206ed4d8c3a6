//! Published templates against what `transformers` renders. `.ci/templates` writes the cases.

use emelex_prompt::{Chat, Files, Template};
use serde::Deserialize;
use serde_json::Value;

use crate::dialects::read_splits;
use crate::vocabulary::codec_with;

#[derive(Deserialize)]
struct Published {
    name: String,
    source: String,
    tokenizer_config: Value,
    cases: Vec<Case>,
    /// A turn with one call, as the template itself writes it.
    turn: Option<Turn>,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    chat: Chat,
    /// `None` if the template refuses the conversation, or would drop part of it.
    expected: Option<String>,
}

#[derive(Deserialize)]
struct Turn {
    chat: Chat,
    reply: String,
    call: Value,
}

#[test]
#[ignore = "needs transformers and a folder of templates; run .ci/templates"]
fn published_templates_agree_with_transformers() {
    let path =
        std::env::var("EMELEX_TEMPLATE_CASES").expect("EMELEX_TEMPLATE_CASES names the cases");
    let templates: Vec<Published> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert!(!templates.is_empty());
    let mut failures = Vec::new();
    for Published { name, source, tokenizer_config, cases, turn } in templates {
        let config = tokenizer_config.to_string();
        let template = match Template::load(&Files::memory([
            ("chat_template.jinja", &source),
            ("tokenizer_config.json", &config),
        ])) {
            Ok(template) => template.unwrap(),
            Err(error) => {
                failures.push(format!("{name}: {error}"));
                continue;
            }
        };
        let rendered = cases.iter().filter(|case| case.expected.is_some()).count();
        println!(
            "{name}: {rendered} rendered, {} refused, {:?}",
            cases.len() - rendered,
            template.capabilities()
        );
        for case in cases {
            match (template.render(&case.chat), case.expected) {
                (Ok(found), Some(expected)) if found != expected => {
                    let same =
                        found.bytes().zip(expected.bytes()).take_while(|(a, b)| a == b).count();
                    let near = |text: &str| {
                        text[text.floor_char_boundary(same.saturating_sub(30))..]
                            .chars()
                            .take(80)
                            .collect::<String>()
                    };
                    failures.push(format!(
                        "{name}, {}: {:?} instead of {:?}",
                        case.name,
                        near(&found),
                        near(&expected)
                    ));
                }
                // A template without tools gets them described in its prompt.
                (Ok(found), None)
                    if !template.capabilities().tools && found.contains("write_file") => {}
                (Ok(_), None) => failures.push(format!("{name}, {}: should be refused", case.name)),
                (Err(error), Some(_)) => failures.push(format!("{name}, {}: {error}", case.name)),
                _ => {}
            }
        }
        if template.capabilities().tools {
            let Some(turn) = turn else {
                failures.push(format!("{name}: there is no call to read back"));
                continue;
            };
            let calls = read_splits(&source, &[], &turn.chat, &turn.reply, false, 30).calls;
            // A Harmony prompt already ends with the start of the first header.
            let reply = turn.reply.trim_start_matches("<|start|>assistant");
            if crate::grammars::follow(&codec_with(&source, &[], &[]), &turn.chat, reply).is_none()
            {
                failures.push(format!("{name}: the grammar refuses {:?}", turn.reply));
            }
            if calls != [turn.call] {
                failures.push(format!("{name}: {:?} is read as {calls:?}", turn.reply));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
