//! The volume of a writable root, and the skeleton that fits an image or the container's root for a session.
//!
//! The skeleton lies between the base and the session's layers. So what it covers stays covered, wherever the
//! session moves its parents, and nothing in it is a change.

use std::ffi::OsStr;
use std::path::Path;

use isoexec_protocol::{BytePath, Context, Host, Kind, Result, Upper, WritableRoot};
use rustix::fs::OFlags;

use super::hosts::{self, HOSTNAME, HOSTS};
use super::private::{self, Private, RESOLV_CONF};
use super::sources::Found;
use super::{Access, BindPlan, BindSource, Role, SkeletonEntry, VolumeId, VolumePlan};
use crate::image::MountedImage;
use crate::layers::Pool;
use crate::mounts::KERNEL_DIRECTORIES;
use crate::tree::{self, Meta, Root};

/// Whether `place` is the root directory.
pub fn is_root(place: &Path) -> bool {
    place == Path::new("/")
}

/// Whether `place` is in `/dev`, `/proc` or `/sys`.
pub fn is_kernels(place: &Path) -> bool {
    KERNEL_DIRECTORIES.iter().any(|directory| place.starts_with(directory))
}

fn directory(place: &Path, mode: u32, owner: (u32, u32)) -> SkeletonEntry {
    SkeletonEntry::Directory { path: tree::relative(place).into(), mode, owner, is_opaque: true }
}

fn file(place: &Path, text: String) -> SkeletonEntry {
    SkeletonEntry::File { path: tree::relative(place).into(), text }
}

fn volume(host: &Host, asked: &WritableRoot, skeleton: Vec<SkeletonEntry>) -> Result<VolumePlan> {
    let pool = match asked.upper {
        _ if !host.overlay => return Err(Kind::Unsupported.because("a writable root needs overlayfs")),
        Upper::Memory => Pool::Memory,
        _ if host.upper_root.is_some() => Pool::Disk,
        Upper::PreferDisk => Pool::Memory,
        Upper::Disk | Upper::Retained(_) => {
            return Err(Kind::Invalid.because(format!("persist: {}", super::mounts::NO_UPPER_ROOT)));
        }
    };
    let role = Role::Root {
        limit: asked.max_size_bytes,
        is_durable: asked.upper.retention().is_some(),
        skeleton,
        saved_workspaces: Vec::new(),
    };
    let base = asked.image.is_none().then(|| "/".into());
    Ok(VolumePlan { id: VolumeId::Root, dest: "/".into(), base, pool, role, is_resumed: false })
}

/// Adds the first directory if the session would not see one, as Docker does. `is_covered` says whether the root's
/// overlay shows a place.
fn add_first_directory(
    skeleton: &mut Vec<SkeletonEntry>,
    root: &Root,
    cwd: Option<&Path>,
    is_covered: impl Fn(&Path) -> bool,
) -> Result<()> {
    let Some(found) = cwd.map(|cwd| Found::follow(root, "cwd", cwd)).transpose()? else { return Ok(()) };
    let place = &found.real;
    let around: Vec<_> =
        skeleton.iter().filter(|entry| tree::relative(place).starts_with(&**entry.path())).collect();
    let is_absent = match around.is_empty() {
        true => !found.exists() && is_covered(place),
        false => around.iter().all(|entry| matches!(entry, SkeletonEntry::Directory { .. })),
    };
    if is_absent && !is_kernels(place) {
        skeleton.push(directory(place, 0o755, (0, 0)));
    }
    Ok(())
}

/// What a session on `image` has for itself. Of `container` it gets only its hosts and its resolver.
pub fn on_image(
    host: &Host,
    (container, image): (&Root, &Root),
    asked: &WritableRoot,
    cwd: Option<&Path>,
) -> Result<Private> {
    // Whatever the image has in these places, a link above all, is covered.
    let mut skeleton = KERNEL_DIRECTORIES.map(|place| directory(place.as_ref(), 0o755, (0, 0))).to_vec();
    let settings = image.follow("/etc", OFlags::PATH | OFlags::DIRECTORY).and_then(|etc| image.place_of(etc));
    let settings = settings.ok().filter(|place| !is_kernels(place)).unwrap_or_else(|| {
        skeleton.push(directory("/etc".as_ref(), 0o755, (0, 0)));
        "/etc".into()
    });
    for (path, text) in network_files(container)? {
        skeleton.push(file(&settings.join(Path::new(path).file_name().unwrap_or_default()), text));
    }
    add_first_directory(&mut skeleton, image, cwd, |_| true)?;

    let system = container.real("/sys").map(|source| BindSource::Host(source.into()));
    let binds = system.map(|source| BindPlan { dest: "/sys".into(), source, access: Access::ReadOnly });
    Ok(Private {
        volumes: vec![volume(host, asked, skeleton)?, private::shared_memory(host)],
        binds: Vec::from_iter(binds),
    })
}

fn network_files(container: &Root) -> Result<[(&'static str, String); 3]> {
    let resolver = tree::read_text(container, RESOLV_CONF).cannot(format_args!("read {RESOLV_CONF}"))?;
    let addresses = hosts::addresses(container).cannot(format_args!("read {HOSTS}"))?;
    Ok([(HOSTS, addresses), (HOSTNAME, hosts::name()), (RESOLV_CONF, resolver.unwrap_or_default())])
}

/// Turns what a session has on the container's read-only root into what it has on the same root, copy-on-write: its
/// private directories and files become parts of that. An overlay does not reach into the mounts beneath it, so
/// those that lie in one stay as they are.
pub fn on_container(
    host: &Host,
    container: &Root,
    asked: &WritableRoot,
    cwd: Option<&Path>,
    Private { volumes, binds }: Private,
) -> Result<Private> {
    let is_mount = |place: &Path| {
        container.open_link_free(place, OFlags::PATH).and_then(Meta::of).is_ok_and(|meta| meta.is_mount)
    };
    let is_covered =
        |place: &Path| !place.ancestors().skip(1).any(|parent| !is_root(parent) && is_mount(parent));
    let mut skeleton = ["/dev", "/proc"].map(|place| directory(place.as_ref(), 0o755, (0, 0))).to_vec();
    let mut apart = Private::default();
    for volume in volumes {
        let Role::Private { mode, owner, .. } = volume.role else { continue };
        if is_kernels(&volume.dest)
            || !is_covered(&volume.dest)
            || volume.base.is_some() && is_mount(&volume.dest)
        {
            apart.volumes.push(volume);
            continue;
        }
        skeleton
            .extend(volume.base.is_none().then(|| directory(&volume.dest, mode, owner.unwrap_or_default())));
        skeleton.extend(volume.skeleton().iter().map(|entry| entry.moved_into(tree::relative(&volume.dest))));
    }
    // The fallback home lies in `/run`, which is one of those directories by now.
    apart.volumes.retain(|volume| volume.base.is_some() || volume.id != VolumeId::Home);
    for bind in binds {
        match bind.source {
            BindSource::Text(text) if is_covered(&bind.dest) => skeleton.push(file(&bind.dest, text)),
            _ => apart.binds.push(bind),
        }
    }
    // The container's own is a mount in a Pod, and would be read-only.
    if let Some(place) = container.real(RESOLV_CONF).filter(|place| is_mount(place) && is_covered(place)) {
        let [.., (_, text)] = network_files(container)?;
        skeleton.push(file(&place, text));
    }
    add_first_directory(&mut skeleton, container, cwd, is_covered)?;
    apart.volumes.insert(0, volume(host, asked, skeleton)?);
    Ok(apart)
}

/// Has the volumes start with what a snapshot holds for them. An ordinary image holds only a root.
pub fn resume(private: &mut Private, stored: &MountedImage) {
    let Some(snapshot) = &stored.snapshot else { return };
    for volume in &mut private.volumes {
        volume.is_resumed = !volume.is_root() || snapshot.over_container;
        let left_out: Vec<_> = volume.left_out().collect();
        if let (true, Role::Root { skeleton, saved_workspaces, .. }) = (volume.is_resumed, &mut volume.role) {
            let can_be_one = |place: &&BytePath| !is_kernels(place) || place.starts_with("/dev/shm");
            saved_workspaces.extend(snapshot.workspaces.iter().filter(can_be_one).cloned());
            // Nothing that the container has there shows any more, nor what it has mounted there.
            let is_shown = |place: &&BytePath| left_out.iter().all(|covered| !place.starts_with(covered));
            skeleton.extend(
                saved_workspaces.iter().filter(is_shown).map(|place| directory(place, 0o755, (0, 0))),
            );
        }
    }
}

impl VolumePlan {
    /// The files that tell a session its place on the network, relative to the volume. They are never changes.
    pub fn network_files(&self) -> impl Iterator<Item = &Path> {
        let names = [HOSTS, HOSTNAME, RESOLV_CONF].map(|path| Path::new(path).file_name());
        let is_named = move |name: Option<&OsStr>| names.contains(&name);
        let files = self.skeleton().iter().filter(|entry| matches!(entry, SkeletonEntry::File { .. }));
        files.map(|entry| &**entry.path()).filter(move |path| is_named(path.file_name()))
    }
}
