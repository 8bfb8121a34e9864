//! Attaching the supervisor's mounts to the session's tree.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use isoexec_protocol::{Context, Kind, Result};
use rustix::fs::{self, AtFlags, FileType, Gid, OFlags, Uid};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags};

use super::messages::Step;
use crate::mount_table::KUBERNETES_DATA;
use crate::mounts::{self, CARRIED, HARMLESS, KERNEL_CONTROLS, READ_ONLY, Reach};
use crate::plan::{Access, is_root};
use crate::procfs::Procfs;
use crate::tree::{self, Attributes, Meta};

pub struct Root {
    pub directory: OwnedFd,
    /// The way to write in `/dev`, which the session sees read-only.
    pub dev: OwnedFd,
    /// Grafts that stay writable until the present steps are done.
    unsealed: Vec<OwnedFd>,
    /// The entries of grafts that are still mounts of the container's.
    borrowed: BTreeSet<PathBuf>,
}

impl Root {
    /// Mounts `/dev` and `/proc` on the isolator's tree.
    pub fn complete() -> io::Result<Self> {
        let directory = tree::open_trusted_dir(Path::new("/"))?;
        let dev = super::dev::mount(&directory)?;
        mounts::mount("proc", "/proc", MountFlags::NODEV | MountFlags::NOEXEC, "")?;
        for name in KERNEL_CONTROLS {
            if let Some(control) =
                tree::if_present(tree::open(&directory, format!("proc/{name}"), OFlags::PATH))?
            {
                mounts::attach_restricted(mounts::clone(&control, Reach::One)?, control, READ_ONLY)?;
            }
        }
        Ok(Self { directory, dev, unsealed: Vec::new(), borrowed: BTreeSet::new() })
    }

    /// Carries out `Call::Mount`.
    pub fn change(&mut self, steps: &[Step], detached: Vec<OwnedFd>, procfs: &Procfs) -> Result<()> {
        let mut detached = detached.into_iter();
        let mut next =
            || detached.next().ok_or_else(|| Kind::Internal.because("a step came without its mount"));
        let changed = steps.iter().try_for_each(|step| match step {
            Step::Detach(dest) => self.detach(dest).cannot(format_args!("unmount {dest:?}")),
            Step::Unpin(dest) => match self.detach(dest) {
                Err(error) if tree::has_errno(&error, &[Errno::INVAL]) => Ok(()),
                detached => detached.cannot(format_args!("unmount {dest:?}")),
            },
            Step::Freeze(dest) => {
                tree::if_present(self.graft(dest)).map(drop).cannot(format_args!("freeze {dest:?}"))
            }
            Step::ReplaceRoot => self.replace(&next()?, procfs).cannot("replace the root"),
            Step::Attach(dest, access) => self.attach(&next()?, dest, *access).map_err(|error| {
                let is_unsuitable = tree::has_errno(&error, &[Errno::NOTDIR, Errno::ISDIR, Errno::LOOP]);
                let kind = if is_unsuitable { Kind::Invalid } else { Kind::of(&error) };
                kind.because(format!("cannot mount on {dest:?}: {error}"))
            }),
        });
        for graft in self.unsealed.drain(..) {
            mounts::restrict(graft, READ_ONLY, Reach::One).cannot("make a mount point's parent read-only")?;
        }
        changed
    }

    fn open(&self, path: &Path) -> io::Result<OwnedFd> {
        tree::open(&self.directory, tree::relative(path), OFlags::PATH)
    }

    fn replace(&mut self, root: &OwnedFd, procfs: &Procfs) -> io::Result<()> {
        // A shell that lives on still reaches the old mount, by `/proc/self/exe`, and that one's top may now be sealed.
        if !procfs.pids()?.is_empty() {
            mounts::restrict(&self.directory, READ_ONLY, Reach::One)?;
        }
        mounts::attach(root, &self.directory)?;
        for place in CARRIED.map(Path::new) {
            mounts::attach(self.open(place)?, tree::open_dir(root, tree::relative(place))?)?;
        }
        self.borrowed.retain(|entry| !mounts::lies_in(entry, "/".as_ref()));
        self.pivot(root)
    }

    /// A mount on the root is not seen until it is made the root, for every process of the session.
    fn pivot(&mut self, root: &OwnedFd) -> io::Result<()> {
        rustix::process::fchdir(root)?;
        rustix::process::pivot_root(".", ".")?;
        mounts::detach(".")?;
        self.directory = tree::open_trusted_dir("/".as_ref())?;
        Ok(())
    }

    fn detach(&mut self, dest: &Path) -> io::Result<()> {
        self.borrowed.retain(|entry| !entry.starts_with(dest));
        let (parent, name) = tree::open_parent(&self.directory, tree::relative(dest))?;
        mounts::detach(Path::new(&tree::path_of(&parent)).join(name))
    }

    /// Comes before anything is mounted at `path`. A mount on a borrowed entry would lie on the container's own, and go
    /// when the container replaces that.
    fn give_back(&mut self, path: &Path) -> io::Result<()> {
        if self.borrowed.contains(path) {
            return self.detach(path);
        }
        self.borrowed.retain(|entry| !entry.starts_with(path));
        Ok(())
    }

    fn attach(&mut self, mount: &OwnedFd, dest: &Path, access: Access) -> io::Result<()> {
        let restrictions = match access {
            Access::Writable => HARMLESS,
            Access::ReadOnly => HARMLESS | READ_ONLY,
            Access::Device => MountAttrFlags::MOUNT_ATTR_NOSUID | READ_ONLY,
        };
        self.give_back(dest)?;
        let is_dir = tree::is_dir(mount)?;
        let target = self.mount_point(dest, is_dir)?;
        match (is_dir, tree::is_dir(&target)?) {
            (true, false) => Err(Errno::NOTDIR.into()),
            (false, true) => Err(Errno::ISDIR.into()),
            _ => mounts::attach_restricted(mount, target, restrictions),
        }
    }

    /// Opens `path`, making it and its parents if need be.
    fn mount_point(&mut self, path: &Path, is_dir: bool) -> io::Result<OwnedFd> {
        match (self.open(path), path.parent(), path.file_name()) {
            (Err(error), Some(parent_path), Some(name)) if error.kind() == io::ErrorKind::NotFound => {
                let mut parent = self.mount_point(parent_path, true)?;
                if let Ok(in_dev) = parent_path.strip_prefix("/dev")
                    && Meta::of(&parent)?.inode.0 == Meta::of(&self.dev)?.inode.0
                {
                    parent = tree::open_dir(&self.dev, in_dev)?;
                }
                match make_node(&parent, Path::new(name), is_dir) {
                    Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {
                        make_node(self.graft(parent_path)?, Path::new(name), is_dir)?;
                    }
                    made => made.and_then(|()| give_to_owner(&parent, Path::new(name)))?,
                }
                self.open(path)
            }
            (opened, ..) => opened,
        }
    }

    /// Replaces a read-only directory by a tmpfs that shows the same entries and has room for one more.
    fn graft(&mut self, path: &Path) -> io::Result<OwnedFd> {
        let original = tree::open_dir(&self.directory, tree::relative(path))?;
        let context = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_create(&context)?;
        let graft = mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, HARMLESS)?;
        let meta = Meta::of(&original)?;
        Attributes::plain(meta.mode, (meta.uid, meta.gid)).give_at(&graft, "", FileType::Directory)?;

        let mut entries = Vec::new();
        for (name, kind) in tree::entries(&original)? {
            if kind != FileType::Symlink {
                let entry = tree::open(&original, &name, OFlags::PATH)
                    .and_then(|entry| mounts::clone(entry, Reach::Tree));
                entries.extend(tree::if_present(entry)?.map(|entry| (name, entry)));
            } else if let Some(target) = tree::if_present(tree::read_link(&original, &name))? {
                fs::symlinkat(target, &graft, &name)?;
            }
        }
        // While Kubernetes updates a volume, that holds a second copy of everything, under a name of the same kind.
        if let Ok(current) = tree::read_link(&graft, OsStr::new(KUBERNETES_DATA)) {
            entries.retain(|(name, _)| *name == current || !name.as_encoded_bytes().starts_with(b".."));
        }
        if self.borrowed.contains(path) {
            self.detach(path)?;
        }
        mounts::attach(&graft, self.open(path)?)?;
        for (name, entry) in entries {
            make_node(&graft, Path::new(&name), tree::is_dir(&entry)?)?;
            let attached = mounts::attach(entry, tree::open(&graft, &name, OFlags::PATH)?);
            match tree::if_present(attached)? {
                Some(()) => drop(self.borrowed.insert(path.join(name))),
                // The container has removed it meanwhile.
                None => tree::remove_all(&graft, &name)?,
            }
        }
        if is_root(path) {
            self.pivot(&graft)?;
        }
        self.unsealed.push(graft.try_clone()?);
        Ok(graft)
    }
}

fn make_node(directory: impl AsFd, name: &Path, is_dir: bool) -> io::Result<()> {
    match is_dir {
        true => tree::ensure_dir(directory, name, 0o755).map(drop),
        false => tree::create_file(directory, name, 0o644).map(drop),
    }
}

/// Whoever could write in `parent` can then write beside a mount further down.
fn give_to_owner(parent: &OwnedFd, name: &Path) -> io::Result<()> {
    let Meta { uid, gid, .. } = Meta::of(parent)?;
    if uid != 0 {
        // Not every file system allows it, and the mount works all the same.
        let _ = fs::chownat(
            parent,
            name,
            Some(Uid::from_raw(uid)),
            Some(Gid::from_raw(gid)),
            AtFlags::SYMLINK_NOFOLLOW,
        );
    }
    Ok(())
}
