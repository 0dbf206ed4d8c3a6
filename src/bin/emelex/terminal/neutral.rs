//! Makes text from a model, the Hub or a path unable to command a terminal.

use std::fmt::Write;

/// Spells out control characters, but for line ends and tabs.
pub fn text(text: &str) -> String {
    let ends_line = |at: usize| text[at..].starts_with('\n') || text[at..].starts_with("\r\n");
    escape(text, |at, char| char == '\t' || ends_line(at))
}

/// Escapes the control characters that JSON lets through. The value stays the same.
pub fn json(json: &str) -> String {
    escape(json, |_, _| false)
}

fn escape(text: &str, is_allowed: impl Fn(usize, char) -> bool) -> String {
    let mut safe = String::with_capacity(text.len());
    for (at, char) in text.char_indices() {
        let reorders_text = matches!(char, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if (char.is_control() || reorders_text) && !is_allowed(at, char) {
            let _ = write!(safe, "\\u{:04x}", u32::from(char));
        } else {
            safe.push(char);
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn escapes_are_spelled_out_and_ordinary_text_is_kept() {
        assert_eq!(text("a\x1b[2J\rb\u{9b}\u{202e}"), r"a\u001b[2J\u000db\u009b\u202e");
        assert_eq!(text("é\t世界\r\n👩‍🔬\n"), "é\t世界\r\n👩‍🔬\n");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn json_keeps_its_value_and_loses_its_control_characters(value in "[\\x00-\\xff\u{202e}]{0,20}") {
            let safe = json(&serde_json::to_string(&value).unwrap());
            prop_assert!(!safe.contains(char::is_control));
            prop_assert_eq!(serde_json::from_str::<String>(&safe).unwrap(), value);
        }
    }
}
