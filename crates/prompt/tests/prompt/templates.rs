use emelex_prompt::{
    Capabilities, Chat, Error, Files, Message, Template, Thinking, Tool, ToolCall,
};
use serde_json::json;

use crate::vocabulary::TEMPLATE;

const PLAIN: &str = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}";

fn template(source: &str) -> Template {
    Template::load(&Files::memory([("chat_template.jinja", source)])).unwrap().unwrap()
}

fn hello() -> Chat {
    Chat::new(vec![Message::user("hello")])
}

fn with_tools(chat: Chat) -> Chat {
    Chat {
        tools: vec![Tool { name: "f".into(), description: String::new(), parameters: json!({}) }],
        ..chat
    }
}

#[test]
fn values_print_as_in_python() {
    let mut chat = hello();
    chat.variables
        .insert("v".into(), json!({"z": [1, 2.0, 1e-7, 1e16], "a": "<é😀>\n", "e": {}, "n": null}));
    for (source, expected) in [
        (
            "{{ v | tojson }}",
            r#"{"z": [1, 2.0, 1e-07, 1e+16], "a": "<é😀>\n", "e": {}, "n": null}"#,
        ),
        ("{{ v.a | tojson(ensure_ascii=True) }}", r#""<\u00e9\ud83d\ude00>\n""#),
        (
            "{{ {'b': [], 'a': [true]} | tojson(indent=1, sort_keys=true) }}",
            "{\n \"a\": [\n  true\n ],\n \"b\": []\n}",
        ),
        ("{{ {'a': [1, 2]} | tojson(separators=(',', ':')) }}", r#"{"a":[1,2]}"#),
        (
            "{{ v.n }} {{ true }} {{ v.z[2] }} {{ v.z[3] | string }} {{ ['a'] }}",
            "None True 1e-07 1e+16 ['a']",
        ),
        ("{{ v is sequence }} {{ 'a' is sequence }} {{ none is iterable }}", "True True False"),
        ("{%- generation -%} {{ ' a,b '.strip().split(',')[-1] }} {%- endgeneration %}", "b"),
        ("  {% if true %}\n{{ strftime_now('%Y-%m-%d') | length }}{% endif %}\n", "10"),
    ] {
        assert_eq!(template(source).render(&chat).as_deref(), Ok(expected), "{source}");
    }
}

#[test]
fn templates_are_found_where_transformers_puts_them() {
    let for_tools = format!("tools {TEMPLATE}");
    let listed = json!({"chat_template": [{"name": "tool_use", "template": for_tools}, {"name": "default", "template": "listed"}]});
    let files = [
        ("chat_template.jinja", "file".to_owned()),
        ("chat_template.json", json!({"chat_template": "legacy"}).to_string()),
        ("tokenizer_config.json", listed.to_string()),
    ];
    let load = |first: usize| Template::load(&Files::memory(files[first..].to_vec())).unwrap();
    for (first, expected) in ["file", "legacy", "listed"].into_iter().enumerate() {
        assert_eq!(load(first).unwrap().render(&hello()).unwrap(), expected);
    }
    assert!(load(2).unwrap().render(&with_tools(hello())).unwrap().starts_with("tools "));
    assert!(load(3).is_none());
}

#[test]
fn a_template_that_fails_or_never_ends_is_an_error() {
    let error = |source| template(source).render(&hello()).unwrap_err().to_string();
    assert!(
        error("{{ raise_exception('roles must alternate') }}").contains("roles must alternate")
    );
    assert!(
        error("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}")
            .contains("steps")
    );
    assert!(error("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}").contains("recursion"));
    assert!(matches!(
        Template::load(&Files::memory([("chat_template.jinja", "{% if")])),
        Err(Error::Template(_))
    ));
}

#[test]
fn capabilities_come_from_the_template_and_are_enforced() {
    let all = Capabilities {
        tools: true,
        system_prompt: true,
        reasoning: true,
        reasoning_history: true,
        thinking_toggle: true,
    };
    assert_eq!(template(TEMPLATE).capabilities(), all);
    let plain = template(PLAIN);
    assert_eq!(
        plain.capabilities(),
        Capabilities { system_prompt: true, ..Capabilities::default() }
    );
    assert_eq!(plain.render(&Chat { thinking: Thinking::On, ..hello() }), Err(Error::NoThinking));
    assert_eq!(plain.render(&Chat::default()), Err(Error::NoMessages));
}

#[test]
fn system_messages_go_where_the_template_can_take_them() {
    let (system, user) = (Message::system, Message::user);
    let chat = Chat::new(vec![
        system("a"),
        system("b"),
        user("c"),
        Message::assistant("d"),
        system("e"),
        user("f"),
    ]);
    assert_eq!(
        template(PLAIN).render(&chat).unwrap(),
        "[system:a\n\nb][user:c][assistant:d][user:e\n\nf]"
    );
    let strict = template(&format!(
        "{{{{ raise_exception('no') if messages[0].role == 'system' }}}}{PLAIN}"
    ));
    assert_eq!(strict.render(&chat).unwrap(), "[user:a\n\nb\n\nc][assistant:d][user:e\n\nf]");
}

#[test]
fn a_user_out_of_turn_joins_the_message_before_where_roles_must_alternate() {
    let (user, assistant) = (Message::user, Message::assistant);
    let chat =
        Chat::new(vec![user("a"), assistant(""), user("b"), assistant("c"), user("d"), user("e")]);
    let strict = template(&format!(
        "{{{{ raise_exception('no') if messages[1:] and messages[0].role == messages[1].role }}}}{PLAIN}"
    ));
    assert_eq!(strict.render(&chat).unwrap(), "[user:a\n\nb][assistant:c][user:d\n\ne]");
    assert!(template(PLAIN).render(&chat).unwrap().ends_with("[user:d][user:e]"));
}

#[test]
fn calls_are_split_and_their_ids_shortened_for_a_template_that_needs_it() {
    let source = "{{ tools[0].function.name if tools }}{% for m in messages %}{% if m.tool_calls %}\
        [TOOL_CALLS][{{ m.tool_calls[0].function | tojson }}] {{ m.tool_calls[0].id }} \
        {% elif m.tool_call_id %}{{ m.content }} {{ m.tool_call_id }} {% endif %}{% endfor %}";
    let tool_calls = vec![
        ToolCall::from_json_text("call_1", "f", ""),
        ToolCall::from_json_text("abcdef123", "f", "{\"a"),
    ];
    let mut chat = with_tools(hello());
    chat.messages.push(Message { tool_calls, ..Message::assistant("") });
    chat.messages.extend([Message::tool("abcdef123", "second"), Message::tool("call_1", "first")]);
    let rendered = template(source).render(&chat).unwrap();
    let id = &rendered.split_once("] ").unwrap().1[..9];
    assert!(id.chars().all(|c| c.is_ascii_alphanumeric()));
    let first = format!(r#"f[TOOL_CALLS][{{"name": "f", "arguments": {{}}}}] {id} first {id} "#);
    let second = r#"[TOOL_CALLS][{"name": "f", "arguments": {"unparsed": "{\"a"}}] abcdef123 second abcdef123 "#;
    assert_eq!(rendered, first + second);
}

#[test]
fn a_template_that_keeps_doubling_a_value_is_stopped() {
    let doubled = |start: &str, next: &str, end: &str| {
        let source = format!(
            "{{% set n = namespace(v={start}) %}}{{% for _ in range(40) if messages[0].content == 'hello' %}}\
             {{% set n.v = {next} %}}{{% endfor %}}{{{{ {end} }}}}"
        );
        template(&source)
    };
    // The budget grows with the conversation, but only so far.
    let long = Chat::new(vec![Message::user("hello"); 20_000]);
    assert!(doubled("'ab'", "n.v ~ n.v", "n.v").render(&long).is_err());
    for end in ["n.v", "n.v | tojson", "n.v | string", "''.join([n.v])", "'{}'.format(n.v)"] {
        assert!(doubled("'a' * 100000", "[n.v, n.v]", end).render(&hello()).is_err(), "{end}");
    }
}

#[test]
fn a_template_without_tools_gets_them_as_text_and_its_history_only_grows() {
    let (plain, mut chat) = (template(PLAIN), with_tools(hello()));
    chat.messages.insert(0, Message::system("Be brief."));
    let first = plain.render(&chat).unwrap();
    assert!(
        first.starts_with("[system:Be brief.\n\nYou can call") && first.ends_with("][user:hello]")
    );
    assert!(first.contains(r#"<tools>[{"type": "function", "function": {"name": "f", "#));
    let tool_calls = vec![ToolCall::from_json_text("1", "f", r#"{"a":1}"#); 2];
    chat.messages.push(Message { tool_calls, ..Message::assistant("") });
    chat.messages.extend([Message::tool("1", "x"), Message::tool("1", "y")]);
    let call = r#"{"name": "f", "arguments": {"a": 1}}"#;
    let results = "<tool_response>\nx\n</tool_response>\n\n<tool_response>\ny\n</tool_response>";
    assert_eq!(
        plain.render(&chat).unwrap(),
        format!("{first}[assistant:<tool_call>[{call}, {call}]</tool_call>][user:{results}]")
    );
}
