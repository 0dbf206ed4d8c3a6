//! Runs one request of any API, streamed or not.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use emelex_engine::{Event, Generation};
use emelex_prompt::Codec;
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, timeout_at};

use crate::api::{Api, Fields, Frames};
use crate::ask::{self, Ask, Ready};
use crate::error::{Error, Result, blocking};
use crate::pool::Lease;
use crate::reply::{Reply, Step};
use crate::server::Shared;
use crate::{Notice, body};

/// A request that an engine has taken. Dropping it cancels the request.
struct Running {
    events: UnboundedReceiver<Result<Event>>,
    codec: Arc<Codec>,
    reply: Reply,
}

pub(crate) async fn read<T: Send + 'static>(
    request: Request,
    reader: fn(&Fields) -> Result<T>,
) -> Result<T> {
    let bytes = body::read(request.into_body()).await?;
    blocking(move || reader(&Fields::parse(&bytes)?)).await
}

pub(crate) async fn answer<A: Api>(
    State(shared): State<Arc<Shared>>,
    request: Request,
) -> Result<Response> {
    let (ask, mut api) = read(request, A::read).await?;
    if !ask.is_streamed {
        return Ok(
            Json(api.whole(&Running::start(ask, &shared).await?.finish().await?)).into_response()
        );
    }
    let (model, mut opening) = (ask.model.clone().unwrap_or_default(), Frames::default());
    let body = match Running::start(ask, &shared).await {
        Ok(running) => {
            api.stream(&running.reply, Step::Accepted, &mut opening);
            let rest = stream::unfold(Some((running, api)), move |state| {
                let deadline = Instant::now() + shared.settings.heartbeat;
                async move {
                    let (mut running, mut api) = state?;
                    let (frames, has_ended) = running.next_frames(&mut api, deadline).await;
                    Some((frames, (!has_ended).then_some((running, api))))
                }
            });
            let frames = stream::iter([opening]).chain(rest);
            Body::from_stream(frames.map(|frames| Ok::<_, Infallible>(frames.into_text())))
        }
        Err(error) if A::REFUSES_IN_STREAM == Some(error.kind) => {
            shared.metrics.refused.add(1);
            let reply = Reply::new(model);
            api.stream(&reply, Step::Accepted, &mut opening);
            api.stream(&reply, Step::Failed(&error), &mut opening);
            opening.into_text().into()
        }
        Err(error) => return Err(error),
    };
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
    Ok((headers, [("x-accel-buffering", "no")], body).into_response())
}

impl Running {
    async fn start(ask: Ask, shared: &Arc<Shared>) -> Result<Self> {
        let Ready { lease, request } = ask.ready(shared).await?;
        let codec = ask::codec(lease.engine())?.clone();
        let reply = Reply::new(lease.name.clone());
        let (generation, lease) = blocking(|| Ok((lease.engine().submit(request)?, lease))).await?;
        let (sender, events) = unbounded_channel();
        tokio::spawn(relay(generation, lease, sender, shared.clone()));
        Ok(Self { events, codec, reply })
    }

    async fn next(&mut self) -> Result<Event> {
        self.events.recv().await.unwrap_or_else(|| Err(Error::shutting_down()))
    }

    async fn finish(mut self) -> Result<Reply> {
        while self.reply.ending.is_none() {
            let event = self.next().await?;
            self.reply.advance(event, &self.codec, &mut |_, _| {});
        }
        Ok(self.reply)
    }

    /// Waits for something to send, and says whether it is the last.
    async fn next_frames(&mut self, api: &mut impl Api, deadline: Instant) -> (Frames, bool) {
        let mut frames = Frames::default();
        while frames.is_empty() {
            match timeout_at(deadline, self.next()).await {
                Ok(Ok(event)) => self.reply.advance(event, &self.codec, &mut |reply, step| {
                    api.stream(reply, step, &mut frames)
                }),
                Ok(Err(error)) => {
                    api.stream(&self.reply, Step::Failed(&error), &mut frames);
                    return (frames, true);
                }
                Err(_) => api.stream(&self.reply, Step::Waiting, &mut frames),
            }
        }
        (frames, self.reply.ending.is_some())
    }
}

/// Follows a generation at the engine's pace, so that a client that does not read keeps no model
/// loaded. What waits for it is bounded by the reply's length.
async fn relay(
    mut generation: Generation,
    lease: Lease,
    client: UnboundedSender<Result<Event>>,
    shared: Arc<Shared>,
) {
    let (metrics, mut halt) = (&shared.metrics, shared.halt.subscribe());
    metrics.started.add(1);
    let last = loop {
        let event = tokio::select! {
            event = generation.next() => event.unwrap_or(Err(emelex_engine::Error::Stopped)),
            _ = halt.wait_for(|&is_halted| is_halted) => break Err(Error::shutting_down()),
            () = client.closed() => return metrics.abandoned.add(1),
        };
        match event {
            Ok(Event::Completed(completion)) => break Ok(completion),
            Ok(Event::Warning(message)) => shared.warn(message),
            Ok(event) => drop(client.send(Ok(event))),
            Err(error) => break Err(error.into()),
        }
    };
    let model = lease.name.clone();
    // The client's next request may need this model's memory for another.
    drop(lease);
    match &last {
        Ok(completion) => {
            metrics.complete(completion);
            (shared.observer)(Notice::Answered { model, completion: completion.clone().into() });
        }
        Err(error) => {
            metrics.failed.add(1);
            shared.warn(format!("a request to {model} failed: {}", error.message));
        }
    }
    client.send(last.map(Event::Completed)).ok();
}
