//! The image service: what is done to images, the same for HTTP and for the command line.
//!
//! It reads the store itself, and leaves whatever writes to it, or talks to a registry, to a [worker](role).

mod archives;
mod builds;
mod job;
mod pulls;
mod role;
mod snapshots;
mod transfer;
mod upkeep;
mod users;
mod worker;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use isoexec_images::oci::Config;
use isoexec_images::{Digest, Held, Image, Limits, Name, Origin, Pruned, Store, Version, registry};
use isoexec_protocol::{Failure, Kind, Result, RuntimeDir};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, Semaphore};
use utoipa::ToSchema;

pub use self::builds::{Build, BuildError, Event as BuildEvent, Patron, Steps};
pub use self::job::Named;
use self::job::{Job, Task};
pub use self::pulls::Pull;
use self::pulls::Underway;
pub use self::role::main as worker_main;
pub use self::snapshots::Snapshot;
pub use self::transfer::{Step, Transfer};
pub use self::worker::ROLE as WORKER_ROLE;
use self::worker::{Queue, Turn, Worker};
use crate::api::Timestamp;
use crate::metrics::Metrics;
use crate::probe::{Feature, Findings};
use crate::service::Sessions;
use crate::settings::Isolation;
use crate::supervisors::Table;

/// The operator's settings and the probes' finding. A gateway publishes it for the command line.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Setup {
    pub upper_root: PathBuf,
    /// Why the upper root cannot hold images, and the remedy.
    pub lack: Option<String>,
    pub limits: Limits,
    pub registries: registry::Settings,
}

impl Setup {
    /// `findings` must have verified [`Feature::Persist`].
    pub fn new(findings: &Findings, isolation: &Isolation) -> Self {
        Self {
            upper_root: findings.host.upper_root.clone().unwrap_or_else(|| isolation.upper_root.clone()),
            lack: findings.lack(Feature::Persist).cloned(),
            limits: isolation.image_limits,
            registries: isolation.registries.clone(),
        }
    }
}

/// One name in the store, and its image.
#[derive(Serialize, ToSchema)]
#[schema(as = Image)]
pub struct Entry {
    #[schema(value_type = String)]
    pub name: Name,
    /// That of its manifest.
    #[schema(value_type = String)]
    pub digest: Digest,
    /// What its layers hold, unpacked, with those that it shares.
    pub size_bytes: u64,
    /// The digests of its layers' tars, oldest first.
    #[schema(value_type = Vec<String>)]
    pub layers: Vec<Digest>,
    /// How it is to be run: `Env`, `User`, `WorkingDir`, `Labels` and their like.
    #[schema(value_type = Object)]
    pub config: Config,
    /// How many live sessions run on it.
    pub sessions: usize,
    /// `pulled`, which may be evicted or pruned, or `kept`.
    #[schema(value_type = String, pattern = "^(pulled|kept)$")]
    pub origin: Origin,
    pub added_at: Timestamp,
}

/// What left the store.
#[derive(Default, Serialize, ToSchema)]
#[schema(as = RemovedImages)]
pub struct Removed {
    #[schema(value_type = Vec<String>)]
    pub names: Vec<Name>,
    /// Without the layers that other images still have.
    pub freed_bytes: u64,
}

pub struct Images {
    setup: Setup,
    store: Store,
    sessions: Sessions,
    /// `None` on the command line.
    table: Option<Arc<Table>>,
    metrics: Arc<Metrics>,
    pulls: Mutex<Vec<Arc<Underway>>>,
    // Apart, so that a slow registry or client holds up no other sort of job.
    downloads: Queue,
    imports: Queue,
    departures: Queue,
    chores: Queue,
    builds: Queue,
    /// Bounds the sessions of builds.
    steps: Semaphore,
    /// Told when the store may hold something that has no name and no user.
    litter: Arc<Notify>,
}

fn unknown(name: &Name) -> Failure {
    Kind::NoImage.because(format!("no image {name} in the store"))
}

/// The digest of an image that is yet to be made cannot be known.
fn check_has_tag(name: &Name) -> Result<()> {
    match name.version() {
        Version::Digest(_) => {
            Err(Kind::Invalid.because(format!("name: {name} has a digest; a new image takes a tag")))
        }
        _ => Ok(()),
    }
}

impl Images {
    pub fn in_gateway(setup: Setup, table: Arc<Table>, metrics: Arc<Metrics>) -> Arc<Self> {
        Self::new(setup, Sessions::in_gateway(table.clone()), Some(table), metrics)
    }

    pub fn standalone(setup: Setup, runtime_dir: RuntimeDir) -> Arc<Self> {
        Self::new(setup, Sessions::standalone(runtime_dir, None), None, Arc::new(Metrics::new()))
    }

    fn new(setup: Setup, sessions: Sessions, table: Option<Arc<Table>>, metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self {
            store: Store::under(&setup.upper_root),
            setup,
            sessions,
            table,
            metrics,
            pulls: Mutex::default(),
            downloads: Queue::new("pulls"),
            imports: Queue::new("imports"),
            departures: Queue::new("pushes and exports"),
            chores: Queue::new("tags and removals"),
            builds: Queue::with_turns("builds", builds::AT_ONCE),
            steps: Semaphore::new(*builds::STEPS_AT_ONCE),
            litter: Arc::default(),
        })
    }

    /// Fails if this host cannot hold images.
    pub fn store(&self) -> Result<&Store> {
        match &self.setup.lack {
            None => Ok(&self.store),
            Some(why) => Err(Kind::Unsupported.because(format!("images are not supported here: {why}"))),
        }
    }

    fn find(&self, name: &Name) -> Result<Held> {
        self.store()?.find(name)?.ok_or_else(|| unknown(name))
    }

    /// Every name, or only the one given, which must be there.
    pub async fn list(&self, only: Option<&Name>) -> Result<Vec<Entry>> {
        let mut listed = self.store()?.list()?;
        if let Some(only) = only {
            listed = vec![self.pick(listed, only)?];
        }
        let users = self.users().await?;
        let entry = |(name, origin, image): (Name, Origin, Image)| {
            let Image { digest, size_bytes, layers, config, added_at, .. } = image;
            let sessions = users.get(&digest.to_string()).map_or(0, Vec::len);
            Entry {
                name,
                digest,
                size_bytes,
                layers,
                config,
                sessions,
                origin,
                added_at: Timestamp(added_at),
            }
        };
        Ok(listed.into_iter().map(entry).collect())
    }

    fn pick(&self, mut listed: Vec<(Name, Origin, Image)>, only: &Name) -> Result<(Name, Origin, Image)> {
        if let Some(index) = listed.iter().position(|(name, ..)| name == only) {
            return Ok(listed.swap_remove(index));
        }
        // A name with a digest finds an image whatever that is called.
        let image = self.find(only)?.image().clone();
        let is_kept =
            listed.iter().any(|(_, origin, other)| *origin == Origin::Kept && other.digest == image.digest);
        Ok((only.clone(), if is_kept { Origin::Kept } else { Origin::Pulled }, image))
    }

    /// Gives the image that is called `source` one more name.
    pub async fn tag(&self, source: &Name, name: Name) -> Result<Named> {
        let held = self.find(source)?;
        let named = Named { name, digest: held.image().digest.clone() };
        self.chore(Task::Tag(named.clone())).await?;
        Ok(named)
    }

    /// Removes a name, unless it is the last one of an image that a live session runs on.
    pub async fn remove(&self, name: &Name) -> Result<Removed> {
        let (own, others): (Vec<_>, _) = self.store()?.names()?.into_iter().partition(|it| it.name == *name);
        let digest = &own.first().ok_or_else(|| unknown(name))?.image;
        let still_named: Vec<_> = others.into_iter().map(|other| other.image).collect();
        if !still_named.contains(digest) {
            if let Some(session) = self.any_user(digest).await? {
                let why = format!("session {session} runs on {name}; delete that session first");
                return Err(Kind::Conflict.because(why));
            }
            self.dismiss_spares_but_for(still_named).await;
        }
        let removed = self.chore(Task::Remove(name.clone())).await?;
        tracing::info!(image = %name, freed_bytes = removed.freed_bytes, "image removed");
        Ok(removed)
    }

    /// Removes the pulled images that no session uses, and the build cache.
    pub async fn prune(&self) -> Result<Removed> {
        self.dismiss_spares_but_for(self.digests(|_, origin| origin == Origin::Kept)?).await;
        let removed = self.chore(Task::Prune).await?;
        tracing::info!(names = removed.names.len(), freed_bytes = removed.freed_bytes, "images pruned");
        Ok(removed)
    }

    /// Those of the images that have a name that is `wanted`.
    fn digests(&self, wanted: impl Fn(&Name, Origin) -> bool) -> Result<Vec<Digest>> {
        let names = self.store()?.names()?.into_iter();
        Ok(names.filter(|it| wanted(&it.name, it.origin)).map(|it| it.image).collect())
    }

    async fn chore(&self, task: Task) -> Result<Removed> {
        let mut worker = self.start(task, self.chores.join()?.turn().await).await?;
        let outcome = worker.outcome(drop).await;
        worker.end().await;
        let Pruned { names, freed_bytes, .. } = outcome?.pruned;
        Ok(Removed { names, freed_bytes })
    }

    async fn start(&self, task: Task, turn: Turn) -> Result<Worker> {
        Worker::start(Job { setup: self.setup.clone(), task }, turn, self.litter.clone()).await
    }

    /// Brings the gauges up to date. Other processes change the store too, so they are not kept current.
    pub fn measure(&self) -> Result<()> {
        if self.store().is_err() {
            return Ok(());
        }
        let mut digests = self.digests(|_, _| true)?;
        digests.sort_unstable();
        digests.dedup();
        self.metrics.images.set(digests.len().try_into().unwrap_or(0));
        self.metrics.image_store_bytes.set(self.store.size_bytes()?.try_into().unwrap_or(0));
        Ok(())
    }
}
