//! Holding a session to its size limits, and off the floor of the disk that it shares with others.
//!
//! Only a walk tells what a session holds, and that is dear. A `statfs` is cheap, and a session cannot have grown by
//! more than its file system has filled. So the one is paced by the room that is left, and says when the other is due.

mod allocations;
mod books;
mod nameless;
mod reclaim;
mod watch;

use std::collections::BTreeMap;
use std::sync::Arc;

use isoexec_protocol::{Context, Result, Time};

pub use self::allocations::judge_allocations;
pub use self::books::Books;
pub use self::watch::{enforce_after_run, watch};
use crate::layers::allowance::{Allowance, Used};
use crate::layers::usage::Held;
use crate::layers::{Layer, Pool};
use crate::plan::{ServedMount, VolumePlan};
use crate::session::Session;
use crate::storage::Volume;
use crate::threads::on_thread;

/// Volumes that share a limit: one workspace, the root, or the private directories on disk.
struct Account<'a> {
    volumes: Vec<&'a VolumePlan>,
    limit: u64,
}

/// The volumes that are measured. The kernel bounds the rest.
fn counted(session: &Session) -> impl Iterator<Item = &VolumePlan> {
    session.plan.volumes.iter().filter(|volume| volume.pool != Pool::Scratch)
}

impl<'a> Account<'a> {
    /// Its limit is `u64::MAX` if it has none.
    fn of(session: &'a Session, volume: &'a VolumePlan) -> Self {
        if volume.has_changes() || volume.pool == Pool::Scratch {
            return Self { volumes: vec![volume], limit: volume.limit().unwrap_or(u64::MAX) };
        }
        let limit = Some(session.host.upper_max_bytes).filter(|&limit| limit != 0).unwrap_or(u64::MAX);
        Self { volumes: counted(session).filter(|other| !other.has_changes()).collect(), limit }
    }

    fn all(session: &'a Session) -> impl Iterator<Item = Self> {
        let workspaces = counted(session).filter(|volume| volume.has_changes());
        let private = counted(session).find(|volume| !volume.has_changes());
        workspaces.chain(private).map(|volume| Self::of(session, volume))
    }

    fn is_limited(&self) -> bool {
        self.limit != u64::MAX
    }

    /// The last measurement.
    fn bytes(&self, session: &Session) -> u64 {
        session.peek(|storage| self.volumes.iter().map(|plan| storage.volume(plan.id).gauge.bytes()).sum())
    }

    /// The most that it held at the last look at the file systems, unless others freed room just as it wrote.
    fn upper_bound(&self, session: &Session) -> u64 {
        let unexplained = self.volumes.iter().map(|volume| session.books.filled_since_measured(volume));
        self.bytes(session).saturating_add(unexplained.max().unwrap_or(0))
    }

    /// Whether the last measurement is too close to `bytes` to be relied on.
    fn is_near(&self, session: &Session, bytes: u64) -> bool {
        const NEAR_BYTES: u64 = 256 << 20;
        self.is_limited() && self.upper_bound(session).saturating_add(NEAR_BYTES) > bytes
    }

    async fn measure(&self, session: &Session) -> Result<u64> {
        let _turn = session.books.measuring.lock().await;
        Ok(survey(session, &self.volumes, Time::now()).await?.iter().map(|held| held.all.bytes).sum())
    }

    /// What may still be written if it holds `bytes`.
    fn room(&self, session: &Session, bytes: u64) -> u64 {
        let disk = session.books.disk().filter(|_| self.volumes[0].pool == Pool::Disk);
        self.limit
            .saturating_sub(bytes)
            .min(disk.map_or(u64::MAX, |disk| disk.bytes.room().saturating_sub(session.books.taken().bytes)))
    }
}

/// Whether `volume` has a limit, over half of which is used.
pub async fn is_half_full(session: &Session, volume: &VolumePlan) -> Result<bool> {
    let account = Account::of(session, volume);
    let half = account.limit / 2;
    Ok(account.is_near(session, half) && account.measure(session).await? > half)
}

/// What may still be written to a volume.
pub async fn room(session: &Session, volume: &VolumePlan) -> Result<u64> {
    let account = Account::of(session, volume);
    let bytes = if account.is_limited() { account.measure(session).await? } else { 0 };
    settle_if_tight(session).await;
    Ok(account.room(session, bytes))
}

/// What may surely still be written to a volume.
pub fn least_room(session: &Session, volume: &VolumePlan) -> u64 {
    look(session);
    let account = Account::of(session, volume);
    account.room(session, account.upper_bound(session))
}

/// Before a write that is checked against the last measurement. Far from the limit, that is recent enough.
pub async fn measure_if_tight(session: &Session) -> Result<()> {
    settle_if_tight(session).await;
    for account in Account::all(session) {
        if account.is_near(session, account.limit) {
            account.measure(session).await?;
        }
    }
    Ok(())
}

/// Near the floor, a write that is let through must not be what the session is then stopped for.
async fn settle_if_tight(session: &Session) {
    look(session);
    if session.books.disk().is_some_and(|disk| disk.bytes.free < 2 * disk.bytes.floor) {
        watch::enforce(session).await;
    }
}

/// What the file routes may write to `mount`.
pub fn allowance(session: &Session, mount: &ServedMount) -> Result<Allowance> {
    let Some(plan) = counted(session).find(|volume| volume.dest == mount.dest) else {
        return Ok(Allowance { limit: mount.limit, used: None });
    };
    session.peek(|storage| {
        let gauge = |plan: &VolumePlan| storage.volume(plan.id).gauge.clone();
        let used = Used {
            gauge: gauge(plan),
            sharing: Account::of(session, plan).volumes.into_iter().map(gauge).collect(),
            top: Arc::new(storage.volume(plan.id).top.upper().cannot("open the upper")?),
            is_on_disk: plan.pool == Pool::Disk,
            taken: session.books.taken().bytes,
        };
        Ok(Allowance { limit: mount.limit, used: Some(used) })
    })
}

/// What the session holds in all its workspaces and private directories, its checkpoints' layers too.
pub async fn measure_all(session: &Session) -> Result<u64> {
    let volumes: Vec<_> =
        session.peek(|storage| storage.volumes().iter().map(|one| one.plan.clone()).collect());
    Account { volumes: volumes.iter().map(|plan| &**plan).collect(), limit: u64::MAX }.measure(session).await
}

fn look(session: &Session) {
    session.peek(|storage| session.books.look(storage));
}

/// Each sealed layer that the session keeps for `volume`, once.
fn sealed_layers(session: &Session, volume: &Volume) -> Vec<Arc<Layer>> {
    let all = session.checkpoints.borrow().layers(volume.plan.id).into_iter().chain(volume.sealed.clone());
    let by_name: BTreeMap<_, _> = all.map(|layer| (layer.name(), layer)).collect();
    by_name.into_values().collect()
}

/// The journals of what the session found, which take room on the disk but count toward no limit.
fn journals(session: &Session, since: Time) -> Held {
    session.peek(|storage| {
        let on_disk = storage.workspaces().filter(|volume| volume.plan.pool == Pool::Disk);
        let layers = on_disk.flat_map(Volume::layers);
        layers.fold(Held::default(), |sum, layer| sum + layer.journal_held(since))
    })
}

/// Measures each of `volumes`, for a caller that holds [`Books::measuring`].
async fn survey(session: &Session, volumes: &[&VolumePlan], since: Time) -> Result<Vec<Held>> {
    look(session);
    let marks: Vec<_> = volumes.iter().map(|plan| session.books.filled(plan.pool)).collect();
    let parts: Vec<_> = session.peek(|storage| {
        let part =
            |volume: &Volume| (volume.gauge.clone(), sealed_layers(session, volume), volume.top.clone());
        volumes.iter().map(|plan| part(storage.volume(plan.id))).collect()
    });
    let root = session.live().ok().map(|live| live.sandbox().root());
    let dests: Vec<_> = volumes.iter().map(|plan| plan.dest.0.clone()).collect();
    let work = move || {
        // These come first, so that a file which is removed meanwhile does not count twice.
        let nameless = match root {
            Some(root) => nameless::held(&root, &dests),
            None => vec![Held::default(); dests.len()],
        };
        let measured = parts.iter().zip(nameless).map(|((gauge, sealed, top), nameless)| {
            gauge.measure(sealed, top, nameless, since).cannot("measure the upper")
        });
        measured.collect::<Result<Vec<_>>>()
    };
    let held = on_thread(work).await?;
    volumes.iter().zip(marks).for_each(|(plan, mark)| session.books.note_measured(plan.id, mark));
    Ok(held)
}
