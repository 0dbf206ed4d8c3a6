//! Paths, the key, and the shape of errors.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, Method};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use emelex_prompt::Codec;
use serde_json::{Value, json};

use crate::answer::{answer, read};
use crate::api::{self, Api, ChatCompletions, Completions, Messages, Responses, models};
use crate::error::{Error, Kind, Result, blocking};
use crate::server::Shared;
use crate::{CatalogError, Entry, Notice, body};

const HEALTH: &str = "/health";

type Context = State<Arc<Shared>>;

pub(crate) fn router(shared: Arc<Shared>) -> Router {
    Router::new()
        .route(HEALTH, get(async || Json(json!({"status": "ok"}))))
        .route("/metrics", get(metrics))
        .route("/apply-template", post(apply_template))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(show_model))
        .route("/v1/chat/completions", post(answer::<ChatCompletions>))
        .route("/v1/completions", post(answer::<Completions>))
        .route("/v1/responses", post(answer::<Responses>))
        .route("/v1/messages", post(answer::<Messages>))
        .route("/v1/messages/count_tokens", post(count_tokens))
        .fallback(async |request: Request| refuse(request, Kind::UnknownRoute))
        .method_not_allowed_fallback(async |request: Request| refuse(request, Kind::WrongMethod))
        .layer(from_fn_with_state(shared.clone(), guard))
        .with_state(shared)
}

/// Checks the key before any body is read, and spells every error as the client's API does.
async fn guard(State(shared): Context, request: Request, next: Next) -> Response {
    let path = request.uri().path().to_owned();
    let is_anthropic =
        path.starts_with("/v1/messages") || request.headers().contains_key("anthropic-version");
    let is_open = path == HEALTH && matches!(*request.method(), Method::GET | Method::HEAD);
    let mut response = if is_open || shared.key.admits(request.headers()) {
        next.run(request).await
    } else {
        body::discard(request.into_body());
        let problem = "the API key is missing or wrong; send the server's key as a bearer token \
            or in x-api-key";
        Error::new(Kind::Unauthorized, problem).into_response()
    };
    let Some(error) = response.extensions_mut().remove::<Error>() else { return response };

    let (mut head, _) = response.into_parts();
    shared.metrics.refused.add(1);
    (shared.observer)(Notice::Refused { path, status: head.status.as_u16() });
    match error.kind {
        Kind::Unauthorized => {
            head.headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        Kind::QueueFull | Kind::Unavailable => {
            head.headers.insert(RETRY_AFTER, 2.into());
        }
        Kind::Internal => shared.warn(error.message.clone()),
        _ => {}
    }
    let spell = if is_anthropic { api::anthropic_error } else { api::openai_error };
    (head.status, head.headers, Json(spell(&error))).into_response()
}

fn refuse(request: Request, kind: Kind) -> Error {
    let (head, rest) = request.into_parts();
    body::discard(rest);
    let advice = "the base URL ends in /v1 for OpenAI's clients, and has no path for Anthropic's";
    Error::new(kind, format!("there is no {} {}; {advice}", head.method, head.uri.path()))
}

async fn metrics(State(shared): Context) -> impl IntoResponse {
    let text = shared.metrics.render(shared.pool.loaded().len());
    ([(CONTENT_TYPE, "text/plain; version=0.0.4")], text)
}

async fn apply_template(State(shared): Context, request: Request) -> Result<Json<Value>> {
    let (ask, _) = read(request, ChatCompletions::read).await?;
    Ok(Json(json!({"prompt": ask.inspect(&shared, Codec::render).await?})))
}

async fn count_tokens(State(shared): Context, request: Request) -> Result<Json<Value>> {
    let ask = read(request, Messages::read_prompt).await?;
    let count = ask.inspect(&shared, |codec, chat| Ok(codec.encode_chat(chat, &[])?.tokens.len()));
    Ok(Json(json!({"input_tokens": count.await?})))
}

async fn list_models(State(shared): Context) -> Result<Json<Value>> {
    Ok(Json(models::list(&entries(shared).await?)))
}

async fn show_model(State(shared): Context, Path(name): Path<String>) -> Result<Json<Value>> {
    let entry = entries(shared).await?.into_iter().find(|entry| entry.name == name);
    let unknown = || CatalogError::Unknown(format!("{name} is not among those in /v1/models"));
    Ok(Json(models::describe(&entry.ok_or_else(unknown)?)))
}

/// A model in memory is listed with the context that it really has.
async fn entries(shared: Arc<Shared>) -> Result<Vec<Entry>> {
    let loaded = shared.pool.loaded();
    let mut entries = blocking(move || Ok(shared.catalog.list()?)).await?;
    for entry in &mut entries {
        if let Some((_, context)) = loaded.iter().find(|(id, _)| *id == entry.id) {
            entry.context = *context;
        }
    }
    Ok(entries)
}
