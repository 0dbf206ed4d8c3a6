//! The report as a page that runs nothing and fetches nothing.

use pulldown_cmark::{CowStr, Event, Tag, html::push_html};

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src 'self' file:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark }
body { font: 16px/1.55 system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
img { max-width: 100%; background: white }
table { border-collapse: collapse }
th, td { border: 1px solid #8886; padding: .3rem .6rem; text-align: left; vertical-align: top }
code { font-size: .88em; overflow-wrap: anywhere }
pre { overflow-x: auto }
</style>
"#;

pub fn render(markdown: &str, title: &str) -> String {
    let mut page = format!("{HEAD}<title>");
    push_html(&mut page, [Event::Text(title.into())].into_iter());
    page += "</title>\n";
    let events = super::parse(markdown).map(|mut event| {
        match &mut event {
            Event::Html(text) | Event::InlineHtml(text) => return Event::Text(text.clone()),
            Event::Start(Tag::Image { dest_url, .. }) => keep_if(dest_url, is_relative),
            Event::Start(Tag::Link { dest_url, .. }) => {
                keep_if(dest_url, |it| is_relative(it) || it.starts_with("https://"))
            }
            _ => {}
        }
        event
    });
    push_html(&mut page, events);
    page
}

fn is_relative(address: &str) -> bool {
    !address.contains([':', '\\'])
        && address.starts_with(|char: char| char.is_alphanumeric() || char == '.')
}

fn keep_if(address: &mut CowStr, is_safe: impl Fn(&str) -> bool) {
    if !is_safe(address) {
        *address = "".into();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_models_text_stays_text() {
        let page = super::render(
            "<script>a</script>\n\n[b](javascript:c) ![d](//host/e) ![f](../g.png)",
            "</title><b>",
        );
        assert!(
            ["<script", "javascript", "//host", "<b>"].iter().all(|it| !page.contains(it)),
            "{page}"
        );
        assert!(page.contains(r#"<img src="../g.png""#));
    }
}
