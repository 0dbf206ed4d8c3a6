//! Accepts connections until told to stop, and then winds down.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use emelex_engine::Completion;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::metrics::Metrics;
use crate::pool::Pool;
use crate::{ApiKey, Catalog, CatalogError, routes};

/// How long a connection may stay without a complete request head.
const SILENCE: Duration = Duration::from_secs(75);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// How long clients get to read that their requests were cut off.
const FAREWELL: Duration = Duration::from_secs(1);

/// The times that a server keeps to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// How long an unused model stays loaded.
    pub idle: Duration,
    /// The longest silence in a stream.
    pub heartbeat: Duration,
    /// How long requests may run on after the server is told to stop.
    pub grace: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self { idle: seconds(900), heartbeat: seconds(5), grace: seconds(20) }
    }
}

/// Something for the server's log. None holds a key, or the text of a conversation.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the fields' names explain them")]
pub enum Notice {
    /// A model is in memory.
    Loaded { id: String, context: usize, took: Duration },
    /// A model has left memory.
    Unloaded { id: String, reason: &'static str },
    /// A request was answered.
    Answered { model: String, completion: Box<Completion> },
    /// A request got an error status.
    Refused { path: String, status: u16 },
    /// Something went wrong that the operator should know of.
    Warning(String),
}

pub(crate) type Observer = Arc<dyn Fn(Notice) + Send + Sync>;

/// An HTTP server over a [`Catalog`]. It needs a Tokio runtime.
pub struct Server(Arc<Shared>);

pub(crate) struct Shared {
    pub catalog: Arc<dyn Catalog>,
    pub pool: Arc<Pool>,
    pub key: ApiKey,
    pub settings: Settings,
    pub metrics: Metrics,
    pub observer: Observer,
    /// Turns true when the requests that are left must end.
    pub halt: watch::Sender<bool>,
}

impl Server {
    /// Sets up a server. `observer` is called from the threads that serve, so it must not block.
    pub fn new(
        catalog: impl Catalog,
        key: ApiKey,
        settings: Settings,
        observer: impl Fn(Notice) + Send + Sync + 'static,
    ) -> Self {
        let (catalog, observer): (Arc<dyn Catalog>, Observer) =
            (Arc::new(catalog), Arc::new(observer));
        let pool = Pool::new(catalog.clone(), observer.clone());
        let (metrics, halt) = Default::default();
        Self(Arc::new(Shared { catalog, pool, key, settings, metrics, observer, halt }))
    }

    /// Loads the default model now, instead of for its first request.
    pub async fn preload(&self) -> Result<(), CatalogError> {
        self.0.pool.lease(None).await.map(drop).map_err(|error| CatalogError::Failed(error.message))
    }

    /// Serves until `stop` is ready. Then it lets requests finish and unloads every model.
    pub async fn run(self, listener: TcpListener, stop: impl Future<Output = ()>) {
        let shared = self.0;
        let service = TowerToHyperService::new(routes::router(shared.clone()));
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(SILENCE);
        let (graceful, mut connections) = (GracefulShutdown::new(), JoinSet::new());
        let sweeper = tokio::spawn(sweep(shared.clone()));
        let mut stop = pin!(stop);
        loop {
            tokio::select! {
                () = &mut stop => break,
                Some(_) = connections.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((socket, _)) => {
                        // Tokens are small and must not wait for each other.
                        socket.set_nodelay(true).ok();
                        let connection = http.serve_connection(TokioIo::new(socket), service.clone());
                        connections.spawn(graceful.watch(connection));
                    }
                    Err(cause) => {
                        shared.warn(format!("cannot accept a connection: {cause}"));
                        sleep(Duration::from_millis(100)).await;
                    }
                },
            }
        }
        drop(listener);
        sweeper.abort();

        let mut drained = pin!(graceful.shutdown());
        if timeout(shared.settings.grace, &mut drained).await.is_err() {
            shared.halt.send_replace(true);
            timeout(FAREWELL, drained).await.ok();
        }
        connections.shutdown().await;
        if let Err(error) = shared.pool.unload_all().await {
            shared.warn(error.message);
        }
    }
}

impl Shared {
    pub fn warn(&self, message: String) {
        (self.observer)(Notice::Warning(message));
    }
}

async fn sweep(shared: Arc<Shared>) {
    let idle = shared.settings.idle;
    loop {
        sleep((idle / 2).clamp(Duration::from_millis(10), SWEEP_INTERVAL)).await;
        if let Err(error) = shared.pool.unload_idle(idle).await {
            shared.warn(error.message);
        }
    }
}
