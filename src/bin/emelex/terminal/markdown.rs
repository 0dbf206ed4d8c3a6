//! Markdown in a terminal, a line at a time. Every style ends with its line.

use console::Style;
use pulldown_cmark::{Event, Parser, Tag, TagEnd};

use super::neutral;

#[derive(Default)]
pub struct Markdown {
    /// The fence of the code block that is open.
    fence: Option<String>,
}

impl Markdown {
    /// Without colour, the marks stay as they are.
    pub fn line(&mut self, line: &str, has_colour: bool) -> String {
        let line = neutral::text(line.strip_suffix('\r').unwrap_or(line));
        let plain = Style::new().force_styling(true);
        let content = line.trim();
        let marks = content.len() - content.trim_start_matches(['`', '~']).len();
        let style = match &self.fence {
            _ if !has_colour => return line,
            Some(fence) if content.starts_with(fence) && marks == content.len() => {
                self.fence = None;
                plain.dim()
            }
            Some(_) => plain.cyan(),
            None if marks >= 3 && !content[marks..].contains('`') => {
                self.fence = Some(content[..marks].into());
                plain.dim()
            }
            None if content.starts_with('#')
                && content.trim_start_matches('#').starts_with(' ') =>
            {
                plain.bold()
            }
            None => return inline(&line),
        };
        style.apply_to(line).to_string()
    }
}

/// Only emphasis with `*` and code are restyled. All else, such as `__init__`, is kept as written.
fn inline(line: &str) -> String {
    let source = line.trim_start();
    let (mut styled, mut done) = (line[..line.len() - source.len()].to_owned(), 0);
    for (event, range) in Parser::new(source).into_offset_iter() {
        let (start, end) = (range.start, range.end);
        let (marks, replacement) = match event {
            Event::Code(code) => (range, format!("\x1b[36m{code}\x1b[39m")),
            _ if !is_emphasis(source, start) => continue,
            Event::Start(Tag::Strong) => (start..start + 2, "\x1b[1m".into()),
            Event::End(TagEnd::Strong) => (end - 2..end, "\x1b[22m".into()),
            Event::Start(Tag::Emphasis) => (start..start + 1, "\x1b[3m".into()),
            Event::End(TagEnd::Emphasis) => (end - 1..end, "\x1b[23m".into()),
            _ => continue,
        };
        styled.extend([&source[done..marks.start], &replacement]);
        done = marks.end;
    }
    styled + &source[done..]
}

/// In `2*x*y` the stars multiply.
fn is_emphasis(source: &str, at: usize) -> bool {
    let before = source[..at].trim_end_matches('*');
    source[at..].starts_with('*')
        && !before.ends_with(|char: char| char.is_alphanumeric() || char == ')')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn marks_become_styles_except_in_code_and_arithmetic() {
        let mut markdown = Markdown::default();
        let mut line = |text| markdown.line(text, true);
        assert_eq!(line("  - **a** `b`"), "  - \x1b[1ma\x1b[22m \x1b[36mb\x1b[39m");
        assert_eq!(line("__init__ is 2*x*y or a**2+b**2"), "__init__ is 2*x*y or a**2+b**2");
        line("```py");
        assert_eq!(line("# **x**"), "\x1b[36m# **x**\x1b[0m");
        line("```");
        assert_eq!(line("# Title"), "\x1b[1m# Title\x1b[0m");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_marks_are_lost(text in "[a-cé*_`# \\[\\]()>-]{0,24}") {
            let words = |text: &str| text.replace(['*', '`', ' '], "");
            let styled = Markdown::default().line(&text, true);
            prop_assert_eq!(words(&console::strip_ansi_codes(&styled)), words(&text));
        }
    }
}
