//! The models in memory: loaded when asked for, unloaded when idle or in another's way.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use emelex_engine::Engine;

use crate::error::{Error, Kind, Result, blocking};
use crate::server::Observer;
use crate::{Catalog, CatalogError, Loaded, Notice};

/// Under memory pressure a model still outlasts the pause between an agent's requests.
const IDLE_UNDER_PRESSURE: Duration = Duration::from_secs(10);

pub(crate) struct Pool {
    catalog: Arc<dyn Catalog>,
    observer: Observer,
    residents: Mutex<Vec<Arc<Resident>>>,
    /// Held while a model loads or unloads, so that each load sees the memory as it will stay.
    changing: Arc<tokio::sync::Mutex<()>>,
}

/// A model is idle while the pool holds the only reference to this.
struct Resident {
    id: String,
    model: Box<dyn Loaded>,
    last_used: Mutex<Instant>,
}

/// Keeps a model loaded.
pub(crate) struct Lease {
    resident: Arc<Resident>,
    pub name: String,
}

impl Pool {
    pub fn new(catalog: Arc<dyn Catalog>, observer: Observer) -> Arc<Self> {
        Arc::new(Self { catalog, observer, residents: Mutex::default(), changing: Arc::default() })
    }

    /// A request for a model in memory never waits for another's load.
    pub async fn lease(self: &Arc<Self>, name: Option<String>) -> Result<Lease> {
        let catalog = self.catalog.clone();
        let (name, id) = blocking(move || Ok(catalog.resolve(name.as_deref())?)).await?;
        let resident = match self.find(&id) {
            Some(resident) => resident,
            None => self.change(move |pool| pool.load(id)).await?,
        };
        Ok(Lease { resident, name })
    }

    /// The id and the context of each model in memory.
    pub fn loaded(&self) -> Vec<(String, usize)> {
        let describe =
            |resident: &Arc<Resident>| (resident.id.clone(), resident.model.engine().context());
        lock(&self.residents).iter().map(describe).collect()
    }

    pub async fn unload_idle(self: &Arc<Self>, limit: Duration) -> Result<()> {
        self.change(move |pool| {
            while pool.unload_oldest(limit, "idle") {}
            while !lock(&pool.residents).is_empty()
                && pool.catalog.is_short_of_memory()
                && pool.unload_oldest(IDLE_UNDER_PRESSURE, "memory is short")
            {}
            Ok(())
        })
        .await
    }

    /// Returns once each model has saved its cache.
    pub async fn unload_all(self: &Arc<Self>) -> Result<()> {
        while !lock(&self.residents).is_empty() {
            if !self.change(|pool| Ok(pool.unload_oldest(Duration::ZERO, "shutdown"))).await? {
                // A request that was dropped is still being tokenized.
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
        Ok(())
    }

    /// Finishes even if the client that waits for it goes away.
    async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (pool, turn) = (self.clone(), self.changing.clone().lock_owned().await);
        blocking(move || {
            let _turn = turn;
            work(&pool)
        })
        .await
    }

    fn find(&self, id: &str) -> Option<Arc<Resident>> {
        let is_usable = |resident: &&Arc<Resident>| resident.id == id && !resident.has_failed();
        lock(&self.residents).iter().find(is_usable).cloned()
    }

    fn load(&self, id: String) -> Result<Arc<Resident>> {
        if let Some(resident) = self.find(&id) {
            return Ok(resident);
        }
        while self.unload(|resident| resident.has_failed(), "its device failed") {}
        let started = Instant::now();
        let model = loop {
            let budgets: Vec<u64> =
                lock(&self.residents).iter().map(|other| other.model.state_budget()).collect();
            match self.catalog.load(&id, budgets.iter().copied().fold(0, u64::saturating_add)) {
                Err(CatalogError::NoRoom(_)) if !budgets.is_empty() => {
                    if !self.unload_oldest(Duration::ZERO, "another model needs its memory") {
                        let problem = "models that are answering hold the memory that this one \
                            needs; try again when they have finished";
                        return Err(Error::new(Kind::Unavailable, problem));
                    }
                }
                outcome => break outcome?,
            }
        };
        let context = model.engine().context();
        (self.observer)(Notice::Loaded { id: id.clone(), context, took: started.elapsed() });
        let resident = Arc::new(Resident { id, model, last_used: Instant::now().into() });
        lock(&self.residents).push(resident.clone());
        Ok(resident)
    }

    fn unload_oldest(&self, idle_for: Duration, reason: &'static str) -> bool {
        self.unload(|resident| lock(&resident.last_used).elapsed() >= idle_for, reason)
    }

    /// Unloads the least recently used of the idle models that `may_go`, if there is one.
    fn unload(&self, may_go: impl Fn(&Resident) -> bool, reason: &'static str) -> bool {
        let mut residents = lock(&self.residents);
        let idle = (0..residents.len()).filter(|&index| {
            Arc::strong_count(&residents[index]) == 1 && may_go(&residents[index])
        });
        let Some(oldest) = idle.min_by_key(|&index| *lock(&residents[index].last_used)) else {
            return false;
        };
        let resident = residents.swap_remove(oldest);
        drop(residents);
        let id = resident.id.clone();
        drop(resident);
        (self.observer)(Notice::Unloaded { id, reason });
        true
    }
}

impl Resident {
    fn has_failed(&self) -> bool {
        self.model.engine().has_failed()
    }
}

impl Lease {
    pub fn engine(&self) -> &Engine {
        self.resident.model.engine()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        *lock(&self.resident.last_used) = Instant::now();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
