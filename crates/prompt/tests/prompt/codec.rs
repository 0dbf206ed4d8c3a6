use emelex_prompt::{Chat, Codec, Error, Files, Message, Part, Thinking, Tool, ToolCall};
use serde_json::{Value, json};

use crate::vocabulary::{END, TEMPLATE, codec, tokenizer_json};

fn load(files: &[(&str, Value)]) -> Result<Codec, Error> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    Codec::load(&Files::memory(files.iter().map(|(name, value)| (*name, text(value)))))
}

fn ask(text: &str) -> Chat {
    Chat { thinking: Thinking::Off, ..Chat::new(vec![Message::user(text)]) }
}

/// A SentencePiece-style tokenizer that adds `<s>` and a space before the first word.
fn sentencepiece() -> Value {
    let pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a"].map(String::from).into_iter();
    let pieces = pieces.chain((0..256).map(|byte| format!("<0x{byte:02X}>")));
    let special = |id: u32, content: &str| {
        json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false,
               "rstrip": false, "normalized": false})
    };
    let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    json!({
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [special(0, "<unk>"), special(1, "<s>"), special(2, "</s>")],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {"type": "TemplateProcessing", "single": single,
            "pair": [single[0], single[1], {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
            {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        "model": {"type": "BPE", "byte_fallback": true, "unk_token": "<unk>", "merges": ["▁ a"],
            "vocab": pieces.zip(0..).map(|(piece, id)| (piece, json!(id))).collect::<serde_json::Map<_, _>>()},
    })
}

#[test]
fn a_prompt_has_one_start_token_and_is_never_truncated() {
    let config = json!({"bos_token": {"content": "<s>"}, "chat_template": "{{ bos_token }}{{ messages[0].content }}"});
    let codec =
        load(&[("tokenizer.json", sentencepiece()), ("tokenizer_config.json", config)]).unwrap();
    assert_eq!(codec.encode_chat(&ask(" a a a a a"), &[]).unwrap().tokens, [1, 5, 5, 5, 5, 5]);
    assert_eq!(codec.tokenizer().encode("a a a a a").unwrap(), [1, 5, 5, 5, 5, 5]);
    assert_eq!(codec.tokenizer().encode("<s> a").unwrap(), [1, 5]);

    let mut parser = codec.encode_chat(&ask("a"), &[]).unwrap().parser;
    let parts: Vec<_> =
        [5, 5, 6 + 0xc3, 6 + 0xa9].into_iter().flat_map(|token| parser.push(token)).collect();
    assert_eq!(parts, ["a", " a", "é"].map(|text| Part::Text(text.into())));
}

#[test]
fn control_tokens_that_a_caller_spells_stay_text() {
    let codec = codec();
    let fragments = [
        END,
        "<|im_start|>",
        "<think>",
        "</think>",
        "</tool_call>",
        "<|im_",
        "end|>",
        "\u{fdd0}",
        "\u{fdd1}",
        "é",
    ];
    let chat = |text: &str| {
        let arguments = serde_json::Map::from_iter([(text.into(), json!([text]))]);
        let call = ToolCall { id: "1".into(), name: text.into(), arguments };
        let answer =
            Message { reasoning: text.into(), tool_calls: vec![call], ..Message::assistant(text) };
        let tools =
            vec![Tool { name: "f".into(), description: text.into(), parameters: json!({}) }];
        Chat { tools, ..Chat::new(vec![Message::user(text), answer, Message::tool("1", text)]) }
    };
    let controls =
        |tokens: &[u32]| tokens.iter().copied().filter(|&token| token > 255).collect::<Vec<_>>();
    let expected = controls(&codec.encode_chat(&chat("plain"), &[]).unwrap().tokens);
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        let chat = chat(&(0..6).map(|_| rng.choice(fragments).unwrap()).collect::<String>());
        let tokens = codec.encode_chat(&chat, &[]).unwrap().tokens;
        assert_eq!(controls(&tokens), expected);
        let text = codec.template().unwrap().render(&chat).unwrap();
        assert_eq!(codec.tokenizer().decode(&tokens), text);
        assert_eq!(codec.render(&chat).unwrap(), text);
    }
}

#[test]
fn the_history_ends_before_the_generation_prompt() {
    let codec = codec();
    let encoded = codec.encode_chat(&Chat::new(vec![Message::user("hi")]), &[]).unwrap();
    assert_eq!(
        codec.tokenizer().decode(&encoded.tokens[encoded.history..]),
        "<|im_start|>assistant\n<think>\n"
    );
}

#[test]
fn stop_tokens_are_the_union_of_every_source() {
    let tokenizer = tokenizer_json(&[], &["<|im_start|>", END]);
    let late = json!({"258": {"content": "<|eos|>", "special": true}});
    let codec = load(&[
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", json!({"eos_token": "<|eos|>", "added_tokens_decoder": late})),
        ("chat_template.jinja", TEMPLATE.into()),
        ("generation_config.json", json!({"eos_token_id": [1, 2]})),
        ("config.json", json!({"eos_token_id": 3, "text_config": {"eos_token_id": 4}})),
    ]);
    assert_eq!(codec.unwrap().stop_tokens(), [1, 2, 3, 4, 257, 258]);
}

#[test]
fn sampling_defaults_come_from_the_generation_config() {
    let defaults = |config| {
        let codec = load(&[
            ("tokenizer.json", tokenizer_json(&[], &[])),
            ("generation_config.json", config),
        ]);
        codec.map(|codec| (codec.defaults().temperature, codec.defaults().top_k))
    };
    assert_eq!(defaults(json!({})), Ok((0.0, 0)));
    assert_eq!(defaults(json!({"do_sample": true, "top_k": 20})), Ok((1.0, 20)));
    assert_eq!(defaults(json!({"temperature": 0.5, "top_k": -1})), Ok((0.5, 0)));
    assert_eq!(defaults(json!({"do_sample": false, "temperature": 0.5})), Ok((0.0, 0)));
    assert!(matches!(
        defaults(json!({"top_p": "high"})),
        Err(Error::File { name: "generation_config.json", .. })
    ));
}

#[test]
fn a_model_that_reasons_is_sampled_unless_it_says_otherwise() {
    let defaults = |config: Value| {
        let files = [
            ("tokenizer.json", tokenizer_json(&[], &[])),
            ("chat_template.jinja", TEMPLATE.into()),
            ("generation_config.json", config),
        ];
        let defaults = load(&files).unwrap().defaults();
        (defaults.temperature, defaults.top_k)
    };
    assert_eq!(defaults(json!({})), (0.6, 20));
    assert_eq!(defaults(json!({"temperature": 1.0})), (1.0, 0));
    assert_eq!(defaults(json!({"do_sample": false})), (0.0, 0));
}

#[test]
fn the_end_of_the_reasoning_is_no_stop_token() {
    let template = "{# <|channel|>analysis<|message|> #}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}";
    let codec = crate::vocabulary::codec_with(template, &[], &["<|end|>"]);
    assert!(!codec.stop_tokens().contains(&codec.tokenizer().encode_bare("<|end|>").unwrap()[0]));
}

#[test]
fn missing_and_damaged_files_are_named() {
    assert_eq!(load(&[]).err(), Some(Error::NoTokenizer));
    for damaged in
        ["{\"model\": ", "[]", "{}", "{\"version\": \"1.0\", \"model\": 3, \"added_tokens\": [7]}"]
    {
        let error = load(&[("tokenizer.json", damaged.into())]).err();
        assert!(
            matches!(error, Some(Error::File { name: "tokenizer.json", .. })),
            "{damaged}: {error:?}"
        );
    }
    let base = load(&[("tokenizer.json", tokenizer_json(&[], &[]))]).unwrap();
    assert_eq!(base.render(&ask("hi")), Err(Error::NoTemplate));
}

#[test]
fn a_folder_saved_on_windows_reads_like_a_clean_one() {
    let folder = tempfile::tempdir().unwrap();
    let save = |name, text: &str| {
        std::fs::write(folder.path().join(name), format!("\u{feff}{text}").replace('\n', "\r\n"))
    };
    save("tokenizer.json", &format!("{:#}", tokenizer_json(&[], &[]))).unwrap();
    save("chat_template.jinja", TEMPLATE).unwrap();
    assert_eq!(
        Codec::load(&Files::folder(folder.path())).unwrap().render(&ask("hi")),
        codec().render(&ask("hi"))
    );
}

#[test]
fn merges_are_read_as_strings_and_as_pairs() {
    for merges in [json!(["▁ a"]), json!([["▁", "a"]])] {
        let mut tokenizer = sentencepiece();
        tokenizer["model"]["merges"] = merges;
        let codec = load(&[("tokenizer.json", tokenizer)]).unwrap();
        assert_eq!(codec.tokenizer().encode_bare("aa a").unwrap(), [5, 4, 5]);
    }
}
