//! What every session has for itself: `/tmp` and its like, `/run`, a home, and names for its ids and its host.

use std::ffi::OsStr;
use std::io;
use std::path::{Component, Path, PathBuf};

use isoexec_protocol::{Context, Host, Profile, Result};
use rustix::fs::OFlags;

use super::account::{Account, FALLBACK_HOME};
use super::hosts::{self, HOSTNAME, HOSTS};
use super::{
    Access, BindPlan, BindSource, Plan, Role, SkeletonEntry, VolumeId, VolumePlan, credentials, is_root,
};
use crate::layers::Pool;
use crate::tree::{self, Root};

pub const RUN: &str = "/run";
pub const RESOLV_CONF: &str = "/etc/resolv.conf";

/// The private directories, and the binds that go with them.
#[derive(Default)]
pub struct Private {
    pub volumes: Vec<VolumePlan>,
    pub binds: Vec<BindPlan>,
}

fn volume(host: &Host, id: VolumeId, dest: PathBuf, mode: u32, skeleton: Vec<SkeletonEntry>) -> VolumePlan {
    let is_on_disk = host.upper_root.is_some() && !matches!(id, VolumeId::Shm | VolumeId::Run);
    let pool = if is_on_disk { Pool::Disk } else { Pool::Scratch };
    VolumePlan {
        id,
        dest: dest.into(),
        base: None,
        pool,
        role: Role::Private { mode, owner: None, skeleton },
        is_resumed: false,
    }
}

/// The volume for the home, unless that is just a directory of `/run`.
fn home_volume(host: &Host, account: &Account) -> Option<VolumePlan> {
    let mut empty = volume(host, VolumeId::Home, account.home().into(), 0o700, Vec::new());
    let Some(home) = &account.own_home else {
        let role =
            Role::Private { mode: 0o700, owner: Some(account.rights.real_ids()), skeleton: Vec::new() };
        return (empty.pool == Pool::Disk).then_some(VolumePlan { role, ..empty });
    };
    // Overlayfs refuses layers that lie inside one another.
    if host.upper_root.as_ref().is_some_and(|upper_root| upper_root.starts_with(home)) {
        empty.pool = Pool::Scratch;
    }
    Some(VolumePlan { base: Some(home.into()), ..empty })
}

fn real_or_as_written(root: &Root, path: &str) -> PathBuf {
    root.real(path).unwrap_or_else(|| path.into())
}

pub fn shared_memory(host: &Host) -> VolumePlan {
    volume(host, VolumeId::Shm, "/dev/shm".into(), 0o1777, Vec::new())
}

/// The directories for temporary files, which are the same whoever the session is.
pub fn temporary_volumes(host: &Host, root: &Root) -> Vec<VolumePlan> {
    let temporary = |id, dest| volume(host, id, dest, 0o1777, Vec::new());
    let mut volumes = vec![shared_memory(host), temporary(VolumeId::Tmp, real_or_as_written(root, "/tmp"))];
    if let Some(var_tmp) = root.real("/var/tmp")
        && volumes.iter().all(|volume| *volume.dest != var_tmp)
    {
        volumes.push(temporary(VolumeId::VarTmp, var_tmp));
    }
    volumes
}

/// Those of a session on the container's root.
pub fn resolve(host: &Host, root: &Root, profile: Profile, account: &Account) -> Result<Private> {
    let mut volumes = temporary_volumes(host, root);
    let mut binds = Vec::new();
    if profile == Profile::Balanced
        && let Some(tmp) = root.real("/tmp")
    {
        volumes.retain(|volume| *volume.dest != tmp);
        let source = BindSource::Host((&tmp).into());
        binds.push(BindPlan { dest: tmp.into(), source, access: Access::Writable });
    }
    let skeleton = run_skeleton(root, account).cannot(format_args!("read {RESOLV_CONF}"))?;
    volumes.push(volume(host, VolumeId::Run, RUN.into(), 0o755, skeleton));
    volumes.extend(home_volume(host, account));
    let hosts = hosts::files(root).cannot(format_args!("read {HOSTS}"))?;
    for (path, text) in account.databases.iter().chain(&hosts) {
        let dest = real_or_as_written(root, path).into();
        binds.push(BindPlan { dest, source: BindSource::Text(text.clone()), access: Access::ReadOnly });
    }
    volumes.iter_mut().for_each(|volume| credentials::leave_out(host, root, volume));
    Ok(Private { volumes, binds })
}

impl Plan {
    /// Whether one of the shell's binds stays. A copy must not show what is hidden, and the host's names give way to
    /// whatever the spec has put around them.
    pub fn keeps(&self, bind: &BindPlan) -> bool {
        let is_in = |place: &Path| bind.dest.starts_with(place);
        let names_host = [HOSTS, HOSTNAME].iter().any(|path| *bind.dest == *Path::new(path));
        let is_displaced = self.hidden.iter().any(|hidden| is_in(hidden))
            || (names_host && self.served.iter().any(|mount| !is_root(&mount.dest) && is_in(&mount.dest)));
        !(matches!(bind.source, BindSource::Text(_)) && is_displaced)
    }
}

/// What a new `/run` holds: a place for locks, the fallback home, and whatever `/etc/resolv.conf` links to there.
fn run_skeleton(root: &Root, account: &Account) -> io::Result<Vec<SkeletonEntry>> {
    let inside = |path: &Path| path.strip_prefix(RUN).unwrap_or(path).into();
    let directory = |path: &Path, mode, owner| SkeletonEntry::Directory {
        path: inside(path),
        mode,
        owner,
        is_opaque: false,
    };
    let mut skeleton = vec![directory(Path::new("/run/lock"), 0o1777, (0, 0))];
    if account.own_home.is_none() {
        skeleton.push(directory(Path::new(FALLBACK_HOME), 0o700, account.rights.real_ids()));
    }
    for place in resolver_places(root) {
        let Some(text) = tree::read_text(root, RESOLV_CONF)? else { break };
        skeleton.push(SkeletonEntry::File { path: inside(&place), text });
    }
    Ok(skeleton)
}

/// The places under `/run` that `/etc/resolv.conf` leads through.
fn resolver_places(root: &Root) -> Vec<PathBuf> {
    let link = root.follow(RESOLV_CONF, OFlags::PATH | OFlags::NOFOLLOW);
    let Ok(target) = link.and_then(|link| tree::read_link(link, OsStr::new(""))) else { return Vec::new() };
    let mut places = vec![normalised(&Path::new("/etc").join(target))];
    places.extend(root.real(RESOLV_CONF));
    places.dedup();
    places.retain(|place| place.starts_with(RUN));
    places
}

fn normalised(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            normal.pop();
        } else {
            normal.push(component);
        }
    }
    normal
}
