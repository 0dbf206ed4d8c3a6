//! `web_fetch` and `web_search`. Neither sends a cookie or a credential, or uses a proxy.

use std::sync::Arc;
use std::time::Duration;

use regex::Regex;
use reqwest::header::{CONTENT_TYPE, LOCATION};
use reqwest::{StatusCode, Url};
use serde::Deserialize;

use super::spec;
use super::text::Text;
use crate::{
    Access, Action, Arguments, Context, Tool, ToolResult, ToolSpec, Verdict, Workspace, http, parse,
};

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 5;
const MAX_PAGE_BYTES: usize = 4 << 20;
const MOST_RESULTS: usize = 8;
/// Wide enough that a paragraph stays one line.
const TEXT_WIDTH: usize = 2000;
const CHALLENGES: [&str; 3] = ["anomaly-modal", "anomaly.js", "challenge-form"];

pub struct WebFetch(pub Arc<Workspace>);

pub struct WebSearch {
    pub workspace: Arc<Workspace>,
    pub page: Url,
}

#[derive(Deserialize)]
struct Address {
    url: String,
}

#[derive(Deserialize)]
struct Query {
    query: String,
}

struct Page {
    status: StatusCode,
    is_html: bool,
    is_whole: bool,
    text: String,
}

impl Tool for WebFetch {
    fn spec(&self) -> ToolSpec {
        spec("web_fetch", "Get the text of a web page.", &["url"], &[])
    }

    fn prepare(&self, arguments: Arguments, _: &Context) -> ToolResult<Action> {
        let (Address { url }, workspace) = (parse(arguments)?, self.0.clone());
        let url = Url::parse(&url).ok().filter(is_plain_web).ok_or(
            "url must start with http:// or https://, and hold no login. For a file, call read_file.",
        )?;
        let (verdict, shown) = (workspace.judge(Access::Web(&url)), url.to_string());
        let action = Action::new(async move {
            let Page { status, is_html, is_whole, mut text } = get(&workspace, url).await?;
            if is_html {
                let plain = tokio::task::spawn_blocking(move || plain_text(&text));
                text = plain.await.map_err(|_| "The page's HTML cannot be read.")??;
            }
            if !is_whole {
                text += "\n[Only the first 4 MiB were fetched.]";
            }
            if status.is_success() { Ok(text) } else { Err(format!("HTTP {status}.\n{text}")) }
        });
        Ok(action.verdict(verdict).showing(shown))
    }
}

impl Tool for WebSearch {
    fn spec(&self) -> ToolSpec {
        spec("web_search", "Search the web.", &["query"], &[])
    }

    fn prepare(&self, arguments: Arguments, _: &Context) -> ToolResult<Action> {
        let (Query { query }, workspace) = (parse(arguments)?, self.workspace.clone());
        let mut url = self.page.clone();
        url.query_pairs_mut().append_pair("q", &query);
        let verdict = workspace.judge(Access::Web(&url));
        let action = Action::new(async move {
            let page = get(&workspace, url.clone()).await?;
            let results = results(&page.text, &url)?;
            let is_challenge = CHALLENGES.iter().any(|mark| page.text.contains(mark));
            match results.is_empty() {
                false => Ok(results.join("\n\n")),
                true if page.status == StatusCode::OK && !is_challenge => Ok("No results.".into()),
                true => Err("The search provider is unavailable. Do without it for now.".into()),
            }
        });
        Ok(action.verdict(verdict).showing(query))
    }
}

fn is_plain_web(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
        && url.username().is_empty()
        && url.password().is_none()
}

async fn get(workspace: &Workspace, url: Url) -> ToolResult<Page> {
    let page = tokio::time::timeout(TIMEOUT, follow(workspace, url)).await;
    page.map_err(|_| "The page did not arrive within 30 s.")?
}

async fn follow(workspace: &Workspace, mut url: Url) -> ToolResult<Page> {
    let failed = |error| format!("The request failed: {}.", http::cause(error));
    let client = http::client().no_proxy().build().map_err(failed)?;
    for _ in 0..=MAX_REDIRECTS {
        let response = client.get(url.clone()).send().await.map_err(failed)?;
        let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        let status = response.status();
        let Some(location) = header(LOCATION).filter(|_| status.is_redirection()) else {
            let is_html = header(CONTENT_TYPE).is_some_and(|kind| kind.contains("html"));
            let (mut body, is_whole) =
                http::body(response, MAX_PAGE_BYTES).await.map_err(failed)?;
            if let Err(cut) = str::from_utf8(&body)
                && cut.error_len().is_none()
            {
                body.truncate(cut.valid_up_to());
            }
            let text = Text::decode(&body).map_err(|_| "That address holds no text.")?.content;
            return Ok(Page { status, is_html, is_whole, text });
        };
        let next = url.join(location).ok().filter(is_plain_web);
        let next = next.ok_or("The page redirects to something that is not a web page.")?;
        // An approval covers one site, including its move to HTTPS.
        let is_upgrade = (next.scheme(), next.host(), next.port()) == ("https", url.host(), None);
        match workspace.judge(Access::Web(&next)) {
            Verdict::Allow => {}
            Verdict::Ask(_) if next.origin() == url.origin() || is_upgrade => {}
            Verdict::Ask(_) => return Err(format!("The page is at {next}. Fetch that to go on.")),
            Verdict::Deny(reason) => {
                return Err(format!("The page's redirect is denied: {reason}."));
            }
        }
        url = next;
    }
    Err(format!("The page redirects more than {MAX_REDIRECTS} times."))
}

fn plain_text(html: &str) -> ToolResult {
    let config = html2text::config::plain().allow_width_overflow().raw_mode(true);
    let text = config.string_from_read(html.as_bytes(), TEXT_WIDTH);
    text.map(|text| text.trim().into())
        .map_err(|error| format!("The HTML cannot be read: {error}."))
}

/// The title, address and snippet of each result. Markup of any other shape gives none.
fn results(html: &str, page: &Url) -> ToolResult<Vec<String>> {
    let pattern = |pattern| Regex::new(pattern).map_err(|error| error.to_string());
    let (links, href) = (pattern(r"(?s)<a\s([^>]*)>(.*?)</a>")?, pattern(r#"href="([^"]*)""#)?);
    let tags = pattern("<[^>]*>")?;
    let (mut results, mut is_open) = (Vec::<String>::new(), false);
    for link in links.captures_iter(html) {
        let (_, [attributes, content]) = link.extract();
        let text = || plain_text(&tags.replace_all(content, ""));
        if attributes.contains("result__a") {
            let target = href.captures(attributes).and_then(|href| target(&href[1], page));
            is_open = target.is_some();
            if let Some(target) = target {
                results.push(format!("{}\n{target}", text()?));
            }
        } else if attributes.contains("result__snippet")
            && let Some(result) = results.last_mut().filter(|_| is_open)
        {
            *result += &format!("\n{}", text()?);
        }
    }
    results.truncate(MOST_RESULTS);
    Ok(results)
}

/// Results link through the provider's redirector, and advertisements lead back to it.
fn target(href: &str, page: &Url) -> Option<Url> {
    let link = page.join(&href.replace("&amp;", "&")).ok()?;
    let wrapped = link.query_pairs().find(|(name, _)| name == "uddg");
    let url = wrapped.map_or(Some(link.clone()), |(_, url)| Url::parse(&url).ok())?;
    (is_plain_web(&url) && url.path() != "/y.js").then_some(url)
}
