//! What every session has for itself: `/tmp` and its like, a home, and names for its ids.

use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{Context, Profile, Result};
use rustix::fs::{FileType, OFlags};

use super::account::{Account, SPARE_HOME};
use super::sources::open_link_free;
use super::{Access, Window};
use crate::layers::{Base, Layer, Pool, Stage, Volume};
use crate::tree::{self, Attributes};

const RUN: &str = "/run";
const LOCKS: &str = "/run/lock";
const RESOLV_CONF: &str = "/etc/resolv.conf";

/// What a new `/run` holds.
pub struct Furniture {
    /// The owner of the spare home, if the session lives there.
    home_owner: Option<(u32, u32)>,
    /// The places under `/run` that `/etc/resolv.conf` leads through.
    resolvers: Vec<PathBuf>,
}

impl Furniture {
    pub fn new(account: &Account) -> Self {
        let mut resolvers = Vec::new();
        if let Ok(target) = std::fs::read_link(RESOLV_CONF) {
            resolvers.push(normalised(&Path::new("/etc").join(target)));
            resolvers.extend(std::fs::canonicalize(RESOLV_CONF));
            resolvers.dedup();
            resolvers.retain(|path| path.starts_with(RUN) && path.is_file());
        }
        let home_owner = account.own_home.is_none().then(|| account.rights.real_ids());
        Self { home_owner, resolvers }
    }

    /// What [`Furniture::put_in`] makes.
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        [LOCKS, SPARE_HOME].map(PathBuf::from).into_iter().chain(self.resolvers.clone())
    }

    /// Whether `volume` is a `/run` that has nothing from a checkpoint.
    fn belongs_in(&self, volume: &Volume) -> bool {
        volume.dest == Path::new(RUN) && volume.sealed.is_empty() && volume.base.is_none()
    }

    /// [`Volume::restarted`], and furnished.
    pub fn restarted(&self, volume: &Volume, stage: &Stage, sealed: Vec<Arc<Layer>>) -> io::Result<Volume> {
        let restarted = volume.restarted(stage, sealed)?;
        self.put_in(&restarted).map(|()| restarted)
    }

    /// Furnishes a new volume, if it belongs there.
    fn put_in(&self, volume: &Volume) -> io::Result<()> {
        let Some(run) = volume.root().filter(|_| self.belongs_in(volume)) else { return Ok(()) };
        let inside = |path: &'_ Path| path.strip_prefix(RUN).unwrap_or(path).to_owned();
        tree::ensure_dir(run, inside(Path::new(LOCKS)), 0o1777)?;
        if let Some(owner) = self.home_owner {
            tree::ensure_dir(run, inside(Path::new(SPARE_HOME)), 0o700)?;
            Attributes::plain(0o700, owner).give_at(
                run,
                inside(Path::new(SPARE_HOME)),
                FileType::Directory,
            )?;
        }
        for resolver in &self.resolvers {
            let parents: Vec<_> =
                resolver.ancestors().skip(1).take_while(|parent| *parent != Path::new(RUN)).collect();
            parents
                .into_iter()
                .rev()
                .try_for_each(|parent| tree::ensure_dir(run, inside(parent), 0o755).map(drop))?;
            tree::create_file(run, inside(resolver), 0o644)?.write_all(&std::fs::read(RESOLV_CONF)?)?;
        }
        Ok(())
    }
}

fn normalised(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut so_far, component| {
        match component {
            Component::ParentDir => drop(so_far.pop()),
            other => so_far.push(other),
        }
        so_far
    })
}

fn real(path: &str) -> PathBuf {
    std::fs::canonicalize(path).unwrap_or_else(|_| path.into())
}

fn start(stage: &Stage, dest: &Path, base: Option<Base>, initial: Attributes) -> io::Result<Volume> {
    Volume::new(dest.into(), base, initial, Pool::Scratch, stage.new_layer(Pool::Scratch)?)
        .started(stage, Vec::new())
}

/// The directories for temporary files, which are the same whoever the session is.
pub fn temporary(stage: &Stage) -> Result<Vec<Volume>> {
    let mut dests = vec!["/dev/shm".into(), real("/tmp")];
    dests.extend(std::fs::canonicalize("/var/tmp").ok().filter(|var_tmp| !dests.contains(var_tmp)));
    let empty = |dest: &PathBuf| {
        start(stage, dest, None, Attributes::plain(0o1777, (0, 0))).cannot(format_args!("make {dest:?}"))
    };
    dests.iter().map(empty).collect()
}

/// All private directories and the files that go with them, given the [`temporary`] `volumes`.
pub fn make(
    stage: &Stage,
    mut volumes: Vec<Volume>,
    profile: Profile,
    account: &Account,
    furniture: &Furniture,
) -> Result<(Vec<Volume>, Vec<Window>)> {
    let mut windows = Vec::new();
    if profile == Profile::Balanced
        && let Ok(shared) = tree::open_trusted_dir(Path::new("/tmp"))
    {
        let dest = real("/tmp");
        volumes.retain(|volume| volume.dest != dest);
        windows.push(Window {
            origin: Some(dest.clone()),
            dest,
            source: Arc::new(shared),
            access: Access::Writable,
        });
    }
    let run = start(stage, Path::new(RUN), None, Attributes::plain(0o755, (0, 0)));
    volumes.push(run.and_then(|run| furniture.put_in(&run).map(|()| run)).cannot("make /run")?);
    if let Some(home) = &account.own_home {
        let over_home = || {
            let directory = open_link_free(home, OFlags::RDONLY | OFlags::DIRECTORY)?;
            let initial = Attributes::of_dir(&directory)?;
            start(
                stage,
                home,
                Some(Base { directory, id_mapped: None }),
                Attributes { xattrs: Vec::new(), ..initial },
            )
        };
        volumes.push(over_home().cannot(format_args!("mount an overlay on the home directory {home:?}"))?);
    }
    for (dest, content) in &account.databases {
        let source = Arc::new(stage.new_file(content.as_bytes()).cannot(format_args!("write {dest}"))?);
        windows.push(Window { dest: real(dest), source, origin: None, access: Access::ReadOnly });
    }
    Ok((volumes, windows))
}
