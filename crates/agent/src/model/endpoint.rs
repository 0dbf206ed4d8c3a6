//! A model behind an OpenAI-compatible URL.

use std::net::IpAddr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use regex::Regex;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode, Url};
use serde_json::Value;

use super::wire::{self, Assembler};
use super::{Delta, LanguageModel, OnDelta, Reply, Request};
use crate::{Cancel, Error, Result, Thinking, http};

const DEFAULT_CONTEXT: usize = 32_768;
const DEFAULT_RETRIES: u32 = 6;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// A server on a processor can be silent for minutes while it reads a prompt.
const STALL_TIMEOUT: Duration = Duration::from_secs(900);
const MAX_ERROR_BYTES: usize = 4096;
const MAX_REPLY_BYTES: usize = 256 << 20;

static OVERFLOW: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new("(?i-u)context[ _](length|size|window)|(prompt|input) is too long").ok()
});
static STATED_CONTEXT: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r#"(?-u)(?:maximum context length is|context holds|"n_ctx":) ?(\d+)"#).ok()
});

/// Speaks streamed chat completions, and tries again when the server is busy or away.
#[derive(Debug)]
pub struct Endpoint {
    client: Client,
    url: Url,
    model: String,
    authorization: Option<HeaderValue>,
    context: AtomicUsize,
    retries: u32,
}

enum Failure {
    Passing { cause: String, wait: Option<Duration> },
    Final(Error),
}

impl Endpoint {
    /// A model at a base URL, such as `http://localhost:8420/v1`. Nothing is sent yet.
    pub fn new(url: &str, model: &str, key: Option<&str>) -> Result<Self> {
        let mut url = Self::check_url(url)?;
        url.set_path(&format!("{}/chat/completions", url.path().trim_end_matches('/')));
        let authorization = key.map(str::trim).filter(|key| !key.is_empty()).map(|key| {
            let mut header = HeaderValue::from_str(&format!("Bearer {key}")).map_err(|_| {
                Error::Endpoint("the endpoint's key must be one line of ASCII".into())
            })?;
            header.set_sensitive(true);
            Ok::<_, Error>(header)
        });
        let mut client = http::client().read_timeout(STALL_TIMEOUT);
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback()) {
            client = client.no_proxy();
        }
        if url.scheme() == "http" {
            // Reading the system's certificates takes longer than a local request.
            client = client.tls_certs_only([]);
        }
        Ok(Self {
            client: client.build().map_err(|error| Error::Endpoint(http::cause(error)))?,
            url,
            model: model.into(),
            authorization: authorization.transpose()?,
            context: DEFAULT_CONTEXT.into(),
            retries: DEFAULT_RETRIES,
        })
    }

    /// Refuses a base URL that is not HTTP(S), or that could hold a secret.
    pub fn check_url(url: &str) -> Result<Url> {
        let is_usable = |url: &Url| {
            matches!(url.scheme(), "http" | "https")
                && (url.username(), url.password(), url.query()) == ("", None, None)
        };
        Url::parse(url).ok().filter(is_usable).ok_or_else(|| {
            Error::Endpoint(
                "the endpoint's URL must look like http://HOST:PORT/v1, with no login or query; \
                a key goes in EMELEX_ENDPOINT_KEY"
                    .into(),
            )
        })
    }

    /// The model's context, by default 32,768 tokens. It shrinks if the server says so.
    #[must_use]
    pub fn context(self, tokens: usize) -> Self {
        Self { context: tokens.into(), ..self }
    }

    /// How often in a row a request that fails for a passing reason is repeated.
    #[must_use]
    pub fn retries(self, retries: u32) -> Self {
        Self { retries, ..self }
    }

    /// Summaries and Knowledge ask for no thinking, and must not fail where that cannot be asked.
    async fn negotiate(&self, mut request: Request, report: OnDelta<'_>) -> Result<Reply> {
        match self.persist(&request, report).await {
            Err(Error::Endpoint(refusal))
                if request.chat.thinking == Thinking::Off
                    && refusal.contains(wire::THINKING_FIELD) =>
            {
                report(Delta::Warning("the endpoint has no switch to turn thinking off".into()));
                request.chat.thinking = Thinking::Auto;
                self.persist(&request, report).await
            }
            outcome => outcome,
        }
    }

    async fn persist(&self, request: &Request, report: OnDelta<'_>) -> Result<Reply> {
        let body = wire::request(&self.model, request).to_string();
        let origin = self.url.origin().ascii_serialization();
        let mut failures = 0;
        loop {
            match self.attempt(body.clone(), report).await {
                Ok(reply) => return Ok(reply),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Passing { cause, wait }) if failures < self.retries => {
                    let backoff = (FIRST_BACKOFF * (1 << failures.min(16))).min(LONGEST_BACKOFF);
                    let wait = wait.unwrap_or(backoff.mul_f64(1.0 + fastrand::f64() / 4.0));
                    let seconds = wait.as_secs_f64();
                    report(Delta::Warning(format!(
                        "{origin} failed: {cause}; starting the reply again in {seconds:.1} s"
                    )));
                    tokio::time::sleep(wait).await;
                    failures += 1;
                }
                Err(Failure::Passing { cause, .. }) => {
                    return Err(Error::Endpoint(format!(
                        "{origin} failed: {cause}; check that the server is running, then try again"
                    )));
                }
            }
        }
    }

    async fn attempt(&self, body: String, report: OnDelta<'_>) -> Result<Reply, Failure> {
        let mut request =
            self.client.post(self.url.clone()).header(CONTENT_TYPE, "application/json").body(body);
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let mut response = request.send().await?;
        if !response.status().is_success() {
            return Err(self.refusal(response).await);
        }
        let (mut reply, mut unread, mut bytes) = (Assembler::default(), Vec::new(), 0);
        while let Some(chunk) = response.chunk().await? {
            bytes += chunk.len();
            if bytes > MAX_REPLY_BYTES {
                return Err(self.fault("sent a reply of more than 256 MiB; set max_tokens"));
            }
            for part in chunk.split_inclusive(|&byte| byte == b'\n') {
                unread.extend(part);
                if !part.ends_with(b"\n") {
                    continue;
                }
                let line = std::mem::take(&mut unread);
                match line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) {
                    None | Some(b"") => {}
                    Some(b"[DONE]") => return Ok(reply.finish()),
                    Some(data) => {
                        let chunk: Value = serde_json::from_slice(data)
                            .map_err(|_| self.fault("sent an event that is not JSON"))?;
                        if !chunk["error"].is_null() {
                            return Err(self.explain(StatusCode::BAD_GATEWAY, data, None));
                        }
                        reply.add(&chunk, report);
                    }
                }
            }
        }
        if reply.has_ended() {
            return Ok(reply.finish());
        }
        Err(Failure::Passing { cause: "no whole stream of events came".into(), wait: None })
    }

    async fn refusal(&self, response: Response) -> Failure {
        let status = response.status();
        let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
        let wait = seconds.and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
        let (body, _) = http::body(response, MAX_ERROR_BYTES).await.unwrap_or_default();
        self.explain(status, &body, wait.map(|wait| wait.min(LONGEST_WAIT)))
    }

    fn explain(&self, status: StatusCode, body: &[u8], wait: Option<Duration>) -> Failure {
        let mut body = String::from_utf8_lossy(body).into_owned();
        let header = self.authorization.as_ref().and_then(|header| header.to_str().ok());
        if let Some(key) = header.and_then(|header| header.strip_prefix("Bearer ")) {
            body = body.replace(key, "[key]");
        }
        let json: Value = serde_json::from_str(&body).unwrap_or_default();
        let stated = [&json["error"]["message"], &json["error"], &json["message"]];
        let message = stated.into_iter().find_map(Value::as_str).unwrap_or(&body);
        let message: String = message.trim().chars().take(500).collect();
        if OVERFLOW.as_ref().is_some_and(|overflow| overflow.is_match(&body)) {
            let found = STATED_CONTEXT.as_ref().and_then(|stated| stated.captures(&body));
            let context = found.and_then(|found| found[1].parse().ok());
            self.context.fetch_min(context.unwrap_or(usize::MAX), Ordering::Relaxed);
            return Failure::Final(Error::ContextOverflow { message, context });
        }
        let advice = match status.as_u16() {
            408 | 429 | 500.. => {
                return Failure::Passing { cause: format!("{status}: {message}"), wait };
            }
            401 | 403 => "; set EMELEX_ENDPOINT_KEY to its key",
            300..=399 | 404 => "; check the model's name, and that the URL ends in /v1",
            _ => "",
        };
        self.fault(&format!("answered {status}: {message}{advice}"))
    }

    fn fault(&self, what: &str) -> Failure {
        Failure::Final(Error::Endpoint(format!("{} {what}", self.url)))
    }
}

#[async_trait]
impl LanguageModel for Endpoint {
    fn context_tokens(&self) -> usize {
        self.context.load(Ordering::Relaxed)
    }

    async fn reply(&self, request: Request, cancel: &Cancel, report: OnDelta<'_>) -> Result<Reply> {
        cancel.run_until_cancelled(self.negotiate(request, report)).await.ok_or(Error::Cancelled)?
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        Self::Passing { cause: http::cause(error), wait: None }
    }
}
