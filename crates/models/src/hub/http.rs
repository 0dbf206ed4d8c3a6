//! Requests to the Hub: where the token may go, what a status means, and when to try again.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, LOCATION, RANGE, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode, Url, redirect};
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;

use super::{HubError, Progress};

/// The address of the Hugging Face Hub.
pub const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

/// How often in a row a request that gets nowhere is repeated, unless configured.
pub const DEFAULT_RETRIES: u32 = 5;

const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(15);
/// The Hub counts requests over five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(310);

/// A Hub token, or the choice to go without. It never prints.
#[derive(Clone, Debug, Default)]
pub struct HubCredentials(Option<Arc<SecretString>>);

impl HubCredentials {
    /// Sends no token.
    pub fn anonymous() -> Self {
        Self(None)
    }

    /// Sends this token. An empty one means none.
    pub fn token(token: &str) -> Self {
        let token = token.trim();
        Self((!token.is_empty()).then(|| Arc::new(token.into())))
    }

    /// Refuses a token that no request could carry.
    pub fn check(&self) -> Result<(), HubError> {
        self.header().map(drop)
    }

    fn header(&self) -> Result<Option<HeaderValue>, HubError> {
        let Some(token) = self.0.as_ref().map(|token| token.expose_secret()) else {
            return Ok(None);
        };
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(HubError::InvalidToken);
        }
        let mut header = HeaderValue::from_str(&format!("Bearer {token}"))
            .map_err(|_| HubError::InvalidToken)?;
        header.set_sensitive(true);
        Ok(Some(header))
    }
}

/// Where the token in use comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenSource {
    /// It was given explicitly.
    Given,
    /// Going without was chosen explicitly.
    Disabled,
    /// It is the stored one.
    Stored,
    /// One is stored, but the endpoint is a mirror.
    Withheld,
    /// There is none.
    Anonymous,
}

/// How to reach the Hub.
#[derive(Clone, Debug)]
pub struct HubSettings {
    /// The Hub, or a mirror of it.
    pub endpoint: String,
    /// Credentials for `endpoint`. They win over the stored ones.
    pub credentials: Option<HubCredentials>,
    /// Credentials that were stored for [`DEFAULT_ENDPOINT`], and go nowhere else.
    pub stored_credentials: HubCredentials,
    /// How often in a row a request that gets nowhere is repeated.
    pub retries: u32,
    /// How long a connection may stay silent before it is given up.
    pub stall_timeout: Duration,
    /// A Hugging Face cache, whose files are taken instead of being fetched.
    pub cache: Option<PathBuf>,
}

impl Default for HubSettings {
    fn default() -> Self {
        Self {
            endpoint: DEFAULT_ENDPOINT.into(),
            credentials: None,
            stored_credentials: HubCredentials::anonymous(),
            retries: DEFAULT_RETRIES,
            stall_timeout: STALL_TIMEOUT,
            cache: None,
        }
    }
}

impl HubSettings {
    /// Which token requests carry, if any.
    pub fn token_source(&self) -> TokenSource {
        let is_hub = Url::parse(&self.endpoint)
            .is_ok_and(|endpoint| endpoint.origin().ascii_serialization() == DEFAULT_ENDPOINT);
        match (&self.credentials, &self.stored_credentials.0) {
            (Some(HubCredentials(Some(_))), _) => TokenSource::Given,
            (Some(HubCredentials(None)), _) => TokenSource::Disabled,
            (None, Some(_)) if is_hub => TokenSource::Stored,
            (None, Some(_)) => TokenSource::Withheld,
            (None, None) => TokenSource::Anonymous,
        }
    }

    /// The endpoint, and the header that it is to get.
    fn resolve(&self) -> Result<(Url, Option<HeaderValue>), HubError> {
        let endpoint = Url::parse(&self.endpoint).map_err(|_| HubError::InvalidEndpoint)?;
        let is_bare = endpoint.username().is_empty()
            && endpoint.password().is_none()
            && endpoint.query().is_none();
        if !matches!(endpoint.scheme(), "http" | "https")
            || !is_bare
            || endpoint.fragment().is_some()
        {
            return Err(HubError::InvalidEndpoint);
        }
        let authorization = match &self.credentials {
            Some(credentials) => credentials.header()?,
            None if self.token_source() == TokenSource::Stored => {
                self.stored_credentials.header()?
            }
            None => None,
        };
        if authorization.is_some() && endpoint.scheme() == "http" && !is_this_machine(&endpoint) {
            return Err(HubError::UnencryptedToken(endpoint.host_str().unwrap_or_default().into()));
        }
        Ok((endpoint, authorization))
    }
}

#[derive(Debug)]
pub(super) struct Http {
    client: Client,
    endpoint: Url,
    authorization: Option<HeaderValue>,
    retries: u32,
}

impl Http {
    pub fn new(settings: &HubSettings) -> Result<Self, HubError> {
        let (endpoint, authorization) = settings.resolve()?;
        // This fails only if the program that embeds us has chosen a provider, which serves as well.
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but builds anywhere with a C compiler alone"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // A proxy cannot reach this machine, and would see the token in the clear.
        let builder = if is_this_machine(&endpoint) {
            Client::builder().no_proxy()
        } else {
            Client::builder()
        };
        let client = builder
            .user_agent(concat!("emelex/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(settings.stall_timeout)
            // HTTP/2 would put all the ranges of a file on one connection.
            .http1_only()
            .build()
            .map_err(|error| transport(&endpoint, error))?;
        Ok(Self { client, endpoint, authorization, retries: settings.retries })
    }

    /// The address of `path` under the endpoint, with each segment escaped.
    pub fn url(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path.split('/'));
        }
        url
    }

    /// Asks once for something of `repo`, or for a range of its bytes.
    ///
    /// Redirects are followed here so that the token goes to the endpoint's own origin and nowhere else.
    pub async fn get(
        &self,
        repo: &str,
        mut url: Url,
        range: Option<&Range<u64>>,
    ) -> Result<Response, HubError> {
        for _ in 0..=MAX_REDIRECTS {
            if url.scheme() != "https" && url.scheme() != self.endpoint.scheme() {
                return Err(HubError::Protocol("it leads to an unencrypted address".into()));
            }
            let is_endpoint = url.origin() == self.endpoint.origin();
            let mut request = self.client.get(url.clone());
            if let Some(authorization) = self.authorization.as_ref().filter(|_| is_endpoint) {
                request = request.header(AUTHORIZATION, authorization);
            }
            if let Some(range) = range {
                request = request.header(RANGE, format!("bytes={}-{}", range.start, range.end - 1));
            }
            let response = request.send().await.map_err(|error| transport(&url, error))?;
            match response.status() {
                status if status.is_success() => return Ok(response),
                status if status.is_redirection() => {
                    let target = header(response.headers(), LOCATION.as_str())
                        .and_then(|location| url.join(location).ok());
                    url = target
                        .ok_or_else(|| HubError::Protocol("a redirect has no target".into()))?;
                }
                StatusCode::TOO_MANY_REQUESTS => {
                    return Err(HubError::RateLimited(requested_wait(response.headers())));
                }
                _ if is_endpoint => return Err(self.refusal(repo, &response)),
                status => return Err(HubError::Status(status.as_u16())),
            }
        }
        Err(HubError::Protocol("it redirects without end".into()))
    }

    /// Waits before the next try, or gives `error` back if there should be none.
    pub async fn back_off(
        &self,
        error: HubError,
        failures: &mut u32,
        report: &impl Fn(Progress),
    ) -> Result<(), HubError> {
        let wait = match error {
            HubError::RateLimited(Some(wait)) => wait,
            _ => FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(*failures)).min(LONGEST_BACKOFF),
        };
        if !error.is_transient() || *failures >= self.retries || wait > LONGEST_WAIT {
            return Err(error);
        }
        *failures += 1;
        let cause = error.to_string().split(';').next().unwrap_or_default().into();
        report(Progress::Retrying { cause, wait_ms: wait.as_millis() as u64 });
        tokio::time::sleep(wait).await;
        Ok(())
    }

    fn refusal(&self, repo: &str, response: &Response) -> HubError {
        let repo = repo.to_owned();
        let code = header(response.headers(), "x-error-code").unwrap_or_default();
        match (code, response.status().as_u16(), self.authorization.is_some()) {
            ("GatedRepo", _, false) => HubError::GatedNeedsToken(repo),
            ("GatedRepo", 403, true) => HubError::GatedNeedsLicence(repo),
            ("RevisionNotFound", ..) => HubError::MissingRevision(repo),
            ("EntryNotFound", ..) => HubError::Protocol("a file that it lists is missing".into()),
            // The Hub answers 401 for an unknown name, so as not to reveal which private ones exist.
            (_, 401 | 404, false) => HubError::Missing(repo),
            (_, 401, true) => HubError::TokenRejected,
            (_, 404, true) => HubError::MissingForToken(repo),
            (_, 403, _) => HubError::Forbidden(repo),
            (_, status, _) => HubError::Status(status),
        }
    }
}

fn is_this_machine(url: &Url) -> bool {
    matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Describes a failure by its host and root cause, since a redirect's query is a credential.
pub(super) fn transport(url: &Url, error: reqwest::Error) -> HubError {
    let error = error.without_url();
    let causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    HubError::Transport { host: url.host_str().unwrap_or_default().into(), cause }
}

/// Reads `Retry-After: 55`, or the Hub's own `RateLimit: "api";r=0;t=55`.
fn requested_wait(headers: &HeaderMap) -> Option<Duration> {
    let reset = || {
        header(headers, "ratelimit")?.split(';').find_map(|field| field.trim().strip_prefix("t="))
    };
    header(headers, RETRY_AFTER.as_str())
        .or_else(reset)?
        .trim()
        .parse()
        .ok()
        .map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(endpoint: &str, credentials: Option<HubCredentials>) -> HubSettings {
        HubSettings {
            endpoint: endpoint.into(),
            credentials,
            stored_credentials: HubCredentials::token("stored"),
            ..HubSettings::default()
        }
    }

    fn sent(endpoint: &str, credentials: Option<HubCredentials>) -> Option<HeaderValue> {
        settings(endpoint, credentials).resolve().unwrap().1
    }

    #[test]
    fn the_stored_token_goes_to_the_hub_alone_and_yields_to_a_given_one() {
        assert_eq!(sent("https://huggingface.co/", None).unwrap(), "Bearer stored");
        assert_eq!(sent("https://huggingface.co.example", None), None);
        assert_eq!(sent("http://huggingface.co", None), None);
        assert_eq!(
            sent(DEFAULT_ENDPOINT, Some(HubCredentials::token("given"))).unwrap(),
            "Bearer given"
        );
        assert_eq!(sent(DEFAULT_ENDPOINT, Some(HubCredentials::token(""))), None);
    }

    #[test]
    fn a_token_is_never_sent_in_the_clear_or_printed() {
        let settings = settings("http://mirror.example", Some(HubCredentials::token("hf_secret")));
        assert!(matches!(settings.resolve(), Err(HubError::UnencryptedToken(_))));
        assert!(!format!("{settings:?}").contains("hf_secret"));
    }

    #[test]
    fn both_rate_limit_headers_are_understood() {
        for (name, value) in [("retry-after", "55"), ("ratelimit", r#""api";r=0;t=55"#)] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(requested_wait(&headers), Some(Duration::from_secs(55)));
        }
    }
}
